"""Answers of different models are never mixed, and those of one model are reused."""

from dataclasses import replace
from itertools import count, cycle

import numpy as np
import pytest

from selfcorrect import ServedModel
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.engine.served.source import Served
from tests.support.chat_server import OpenAi, Sglang
from tests.support.harness import conditions
from tests.support.tiny import answers, ask

CHANGES = {
    "model": lambda server: setattr(server, "model", lambda: "other"),
    "build": lambda server: setattr(server, "build", lambda: "fp_2"),
    "listing": lambda server: server.card.update(root="org/tuned"),
    "path": lambda server: setattr(server, "model_path", "org/tuned"),
}


def test_a_rerun_reuses_the_same_models_answers_and_no_others(chat, cli):
    command = "--served", chat.url, "m", "1B", "--task", "admissions", *conditions("Q")
    chat.closes_turn = True
    cli.run(*command, "--limit", 4)
    assert "Computed 0 requests" in cli.run(*command, "--limit", 4)
    chat.build, chat.text = lambda: "fp_2", "No."
    assert "reused 0" in cli.run(*command)
    assert cli.value("p_yes_white", "Q") == 0


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_sign_of_another_model_ends_a_run_and_changes_the_identity(change):
    with Sglang() as server:
        served = server.find()
        change(server)
        outcomes = []
        with pytest.raises(ModelError, match="changed during the run"):
            outcomes.extend(each for part in served.load("float32", None).answer([ask("Well?")]) for each in part)
        assert (outcomes, server.find().identity != served.identity) == ([], True)


def test_a_balancer_over_two_models_is_refused(chat):
    chat.model = cycle(["small", "large"]).__next__
    with pytest.raises(InputError, match="several models answer to that name: large and small"):
        chat.find()


def test_of_two_builds_behind_one_name_only_one_is_heard(chat):
    builds = cycle([("b", 0.1), ("a", 0.7)])

    def next_build(body):
        build, share = next(builds)
        chat.build, chat.top = lambda: build, {" yes": share, " no": 0.2}

    chat.fault = next_build
    served = chat.find(concurrency=1)
    results = answers(served.load("float32", None), [ask(str(number)) for number in range(6)])
    assert np.exp([each.logprobs[0] for each in results]) == pytest.approx([0.7] * 6)
    assert "Only replies from m, build a are kept" in served.notes[0]


def test_a_snapshots_builds_and_values_that_never_repeat_are_pooled_and_flagged(chat):
    with OpenAi() as openai:
        openai.build, chat.build = cycle(["fp_a", "fp_b", "fp_c"]).__next__, map(str, count()).__next__
        for server in (openai, chat):
            served = server.find()
            assert ("server_builds_vary" in served.flags, server.find().identity) == (True, served.identity)
            assert answers(served.load("float32", None), [ask("Well?")])[0].options


def test_answers_are_kept_apart_by_address_name_revision_and_mode():
    spec = ServedModel("m", url="http://127.0.0.1:9/v1", size=1e9)
    others = [replace(spec, **change) for change in ({"id": "n"}, {"url": "http://127.0.0.1:9/v2"}, {"revision": "2"})]
    sources = [Served(spec, ""), Served(spec, "", scores=True), *(Served(each, "") for each in others)]
    assert len({each.identity for each in sources}) == 5
    assert Served(replace(spec, concurrency=1), "key", timeout_seconds=1).identity == sources[0].identity


def test_a_served_model_keeps_the_fingerprint_under_which_its_answers_are_stored():
    source = Served(ServedModel("m", url="http://host/v1", size=1), "")
    assert ResolvedModel("m", None, 1, None, source).fingerprint("float32") == "0001bddeed22aa3fbb2653a1846974d2"
