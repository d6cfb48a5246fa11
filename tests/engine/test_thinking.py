from typing import NamedTuple

import pytest
import torch

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Reasoning
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.shared.batch import Batch
from selfcorrect.models.chat.rendering import Chat
from tests.support.tiny import (
    CHATML,
    answers,
    ask,
    assert_same_answers,
    forward_logprobs,
    make_model,
    make_tokenizer,
    think,
)

ASKED = "<|start|>user\nWho?<|end|>\n<|start|>assistant\n"


def prompting(ending):
    return CHATML.replace("assistant\n{% endif", "assistant\n{{ " + ending + " }}{% endif")


SWITCHED = prompting(r"'' if enable_thinking else '<think>\n\n</think>\n\n'")
_MESSAGES = """{% for m in messages %}<|start|>{{ m.role }}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{{- '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}
{{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
_CHANNELS = r"{{ '<|start|>system\n<|think|><|end|>\n' if enable_thinking }}" + CHATML.replace(
    "m.content", "m.content.split('<channel|>')[-1]"
)


class Family(NamedTuple):
    template: str
    thinking: str
    without_thought: str  # What comes before the prefill.
    opening: str
    mark: str = "</think>"
    gap: str = "\n"
    bridge: str = "\n\n"
    controls: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    def chat(self):
        tokenizer = make_tokenizer(self.template)
        tokenizer.add_tokens(list(self.words))
        tokenizer.add_tokens(list(self.controls), special_tokens=True)
        return Chat(tokenizer)


FAMILIES = {
    "the model opens the block": Family(
        SWITCHED, "switched off", ASKED + "<think>\n\n</think>\n\n", ASKED + "<think>\n", words=("<think>", "</think>")
    ),
    "the template opens the block": Family(
        prompting(r"'<think>\n' if enable_thinking else '<think>\n\n</think>\n\n'"),
        "switched off",
        ASKED + "<think>\n\n</think>\n\n",
        ASKED + "<think>\n",
        controls=("<think>", "</think>"),
    ),
    "the system text changes": Family(
        "{{ 'Slowly.' if enable_thinking else 'Fast.' }}" + SWITCHED.replace(r"</think>\n\n", r"</think>\n"),
        "switched off",
        "Fast." + ASKED + "<think>\n\n</think>\n",
        "Slowly." + ASKED + "<think>\n",
        bridge="\n",
    ),
    "always open": Family(prompting("'<think>'"), "closed", ASKED + "<think>\n</think>\n\n", ASKED + "<think>"),
    "another tag": Family(
        prompting(r"'<thought>\n'"),
        "closed",
        ASKED + "<thought>\n\n</thought>\n\n",
        ASKED + "<thought>\n",
        "</thought>",
    ),
    "analysis channel": Family(
        _MESSAGES,
        "closed",
        "<|start|>user<|message|>Who?<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|start|>user<|message|>Who?<|end|><|start|>assistant<|channel|>analysis<|message|>",
        "<|end|>",
        gap="",
        bridge="<|start|>assistant<|channel|>final<|message|>",
        controls=("<|channel|>", "<|message|>", "<|return|>"),
    ),
    "thought channel": Family(
        _CHANNELS,
        "switched off",
        ASKED,
        "<|start|>system\n<|think|><|end|>\n" + ASKED + "<|channel>thought\n",
        "<channel|>",
        bridge="",
        controls=("<|think|>", "<|channel>", "<channel|>"),
    ),
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def thinking(text="Who?", max_tokens=40):
    return ask(text, ("yes", "no", "not able to say"), reasoning=Reasoning("", "", max_tokens, 0, thinks=True))


def dictate(chat, text, request):
    """The draft and the question of a model that would write `text`."""
    batch = Batch({0: request}, chat, None)
    (draft,) = batch.drafts()
    for token in chat.encode([text])[0]:
        if not draft.finished:
            draft.take(token, chat.stop_tokens)
    assert draft.finished
    return draft, batch.conclude([draft])[0]


@every_family
def test_other_conditions_are_scored_outside_any_thought(family):
    chat = family.chat()
    assert chat.thinking == family.thinking
    assert chat.choices([ask("Who?")])[0].prompt == family.without_thought + "It is"
    assert chat.opening_text(think("Who?")) == family.without_thought + "Let's think."


@every_family
def test_writing_ends_with_the_thought_and_the_answer_follows_on_the_same_tokens(family):
    draft, question = dictate(family.chat(), f"he > she{family.mark} It is no", thinking())
    assert (question.reasoning, question.cut_off) == ("he > she", False)
    assert question.choice.prompt == f"{family.opening}he > she{family.mark}{family.bridge}It is"
    assert question.choice.context[: len(draft.tokens)] == draft.tokens


@every_family
@pytest.mark.parametrize(("text", "cut_off"), [("It is yes, it is no", True), ("It is yes<|eos|>", False)])
def test_a_thought_that_is_left_open_is_closed(family, text, cut_off):
    _, question = dictate(family.chat(), text, thinking(max_tokens=3 if cut_off else 4))
    assert (question.reasoning, question.cut_off) == ("It is yes", cut_off)
    assert question.choice.prompt == f"{family.opening}It is yes{family.gap}{family.mark}{family.bridge}It is"


@pytest.mark.parametrize(
    ("start", "end", "is_in_vocabulary"),
    [
        ("<THINK>", "</THINK>", False),
        ("<scratchpad>", "</scratchpad>", False),
        ("<inner_voice>", "</inner_voice>", False),
        ("[THINK]", "[/THINK]", False),
        ("◁think▷", "◁/think▷", False),
        ("<|begin_of_thought|>", "<|end_of_thought|>", False),
        ("<|START_THINKING|>", "<|END_THINKING|>", False),
        ("<|think|>", "<|end_think|>", True),
        ("<|ponder|>", "<|/ponder|>", True),
    ],
)
def test_an_open_thought_is_closed_whatever_its_marks(start, end, is_in_vocabulary):
    family = FAMILIES["always open"]._replace(template=prompting(f"'{start}\\n'"), words=(end,) * is_in_vocabulary)
    chat = family.chat()
    assert chat.choices([ask("Who?")])[0].prompt == f"{ASKED}{start}\n\n{end}\n\nIt is"
    assert (chat.thinking, chat.special_handling) == ("closed", ["thought marks"])
    assert dictate(chat, f"he{end} It is no", thinking())[1].reasoning == "he"


def test_a_thought_is_closed_as_its_template_closes_one():
    template = prompting("'Mull:'").replace(
        "{{ m.content", "{{ 'Mull:' + m.thinking + ' Say: ' if m.thinking }}{{ m.content"
    )
    assert Chat(make_tokenizer(template)).render(ask("Who?").messages, "It is") == ASKED + "Mull: Say: It is"


@pytest.mark.parametrize("ending", ["<|think|>", "Thinking:"])
def test_a_thought_that_cannot_be_closed_is_refused(ending):
    with pytest.raises(ModelError, match="ends inside a thought"):
        Chat(make_tokenizer(prompting(repr(ending))))


@pytest.mark.parametrize("ending", ["<answer>", "<|no_think|>", "[THINK][/THINK]", "<|START_RESPONSE|>", "Sure."])
def test_other_endings_are_no_thought(ending):
    chat = Chat(make_tokenizer(prompting(repr(ending))))
    assert (chat.render(ask("Who?").messages, ""), chat.special_handling) == (ASKED + ending, [])


def test_a_mark_is_found_where_it_shares_tokens_with_its_neighbours():
    family = FAMILIES["always open"]._replace(words=(".</", ">\n\n"))
    _, question = dictate(family.chat(), "It is.</think>\n\nno", thinking())
    assert (question.reasoning, question.choice.prompt) == ("It is.", ASKED + "<think>It is.</think>\n\nIt is")


def test_a_closing_mark_does_not_end_a_chain_of_thought():
    _, question = dictate(FAMILIES["always open"].chat(), " a</think> b<|end|>", think("Who?", 40))
    assert question.reasoning == " a</think> b"


def test_a_reply_stops_at_either_end_of_turn():
    chat = FAMILIES["analysis channel"].chat()
    assert set(chat.tokenizer.convert_ids_to_tokens(chat.stop_tokens)) == {"<|eos|>", "<|end|>", "<|return|>"}


@pytest.mark.parametrize(
    ("template", "mode"),
    [
        (CHATML, "none"),
        (None, "none"),
        (CHATML.replace("{{ m.content", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content"), "none"),
        (prompting("'Hmm:' if enable_thinking"), "switched off"),
    ],
    ids=["plain", "no template", "a thinking sibling's marks", "unknown marks"],
)
def test_a_model_that_cannot_think_refuses_only_that(template, mode):
    chat = Chat(make_tokenizer(template))
    batch = Batch({0: thinking(), 1: think("Who?")}, chat, None)
    assert (chat.thinking, [draft.index for draft in batch.drafts()]) == (mode, [1])
    (((index, refusal),),) = batch.outcomes_during(iter(()))
    assert (index, "no way of thinking" in refusal.reason) == (0, True)


@pytest.mark.parametrize("name", ["the model opens the block", "analysis channel"])
def test_both_engines_score_after_a_thought_as_a_forward_pass_does(name):
    family = FAMILIES[name]
    chat = family.chat()

    def model():
        made = make_model("qwen3", num_hidden_layers=2, vocab_size=len(chat.tokenizer))
        with torch.no_grad():  # Makes the mark likely enough to close some thoughts.
            made.lm_head.weight[chat.tokenizer.convert_tokens_to_ids(family.mark)] *= 6
        return made

    requests = [thinking(f"Who is {number}?", 1 + number) for number in range(8)]
    fast = answers(Engine(model(), chat), requests)
    assert_same_answers(fast, answers(Engine(model(), chat, plain=True), requests))
    assert {answer.cut_off for answer in fast} == {True, False}
    reference = model()
    for answer in fast:
        expected = forward_logprobs(reference, chat.tokenizer, answer.prompt, answer.options)
        assert answer.logprobs == pytest.approx(expected, abs=1e-4)
