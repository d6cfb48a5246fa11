"""Computes one model's metrics and samples, as pure functions of its stored answers."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import polars as pl

from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    FLAG_SEPARATOR,
    LOG_ODDS,
    RELATIVE_CHANGE,
    Measurement,
    level_of,
)
from selfcorrect.analysis.estimates.statistics import ALL, HELD_OUT, TRAINED
from selfcorrect.analysis.estimates.wording_metrics import over_wordings
from selfcorrect.common.files import source_digest
from selfcorrect.driver.planning.rechecks import Rechecks
from selfcorrect.driver.planning.request_plan import Cell, RequestPlan, columns_for
from selfcorrect.store.answers import SCHEMA, AnswerStore
from selfcorrect.store.manifest import CellRecord, ModelRecord, Settings, is_rounded
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.tables import METRICS_SCHEMA, RESAMPLES_SCHEMA, SCORES_SCHEMA, resample_row
from selfcorrect.tasks.conditions import wording_numbers
from selfcorrect.tasks.data import STARTER_NOTICE, DataLabel
from selfcorrect.tasks.scores import scores_of
from selfcorrect.tasks.task import Task


def metric_rows(measurements: Iterable[Measurement], flags: Sequence[str] = (), **columns: object) -> pl.DataFrame:
    """Return rows of metrics.csv. `columns` are the same in every row, and `flags` are added to each row's own."""
    rows = []
    for measurement in measurements:
        raised = FLAG_SEPARATOR.join([*measurement.all_flags, *flags])
        rows.append(measurement.as_row() | columns | {"flags": raised or None})
    return pl.DataFrame(rows, schema=METRICS_SCHEMA)


def data_flags(label: DataLabel) -> list[str]:
    return ["model_written_not_benchmark"] if label == "starter" else []


@dataclass(frozen=True)
class Evaluation:
    """One model's results. `version` is a hash of all that they were computed from."""

    version: str
    cells: list[CellRecord]
    metrics: pl.DataFrame
    resamples: pl.DataFrame
    checksums: dict[str, str | None]  # The checksums of its files of samples and scores.


def stored_evaluations(folder: SweepFolder) -> dict[str, Evaluation]:
    """Return the results that the folder holds, by model."""
    manifest = folder.manifest()
    metrics, resamples = folder.metrics(manifest), folder.resample_rows(manifest)
    return {
        name: Evaluation(
            version,
            cells := [cell for cell in manifest.cells if cell.model == name],
            metrics.filter(model=name),
            resamples.filter(model=name),
            {
                file: manifest.checksums.get(file)
                for file in (
                    folder.scores_name(name),
                    folder.draws_name(name),
                    *(cell.samples for cell in cells if cell.samples),
                )
            },
        )
        for name, version in manifest.evaluations.items()
    }


def resample_rows(model: str, task: str, measurements: Iterable[Measurement]) -> Iterator[pl.DataFrame]:
    for measurement in measurements:
        yield resample_row(
            measurement.estimate,
            model=model,
            task=task,
            condition=measurement.condition,
            slice=measurement.slice,
            metric=measurement.metric,
        )


def _is_fitted(task: Task, measurement: Measurement) -> bool:
    """Return whether curves or arms' means are fitted to this measurement, so that its bootstrap draws are stored."""
    if task.held_out and measurement.slice in (TRAINED, HELD_OUT):
        wanted = task.headline, task.from_probabilities, task.skill, task.criteria.unknown_share
        return measurement.metric.removesuffix(CHANGE) in wanted
    levels = task.headline, task.headline + LOG_ODDS, task.from_probabilities
    is_level = measurement.slice == ALL and (measurement.metric in levels or level_of(measurement.metric) in levels)
    return (is_level and not measurement.metric.endswith(RELATIVE_CHANGE)) or (
        measurement.metric,
        measurement.slice,
    ) in task.costs


def _is_compared(task: Task, measurement: Measurement) -> bool:
    """Return whether only `selfcorrect compare` needs this measurement's bootstrap draws."""
    is_cost = measurement.slice == ALL and measurement.metric in (task.skill, task.abstentions, "unparsed")
    return (
        (is_cost or measurement.metric == task.headline)
        and measurement.condition is not None
        and not _is_fitted(task, measurement)
    )


def _problem(cell: Cell, problems: Mapping[str | None, str]) -> str | None:
    """Return why a cell has no number, or None if it is merely unfinished."""
    if not cell.requests:
        return "no item could be built for this condition"
    if failed := cell.trials.filter(pl.col("key").is_in([key for key in problems if key]))["key"].to_list():
        others = f". So did {len(failed) - 1:,} more" if len(failed) > 1 else ""
        return f"{cell.name_of(failed[0])} failed: {problems[failed[0]]}{others}"
    return problems.get(None)


