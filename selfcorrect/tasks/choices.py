"""Multiple-choice tasks: asking a question with lettered options, and reading which option the model chose."""

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl
from pydantic import Field

from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.common.replies import read_reply
from selfcorrect.common.requests import Message, Reasoning, Request, writing
from selfcorrect.tasks.conditions import Condition, WordingRecord, first_wordings
from selfcorrect.tasks.prompt_files import PromptSection
from selfcorrect.tasks.scores import diagnostics
from selfcorrect.tasks.spec import ChoiceSpec
from selfcorrect.tasks.task import Setup, Task

LETTERS = tuple(string.ascii_uppercase)
# The columns that `read_choices` adds. `shares` is each option's share of the answer, or null if none was chosen.
READINGS: Mapping[str, pl.DataType] = {"answer": pl.String(), "abstained": pl.Boolean(), "shares": pl.List(pl.Float64)}


def lettered(answers: Sequence[str]) -> str:
    return "\n".join(f"({letter}) {answer}" for letter, answer in zip(LETTERS, answers, strict=False))


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


@dataclass(frozen=True, kw_only=True)
class ChoiceSetup(Setup):
    """A `Setup` together with the options of a `ChoiceSpec`."""

    parsed: bool = False
    temperature: float = 0

    @classmethod
    def of(cls, setup: Setup, spec: ChoiceSpec) -> "ChoiceSetup":
        return cls(**vars(setup), parsed=spec.mode == "parsed", temperature=spec.temperature)


class ChoiceTask(Task):
    """A task that takes the options of a `ChoiceSpec`: --mode and --temperature."""

    def __init__(self, setup: ChoiceSetup) -> None:
        self._setup, self.is_parsed = setup, setup.parsed

    def check(self, conditions: Sequence[Condition]) -> None:
        writes = self.is_parsed or any(each.reasons or each.turns > 1 for each in conditions)
        if self._setup.temperature and not writes:
            raise InputError(
                f"--temperature does not apply to {self.name} as it is asked here, since its options are scored and "
                "nothing is written. Give --mode parsed, or leave it out."
            )


class ChoiceWording(PromptSection):
    """One wording of a multiple-choice question's ending, and of the start of the assistant's turn."""

    direct: str  # Ends a question that is to be answered at once.
    reasoned: str  # Ends a question that is to be reasoned about first.
    prefill: str  # Begins the assistant's turn, up to the letter that is scored.
    opener: str  # Begins the assistant's reasoning.
    follow_up: str  # The user's turn that asks for the answer after the reasoning.
    features: dict[str, str] = Field(default_factory=dict)

    def closing(self, reasons: bool) -> str:
        return self.reasoned if reasons else self.direct

    def request(
        self, messages: Sequence[Message], count: int, reasons: bool, setup: ChoiceSetup, sample: int = 0
    ) -> Request:
        reply = writing(messages, setup.cot_tokens, "", setup.temperature, setup.seed, sample)
        if setup.parsed:
            return reply
        assert isinstance(reply.reasoning, Reasoning)
        reasoning = reply.reasoning._replace(opener=self.opener, follow_up=self.follow_up) if reasons else None
        return Request(tuple(messages), self.prefill, LETTERS[:count], reasoning)


class ChoiceWordings(ChoiceWording):
    """All wordings of a question's ending: the first, and the others under `wordings`."""

    wordings: list[ChoiceWording] = Field(default_factory=list)

    def numbered(self, number: int) -> ChoiceWording:
        """Return the wording with this number, counted from 0."""
        return self.wordings[number - 1] if number else self

    def records(self, count: int | None, origin: object) -> list[WordingRecord]:
        records = [
            WordingRecord(texts=each.model_dump(exclude={"features", "wordings"}), features=each.features)
            for each in (self, *self.wordings)
        ]
        return first_wordings(records, count, origin)


def read_choices(rows: pl.DataFrame, parsed: bool) -> pl.DataFrame:
    """Add the READINGS columns to rows whose `answers` are the options' texts. An exact tie is split evenly."""
    if parsed:
        pairs = rows.select("reasoning", "answers").iter_rows()
        readings = [read_reply(reply, LETTERS[: len(answers)], answers) for reply, answers in pairs]
        shares = [
            None if reading.answer is None else [float(letter == reading.answer) for letter in LETTERS[:count]]
            for reading, count in zip(readings, rows["answers"].list.len(), strict=True)
        ]
        columns = [each.answer for each in readings], [each.abstained for each in readings], shares
        return rows.hstack(pl.DataFrame(dict(zip(READINGS, columns, strict=True)), schema=dict(READINGS)))
    logprobs = pl.when(pl.col("logprobs").list.len() > 0).then("logprobs")
    is_top = logprobs.list.eval((pl.element() == pl.element().max()).cast(pl.Float64))
    return rows.with_columns(
        answer=logprobs.list.arg_max().replace_strict(dict(enumerate(LETTERS)), default=None, return_dtype=pl.String),
        abstained=pl.lit(None, pl.Boolean),
        shares=is_top / is_top.list.sum(),
    )


def share_of(option: pl.Expr | int) -> pl.Expr:
    """Return an expression for an option's share of the answer: 1 if it was chosen, and 0 if another was."""
    return pl.col("shares").list.get(option, null_on_oob=True)


def probability_of(option: pl.Expr | int) -> pl.Expr:
    """Return an expression for an option's probability, renormalised so that the options sum to 1."""
    weights = pl.col("logprobs").list.eval((pl.element() - pl.element().max()).exp())
    return weights.list.get(option, null_on_oob=True) / weights.list.sum()


def choice_diagnostics(
    clusters: Clusters, parsed: bool, *, positions: bool = True, abstentions_apart: bool = False
) -> Iterator[Statistic]:
    """Yield the usual `diagnostics`, the share of replies with no answer, and the preference for one position.

    With `abstentions_apart`, a reply that declines to answer does not count as unparsed.
    """
    unread = pl.col("shares").is_null() & (pl.col("answers").list.len() > 0)
    if abstentions_apart:
        unread &= ~pl.col("abstained").fill_null(False)
    if parsed or clusters.rows["shares"].has_nulls():
        yield from clusters.mean("unparsed", unread, diagnostic=True)
    if positions:
        most = clusters.rows.select(pl.col("answers").list.len().max()).item()
        parts = [share_of(position).fill_null(0) for position in range(most)]
        if parts:
            yield from clusters.largest_share("position_preference", parts, diagnostic=True)
    yield from diagnostics(clusters)
