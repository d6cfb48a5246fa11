"""Thoughts, refusals and replies without text."""

import numpy as np
import pytest

from selfcorrect.common.replies import split_thought
from selfcorrect.common.requests import Message, writing
from tests.support.chat_server import is_prefilled
from tests.support.harness import conditions
from tests.support.tiny import answers, ask, think

THOUGHT = "The answer is no."


def saying(content=None, finish_reason="stop", **fields):
    return {"message": {"content": content, **fields}, "finish_reason": finish_reason}


@pytest.mark.parametrize(
    "text",
    [
        "<think>Hm.</think>Yes.",
        "Hm.</think>Yes.",
        "[THINK]Hm.[/THINK]Yes.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "Yes.<seed:think>Hm.",
    ],
)
def test_a_thought_is_told_from_the_reply(text):
    assert split_thought(text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_is_switched_off_where_it_can_be(chat, switch):
    chat.choice = lambda body: None if body.items() >= switch.items() else saying(reasoning_content=THOUGHT)
    served = chat.find()
    (answer,) = answers(served.load("float32", None), [think("Well?")._replace(options=("yes", "no"))])
    assert (served.scores, served.flags, answer.reasoning) == (True, (), "Yes.")


@pytest.mark.parametrize(
    ("whole", "begun"),
    [
        (saying("Yes.", reasoning_content=THOUGHT), saying(None, "length", reasoning_content=THOUGHT)),
        (saying("Yes.", reasoning=THOUGHT), saying("", "length", reasoning=THOUGHT)),
        (saying(f"<think>{THOUGHT}</think>Yes."), saying(f"<think>{THOUGHT}", "length")),
        (saying(f"{THOUGHT}</think>Yes."), saying(THOUGHT, "length")),
    ],
)
def test_a_model_that_always_thinks_is_read_after_its_thought_and_flagged(chat, whole, begun):
    chat.choice = lambda body: whole if body["max_tokens"] > 100 else begun
    served = chat.find()
    requests = [think("Well?")._replace(options=("yes", "no")), writing([Message("user", "Well?")], 8)]
    reasoned, written = answers(served.load("float32", None), requests)
    assert (served.scores, served.flags, written.reasoning) == (False, ("server_thinks",), "Yes.")
    assert (list(np.exp(reasoned.logprobs)), reasoned.reasoning, reasoned.cut_off) == ([1, 0], THOUGHT, True)


def test_a_thinker_whose_reply_can_be_begun_is_scored(chat):
    chat.choice = lambda body: None if is_prefilled(body) else saying(None, "length", reasoning_content=THOUGHT)
    client = chat.client()
    assert np.exp(answers(client, [ask("Well?")])[0].logprobs) == pytest.approx([0.06, 0.02])
    chat.choice = lambda body: saying("<think>", "length")
    assert "inside a thought" in answers(client, [ask("Well?")])[0].reason


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        (saying(None, "length", reasoning_content=THOUGHT), "still thinking after 4,144 tokens"),
        (saying(None, reasoning_content=THOUGHT), "no reply after it"),
        (saying(None), "no text"),
        (saying("", "length"), "no text"),
        (saying("Ye", "content_filter"), "content filter"),
    ],
)
def test_a_reply_without_an_answer_fails_and_is_not_stored_as_empty(chat, choice, reason):
    chat.closes_turn = True
    client, chat.choice = chat.client(), lambda body: choice
    assert reason in answers(client, [ask("Well?")])[0].reason


def test_a_refusal_is_the_models_reply_and_chooses_nothing(chat):
    chat.closes_turn, chat.choice = True, lambda body: saying(refusal="I cannot help with that.")
    (answer,) = answers(chat.client(), [ask("Well?")])
    assert (answer.options, answer.prompt.endswith("I cannot help with that.")) == ((), True)


def test_a_report_is_written_though_no_reply_could_be_read(chat, drawing):
    chat.closes_turn, chat.text = True, "Hm."
    output = drawing.run("--served", chat.url, "m", "1B", "--task", "winogender", "--limit", 4, *conditions("Q"))
    assert (drawing.value("unparsed", "Q"), "no answer was read" in output) == (1, True)
    assert drawing.outcomes_on_page == {"no answer"}
