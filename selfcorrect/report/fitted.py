"""A stored sweep together with its fits, conclusions and comparisons, from which every output is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from selfcorrect.analysis.conclusions.evidence import gather_evidence
from selfcorrect.analysis.conclusions.rules import Conclusion, conclude
from selfcorrect.analysis.estimates.intervals import Resamples
from selfcorrect.analysis.estimates.metrics import CHANGE, MADE
from selfcorrect.analysis.estimates.precision import FIRST_LIMIT
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Line, at_step, lines_of
from selfcorrect.analysis.verdicts.made_sizes import MadeSizes
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import Findings, find
from selfcorrect.report.comparisons.updating import comparisons_of
from selfcorrect.report.verdicts import finding_record
from selfcorrect.store.arms import ArmPoint, arm_lines, arm_points, seed_means, split_models_from_arms
from selfcorrect.store.comparisons import Comparison
from selfcorrect.store.manifest import Manifest, ModelRecord
from selfcorrect.store.sweep_folder import SweepFolder, read_consistently
from selfcorrect.tasks.record import TaskRecord, within_ranges

MAX_FEATURED = 6


@dataclass(frozen=True)
class FittedSweep:
    """A sweep's manifest and tables. The fits, conclusions and comparisons are computed when first needed."""

    folder: SweepFolder
    manifest: Manifest
    metrics: pl.DataFrame
    arms: pl.DataFrame  # The rows that sum up a training arm's seeds.
    # The last --at-step and --sharp-factor that a user gave, which override the sweep's settings.
    asked_step: str | None
    asked_factor: float | None
    _resamples: Resamples
    asked_metrics: Sequence[str] = ()  # The metrics to fit instead of the headlines.

    @classmethod
    def read(cls, folder: SweepFolder, at_step: str | None = None, factor: float | None = None) -> "FittedSweep":
        """Read a stored sweep. `at_step` and `factor` default to those that its report was last made with."""
        return read_consistently(lambda: cls._read_once(folder, at_step, factor))

    @classmethod
    def _read_once(cls, folder: SweepFolder, at_step: str | None, factor: float | None) -> "FittedSweep":
        manifest, record = folder.manifest(), folder.report_record
        at_step, factor = at_step or record.at_step, factor or record.sharp_factor
        StepChoice.parse(at_step or manifest.settings.at_step)  # Raises if it is invalid.
        metrics, arms = split_models_from_arms(folder.metrics_for_analysis(manifest), manifest.models)
        return cls(folder, manifest, metrics, arms, at_step, factor, folder.resamples(manifest))

    @property
    def choice(self) -> StepChoice:
        """The checkpoint that stands for each size on curves over size."""
        return StepChoice.parse(self.asked_step or self.manifest.settings.at_step)

    @property
    def factor(self) -> float:
        """The factor in size or step within which a change counts as sharp."""
        return self.asked_factor or self.manifest.settings.sharp_factor

    @cached_property
    def fits(self) -> Findings:
        models, tasks = self.manifest.on_curves, self.manifest.tasks
        options = self.choice, self.factor, self.asked_metrics
        rows, draws = self.seed_means
        metrics, resamples = pl.concat([self.metrics, rows]), {**self._resamples, **draws}
        return find(metrics, resamples, models, tasks, *options, self.manifest.models, self.arm_lines)

    def _chance(self, task: TaskRecord) -> float | None:
        """Return the accuracy of random guessing, from the number of options that the task's items have."""
        if task.criteria.chance is not None:
            return task.criteria.chance
        cell = next((each for each in self.manifest.cells if each.task == task.name and each.samples), None)
        if cell is None or self.metrics.filter(task=task.name, metric=task.skill).is_empty():
            return None
        samples = self.folder.samples(cell, self.manifest)
        assert samples is not None
        # A written reply has no scored options, but its item still has their texts.
        schema = samples.collect_schema()
        names = (name for name in task.guide.items.texts if name in schema)
        texts = [pl.col(name).list.len() if schema[name] == pl.List else 1 for name in names]
        options = pl.max_horizontal(pl.col("options").list.len(), pl.sum_horizontal(0, *texts))
        return float(samples.select(pl.when(options > 0).then(1 / options).otherwise(0).mean()).collect().item() or 0)

    @cached_property
    def conclusions(self) -> list[Conclusion]:
        tasks, settings = self.manifest.tasks, self.manifest.settings
        gathered = [
            each for task in tasks for each in gather_evidence(self.metrics, self._resamples, task, self._chance(task))
        ]
        # These sweeps do not record whether more items exist, so a limit of 0 makes the advice assume that they do.
        if settings.starter or self.manifest.imported:
            return conclude(gathered, 0)
        if settings.precision:  # No model stops before its first round is full, unless the task has run out.
            return conclude(gathered, min(settings.limit or FIRST_LIMIT, FIRST_LIMIT))
        return conclude(gathered, settings.limit)

    @cached_property
    def arm_points(self) -> list[ArmPoint]:
        return arm_points(self.manifest.models)

    @cached_property
    def arm_lines(self) -> dict[Line, list[ArmPoint]]:
        return arm_lines(self.manifest.models, self.choice)

    @cached_property
    def seed_means(self) -> tuple[pl.DataFrame, Resamples]:
        points = [each for line in self.arm_lines.values() for each in line]
        rows, estimates = seed_means(points, self.manifest.tasks, self.metrics, self._resamples)
        return within_ranges(rows, self.manifest.tasks), estimates

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return comparisons_of(self.folder, self.manifest)

    @property
    def arms_at_end(self) -> pl.DataFrame:
        """The rows that summarise each arm at its last step."""
        return self.arms.filter(pl.col("model").is_in([each.name for each in self.arm_points if each.is_last]))

    @cached_property
    def made(self) -> MadeSizes:
        return MadeSizes(self.manifest.models, self.metrics, self._resamples)

    @cached_property
    def made_names(self) -> set[str]:
        """The names of all made sizes, including any that the user gave as ordinary model folders."""
        return {model.name for model in self.manifest.models if MADE in model.flags}

    @cached_property
    def lines(self) -> dict[Line, list[ModelRecord]]:
        return lines_of(self.manifest.on_curves, self.choice)

    @cached_property
    def chosen(self) -> list[ModelRecord]:
        """One model for each size, smallest first. If the sweep has only arms, each arm's first seed is used."""
        return at_step(self.manifest.on_curves, self.choice) or [
            each.seeds[0] for each in self.arm_points if each.is_last
        ]

    @cached_property
    def has_written(self) -> bool:
        """Whether any model reasoned, or wrote its replies."""
        cells = {(cell.task, cell.condition): cell for cell in self.manifest.cells if cell.samples}.values()
        samples = (each for cell in cells if (each := self.folder.samples(cell, self.manifest)) is not None)
        written = (each.select(pl.col("reasoning").is_not_null().any()).collect().item() for each in samples)
        return any(model.only_writes for model in self.manifest.models) or any(written)

    def featured_conditions(self, task: TaskRecord) -> list[str]:
        """Return the conditions with the largest mean effects, and their baselines, as many as fit in one panel."""
        changes = self.metrics.filter(task=task.name, metric=task.headline + CHANGE, slice=ALL)
        sizes = dict(changes.group_by("condition").agg(pl.col("value").mean().abs()).drop_nulls().iter_rows())
        chosen: set[str | None] = set()
        for name in sorted(task.prompts, key=lambda name: -sizes.get(name, 0)):
            if len(more := (chosen | {name, task.baselines[name]}) & task.prompts.keys()) <= MAX_FEATURED:
                chosen = more
        return [name for name in task.prompts if name in chosen]

    def featured(self, task: TaskRecord) -> pl.DataFrame:
        """Return a task's metrics under its featured conditions."""
        return self.metrics.filter(pl.col("condition").is_in(self.featured_conditions(task)), task=task.name)

    def records(self) -> list[dict[str, Any]]:
        """Return the records of verdicts.json."""
        data = {task.name: task.data for task in self.manifest.tasks}
        return [finding_record(finding, data[finding.curve.task]) for finding in self.fits.findings]

    def samples(self, model: str, task: str, condition: str) -> pl.LazyFrame | None:
        for cell in self.manifest.cells:
            if (cell.model, cell.task, cell.condition) == (model, task, condition):
                return self.folder.samples(cell, self.manifest)
        return None
