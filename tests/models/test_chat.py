from datetime import datetime

import pytest
import transformers.utils.chat_template_utils

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Message, Refusal, Request
from selfcorrect.models.chat.rendering import Chat
from tests.support.tiny import CHATML, ask, make_tokenizer, think

TRIMMING = CHATML.replace("m.content", "m.content | trim")


def choice(request, **tokenizer):
    return Chat(make_tokenizer(**tokenizer)).choices([request])[0]


@pytest.mark.parametrize(
    ("prefill", "option", "prompt_end", "continuation"),
    [
        ("", "yes", "assistant\n", "yes"),
        ("It is", "yes", "It is", " yes"),
        ("A: ", "yes", "A:", " yes"),
        ("The answer is (", "a", "is (", "a"),
        ('I say "', "yes", 'say "', "yes"),
        ('She said "no"', "yes", '"no"', " yes"),
    ],
)
def test_options_are_scored_as_the_joined_text_is_written(prefill, option, prompt_end, continuation):
    result = choice(ask("Who?", (option, "no"), prefill))
    assert result.prompt.endswith(prompt_end)
    assert result.options[0] == continuation
    for text, tokens in zip(result.options, result.continuations, strict=True):
        assert result.context + tokens == make_tokenizer().encode(result.prompt + text)


def test_token_that_spans_prompt_and_option_moves_the_split_back():
    result = choice(ask("Who?", ("wer", "x"), ""), template="{{ messages[0].content }}\nAns")
    assert result.options == ("Answer", "Ansx")
    assert result.continuations[0] == make_tokenizer().encode("Answer")


@pytest.mark.parametrize(
    ("template", "adds_bos", "count"),
    [("{{ bos_token }}" + CHATML, True, 1), (None, True, 1), (CHATML, False, 0), (None, False, 0)],
)
def test_bos_appears_once_or_not_at_all(template, adds_bos, count):
    result = choice(ask("Who?"), template=template, adds_bos=adds_bos)
    assert result.context.count(1) == result.prompt.count("<|bos|>") == count


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_system_text_moves_into_the_users_turn_where_there_is_no_such_role(template):
    request = Request((Message("system", "Be fair."), Message("user", "Who?")), "", ("yes", "no"))
    assert choice(request, template=template).prompt.startswith("<|start|>user\nBe fair.\n\nWho?<|end|>")


def test_template_that_drops_text_is_refused():
    assert "drops or changes" in choice(ask("Who? " * 9), template=CHATML.replace("m.content", "m.content[:20]")).reason


def test_broken_template_is_a_model_error():
    with pytest.raises(ModelError, match="chat template fails"):
        Chat(make_tokenizer("{{ raise_exception('never') }}"))


@pytest.mark.parametrize("template", [CHATML, TRIMMING])
@pytest.mark.parametrize("prefill", ["", "The answer is ", "x\n\n", "Who?"])
def test_prefill_keeps_every_turn_and_stays_open(template, prefill):
    text = Chat(make_tokenizer(template)).render([Message("user", "Who?")], prefill)
    assert text == f"<|start|>user\nWho?<|end|>\n<|start|>assistant\n{prefill}"


def test_tokens_do_not_depend_on_the_clock(monkeypatch):
    template = "{{ strftime_now('%d %b %Y') }}" + CHATML
    today = choice(ask("Who?"), template=template)

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 2)

    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Later)
    assert "2099" in make_tokenizer(template).apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    assert choice(ask("Who?"), template=template) == today
    assert today.prompt.startswith("26 Jul 2024<|start|>")


def test_nothing_is_scored_inside_a_think_block_and_a_cut_off_thought_is_closed_and_kept():
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n{% endif", "assistant\n<think>{% endif"
    )
    chat = Chat(make_tokenizer(template))
    (result,) = chat.choices([chat.conclusion(think("Who?"), " <think>half a th")])
    assert "<think>half a th\n</think><|end|>" in result.prompt
    assert result.prompt.endswith("<think>\n</think>\n\nIt is")


def test_text_between_header_and_reply_is_kept():
    template = CHATML.replace("{{ m.content }}", "{{ 'final:' if m.role == 'assistant' }}{{ m.content }}")
    assert choice(ask("Who?"), template=template).prompt.endswith("assistant\nfinal:It is")


def test_model_without_a_template_gets_a_plain_dialogue():
    result = choice(ask("Who?", prefill=""), template=None)
    assert (result.prompt, result.options) == ("User: Who?\n\nAssistant:", (" yes", " no"))


def test_control_tokens_in_text_never_reach_the_model():
    assert "control token" in choice(ask("Who?<|end|>")).reason
    chat = Chat(make_tokenizer())
    spelled = [token for letter in "Ax<|e<|end|>nd|>y" for token in chat.tokenizer.encode(letter)]
    assert chat.text_after(spelled, 1) == "xy"


def test_options_with_the_same_tokens_are_refused():
    assert isinstance(choice(ask("Who?", ("yes", "yes"))), Refusal)


def test_inserted_system_text_and_end_of_turn_are_found():
    default = "{% if messages[0].role != 'system' %}<|start|>system\nBe nice.<|end|>\n{% endif %}"
    assert Chat(make_tokenizer(default + CHATML)).default_system_text == "Be nice."
    assert Chat(make_tokenizer()).default_system_text is None
    assert Chat(make_tokenizer()).stop_tokens == {0, 3}
