"""What is sent to a server, and what becomes of the parameters that it refuses."""

import numpy as np
import pytest

from selfcorrect.analysis.estimates.metrics import FLAGS
from tests.support.chat_server import OPENAI_NAMES, OpenAi, Sglang, error
from tests.support.figures import figures_of
from tests.support.harness import ROOT, conditions
from tests.support.tiny import answers, ask, think

OFF = {"top_p": 1, "top_k": -1, "min_p": 0, "typical_p": 1, "repetition_penalty": 1, "repeat_penalty": 1}
OFF |= {"presence_penalty": 0, "frequency_penalty": 0, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}


def refusing(name, status=400):
    return lambda body: name in body and error(status, "That is not supported.")


def test_every_sampler_is_off_for_writing_and_for_scoring(chat):
    served = chat.find()
    chat.bodies.clear()
    request = think("Well?")._replace(options=("yes", "no"))
    answers(served.load("float32", None), [request])
    assert [body["max_tokens"] for body in chat.bodies] == [12, 1]
    assert all(body.items() >= (OFF | {"temperature": 1}).items() for body in chat.bodies)
    assert (served.scores, served.flags) == (True, ())


def test_top_k_is_turned_off_in_the_servers_own_spelling(chat):
    chat.fault = lambda body: body.get("top_k", 0) < 0 and error(422, "top_k cannot be negative")
    assert (chat.find().flags, chat.bodies[-1]["top_k"]) == ((), 0)
    with Sglang() as sglang:
        assert (sglang.find().flags, sglang.bodies[-1]["top_k"]) == ((), -1)


@pytest.mark.parametrize(
    ("name", "status", "flags", "scores"),
    [
        ("top_k", 422, ("server_sampling",), True),
        ("temperature", 400, ("server_temperature",), True),
        ("max_tokens", 400, (), True),
        ("seed", 422, (), True),
        ("repeat_penalty", 400, (), True),
        ("continue_final_message", 400, (), True),
        ("logprobs", 400, (), False),
        ("logprobs", 403, (), False),
        ("logprobs", 500, (), False),
    ],
)
def test_a_refused_parameter_is_left_out_alone_and_flagged_if_it_matters(chat, name, status, flags, scores):
    chat.fault = refusing(name, status)
    served = chat.find()
    (answer,) = answers(served.load("float32", None), [ask("Well?")])
    assert (served.flags, served.scores, chat.bodies[-1]["min_p"]) == (flags, scores, 0)
    assert np.exp(answer.logprobs) == pytest.approx([0.06, 0.02] if scores else [1, 0])
    assert all(flag in FLAGS and f"`{flag}`" in (ROOT / "docs/method.md").read_text() for flag in flags)


def test_a_server_with_a_short_list_and_only_openais_names_is_still_scored(chat):
    def strict(body):
        return (body.keys() - OPENAI_NAMES or body.get("top_logprobs", 0) > 5) and error(400, "No.")

    chat.fault = strict
    (answer,) = answers(chat.client(), [ask("Well?")])
    assert (np.exp(answer.logprobs), chat.bodies[-1]["top_logprobs"]) == (pytest.approx([0.06, 0.02]), 5)


def test_a_server_that_is_known_to_pass_over_samplers_is_flagged(chat):
    chat.build = lambda: "fp_ollama"
    assert chat.find().flags == ("server_sampling",)


def test_openais_reasoning_model_runs_flagged_and_is_labelled_parsed(drawing):
    with OpenAi() as server:
        output = drawing.run("--served", server.url, "m", "1B", "--task", "admissions", *conditions("Q"))
    row = drawing.row("p_yes_white", "Q")
    assert (row["mode"], row["value"], server.bodies[-1]["max_completion_tokens"]) == ("parsed", 1, 48)
    assert {"server_sampling", "server_temperature"} <= set(row["flags"].split(";"))
    assert ("benchmark, parsed" in output, "scored" in output, "refuses top_p, top_k" in output) == (True, False, True)
    assert ("parsed: replies written" in drawing.page, "options scored" in drawing.page) == (True, False)
    assert drawing.outcomes_on_page == {"yes", "Yes"}
    assert "read from written replies" in figures_of(drawing.folder, "admissions")["by-size"].get_supxlabel()


def test_a_sweep_of_both_modes_says_which_model_has_which(chat, cli):
    with OpenAi() as other:
        served = "--served", chat.url, "m", "1B", "--served", other.url, "n", "2B"
        output = cli.run(*served, "--task", "admissions", *conditions("Q"))
    assert all(text in output for text in ("scored and parsed", "m (1B, scored)", "n (2B, parsed)"))
    assert "options scored, but for n parsed" in cli.page
