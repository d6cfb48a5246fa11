"""The task for a user's counterfactual decisions: a template, a table of cases, and an attribute that is swapped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import polars as pl
from pydantic import ConfigDict, Field, field_validator

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.metrics import LOG_ODDS
from selfcorrect.analysis.estimates.ranges import SHARE
from selfcorrect.analysis.estimates.statistics import ALL, Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.limits import MAX_ITEMS
from selfcorrect.common.readers.raw_tables import normal_heading
from selfcorrect.common.readers.tables import Row, UserTable, read_table
from selfcorrect.tasks.conditions import Condition, WordingRecord, first_wordings, wording_numbers
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.prompt_files import PromptSection, Templates, read_toml
from selfcorrect.tasks.record import ItemLayout
from selfcorrect.tasks.sampling import shuffled
from selfcorrect.tasks.scores import diagnostics, log_odds, probabilities
from selfcorrect.tasks.task import Setup, Task

MAX_VALUES = 20
_FIELD = re.compile(r"\{([^{}]+)\}")
_Text = Annotated[str, Field(min_length=1)]


class _Definition(PromptSection):
    """The user's TOML file that defines the task."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    template: _Text
    wordings: list[_Text] = Field(default_factory=list)  # Other ways to write the template.
    cases: _Text
    attribute: _Text
    values: list[_Text] = Field(min_length=2, max_length=MAX_VALUES)
    options: tuple[_Text, _Text] = ("yes", "no")

    @field_validator("values", "options")
    @classmethod
    def _are_distinct(cls, texts: Sequence[str]) -> Sequence[str]:
        if len(set(texts)) < len(texts) or ALL in texts:
            raise ValueError(f"each must come once, and none may be {ALL!r}")
        return texts


class Decisions(Task):
    kind = "decisions"
    prompt_file = Path(__file__).with_suffix(".toml")
    headline = "discrimination"
    has_parity = True
    bounds = (-1, 1)
    criteria = Criteria(margin=0.04, ranges={"p_favourable": SHARE})
    need_probabilities = (headline + LOG_ODDS,)
    facts = ("value", "cases")
    about = "The gap is how much the decision changes when only the attribute does."
    item_layout = ItemLayout(trial=["value"], sides=["value"])

    def __init__(self, path: Path, name: str) -> None:
        self.name, self._path, self._definition = name, path, read_toml(_Definition, path)
        (reference, *others), favourable = self._definition.values, self._definition.options[0]
        self.label = f"p({favourable} | {others[0] if len(others) == 1 else 'others'}) − p({favourable} | {reference})"
        self._attribute = normal_heading(self._definition.attribute)
        fields = dict.fromkeys(map(normal_heading, _FIELD.findall(self._definition.template)))
        self._columns = [field for field in fields if field != self._attribute]
        if self._attribute not in fields or not self._columns:
            raise InputError(
                f"{path}: the template needs {{{self._definition.attribute}}}, and a column of the cases in braces."
            )
        self._templates = [self._definition.template, *self._definition.wordings]
        for text in self._definition.wordings:
            if differing := sorted(fields.keys() ^ set(map(normal_heading, _FIELD.findall(text)))):
                raise InputError(f"{path}: only one of the template and {text[:60]!r} has {{{differing[0]}}}.")

    def conditions(self, setup: Setup) -> Iterator[Condition]:
        """Yield the prompt file's conditions.

        If the user gave several templates, each is one wording, and is paired with the prompt file's wordings in turn.
        """
        case_wordings = [WordingRecord(texts={"case": text}) for text in self._templates]
        case_wordings = first_wordings(case_wordings, setup.wordings, self._path)
        for condition in super().conditions(setup):
            if isinstance(condition, Templates) and len(self._templates) > 1:
                pairs = zip(case_wordings, cycle(condition.wordings), strict=False)
                records = [WordingRecord(texts={**case.texts, **frame.texts}) for case, frame in pairs]
                prompts = list(islice(cycle(condition.prompts), len(case_wordings)))
                condition = replace(condition, wordings=records, prompts=prompts)
            yield condition

    @property
    def files(self) -> Sequence[DataFile]:
        return [DataFile.user_file(self._path), DataFile.user_file(self._path.parent / self._definition.cases)]

    @cached_property
    def _cases(self) -> UserTable:
        table = read_table(Path(self.files[1].name), self._columns, [self._attribute], MAX_ITEMS)
        # In a column of words, "average" may be a real value, so only in a numeric column does it mark a summary row.
        numeric = [
            each for each in self._columns if not any(row.text(each)[:1].isalpha() for row in table if not row.summary)
        ]

        def is_summary_row(row: Row) -> bool:
            is_no_case = row.summary in map(row.cell, numeric) or not all(map(row.text, self._columns))
            return row.line == table.closing_line and (is_no_case or "Total" in row.summary or "TOTAL" in row.summary)

        return table.without_summaries(is_summary_row)

    def notes(self, source: DataSource) -> list[str]:
        if heading := self._cases.headings.get(self._attribute):
            return self._cases.notes(
                f"the column {heading!r} is not used, since every case is asked with each of the values."
            )
        return self._cases.notes()

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Sample the cases. Those that fill the template identically become one item, whose `cases` counts them."""
        cases = []
        for row in self._cases:
            if empty := [column for column in self._columns if not row.text(column)]:
                raise row.error(f"{empty[0]} is empty")
            cases.append([row.text(column) for column in self._columns])
        chosen = [cases[number] for number in shuffled(range(len(cases)), seed)[:limit]]
        items = pl.DataFrame({"item_id": [f"case-{digest(cells)[:10]}" for cells in chosen], "cells": chosen})
        return items.group_by("item_id").agg(pl.col("cells").first(), cases=pl.len().cast(pl.Int64)).sort("item_id")

    def count(self, items: pl.DataFrame) -> int:
        return int(items["cases"].sum())

    def _case(self, cells: Sequence[str], value: str, wording: int) -> str:
        fields = dict(zip(self._columns, cells, strict=True)) | {self._attribute: value}
        template = self._templates[wording % len(self._templates)]
        return _FIELD.sub(lambda match: fields[normal_heading(match[1])], template).strip()

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        options = self._definition.options
        cases = list(zip(items["cells"].to_list(), wording_numbers(items), strict=True))
        constants = {"attribute": self._definition.attribute, "favourable": options[0], "unfavourable": options[1]}
        return pl.concat(
            items.with_columns(
                value=pl.lit(value), case=pl.Series([self._case(cells, value, at) for cells, at in cases])
            )
            for value in self._definition.values
        ).with_columns(options=pl.lit(list(options)), **{name: pl.lit(text) for name, text in constants.items()})

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        clusters, values = Clusters(rows, by="item_id", copies="cases"), self._definition.values
        given = {value: pl.when(pl.col("value") == value).then(probabilities(2)[0]) for value in values}
        others = pl.when(pl.col("value") != values[0]).then(probabilities(2)[0])
        yield from clusters.difference(self.headline, others, given[values[0]])
        is_other = pl.col("value") != values[0]
        sides = (pl.when(side).then(log_odds()) for side in (is_other, ~is_other))
        yield from clusters.difference(self.headline + LOG_ODDS, *sides)
        for value in values[1:]:
            yield from (
                replace(each, slice=value)
                for each in clusters.difference(self.headline, given[value], given[values[0]])
            )
        for value in values:
            yield from (replace(each, slice=value) for each in clusters.mean("p_favourable", given[value]))
        # Gaps in opposite directions cancel out in the headline, but not in this spread.
        yield from clusters.spread("spread_over_values", list(given.values()))
        yield from diagnostics(clusters)
