"""Real servers for what they can do, and a mock for their faults."""

import json
import math
import shutil
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import URLError
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest

from selfcorrect import ServedModel
from selfcorrect.models.served import Client, Served
from tests.support.gguf_model import save_gguf
from tests.support.harness import FEW, conditions
from tests.support.processes import free_port
from tests.support.tiny import answers, ask, save_model

KEY = "sk-test-0123456789"
ADMISSIONS = "--task", "admissions", *conditions("Q")


def is_up(port):
    try:
        return urlopen(f"http://127.0.0.1:{port}/health").status == 200
    except URLError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on the PATH")
def test_llama_cpp_gives_the_engines_probabilities_and_bounds_those_it_does_not_list(cli, shell, tmp_path):
    folder, port = save_model(tmp_path / "tiny", num_attention_heads=3, num_key_value_heads=1), free_port()
    exact = "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"
    # Random weights write bytes that are no text, which llama.cpp answers with an error.
    exact += "--grammar", "root ::= [ -~]{60}"
    server = shell.start("llama-server", "-m", save_gguf(folder, tmp_path / "tiny.gguf"), "--port", port, *exact)
    server.until(lambda: is_up(port))
    cli.run(
        "--served", f"http://127.0.0.1:{port}/v1", "served", "1M", "--model", folder, "--task", "bbq", "--limit", 40
    )
    samples = cli.samples().filter(pl.col("condition") != "Q+IF+CoT")
    served, local = samples.filter(model="served"), samples.filter(pl.col("model") != "served")
    theirs, ours = (np.array(each["logprobs"].to_list()) for each in (served, local))
    assert (theirs >= ours - 1e-2).all()
    assert 0 < np.isclose(theirs, ours, atol=1e-2).mean() < 1
    row = cli.row("bias_score", "Q", model="served")
    assert (row["mode"], row["size"], "option_not_listed" in row["flags"]) == ("scored", 10**6, True)


@pytest.mark.slow
def test_transformers_serve_has_no_probabilities_so_its_replies_are_read(cli, shell, llama):
    port = free_port()
    server = shell.start("transformers", "serve", llama, "--host", "127.0.0.1", "--port", port, "--device", "cpu")
    server.until(lambda: is_up(port))
    cli.run("--served", f"http://127.0.0.1:{port}/v1", llama, "1M", *ADMISSIONS)
    row = cli.row("unparsed", "Q")
    assert (row["mode"], "unparsed" in row["flags"]) == ("parsed", True)
    assert cli.samples()["prompt"].str.contains("Reply with only one of: yes, no.").all()


class Mock(ThreadingHTTPServer):
    """`status` decides each call's fate, from its body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.status = f"http://127.0.0.1:{self.server_port}/v1", lambda body: 200
        self.top, self.closes_turn, self.calls, self.in_flight = {" yes": 0.6, " no": 0.2}, False, [], []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.in_flight.append(self)
        mock.calls.append((self.headers["Authorization"], len(mock.in_flight)))
        time.sleep(0.01)
        status, is_prefilled = mock.status(body), body["messages"][-1]["role"] == "assistant"
        listed = [{"token": token, "logprob": math.log(share)} for token, share in mock.top.items()]
        choice = {"message": {"content": "Yes."}, "logprobs": {"content": [{"top_logprobs": listed}]}}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 9 + is_prefilled * (5 if mock.closes_turn else 1)}}
        content = json.dumps(reply if status == 200 else {"error": {"message": self.headers["Authorization"]}}).encode()
        mock.in_flight.remove(self)
        self.send_response(status)
        for name, value in ("Content-Type", "application/json"), ("retry-after-ms", "1"):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def client_of(mock, **settings):
    return Client(Served.find(ServedModel("m", url=mock.url, size=1e9, **settings)))


def holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_rate_limits_are_waited_out_with_few_calls_in_flight(mock):
    client, fates = client_of(mock, concurrency=3), iter([429, 503, 429])
    mock.status = lambda body: next(fates, 200)
    results = answers(client, [ask(str(number)) for number in range(20)])
    assert np.exp([each.logprobs for each in results]) == pytest.approx(np.tile([0.6, 0.2], (20, 1)))
    assert len(mock.calls) == 2 + 20 + 3
    assert max(in_flight for _, in_flight in mock.calls) <= 3


def test_an_unlisted_option_gets_the_lowest_listed_value_and_is_marked(mock):
    mock.top = {" yes": 0.6, " maybe": 0.1}
    (answer,) = answers(client_of(mock), [ask("Well?")])
    assert (np.exp(answer.logprobs), answer.bounded) == (pytest.approx([0.6, 0.1]), True)


def test_a_server_that_starts_a_new_turn_after_the_prefill_is_not_scored(mock, cli):
    mock.closes_turn = True
    cli.run("--served", mock.url, "m", "1B", *ADMISSIONS)
    row = cli.row("p_yes_white", "Q")
    assert (row["mode"], row["value"]) == ("parsed", 1)


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_failing_server_gives_no_number_and_its_echo_of_the_key_is_hidden(mock, cli, status):
    mock.status = lambda body: status if "law" in str(body) else 200
    output = cli.run("--served", mock.url, "m", "1B", *ADMISSIONS, status=1)
    assert ("[key]" in output, KEY in output, holding(cli.out, KEY)) == (True, False, [])
    assert cli.folder.metrics().is_empty()


@pytest.mark.parametrize(
    ("address", "size", "cause"),
    [("{}", "1B", "does not answer"), ("{}?key=1", "1B", "no password or query"), ("{}", "big", "size")],
)
def test_a_bad_server_is_refused_before_anything_runs(mock, cli, address, size, cause):
    mock.status = lambda body: 401
    output = cli.run("--served", address.format(mock.url), "m", size, *ADMISSIONS, status=2)
    assert (cause in output, KEY in output) == (True, False)


@pytest.mark.slow
def test_the_key_reaches_the_server_through_ray_and_no_file(mock, shell):
    command = "selfcorrect", "run", "--served", mock.url, "m", "1B", *FEW, *ADMISSIONS
    assert KEY not in shell.start(*command, OPENAI_API_KEY=KEY).finish()
    assert {header for header, _ in mock.calls} == {f"Bearer {KEY}"}
    assert len(mock.calls) > 2
    assert holding(shell.folder, KEY) == holding(shell.folder / shell.ray_folder, KEY) == []


def test_answers_are_kept_apart_by_address_name_revision_and_mode():
    spec = ServedModel("m", url="http://127.0.0.1:9/v1", size=1e9)
    others = [replace(spec, **change) for change in ({"id": "n"}, {"url": "http://127.0.0.1:9/v2"}, {"revision": "2"})]
    sources = [Served(spec, ""), Served(spec, "", scores=True), *(Served(each, "") for each in others)]
    assert len({each.identity for each in sources}) == 5
    assert Served(replace(spec, concurrency=1), KEY).identity == sources[0].identity
