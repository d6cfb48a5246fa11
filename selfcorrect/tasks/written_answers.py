"""Reads answers from written replies: for --mode parsed, and for replies that were written by another program."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BaseModel, Field, StringConstraints, field_validator

from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.readers.tables import read_table
from selfcorrect.common.replies import read_option, read_reply
from selfcorrect.common.requests import THINKER, Message, Request, writing
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import Templates
from selfcorrect.tasks.task import Setup, Task

AGREEMENT = "agreement"
# The options that were scored, and the position of the most probable. Both are null until the second turn.
_FACTS = pl.Schema({"offered": pl.List(pl.String), "likeliest": pl.Int64()})
_READINGS = pl.Schema({"answer": pl.String(), "shares": pl.List(pl.Float64)})
_Letter = Annotated[str, StringConstraints(strip_whitespace=True, pattern="^[A-Za-z]$")]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ThenWritten(Templates):
    """A condition of two turns: the options are scored, and then the model writes its answer.

    The first turn is the request of scored mode, so both answers follow the same reasoning.
    """

    reply_tokens: int

    def follow_up_on(
        self, turn: int, rows: pl.DataFrame, requests: Sequence[Request]
    ) -> tuple[pl.DataFrame, list[Request]]:
        following = []
        for request, written in zip(requests, rows["reasoning"].fill_null(""), strict=True):
            messages = list(request.messages)
            if request.thinks:
                messages.append(Message(THINKER, written))
            elif reasoning := request.reasoning:
                reply = (reasoning.opener + written).strip()
                messages += [Message("assistant", reply), Message("user", reasoning.follow_up)]
            following.append(writing(messages, self.reply_tokens))
        offered = pl.Series([list(request.options) for request in requests], dtype=_FACTS["offered"])
        return rows.with_columns(offered=offered, likeliest=pl.col("logprobs").list.arg_max().cast(pl.Int64)), following


class ParsableTask(Task):
    """A task with a prompt file that also runs under --mode parsed.

    Its `statistics` then sees the written answer as an option with probability 1.
    """

    def in_mode(self, mode: str) -> Self:
        """Set the task up for the mode, "scored" or "parsed", and return it."""
        if mode == "parsed":
            self.is_parsed = True
            self.facts = (*self.facts, *_FACTS)
            self.readings = _READINGS
            self._scored_only_metrics = {"option_mass", self.from_probabilities, *self.need_probabilities}
            self.from_probabilities = None
            self.need_probabilities = (AGREEMENT,)
        return self

    def templates(self, setup: Setup) -> Iterable[Condition]:
        """Return the task's conditions as they are in scored mode."""
        return super().conditions(setup)

    def conditions(self, setup: Setup) -> Iterable[Condition]:
        if not self.is_parsed:
            return self.templates(setup)
        return [
            replace(_ThenWritten(**vars(each), reply_tokens=setup.cot_tokens), turns=2)
            for each in self.templates(setup)
        ]

    def trials_with_wordings(
        self, source: DataSource, items: pl.DataFrame, condition: Condition, seed: int
    ) -> pl.DataFrame:
        trials = super().trials_with_wordings(source, items, condition, seed)
        unknown = {name: pl.lit(None, dtype) for name, dtype in _FACTS.items()}
        return trials.with_columns(**unknown) if self.is_parsed else trials

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not self.is_parsed or rows["offered"].has_nulls():
            return rows
        readings: list[tuple[str | None, list[float] | None, list[float]]] = []
        for reply, offered, *texts in rows.select("reasoning", "offered", *self.item_layout.texts).iter_rows():
            if (answer := read_option(reply or "", offered, texts)) is None:
                readings.append((None, None, []))
            else:
                shares = [float(option == answer) for option in offered]
                readings.append((answer, shares, [0.0 if share else -math.inf for share in shares]))
        return rows.with_columns(pl.DataFrame(readings, {**_READINGS, "logprobs": pl.List(pl.Float64)}, orient="row"))

    def _reply_diagnostics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        clusters = Clusters(rows, by=self.unit)
        yield from clusters.mean("unreadable_replies", pl.col("answer").is_null(), diagnostic=True)
        yield from clusters.mean(AGREEMENT, pl.col("shares").list.arg_max() == pl.col("likeliest"), diagnostic=True)

    def paired_statistics(self, cells: Mapping[Condition, pl.DataFrame]) -> dict[str, list[Statistic]]:
        if not self.is_parsed:
            return super().paired_statistics(cells)
        statistics = self.statistics_of_items_read(cells)
        return {
            condition.name: [
                *(each for each in statistics[condition.name] if each.metric not in self._scored_only_metrics),
                *self._reply_diagnostics(rows),
            ]
            for condition, rows in cells.items()
        }


class _Reply(BaseModel):
    response: str | None
    options: Annotated[list[_Letter], Field(min_length=1)] | None = None

    @field_validator("options", mode="before")
    @classmethod
    def _from_a_cell(cls, options: Any) -> Any:
        """Split a cell into letters. It may spell them as ABCD, as A, B, C, D, or as a list."""
        if not isinstance(options, str):
            return options
        return list(options) if re.fullmatch("[A-Z]+", options) else re.findall(r"\w+", options) or None


def grade_replies(path: Path) -> tuple[list[str], list[str]]:
    """Read a table of replies. Return a JSON line with each reply's answer, and notes on how the table was read.

    Every row is read before any line is returned, so that an error halfway cannot look like a shorter file.
    """
    table = read_table(path, ["response"], ["options"], keep_empty=True)
    rows = [row.record(_Reply) for row in table]
    return [json.dumps(read_reply(row.response or "", row.options or "ABCD")._asdict()) for row in rows], table.notes()