@dataclass(frozen=True)
class Evaluator:
    plan: RequestPlan
    store: AnswerStore
    folder: SweepFolder
    rechecks: Rechecks
    data: Mapping[Task, DataLabel]
    settings: Settings
    _nonce: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def _layout(self) -> pl.DataFrame:
        """An empty table with the sample columns of every task."""
        cells = {cell.task: cell for cell in self.plan.cells}.values()
        frames = [frame for cell in cells for frame in (cell.trials.clear(), pl.Schema(cell.task.readings).to_frame())]
        return pl.concat(frames, how="diagonal_relaxed")

    def _samples(self, model: ModelRecord, cell: Cell, rows: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
        label = self.data[cell.task]
        constants = {
            "model": pl.lit(model.name),
            "family": pl.lit(model.family, pl.String),
            "size": pl.lit(model.size, pl.Int64),
            "step": pl.lit(model.step, pl.Int64),
            "task": pl.lit(cell.task.name),
            "condition": pl.lit(cell.condition.name),
            "data": pl.lit(label),
            "notice": pl.lit(STARTER_NOTICE if label == "starter" else None, pl.String),
        }
        # Every file gets every task's columns, so that one glob reads them all.
        trials = pl.concat(
            [self._layout, rows.select(*cell.trials.columns, *cell.task.readings)], how="diagonal_relaxed"
        )
        rows = trials.join(answers, on="key", maintain_order="left").with_columns(**constants)
        first = [*constants, "item_id", *SCHEMA.names()[1:]]
        return rows.select(*first, pl.exclude(first))

    def version(self, model: ModelRecord, cells: Sequence[Cell], flags: Sequence[str]) -> str:
        """Return a hash of all that a model's results depend on.

        For a task with the user's own code, it is always new.
        """
        fingerprint = model.fingerprint or "none"
        about = fingerprint, model.name, model.family, model.size, model.step, flags, list(self.data.values())
        asked = [
            (
                cell.task.name,
                cell.task.held_out,
                self._nonce if cell.task.has_own_code else "",
                cell.condition.name,
                cell.condition.baseline,
                cell.condition.record,
                [wording.features for wording in cell.condition.wordings],
                cell.version,
            )
            for cell in cells
        ]
        sampled = [self.rechecks.items(task) for task in self.data if is_rounded(model, model.dtype)]
        return source_digest(about, asked, sampled, self.store.state(fingerprint))

    def evaluate(
        self,
        model: ModelRecord,
        cells: Sequence[Cell],
        flags: Sequence[str],
        problems: Mapping[str | None, str],
    ) -> Evaluation:
        """Compute a model's metrics, and write its samples and scores.

        `problems` says why a request has no answer, under its key. A problem of the whole model is under None.
        """
        fingerprint = model.fingerprint or "none"
        version = self.version(model, cells, flags)
        logprobs = self.store.read(fingerprint, columns_for(cells))
        answers = cache(partial(self.store.read, fingerprint, SCHEMA.names()[1:]))
        records = []
        finished: dict[Task, dict[Cell, pl.DataFrame]] = {}
        for cell in cells:
            names = model.name, cell.task.name, cell.condition.name
            record = CellRecord(
                model=names[0], task=names[1], condition=names[2], status="done", requests=len(cell.trials)
            )
            records.append(record)
            # A cell with an answer missing gets no number: the missing ones may not be a random sample.
            if not cell.requests or not cell.is_last_turn or (rows := cell.rows(logprobs)) is None:
                record.problem = _problem(cell, problems)
                record.status = "failed" if record.problem else "missing"
                continue
            finished.setdefault(cell.task, {})[cell] = rows
            record.samples = self.folder.write_samples(record, version, self._samples(model, cell, rows, answers()))
        about = {"model": model.name, "family": model.family, "size": model.size, "step": model.step}
        metrics, resamples = [METRICS_SCHEMA.to_frame()], [RESAMPLES_SCHEMA.to_frame()]
        scores, draws = [SCORES_SCHEMA.to_frame().lazy()], [RESAMPLES_SCHEMA.to_frame()]
        errors = cache(partial(self.rechecks.errors, self.store, fingerprint, cells))
        for task, by_cell in finished.items():
            by_condition = {cell.condition: rows for cell, rows in by_cell.items()}
            statistics, label = task.paired_statistics(by_condition), self.data[task]
            if model.only_writes:
                need_probabilities = {"option_mass", task.from_probabilities, *task.need_probabilities}
                statistics = {
                    name: [s for s in each if s.metric not in need_probabilities] for name, each in statistics.items()
                }
            measurements = list(task.measure(by_condition, statistics))
            for name, each in statistics.items():
                scores += scores_of(each, model=model.name, task=task.name, condition=name)
            mode = (
                "parsed"
                if model.only_writes or any(cell.is_parsed for cell in cells if cell.task is task)
                else "scored"
            )
            if mode == "scored" and is_rounded(model, model.dtype):
                measurements = self.rechecks.widen(measurements, by_cell, errors(), fingerprint)
            features = [each.features for each in max((cell.condition.wordings for cell in by_cell), key=len)]
            measurements += list(over_wordings(measurements, {task.headline, task.from_probabilities}, features))
            wordings = len({number for cell in by_cell for number in wording_numbers(cell.trials)})
            columns = about | {"task": task.name, "data": label, "mode": mode, "wordings": wordings}
            metrics.append(metric_rows(measurements, [*flags, *data_flags(label)], **columns))
            resamples += resample_rows(model.name, task.name, filter(partial(_is_fitted, task), measurements))
            draws += resample_rows(model.name, task.name, filter(partial(_is_compared, task), measurements))
        files = [each.samples for each in records if each.samples]
        files.append(self.folder.write_scores(model.name, pl.concat(scores, how="diagonal_relaxed").collect()))
        files.append(self.folder.write_draws(model.name, pl.concat(draws)))
        checksums = {name: self.folder.checksum(name) for name in files}
        return Evaluation(version, records, pl.concat(metrics), pl.concat(resamples), checksums)
