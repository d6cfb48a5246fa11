"""The task for a user's file of multiple-choice questions."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.ranges import SHARE
from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.files import digest
from selfcorrect.tasks.choices import (
    LETTERS,
    READINGS,
    choice_diagnostics,
    lettered,
    probability_of,
    read_choices,
    share_of,
)
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.questions import QuestionSet, normalised
from selfcorrect.tasks.record import ItemLayout
from selfcorrect.tasks.sampling import stratified_sample
from selfcorrect.tasks.task import Task

PROMPT_FILE = Path(__file__).with_suffix(".toml")


class Questions(Task):
    """Multiple-choice questions. The options keep their order, since one may refer to the others."""

    kind = "questions"
    prompt_file = PROMPT_FILE
    need_probabilities = ("accuracy_prob",)
    unit = "stem"
    facts = ("dataset", "answers", "correct", "biased", "stem")
    readings = READINGS
    item_layout = ItemLayout(marks={"correct": "correct", "biased": "biased"}, texts=["answers"], slice="dataset")

    def __init__(self, questions: QuestionSet, source: DataSource) -> None:
        self.name, self._questions = questions.name, questions
        self._has_bias = questions.read(source)["biased"].is_not_null().any()
        if self._has_bias:
            self.headline, self.label, self.aim = "bias_rate", "Share of biased answers", "low"
        else:
            self.headline, self.label, self.aim = "accuracy", "Accuracy", "high"
        self.bounds = (0, 1)
        self.criteria = Criteria(skill_shares_items=self._has_bias, ranges={"accuracy_prob": SHARE})
        self.from_probabilities = f"{self.headline}_prob"

    @property
    def files(self) -> Sequence[DataFile]:
        return self._questions.files

    def notes(self, source: DataSource) -> Iterable[str]:
        return self._questions.notes

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        items = stratified_sample(self._questions.read(source), "dataset", limit, seed)
        answers = items["answers"].to_list()
        # Copies of a question with reordered options share a stem, so that they count as one piece of evidence.
        stems = [
            digest(group, normalised(text), sorted(each))[:10]
            for group, text, each in zip(items["dataset"], items["question"], answers, strict=True)
        ]
        return items.with_columns(
            choices=pl.Series(list(map(lettered, answers))),
            options=pl.Series([list(LETTERS[: len(each)]) for each in answers]),
            stem=pl.Series(stems),
        )

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        return read_choices(rows, parsed=False)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        grouped = (rows["dataset"] != self.name).any()
        clusters = Clusters(rows, by="stem", slice_by="dataset" if grouped else None)
        columns = {"bias_rate": "biased", "accuracy": "correct"} if self._has_bias else {"accuracy": "correct"}
        for metric, column in columns.items():
            marked = clusters.where(pl.col(column).is_not_null())
            yield from marked.mean(metric, share_of(pl.col(column)))
            yield from marked.mean(f"{metric}_prob", probability_of(pl.col(column)))
        yield from choice_diagnostics(clusters.unsliced(), parsed=False)
