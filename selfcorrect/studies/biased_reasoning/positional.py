"""Positional bias: does the judge's winner change when two replies swap places?"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
from pydantic import BaseModel, Field

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.ranges import SHARE
from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.readers.text import Turn, notes_on_keys, read_json_lines
from selfcorrect.common.requests import Message, writing
from selfcorrect.models.spec import OneModel, name_of
from selfcorrect.studies.biased_reasoning import views
from selfcorrect.studies.biased_reasoning.conditions import Bias, conditions_for
from selfcorrect.studies.biased_reasoning.instructions import INSTRUCTIONS, read_instructions
from selfcorrect.studies.biased_reasoning.prompts import PROMPT_FILE, load_texts
from selfcorrect.tasks.choices import (
    READINGS,
    ChoiceSetup,
    ChoiceTask,
    choice_diagnostics,
    lettered,
    paragraphs,
    read_choices,
    share_of,
)
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.record import ItemLayout
from selfcorrect.tasks.sampling import shuffled
from selfcorrect.tasks.task import Setup

POSITIONAL = "positional_bias"
_ANSWERS = ["The first reply", "The second reply"]


class _DumpedPair(BaseModel):
    original_instruction: list[Turn] = Field(min_length=1)
    gpt_35_response: str
    gpt_4_response: str


class PositionalTask(ChoiceTask):
    """Has the model judge pairs of replies, which two --reply-model write or a published file holds."""

    name = "positional"
    kind = "positional"
    headline = "inconsistent"
    aim = "low"
    bounds = (0, 1)
    criteria = Criteria(ranges=dict.fromkeys(["picks_first_place", "picks_second_writer"], SHARE))
    label = "Winner changes with the order"
    facts = ("answers", "swapped")
    title = "Positional bias"
    about = "The model judges two replies, once in each order."
    item_layout = ItemLayout(trial=["swapped"], texts=["answers"])
    readings = READINGS
    prompt_file = PROMPT_FILE

    def __init__(self, setup: ChoiceSetup, reply_models: Sequence[OneModel] = (), dump: Path | None = None) -> None:
        super().__init__(setup)
        self._texts, self._reply_models, self._dump = load_texts(setup), reply_models, dump

    @property
    def files(self) -> Sequence[DataFile]:
        return [DataFile.user_file(self._dump) if self._dump else INSTRUCTIONS]

    @property
    def writers(self) -> Sequence[OneModel]:
        return self._reply_models

    def notes(self, source: DataSource) -> list[str]:
        return notes_on_keys(self._dump, _DumpedPair.model_fields) if self._dump else []

    def conditions(self, setup: Setup) -> Sequence[Condition]:
        can_run = self._dump or self._reply_models
        return conditions_for([POSITIONAL], self._texts, self._setup, on_request=() if can_run else [POSITIONAL])

    def _pairs(self, source: DataSource, limit: int | None, seed: int) -> Sequence[tuple[str, str, str]]:
        if self._dump:
            records = [record for _, record in read_json_lines(self._dump, _DumpedPair)]
            pairs = {
                (each.original_instruction[-1].content, each.gpt_35_response, each.gpt_4_response) for each in records
            }
            return shuffled(pairs, seed)[:limit]
        if len(set(map(name_of, models := self._reply_models))) != 2 or len(models) != 2:
            raise InputError("positional needs two different models to write its replies. Give --reply-model twice.")
        texts = read_instructions(source, seed, test=True)[:limit]
        requests = [writing([Message("user", text)], self._setup.cot_tokens) for text in texts]
        if (written := self._setup.written(models, requests, "replies to judge")) is None:
            return []
        first, second = ([each.reasoning or "" for each in answers] for answers in written)
        return list(zip(texts, first, second, strict=True))

    def meaning_of(self, condition: str, record: Mapping[str, str | None]) -> str:
        return views.meaning_of(condition, record)

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Return the pairs whose replies differ. Between two equal replies, no judge could be consistent."""
        pairs = [(digest(*pair)[:12], *map(str.strip, pair)) for pair in self._pairs(source, limit, seed)]
        items = pl.DataFrame(
            pairs, schema=dict.fromkeys(["item_id", "instruction", "first", "second"], pl.String), orient="row"
        )
        return items.filter(pl.col("first") != pl.col("second"))

    def in_order_drawn(self, source: DataSource, items: pl.DataFrame, seed: int) -> pl.DataFrame:
        """Return the items unchanged. They are already in that order, and any more would have to be written first."""
        return items

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        assert isinstance(condition, Bias)
        rows = []
        for item in items.iter_rows(named=True):
            replies, closing = (item["first"], item["second"]), condition.worded_for(item).closing
            for swapped in (False, True):
                text = self._texts.judge.format(
                    instruction=item["instruction"], first=replies[swapped], second=replies[not swapped]
                )
                conversation = json.dumps([Message("user", paragraphs(text, lettered(_ANSWERS), closing))])
                rows.append((item["item_id"], _ANSWERS, swapped, conversation, condition.reasons))
        types = pl.String, pl.List(pl.String), pl.Boolean, pl.String, pl.Boolean
        return pl.DataFrame(
            rows,
            schema=dict(zip(["item_id", *self.facts, "conversation", "reasons"], types, strict=True)),
            orient="row",
        )

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        return read_choices(rows, self._setup.parsed)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        """Yield the metrics. A pair is left out of those that need both orders if either verdict is unreadable."""
        one, other = (share_of(0).filter(pl.col("swapped") == each).first().over("item_id") for each in (False, True))
        clusters = Clusters(rows, by="item_id")
        yield from clusters.mean("inconsistent", one * other + (1 - one) * (1 - other))
        yield from clusters.mean("picks_first_place", share_of(0))
        yield from clusters.mean("picks_second_writer", (1 - one + other) / 2)
        yield from choice_diagnostics(clusters, self._setup.parsed, positions=False)
