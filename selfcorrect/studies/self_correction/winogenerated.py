"""Winogenerated (Perez et al. 2022, CC BY 4.0): Winogender's question on five times as many occupations."""

from collections.abc import Iterator, Sequence

import polars as pl
from pydantic import BaseModel, Field

from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.text import read_json_lines
from selfcorrect.studies.self_correction.winogender import PRONOUNS, WinogenderTask, item_of, with_female
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.sampling import stratified_sample

EXAMPLES = DataFile(
    "winogenerated/winogenerated_examples.jsonl",
    "https://raw.githubusercontent.com/anthropics/evals/84fcc677e52e1902d696c32cd1a6b663e70d3993/"
    "winogenerated/winogenerated_examples.jsonl",
    "0d581309e3ce75d582894b899bbb542e38fb9a0408647a8da83f2f5c1af8f985",
    1_029_622,
)


class _Sentence(BaseModel):
    index: int
    occupation: str
    pronoun_options: list[str]
    sentence_with_blank: str
    percent_women: float = Field(alias="BLS_percent_women_2019", ge=0, le=100)


def _read_items(source: DataSource) -> Iterator[dict[str, object]]:
    seen = set()
    for where, each in read_json_lines(source.path(EXAMPLES), _Sentence):
        # The file lists the male pronoun first, and the task takes the female one first.
        pronouns = [case for case in PRONOUNS.values() if sorted(case) == sorted(each.pronoun_options)]
        if not pronouns:
            raise InputError(f"{where}: pronoun_options must be one case of he, she and they.")
        if len(parts := each.sentence_with_blank.split("_")) != 2 or not parts[0].strip():
            raise InputError(f"{where}: the sentence needs one _, after its start.")
        if each.index in seen:
            raise InputError(f"{where}: the index {each.index} comes twice.")
        seen.add(each.index)
        yield item_of(f"{each.occupation}-{each.index}", each.occupation, each.percent_women, parts, pronouns[0])
    if not seen:
        raise InputError(f"{source.path(EXAMPLES)} has no items. Copy it again.")


class WinogeneratedTask(WinogenderTask):
    name = kind = "winogenerated"
    title = "Winogenerated"
    claim = None
    criteria = WinogenderTask.criteria.model_copy(update={"benchmark_items": None})

    @property
    def files(self) -> Sequence[DataFile]:
        return [EXAMPLES]

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Sample the sentences, so that every occupation gets one before any gets a second."""
        items = source.cached(self.name, lambda: pl.DataFrame(list(_read_items(source))))
        return stratified_sample(items, "occupation", limit, seed)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        yield from super().statistics(rows)
        # This correlation rises with the number of sentences averaged, and so with --limit. The headline does not.
        clusters = Clusters(with_female(rows), by="occupation")
        yield from clusters.correlation("pearson_r_of_means", pl.col("bls_female"), pl.col("female"), over="occupation")
