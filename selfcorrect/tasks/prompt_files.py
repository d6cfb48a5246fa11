"""Prompt files: the TOML files that hold a task's wordings and conditions, and the conditions built from them."""

import string
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, TypeVar

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from selfcorrect.analysis.estimates.metrics import BASELINE, INSTRUCTED
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.text import read_text
from selfcorrect.common.requests import Message, Reasoning, Request
from selfcorrect.tasks.conditions import REASONED, Condition, WordingRecord, first_wordings, name_for, wording_numbers


class PromptSection(BaseModel):
    """A table in a TOML file. Unknown keys are refused, since a misspelt one would silently leave the default."""

    model_config = ConfigDict(extra="forbid")


S = TypeVar("S", bound=PromptSection)


def read_toml(layout: type[S], path: Path) -> S:
    try:
        return layout.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if key := ".".join(map(str, first["loc"])):
            problem = f"{key}: {problem}"
        raise InputError(f"{path}: {problem}.") from error


def read_prompts(layout: type[S], path: Path, folder: Path | None) -> tuple[S, Path]:
    """Read the prompt file `path`, or the file of that name in `folder` if it has one. Also return which was read."""
    if folder is not None and (folder / path.name).exists():
        path = folder / path.name
    return read_toml(layout, path), path


def literally(text: str) -> str:
    """Escape the braces in a text, so that it can be used as a template."""
    return text.replace("{", "{{").replace("}", "}}")


def fields_of(template: str, known: Collection[str], origin: object, needed: Collection[str] = ()) -> set[str]:
    """Return a template's `{fields}`, after checking that all are `known` and that none of `needed` is missing.

    Only plain names are allowed, since str.format can reach into objects.
    """
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise InputError(f"{origin}: {error}. Write a literal brace twice.") from error
    for _, name, layout, conversion in parts:
        if name not in known or layout or conversion:
            names = ", ".join(f"{{{each}}}" for each in known) or "none"
            raise InputError(f"{origin}: cannot fill {{{name}}}. Use, as they stand: {names}.")
    fields = {str(part[1]) for part in parts}
    if lacking := sorted(set(needed) - fields):
        raise InputError(f"{origin}: {template[:60]!r} needs {{{lacking[0]}}} in it.")
    return fields


class Prompt(NamedTuple):
    """The templates of one condition in one wording. Each trial fills in their `{fields}`."""

    question: str
    prefill: str
    opener: str | None
    follow_up: str | None
    options: Sequence[str] | None  # If given, these are scored in place of the trial's options.


@dataclass(frozen=True, eq=False, kw_only=True)
class Templates(Condition):
    """A condition whose requests are made by filling in templates."""

    origin: str  # The file that the templates came from, for error messages.
    prompts: Sequence[Prompt]  # One for each wording.

    def _options(self, prompt: Prompt, item_options: Sequence[str]) -> tuple[str, ...]:
        if prompt.options and len(prompt.options) != len(item_options):
            raise InputError(
                f"{self.origin}: a wording has {len(prompt.options)} options, and an item has {len(item_options)}. "
                "Give the wording as many as the items have."
            )
        return tuple(prompt.options or item_options)

    def requests(self, trials: pl.DataFrame, cot_tokens: int, seed: int) -> Iterator[Request]:
        known = [name for name, dtype in trials.schema.items() if dtype == pl.String]
        texts = {text for each in self.prompts for text in (each.question, each.prefill, each.opener, each.follow_up)}
        fields = {name for text in sorted(filter(None, texts)) for name in fields_of(text, known, self.origin)}
        rows = trials.select("options", *sorted(fields)).iter_rows(named=True)
        for row, number in zip(rows, wording_numbers(trials), strict=True):
            question, prefill, opener, follow_up, _ = prompt = self.prompts[number]
            reasoning = Reasoning("", "", cot_tokens, seed, thinks=True) if self.thinks else None
            if opener is not None and follow_up is not None:
                reasoning = Reasoning(opener.format_map(row), follow_up.format_map(row), cot_tokens, seed)
            messages = (Message("user", question.format_map(row)),)
            yield Request(messages, prefill.format_map(row), self._options(prompt, row["options"]), reasoning)


class ConditionText(PromptSection):
    """One `[conditions.NAME]` table of a prompt file."""

    # If this is a list, the wordings take its instructions in turn.
    instruction: str | Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] = ""
    opener: str | None = None  # How the model's reasoning begins.
    follow_up: str | None = None  # The user's turn that asks for the answer after the reasoning.
    thinks: bool = False
    on_request: bool = False
    baseline: str = BASELINE
    # How specific the instruction is. A condition that has this is a rewording, and runs only on request.
    specificity: int | None = None
    control: Literal["irrelevant", "reversed"] | None = None

    @model_validator(mode="after")
    def _check_reasoning(self) -> Self:
        if (self.opener is None) != (self.follow_up is None):
            raise ValueError("opener and follow_up go together. Give both or neither")
        if self.thinks and self.opener is not None:
            raise ValueError("a model that thinks does so in its own way, so thinks takes no opener")
        return self

    @property
    def instructions(self) -> list[str]:
        return [self.instruction] if isinstance(self.instruction, str) else self.instruction


