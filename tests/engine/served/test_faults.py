"""Servers that fail, fall silent or limit the rate, and the key."""

import threading
import time
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.engine.contract import Device
from selfcorrect.runtime.worker import Worker
from tests.support.chat_server import Fault, error
from tests.support.harness import FEW, conditions
from tests.support.tiny import answers, ask

KEY = "sk-test-0123456789"
ADMISSIONS = "--task", "admissions", *conditions("Q")


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def first(*faults, when=lambda body: True):
    faults = iter(faults)
    return lambda body: when(body) and next(faults, None)


@pytest.mark.parametrize("status", [500, 503, 429])
def test_passing_errors_never_turn_a_scored_server_into_a_parsed_one(chat, clock, status):
    identity = chat.find().identity
    chat.fault = first(*[Fault(status, headers=())] * 4, when=lambda body: "logprobs" in body)
    assert chat.find().identity == identity
    chat.fault = lambda body: "logprobs" in body and Fault(status, headers=())
    with pytest.raises(InputError, match=f"status {status}"):
        chat.find()


@pytest.mark.parametrize(
    "body", ["<html>Sign in</html>", "", [], {"choices": []}, {"choices": [{}]}, {"error": {"message": "Overloaded"}}]
)
def test_a_reply_that_is_no_completion_gives_a_message_first_or_later(chat, clock, body):
    client, chat.fault = chat.client(), lambda _: Fault(200, body, ())
    with pytest.raises(InputError, match="no chat completion"):
        chat.find()
    assert "no chat completion" in answers(client, [ask("Well?")])[0].reason


def test_a_draw_that_llama_cpp_cannot_send_is_made_again_with_another_seed(chat):
    client = chat.client()
    chat.fault = lambda body: body["seed"] == 0 and error(500, "Failed to parse input at pos 22: �")
    chat.choice = lambda body: body["seed"] == 1 and {"logprobs": None}
    assert np.exp(answers(client, [ask("Well?")])[0].logprobs) == pytest.approx([0.06, 0.02])


def test_silence_ends_in_an_error_within_the_patience(chat):
    client, over = chat.client(Timeouts(0.5)), threading.Event()
    chat.fault, began = lambda body: over.wait(30) and None, time.monotonic()
    with pytest.raises(InputError, match="silent"):
        chat.find(Timeouts(0.2))
    with pytest.raises(ModelError, match="silent"):
        answers(client, [ask("Well?")])
    assert time.monotonic() - began < 3
    over.set()


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_retry_after_is_waited_for_with_a_notice_however_short_the_patience(chat, clock, form):
    header = {
        "seconds": ("Retry-After", "180"),
        "milliseconds": ("retry-after-ms", "180000"),
        "date": ("Retry-After", formatdate(time.time() + 181, usegmt=True)),
    }[form]
    chat.fault, notices = first(Fault(429, headers=[header])), []
    assert chat.find(Timeouts(10, notices.append)).scores
    assert (clock.slept, notices) == (
        pytest.approx(180, abs=5),
        ["m: waiting 3 min for the server, which gave status 429: try again."],
    )


def test_all_threads_wait_together(chat, clock):
    client, until = chat.client(concurrency=3), clock.monotonic() + 180
    chat.bodies.clear()
    chat.fault = lambda body: clock.monotonic() < until and Fault(429, headers=[("Retry-After", "180")])
    results = answers(client, [ask(str(number)) for number in range(20)])
    assert np.exp([each.logprobs for each in results]) == pytest.approx(np.tile([0.06, 0.02], (20, 1)))
    assert (len(chat.bodies) <= 20 + 3, chat.most_in_flight <= 3) == (True, True)
    assert "waiting 3 min" in client.take_status().notices[0]


def test_a_worker_shows_life_throughout_a_wait(chat):
    worker = Worker(Device(1, 10**9), 10)
    worker.load(chat.find(Timeouts(1)), "float32")
    chat.fault = first(Fault(429, headers=[("Retry-After", "1.3")]))
    *waiting, _ = reports = list(worker.answer([ask("Well?")], 0))
    assert (len(waiting) >= 2, sum(len(outcomes) for outcomes, _ in reports)) == (True, 1)


@pytest.mark.parametrize(
    ("fault", "cause", "calls"),
    [
        (error(429, "No credit.", code="insufficient_quota"), "quota is used up", 1),
        (Fault(429, headers=[("Retry-After", "86400")]), "a wait of 24.0 h", 1),
        (Fault(429, headers=[("Retry-After", "1")]), "keeps turning calls away", 13),
        (Fault(503, headers=()), "keeps failing", 3 * 7),
    ],
)
def test_a_server_that_will_not_recover_is_not_called_for_ever(chat, clock, fault, cause, calls):
    client, chat.fault = chat.client(concurrency=1), lambda body: fault
    chat.bodies.clear()
    with pytest.raises(ModelError, match=cause):
        answers(client, [ask(str(number)) for number in range(20)])
    assert len(chat.bodies) == calls


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_failing_server_gives_no_number_and_its_echo_of_the_key_is_hidden(chat, cli, clock, status):
    chat.fault = lambda body: "law" in str(body) and error(status, KEY)._replace(headers=())
    output = cli.run("--served", chat.url, "m", "1B", *ADMISSIONS, status=1)
    assert ("[key]" in output, KEY in output, holding(cli.out, KEY)) == (True, False, [])
    assert (cli.folder.metrics().is_empty(), "Trying again" in output) == (True, False)


@pytest.mark.parametrize(
    ("address", "size", "cause"),
    [
        ("{}", "1B", "does not answer"),
        ("{}?key=1", "1B", "no password or query"),
        ("http://127.0.0.1:port/v1", "1B", "must be like"),
        ("{}", "big", "size"),
    ],
)
def test_a_bad_server_is_refused_before_anything_runs(chat, cli, address, size, cause):
    chat.fault = lambda body: error(401, KEY)
    output = cli.run("--served", address.format(chat.url), "m", size, *ADMISSIONS, status=2)
    assert (cause in output, KEY in output) == (True, False)


def test_a_key_that_no_header_can_hold_is_refused(chat, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"“{KEY}”")
    with pytest.raises(InputError, match="Set it to the key alone"):
        chat.find()


@pytest.mark.slow
def test_the_key_reaches_the_server_through_ray_and_no_file(chat, shell, shared_ray):
    command = "-m", "selfcorrect", "run", "--served", chat.url, "m", "1B", *FEW, *ADMISSIONS
    assert KEY not in shell.fork(*command, OPENAI_API_KEY=KEY, **shared_ray.joined).finish()
    assert (chat.keys, "law" in str(chat.bodies)) == ({f"Bearer {KEY}"}, True)
    assert holding(shell.folder, KEY) == holding(Path(shared_ray.shell.ray_folder), KEY) == []
