"""Computes an imported task's metrics: resampled by item where there are item scores, and otherwise as reported."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.item_scores import Mean, means_of, on_shared_items, scored_rows
from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    ITEMS_MISSING,
    RELATIVE_CHANGE,
    UNPAIRED,
    Measurement,
    control_among,
    less_control,
    share_removed,
)
from selfcorrect.analysis.estimates.statistics import ALL, Statistic
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import counted, listed
from selfcorrect.driver.importing.reading.records import TABLE, LoggedResult, logs_in
from selfcorrect.tasks.record import TaskRecord


@dataclass
class TaskMetrics:
    """One model's metrics on one task."""

    measurements: list[Measurement] = field(default_factory=list)
    # Each condition's statistics.
    statistics: defaultdict[str, list[Statistic]] = field(default_factory=lambda: defaultdict(list))


def _stated(log: LoggedResult, condition: str, metric: str) -> Estimate:
    value, se, *_ = log.metrics[metric]
    seed = digest(log.name, log.task, condition, metric, log.time, value)
    return Estimate.exact(value) if se is None else Estimate.stated(value, se, seed)


def _change(own: Estimate, base: Estimate) -> Estimate:
    return own.change_from(base) if own.units and base.units else Estimate.exact(own.value - base.value)


@dataclass
class TaskMeasurer:
    """Measures one task for one model at a time, and keeps track of missing scores for its notes."""

    task: TaskRecord
    conditions: Mapping[str, Mapping[str, LoggedResult]]
    _unmatched: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _logs(self) -> list[LoggedResult]:
        return logs_in(self.conditions)

    @cached_property
    def _clusters(self) -> pl.Series:
        return pl.concat([log.answers.scores["cluster"] for log in self._logs]).unique().sort()

    @cached_property
    def _items(self) -> dict[str, pl.Series]:
        """The items that any model has a score for, by metric."""
        scored = defaultdict(list)
        for log in self._logs:
            for metric in filter(log.has_scores, log.metrics):
                scored[metric].append(scored_rows(log.answers.scores, metric)["item_id"])
        return {metric: pl.concat(each).unique(maintain_order=True) for metric, each in scored.items()}

    def _flags(self, metric: str, items: int) -> tuple[str, ...]:
        """Flag any missing item. Paired errors are so small that leaving out a few hard items can look like a jump."""
        return (ITEMS_MISSING,) if items < len(self._items[metric]) else ()

    def _levels(self, log: LoggedResult, condition: str, metric: str, measured: TaskMetrics) -> dict[str, Measurement]:
        """Return one metric under one condition, by slice."""
        if not log.has_scores(metric):
            items = log.metrics[metric].n or log.items or len(log.answers.scores)
            flags = (UNPAIRED, ITEMS_MISSING) if items < log.items else (UNPAIRED,)
            return {ALL: Measurement(condition, ALL, metric, _stated(log, condition, metric), items, None, flags)}
        means = self._means(scored_rows(log.answers.scores, metric), metric)
        measured.statistics[condition] += (each.statistic for each in means.values())
        raised = self._flags(metric, means[ALL].statistic.n)
        return {
            name: Measurement(condition, name, metric, each.estimate, each.statistic.n, None, raised)
            for name, each in means.items()
        }

    def _means(self, rows: pl.DataFrame, metric: str) -> dict[str, Mean]:
        return means_of(rows, metric, self._clusters)

    def _changes(
        self, model: str, own: Mapping[str, Measurement], base: Mapping[str, Measurement]
    ) -> Iterator[Measurement]:
        """Yield a metric's changes from the baseline, measured on the items that both conditions have scores for."""
        metric, condition, baseline = own[ALL].metric, own[ALL].condition or "", base[ALL].condition or ""
        logs = [self.conditions[name][model] for name in (condition, baseline)]
        flags = tuple(dict.fromkeys(own[ALL].diagnostic_flags + base[ALL].diagnostic_flags))
        sides = {name: (own[name].estimate, base[name].estimate, own[name].n) for name in own if name in base}
        if all(log.has_scores(metric) for log in logs):
            shared = on_shared_items(rows := [scored_rows(log.answers.scores, metric) for log in logs])
            if lost := sum(map(len, rows)) - sum(map(len, shared)):
                items = shared[0]["item_id"].n_unique()
                cell = f"{model} under {condition}"
                self._unmatched.setdefault(
                    cell, f"{cell} ({counted(items, 'item')}, which leaves out {counted(lost, 'score')})"
                )
                after, before = (self._means(each, metric) for each in shared)
                sides = {
                    name: (each.estimate, before[name].estimate, each.statistic.n)
                    for name, each in after.items()
                    if name in before
                }
                flags = self._flags(metric, items)
        for name, (new, old, items) in sides.items():
            yield Measurement(condition, name, metric + CHANGE, _change(new, old), items, baseline, flags)
            if metric == self.task.headline and self.task.aim == "zero" and new.units and old.clear_of_zero:
                relative = new.relative_change_from(old)
                yield Measurement(condition, name, metric + RELATIVE_CHANGE, relative, items, baseline, flags)

    def measure(self, model: str) -> TaskMetrics:
        measured, headline = TaskMetrics(), self.task.headline
        levels = {
            (condition, metric): self._levels(logs[model], condition, metric, measured)
            for condition, logs in self.conditions.items()
            for metric in (logs[model].metrics if model in logs else ())
        }
        found = [each for slices in levels.values() for each in slices.values()]
        for (condition, metric), own in levels.items():
            if base := levels.get((self.task.baselines[condition] or "", metric)):
                found += self._changes(model, own, base)
        drawn = [each for each in found if each.estimate.units]
        control = control_among(self.task.prompts)
        measured.measurements = [*found, *less_control(drawn, headline, control), *share_removed(drawn, headline)]
        return measured

    def _without_scores(self, log: LoggedResult) -> tuple[int, Sequence[str]]:
        """Return how many items lack a score, for the metric that lacks the most, and a few of their ids."""
        scores, lacking = log.answers.scores, list[tuple[int, Sequence[str]]]()
        for metric, reported in log.metrics.items():
            ids = pl.Series(dtype=pl.String)
            if log.has_scores(metric):
                # A metric of which the harness gives a count is meant for every sample. Others may be for only some.
                expected = pl.concat([self._items[metric], scores["item_id"]]) if reported.n else self._items[metric]
                scored = scored_rows(scores, metric)["item_id"]
                ids = expected.filter(~expected.is_in(scored.implode())).unique(maintain_order=True)
            lacking.append((max(len(ids), log.items - (reported.n or log.items)), ids.head(2).to_list()))
        return max(lacking, key=lambda pair: pair[0])

    def notes(self) -> Iterator[str]:
        name, models = self.task.name, list(dict.fromkeys(log.name for log in self._logs))
        cells = {f"{model} under {each}": logs.get(model) for each, logs in self.conditions.items() for model in models}
        if absent := [cell for cell, log in cells.items() if log is None]:
            yield f"{name} has no results for {listed(absent)}."
        if lacking := [cell for cell, log in cells.items() if log and self.task.headline not in log.metrics]:
            yield f"{name} has no {self.task.headline} for {listed(lacking)}. See --metric."
        counts = {cell: self._without_scores(log) for cell, log in cells.items() if log}
        if short := sorted((cell for cell in counts if counts[cell][0]), key=lambda cell: -counts[cell][0]):
            ids = {cell: f", such as {' and '.join(counts[cell][1])}" if counts[cell][1] else "" for cell in short}
            each = [f"{cell} ({counted(counts[cell][0], 'item')}{ids[cell]})" for cell in short]
            yield (
                f"In {name}, items with no score are left out of the means of {listed(each)}. The column n of "
                "metrics.csv counts the items behind each number."
            )
        epochs = {cell: log.answers.unscored_epochs for cell, log in cells.items() if log}
        if partial := [f"{cell} ({counted(count, 'epoch')})" for cell, count in epochs.items() if count]:
            yield f"Some epochs of {name} have no score, so their items have that of the others: {listed(partial)}."
        if unmatched := list(self._unmatched.values()):
            yield f"In {name}, a change uses only the items that both conditions have: {listed(unmatched)}."
        if self._logs[0].harness == TABLE:
            return
        for logs in self.conditions.values():
            if (
                len({log.answers.items_hash for log in logs.values()} - {None}) > 1
                or len({log.items for log in logs.values()}) > 1
            ):
                yield f"The logs of {name} differ in their items, so its curves do not compare like with like."
                break