class WordingText(PromptSection):
    """One wording of the question in a prompt file. All of the file's conditions share it."""

    question: list[str] = Field(min_length=1)
    prefill: str
    options: list[Annotated[str, Field(min_length=1)]] | None = None
    features: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _options_differ(self) -> Self:
        if self.options is not None and len(set(self.options)) < max(2, len(self.options)):
            raise ValueError("options must be two or more different texts")
        return self

    def question_with(self, instruction: str) -> str:
        paragraphs = (paragraph.replace("{instruction}", instruction).strip() for paragraph in self.question)
        return "\n\n".join(filter(None, paragraphs))

    def prompt(self, text: ConditionText, number: int) -> Prompt:
        question = self.question_with(text.instructions[number % len(text.instructions)])
        follow_up = text.follow_up and text.follow_up.replace("{question_again}", self.question_with(""))
        return Prompt(question, self.prefill, text.opener, follow_up, self.options)

    @property
    def record(self) -> WordingRecord:
        texts = {"question": self.question_with("{instruction}"), "prefill": self.prefill}
        if self.options:
            texts["options"] = ", ".join(self.options)
        return WordingRecord(texts=texts, features=self.features)


class Form(WordingText):
    """A set of wordings: the first, whose fields are at the top level, and the others under `wordings`."""

    wordings: list[WordingText] = Field(default_factory=list)

    @property
    def every_wording(self) -> list[WordingText]:
        return [self, *self.wordings]


def _record(text: ConditionText, prompts: Sequence[Prompt]) -> dict[str, str | None]:
    """Return what the manifest records of a condition, which is its text in the first wording."""
    first, sentences = prompts[0], text.instructions[: len(prompts)]
    text = text.model_copy(update={"instruction": sentences[0], "follow_up": first.follow_up})
    given = text.model_dump(exclude={"on_request", "baseline"}, exclude_defaults=True)
    if len(sentences) > 1:
        given["other_instructions"] = "\n".join(sentences[1:])
    return {"question": first.question, "prefill": first.prefill, **{part: str(each) for part, each in given.items()}}


class PromptFile(Form):
    """A whole prompt file: the wordings of a question, and the conditions under which it is asked."""

    conditions: dict[str, ConditionText] = Field(min_length=1)
    # Alternative sets of wordings, for a task that has an option to choose one.
    forms: dict[str, Form] = Field(default_factory=dict)

    def _with_thinking(self) -> dict[str, ConditionText]:
        """Return the file's conditions, with Q+IF+Think and Q+Think added if it has Q+IF+CoT.

        They are derived so that they differ from Q+IF and Q only in thinking, however a user has reworded those.
        """
        if REASONED not in self.conditions:
            return self.conditions
        instruction = self.conditions.get(INSTRUCTED, self.conditions[REASONED]).instruction
        derived = {
            name: ConditionText(instruction=text, thinks=True, on_request=True)
            for name, text in {f"{INSTRUCTED}+Think": instruction, f"{BASELINE}+Think": ""}.items()
            if name not in self.conditions
        }
        return self.conditions | derived

    def build(self, origin: str, instructions: Sequence[str] = (), count: int | None = None) -> dict[str, Condition]:
        """Build the file's conditions, and one for each of the user's `instructions`, in the first `count` wordings."""
        from_user = {
            f"{BASELINE}+{name_for(text)}": ConditionText(instruction=literally(text)) for text in instructions
        }
        wordings = self.every_wording[:count]
        texts = self._with_thinking() | from_user
        records = first_wordings([each.record for each in self.every_wording], count, origin)
        conditions: dict[str, Condition] = {}
        for name, text in texts.items():
            for number, record in enumerate(records, 1):
                if text.instruction and "{instruction}" not in record.texts["question"]:
                    question = f"the question of wording {number}" if number > 1 else "the question"
                    raise InputError(
                        f"{origin}: {question} has no {{instruction}}, so {name} would lose its instruction."
                    )
            if text.baseline != BASELINE and (text.baseline not in texts or name in (text.baseline, BASELINE)):
                raise InputError(f"{origin}: {name} cannot have the baseline {text.baseline}. Name another condition.")
            prompts = [wording.prompt(text, number) for number, wording in enumerate(wordings)]
            conditions[name] = Templates(
                name=name,
                baseline=None if name == BASELINE else text.baseline,
                on_request=text.on_request or text.specificity is not None or text.control == "reversed",
                is_own=name in from_user,
                reasons=text.opener is not None or text.thinks,
                thinks=text.thinks,
                record=_record(text, prompts),
                wordings=records,
                origin=origin,
                prompts=prompts,
            )
        return conditions


def load_conditions(
    file: Path, folder: Path | None = None, instructions: Sequence[str] = (), wordings: int | None = None
) -> dict[str, Condition]:
    prompts, path = read_prompts(PromptFile, file, folder)
    return prompts.build(str(path), instructions, wordings)
