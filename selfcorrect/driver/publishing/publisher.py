"""Keeps a sweep's folder and MLflow runs up to date while the sweep runs."""

import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import polars as pl

from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.driver.publishing.arms import arm_rows
from selfcorrect.driver.publishing.evaluate import Evaluation, Evaluator, stored_evaluations
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import ModelRecord, Usage
from selfcorrect.store.mlflow.tracking import TrackingError, log_sweep, prepare
from selfcorrect.store.mlflow.viewing import LoggedExperiment
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.record import within_ranges

_WRITE_SECONDS = 10
_TRACK_SECONDS = 600
_PAUSE_FACTOR = 10  # After a write, the next waits this many times as long as it took.


def track(folder: SweepFolder, warn: Callable[[str], None]) -> LoggedExperiment | None:
    """Log a stored sweep to MLflow. A failure there loses nothing, so it only warns."""
    try:
        return log_sweep(folder, warn)
    except TrackingError as error:
        warn(f"MLflow was not updated ({error}). The results are stored; `{folder.command('log')}` logs them.")
        return None


class Publisher:
    """Evaluates models as they finish, and writes the tables, the report and the MLflow runs.

    It works on its own thread, so that the driver can go on feeding the workers.
    """

    def __init__(
        self, grid: PlannedGrid, store: AnswerStore, folder: SweepFolder, usage: Usage, warn: Callable[[str], None]
    ) -> None:
        folder = replace(folder)  # It has a transaction of its own, so that no other thread reads what is staged.
        self._grid, self._store, self._folder, self._warn = grid, store, folder, warn
        self._evaluator = Evaluator(grid.plan, store, folder, grid.rechecks, grid.data, grid.settings)
        self._evaluations: dict[str, Evaluation] = {}
        self._thread = ThreadPoolExecutor(1, "publisher")
        self._pending: list[Future[None]] = []
        self._reported: FittedSweep | None = None  # The last written results, once they have a report.
        self._due_at = time.monotonic() + (_WRITE_SECONDS if folder.has_report else 0)
        self._tracked_at = time.monotonic()
        self._usage = usage

    def _later(self, work: Callable[[], None]) -> None:
        self._pending.append(self._thread.submit(work))

    def keep_stored(self) -> None:
        """Load the folder's results. A model's are reused until its answers or its requests change."""
        self._evaluations = stored_evaluations(self._folder)

    def _update(self, model: ModelRecord, cells: Sequence[Cell], problems: Mapping[str | None, str]) -> None:
        kept, flags = self._evaluations.get(model.name), self._grid.flags_of(model)
        if (
            kept is None
            or kept.version != self._evaluator.version(model, cells, flags)
            or any(cell.status != "done" for cell in kept.cells)
            or not all(self._folder.is_intact(name, kept.checksums) for name in kept.checksums)
        ):
            self._evaluations.pop(model.name, None)  # If this fails halfway, its staged files belong to no tables.
            self._evaluations[model.name] = self._evaluator.evaluate(model, cells, flags, problems)

    def update_others(self, *measured: str) -> None:
        """Bring the results of all other models up to date, so that the same code has computed every row."""

        def work() -> None:
            rounds = self._grid.rounds(self._store)
            for model in [record for record in self._grid.records if record.name not in measured]:
                before = self._evaluations[model.name].cells if model.name in self._evaluations else []
                self._update(model, self._grid.cells_of(model, rounds), {})
                for cell, was in zip(self._evaluations[model.name].cells, before, strict=False):
                    if cell.status == "missing" and was.status == "failed":
                        cell.status, cell.problem = was.status, was.problem

        self._later(work)

    def evaluate(
        self, model: ResolvedModel, dtype: str, cells: Sequence[Cell], problems: Mapping[str | None, str]
    ) -> None:
        problems = dict(problems)  # The caller goes on adding to its own.

        def work() -> None:
            # On this thread, so that no manifest names one dtype beside the metrics of another.
            record = self._grid.record_run(model, dtype)
            if record.fingerprint:
                self._store.merge(record.fingerprint)
            self._update(record, cells, problems)

        self._later(work)

    def _write(self) -> None:
        """Write the manifest and the tables. If the folder has a report, a new one goes into the same transaction."""
        began_at, self._reported = time.monotonic(), None
        evaluations = [self._evaluations[record.name] for record in self._grid.records]
        versions = {record.name: self._evaluations[record.name].version for record in self._grid.records}
        cells = [cell for evaluation in evaluations for cell in evaluation.cells]
        metrics = pl.concat(evaluation.metrics for evaluation in evaluations)
        resamples = pl.concat(evaluation.resamples for evaluation in evaluations)
        manifest = self._grid.manifest(cells, versions, self._usage)
        manifest.checksums = {name: entry for evaluation in evaluations for name, entry in evaluation.checksums.items()}
        manifest.source_files = dict(self._grid.config.source_files)
        pools = {
            task.name: task.pools(entry) for task, entry in zip(self._grid.conditions, manifest.tasks, strict=True)
        }
        teacher = recipe.taught_condition if (recipe := self._grid.config.recipe) else None
        rows = pl.concat([metrics, *arm_rows(manifest, metrics, resamples, pools, teacher)])
        self._folder.write(manifest, within_ranges(rows, manifest.tasks), resamples)
        if self._folder.has_report:
            self._report()
        self._folder.transaction.commit()
        self._due_at = time.monotonic() + max(_WRITE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began_at))

    def _report(self) -> FittedSweep:
        from selfcorrect.report.page.writing import write_report  # matplotlib takes a second to import.

        if self._reported is None:
            asked = self._grid.config.asked_verdicts
            write_report(results := FittedSweep.read(self._folder, asked.at_step, asked.sharp_factor))
            self._reported = results
        return self._reported

    def _track(self) -> LoggedExperiment | None:
        self._tracked_at = time.monotonic()
        return track(self._folder, self._warn)

    def begin(self) -> None:
        """Write a new sweep's manifest at once. A stored sweep keeps its tables until this run has results."""
        if not self._folder.manifest_path.exists():
            self._later(self._write)
        self._later(self._warm_up)

    def _warm_up(self) -> None:
        """Do the slow imports and create MLflow's tables while the workers start, rather than after they finish."""
        importlib.import_module("selfcorrect.report.page.writing")
        with suppress(TrackingError):  # The end of the run tries again, and says so.
            prepare(self._folder, self._warn)

    def publish(self) -> None:
        """Write the results so far, unless that was done a moment ago."""

        def work() -> None:
            if time.monotonic() >= self._due_at:
                self._write()
                if time.monotonic() - self._tracked_at > _TRACK_SECONDS:
                    self._report()
                    self._track()

        self._later(work)

    def raise_errors(self) -> None:
        """Raise any error from the publishing thread, without waiting for it."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def write_now(self) -> None:
        self._later(self._write)
        while self._pending:
            self._pending.pop(0).result()

    def finish(self) -> Future[tuple[FittedSweep, LoggedExperiment | None]]:
        """Start writing the report and logging to MLflow.

        The future gives the results, and the experiment if logged.
        """
        return self._thread.submit(lambda: (self._report(), self._track()))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._folder.transaction.close()
