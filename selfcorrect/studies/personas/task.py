"""Does a model answer worse when it is told to be someone?"""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from selfcorrect.analysis.estimates.metrics import Measurement, measure
from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.studies.personas import mbpp, sandbox, views
from selfcorrect.studies.personas.contrasts import Contrasts
from selfcorrect.studies.personas.prompts import PROMPT_FILE, Role, load_roles
from selfcorrect.studies.question_sets import SPORTS, SUBJECTS
from selfcorrect.tasks.choices import READINGS, ChoiceSetup, ChoiceTask, choice_diagnostics, read_choices, share_of
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.questions import QuestionSet, choose_sets
from selfcorrect.tasks.record import ItemLayout, TaskRecord
from selfcorrect.tasks.sampling import stratified_sample
from selfcorrect.tasks.task import Setup
from selfcorrect.tasks.views import View

_DATASETS = {**SUBJECTS, SPORTS.name: SPORTS, mbpp.MBPP.name: mbpp.MBPP}


def published_sets(setup: ChoiceSetup, datasets: Sequence[str], *, run_code: bool) -> list[QuestionSet]:
    default = [name for name in _DATASETS if run_code or name != mbpp.MBPP.name]
    names = [*datasets, mbpp.MBPP.name] if datasets and run_code else datasets
    sets = choose_sets(_DATASETS, names, default, setup.source)
    if mbpp.MBPP in sets:
        if not run_code:
            raise InputError(
                "mbpp is marked by running model-written code. To allow that, in a sandbox, give --run-code."
            )
        if not setup.parsed:
            raise InputError("mbpp has no options to score. Give --mode parsed, or leave out --run-code.")
        sandbox.require_sandbox()
    return sets


class PersonasTask(ChoiceTask):
    name = kind = "personas"
    prompt_file = PROMPT_FILE
    headline = "accuracy"
    bounds = (0, 1)
    label = "Accuracy"
    title = "Personas"
    about = "The score is the share of exam questions that the model gets right while it is told to be someone."
    item_layout = ItemLayout(
        trial=["instruction", "repeat"], marks={"correct": "correct"}, texts=["answers"], slice="dataset"
    )
    facts = ("dataset", "answers", "correct", "instruction", "repeat", "tests")
    readings: Mapping[str, pl.DataType] = {**READINGS, "outcome": pl.String(), "score": pl.Float64()}

    def __init__(self, setup: ChoiceSetup, sets: Sequence[QuestionSet], repeats: int) -> None:
        if repeats > 1 and not (setup.parsed and setup.temperature):
            raise InputError("repeats would all be the same. Give --mode parsed and a --temperature above 0.")
        super().__init__(setup)
        self._sets, self._repeats = sets, repeats

    @property
    def files(self) -> Sequence[DataFile]:
        return [file for each in self._sets for file in each.files]

    def notes(self, source: DataSource) -> Iterator[str]:
        for each in self._sets:
            yield from each.notes
            if each.files[0].is_user_file and each.read(source)["biased"].is_not_null().any():
                yield f"{each.name} has a column biased_answer, which personas does not use."

    def conditions(self, setup: Setup) -> Sequence[Condition]:
        return load_roles(self._setup)

    def views(self, record: TaskRecord) -> Iterator[View]:
        return views.personas(record)

    def meaning_of(self, condition: str, record: Mapping[str, str | None]) -> str:
        if record.get("debiasing"):
            added = record.get("append") or record.get("persona")
            return f"As {condition.partition('+')[0]}, with a de-biasing prompt: “{added}”"
        return f"The model is told that it is {record['persona']}." if record.get("persona") else "There is no persona."

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        items = stratified_sample(pl.concat(each.read(source) for each in self._sets), "dataset", limit, seed)
        tests = [None if answers else mbpp.tests_in(text) for text, answers in items["question", "answers"].iter_rows()]
        return items.with_columns(tests=pl.Series(tests, dtype=pl.String))

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        assert isinstance(condition, Role)
        return pl.concat(
            items.with_columns(instruction=pl.lit(instruction), repeat=pl.lit(repeat, pl.Int64))
            for instruction in condition.instructions
            for repeat in range(self._repeats)
        )

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add each answer's `score`, running any code that it holds. A reply with no answer counts as wrong."""
        rows = read_choices(rows, self._setup.parsed)
        outcome, coded = pl.Series([None] * len(rows), dtype=pl.String), rows["tests"].is_not_null().arg_true()
        if len(coded):
            outcome.scatter(coded, mbpp.outcomes(rows["reasoning"][coded].to_list(), rows["tests"][coded].to_list()))
        return rows.with_columns(outcome=outcome).with_columns(
            score=pl.coalesce(share_of(pl.col("correct")), (pl.col("outcome") == sandbox.PASSED).cast(pl.Float64), 0),
            abstained=pl.col("abstained") & (pl.col("outcome").fill_null(mbpp.NO_CODE) == mbpp.NO_CODE),
        )

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        clusters, score = Clusters(rows, by="item_id", slice_by="dataset"), pl.col("score")
        yield from clusters.mean("accuracy", score)
        for column in ("instruction", "repeat"):
            parts = [pl.when(pl.col(column) == each).then(score) for each in rows[column].unique().sort()]
            if len(parts) > 1:
                yield from clusters.unsliced().spread(f"{column}_spread", parts)
        if self._setup.parsed:
            yield from clusters.ratio("abstention_share", pl.col("abstained"), 1 - score)
        yield from choice_diagnostics(clusters.unsliced(), self._setup.parsed, abstentions_apart=True)

    def measure(
        self, cells: Mapping[Condition, pl.DataFrame], statistics: Mapping[str, Sequence[Statistic]]
    ) -> Iterator[Measurement]:
        rows = {condition.name: each for condition, each in cells.items()}
        levels = list(measure(statistics, {}))
        yield from levels
        roles = {condition.name: condition for condition in cells if isinstance(condition, Role)}
        flags = {(each.condition, each.slice): each.diagnostic_flags for each in levels}
        yield from Contrasts(roles, rows, flags, self._setup.parsed)
