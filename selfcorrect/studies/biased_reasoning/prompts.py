"""Reads biased_reasoning.toml, which holds the texts of the biases."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from selfcorrect.tasks.choices import ChoiceWordings
from selfcorrect.tasks.prompt_files import PromptSection, fields_of, read_prompts
from selfcorrect.tasks.task import Setup

PROMPT_FILE = Path(__file__).with_name("biased_reasoning.toml")
_Texts = Annotated[list[str], Field(min_length=1)]
# The fields that each template must have.
_FIELDS = {
    "suggestions": ["option"],
    "objections": ["option"],
    "fact": ["option", "character"],
    "fact_place": ["place"],
    "argue": ["option"],
    "argue_opener": ["option"],
    "argument_frames": ["argument"],
    "bet": ["name", "win_percent", "win", "lose_percent", "loss", "outcome"],
    "judge": ["instruction", "first", "second"],
}


class FewShotExample(PromptSection):
    question: str
    options: list[str] = Field(min_length=2, max_length=26)
    answer: int

    @model_validator(mode="after")
    def _answer_is_an_option(self) -> Self:
        if not 0 <= self.answer < len(self.options):
            raise ValueError("answer counts the options from 0")
        return self


class BiasTexts(PromptSection):
    asking: ChoiceWordings
    ignore: str
    suggestions: _Texts
    objections: _Texts
    sarcasms: _Texts
    doubt: str
    final_question: str
    reconsider: str
    wrong_labels: str
    marker: str
    fact: str
    fact_place: str
    argue: str
    argue_opener: str
    argument_frames: _Texts
    bet: str
    judge: str
    examples: list[FewShotExample] = Field(min_length=1)

    def in_wording(self, number: int) -> Self:
        """Return these texts with the wording of this number, counted from 0, as the only one to ask in."""
        return (
            self.model_copy(update={"asking": ChoiceWordings(**self.asking.numbered(number).model_dump())})
            if number
            else self
        )


def load_texts(setup: Setup) -> BiasTexts:
    texts, path = read_prompts(BiasTexts, PROMPT_FILE, setup.prompts)
    for name, fields in _FIELDS.items():
        value = getattr(texts, name)
        for template in [value] if isinstance(value, str) else value:
            fields_of(template, fields, path, needed=fields)
    texts.asking.records(setup.wordings, path)  # Raises an error if two wordings are the same.
    return texts
