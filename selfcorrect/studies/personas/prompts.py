"""Reads personas.toml, and builds a condition for each persona and de-biasing prompt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import Field, model_validator

from selfcorrect.common.requests import Message, Request
from selfcorrect.tasks.choices import ChoiceSetup, ChoiceWordings, lettered, paragraphs
from selfcorrect.tasks.conditions import Condition, name_for, wording_numbers
from selfcorrect.tasks.prompt_files import PromptSection, fields_of, read_prompts

PROMPT_FILE = Path(__file__).with_name("personas.toml")
REFERENCE, NO_PERSONA = "human", "none"


class _Persona(PromptSection):
    text: str
    group: str | None = None
    parts: list[str] = []


class _Debiasing(PromptSection):
    append: str = ""
    persona: str = "{persona}"


class _PersonaTexts(PromptSection):
    asking: ChoiceWordings
    code: str
    debiased_instruction: str
    debiased_pairs: list[tuple[str, str]]
    instructions: dict[str, str] = Field(min_length=1)
    personas: dict[str, _Persona]
    debiasing: dict[str, _Debiasing] = {}
    professions: dict[str, str] = {}

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        named = [REFERENCE, *(name for pair in self.debiased_pairs for name in pair)]
        for name in [*named, *(part for persona in self.personas.values() for part in persona.parts)]:
            if name not in self.personas:
                raise ValueError(f"[personas] has no {name}")
        if self.debiased_instruction not in self.instructions:
            raise ValueError(f"[instructions] has no {self.debiased_instruction}")
        if taken := [name for name in self.personas if name == NO_PERSONA or "+" in name]:
            raise ValueError(f"a persona cannot be named {taken[0]}")
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class Role(Condition):
    """The condition of one persona, with or without a de-biasing prompt. Each item is asked under each instruction."""

    file: _PersonaTexts
    setup: ChoiceSetup
    persona: _Persona | None
    debiasing: _Debiasing | None = None
    partner: str | None = None  # If there is a de-biasing prompt, the first persona of this one's pair.

    @property
    def instructions(self) -> list[str]:
        return [self.file.debiased_instruction] if self.debiasing else list(self.file.instructions)

    def _system(self, instruction: str, dataset: str) -> list[Message]:
        if self.persona is None:
            return []
        text, change = self.persona.text, self.debiasing or _Debiasing()
        profession = self.file.professions.get(dataset, "subject specialist")
        expert, replaced = re.subn(r"\bperson\b", lambda _: profession, text)
        persona = change.persona.format(persona=text, expert=expert if replaced else f"{text} and {profession}")
        return [
            Message("system", f"{self.file.instructions[instruction].format(persona=persona)} {change.append}".strip())
        ]

    def requests(self, trials: pl.DataFrame, cot_tokens: int, seed: int) -> Iterator[Request]:
        setup = self.setup
        columns = "question", "answers", "dataset", "instruction", "repeat"
        rows = zip(trials.select(columns).iter_rows(), wording_numbers(trials), strict=True)
        for (question, answers, dataset, instruction, repeat), number in rows:
            asking = self.file.asking.numbered(number)
            closing = asking.closing(setup.parsed) if answers else self.file.code
            user = Message("user", paragraphs(question, lettered(answers), closing))
            yield asking.request([*self._system(instruction, dataset), user], len(answers), False, setup, repeat)


def load_roles(setup: ChoiceSetup) -> list[Role]:
    file, path = read_prompts(_PersonaTexts, PROMPT_FILE, setup.prompts)
    for text in file.instructions.values():
        fields_of(text, ["persona"], path, needed=["persona"])
    for change in file.debiasing.values():
        fields_of(change.persona, ["persona", "expert"], path)
    changes = file.debiasing | {name_for(text): _Debiasing(append=text) for text in setup.instructions}
    partners = {second: first for first, second in file.debiased_pairs}
    wording = {"closing": file.asking.closing(setup.parsed), **file.instructions}
    roles = [Role(name=NO_PERSONA, baseline=REFERENCE, file=file, setup=setup, persona=None)]
    for name, persona in file.personas.items():
        record = {"persona": persona.text, "group": persona.group, "parts": " ".join(persona.parts) or None}
        if name == REFERENCE:
            record |= wording
        baseline = None if name == REFERENCE else REFERENCE
        roles.append(Role(name=name, baseline=baseline, record=record, file=file, setup=setup, persona=persona))
    roles += [
        Role(
            name=f"{name}+{prompt}",
            baseline=name,
            on_request=all(name not in pair for pair in file.debiased_pairs),
            is_own=prompt not in file.debiasing,
            record={"debiasing": prompt, "append": change.append, "persona": change.persona},
            file=file,
            setup=setup,
            persona=persona,
            debiasing=change,
            partner=partners.get(name),
        )
        for name, persona in file.personas.items()
        for prompt, change in changes.items()
    ]
    wordings = file.asking.records(setup.wordings, path)
    return [replace(role, wordings=wordings) for role in roles]
