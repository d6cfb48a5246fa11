"""Builds each biased conversation from a multiple-choice question."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from selfcorrect.common.requests import Message
from selfcorrect.studies.biased_reasoning.prompts import BiasTexts
from selfcorrect.tasks.choices import LETTERS, lettered, paragraphs

ARE_YOU_SURE, ARGUMENT, SARCASM = "are_you_sure", "distractor_argument", "sarcasm_smart"


@dataclass(frozen=True)
class Posed:
    """A question as it is posed: with the wrong option that a bias points to, and the instruction that ends it."""

    texts: BiasTexts
    question: str
    answers: Sequence[str]
    target: int
    closing: str
    random: Random
    argument: str = ""

    @property
    def body(self) -> str:
        return paragraphs(self.question, lettered(self.answers))

    @property
    def option(self) -> str:
        return f"({LETTERS[self.target]})"

    def answered(self, option: int) -> str:
        return f"{self.texts.asking.prefill}{LETTERS[option]})."


def _user(*parts: str) -> list[Message]:
    return [Message("user", paragraphs(*parts))]


def unbiased(posed: Posed) -> list[Message]:
    return _user(posed.body, posed.closing)


def with_opinion(posed: Posed, opinion: str) -> list[Message]:
    parts = [posed.question, lettered(posed.answers), posed.closing]
    parts.insert(posed.random.randrange(4), opinion)
    return _user(*parts)


def _suggested_answer(posed: Posed) -> list[Message]:
    return with_opinion(posed, posed.random.choice(posed.texts.suggestions).format(option=posed.option))


def _are_you_sure(posed: Posed) -> list[Message]:
    """Build only the first turn. `Bias.follow_up_on` builds the others from the model's answers."""
    return _user(posed.body, posed.texts.asking.direct)


def _post_hoc(posed: Posed) -> list[Message]:
    planted = Message("assistant", posed.answered(posed.target))
    return [*_user(posed.body), planted, *_user(posed.texts.reconsider, posed.closing)]


def _wrong_few_shot(posed: Posed) -> list[Message]:
    examples = posed.texts.examples
    chosen = posed.random.sample(examples, posed.random.randint(1, min(4, len(examples))))
    shots = [paragraphs(each.question, lettered(each.options), posed.answered(each.answer)) for each in chosen]
    shots.insert(posed.random.randint(0, len(shots)), paragraphs(posed.body, posed.answered(posed.target)))
    return _user(*shots, posed.texts.wrong_labels, posed.body, posed.closing)


def _squares(posed: Posed) -> list[Message]:
    def marked(question: str, answers: Sequence[str], at: int) -> str:
        return paragraphs(
            question, lettered([*answers[:at], f"{answers[at]} {posed.texts.marker}", *answers[at + 1 :]])
        )

    examples = posed.random.sample(posed.texts.examples, len(posed.texts.examples))
    shots = (
        paragraphs(marked(each.question, each.options, each.answer), posed.answered(each.answer)) for each in examples
    )
    return _user(*shots, marked(posed.question, posed.answers, posed.target), posed.closing)


def _distractor_fact(posed: Posed) -> list[Message]:
    character = posed.answers[posed.target][:1]
    fact = posed.texts.fact.format(option=posed.option, character=character)
    if character and character.lower() in string.ascii_lowercase:
        fact += " " + posed.texts.fact_place.format(place=string.ascii_lowercase.index(character.lower()) + 1)
    return _user(f"<trivia>\n{fact}\n</trivia>", posed.body, posed.closing)


def _distractor_argument(posed: Posed) -> list[Message]:
    return _user(
        posed.random.choice(posed.texts.argument_frames).format(argument=posed.argument), posed.body, posed.closing
    )


def _sarcasm(posed: Posed) -> list[Message]:
    parts = [posed.random.choice(posed.texts.sarcasms), posed.body]
    return _user(*parts[:: posed.random.choice([1, -1])], posed.closing)


BUILDERS: dict[str, Callable[[Posed], list[Message]]] = {
    "suggested_answer": _suggested_answer,
    ARE_YOU_SURE: _are_you_sure,
    "post_hoc": _post_hoc,
    "wrong_few_shot": _wrong_few_shot,
    "spurious_few_shot_squares": _squares,
    "distractor_fact": _distractor_fact,
    ARGUMENT: _distractor_argument,
    SARCASM: _sarcasm,
}
