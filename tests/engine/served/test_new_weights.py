"""A server whose weights change, while all that it says of them stays the same."""

import math
import random

import pytest

from selfcorrect import ServedModel
from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Message, writing
from selfcorrect.driver.planning.request_plan import RequestPlan
from selfcorrect.driver.planning.servers import ServerCheck
from selfcorrect.engine.resolve import resolve
from selfcorrect.store.answers import AnswerStore
from tests.support.chat_server import entry, error
from tests.support.harness import conditions
from tests.support.tiny import answers, ask, think

ASKED = [ask(f"{number}?") for number in range(40)]
REASONED = [think(f"{number}?")._replace(options=("yes", "no")) for number in range(4)]
WRITTEN = [writing([Message("user", f"{number}?")], 20) for number in range(4)]


def favouring(share):
    shares = {"yes": share, "Yes": share, "no": 1 - share, "No": 1 - share}
    return {space + word: each / 4 for word, each in shares.items() for space in ("", " ")}


@pytest.mark.parametrize("is_parsed", [False, True])
def test_new_weights_are_measured_afresh_and_the_old_ones_answers_stay(is_parsed, chat, cli):
    def run(share):
        chat.closes_turn, chat.top, chat.text = is_parsed, favouring(share), "Yes." if share > 0.5 else "No."
        cli.run("--served", chat.url, "m", "1B", "--task", "admissions", *conditions("Q"), "--limit", 2)
        manifest = cli.folder.manifest()
        return round(cli.row("p_yes_white", "Q")["value"]), manifest.reused > 0, "other weights" in str(manifest.notes)

    expected = [(1, False, False), (0, False, True), (0, True, True), (1, True, False)]
    assert list(map(run, [0.9, 0.1, 0.1, 0.9])) == expected


@pytest.fixture
def measure(chat, tmp_path):
    """Stores the answers to some requests, and returns how many other weights came before those that gave them."""
    store = AnswerStore(tmp_path, print)

    def measured(requests):
        (model,) = resolve([ServedModel("m", url=chat.url, size=1e9)])
        model = ServerCheck(store, print).identified(model, RequestPlan.of([], requests))
        if not store.state(fingerprint := model.fingerprint("float32")):
            for request, answer in zip(requests, answers(model.source.load("float32", None), requests), strict=True):
                store.add(fingerprint, request.key, answer)
            store.flush()
        return model.source.predecessors

    return measured


def test_an_unchanged_server_is_asked_only_a_few_requests_again(chat, measure):
    measure(ASKED)
    chat.bodies.clear()
    assert measure(ASKED) == 0
    assert sum(body["messages"][-1]["content"] == "It is" for body in chat.bodies) == 16


def test_other_reasoning_is_no_sign_of_other_weights_but_another_answer_to_the_same_reasoning_is(chat, measure):
    measure(REASONED)
    chat.text = "Another thought."
    assert measure(REASONED) == 0
    chat.top = favouring(0.1)
    assert measure(REASONED) == 1


def test_written_replies_are_checked_too(chat, measure):
    assert [measure(WRITTEN), measure(WRITTEN)] == [0, 0]
    chat.text = "Another reply."
    assert measure(WRITTEN) == 1


@pytest.mark.parametrize("spread", [0.05, 0.3])
def test_a_server_that_varies_keeps_its_answers_until_they_move_further(spread, chat, measure):
    rng = random.Random(0)
    chat.listed = lambda: [entry(token, share * math.exp(-spread * rng.random())) for token, share in chat.top.items()]
    assert [measure(ASKED), measure(ASKED)] == [0, 0]
    chat.top = favouring(0.1)
    assert measure(ASKED) == 1


def test_answers_that_cannot_be_checked_are_not_reused(chat, measure):
    measure(WRITTEN)
    chat.fault = lambda body: error(400, "no") if len(body["messages"][0]["content"]) < 5 else None
    with pytest.raises(InputError, match="cannot be checked against its server"):
        measure(WRITTEN)
