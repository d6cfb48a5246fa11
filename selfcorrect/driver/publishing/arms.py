"""Computes the rows of metrics.csv that summarise a training arm over its seeds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.metrics import (
    BASELINE,
    CHANGE,
    CONTRASTS,
    FEW_WORDINGS,
    FLAG_SEPARATOR,
    MOSTLY_ROUNDING,
    MOSTLY_WORDING,
    NO_VARIATION,
    Measurement,
)
from selfcorrect.analysis.estimates.seeds import RELATIVE, SHARE_KEPT, VS_BASE, VS_CONTROL, compare, is_control, mean_of
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.driver.publishing.evaluate import metric_rows
from selfcorrect.store.arms import ArmPoint, arm_points
from selfcorrect.store.manifest import Manifest, arm_name
from selfcorrect.store.tables import estimates_in
from selfcorrect.tasks.record import TaskRecord

_NOT_INHERITED = {"few_clusters", NO_VARIATION, "undefined", MOSTLY_ROUNDING, FEW_WORDINGS, MOSTLY_WORDING}
# The outer key is a model, and the inner one is a condition, a slice and a metric.
Estimates = Mapping[str, dict[tuple[str, str, str], Estimate]]
Pools = Mapping[str, Sequence[str]]  # This is what `Task.pools` returns.


def _estimates(task: TaskRecord, pools: Pools, resamples: pl.DataFrame) -> Estimates:
    """Return each model's estimates for a task, with the means over the task's pooled conditions added."""
    estimates: defaultdict[str, dict[tuple[str, str, str], Estimate]] = defaultdict(dict)
    stored = estimates_in(resamples.filter(task=task.name), "model", "condition", "slice", "metric")
    for (model, condition, part, metric), estimate in stored.items():
        estimates[model][condition, part, metric] = estimate
    for (model, of_model), (pool, names) in product(estimates.items(), pools.items()):
        for metric in filter(None, (task.headline, task.from_probabilities)):
            if all((name, ALL, metric) in of_model for name in names):
                of_model[pool, ALL, metric] = mean_of([of_model[name, ALL, metric] for name in names], model)
    return estimates


def _flags_of(raised: Sequence[tuple[str, str]], models: Sequence[str]) -> tuple[str, ...]:
    """Return the flags that an arm's row inherits from these models. Flags that describe one interval are dropped."""
    flags = {flag for model, joined in raised if model in models for flag in joined.split(FLAG_SEPARATOR)}
    return tuple(sorted(flags - _NOT_INHERITED))


def _rows_for(
    points: Sequence[ArmPoint],
    task: TaskRecord,
    estimates: Estimates,
    metrics: pl.DataFrame,
    pools: Pools,
    teacher: str | None,
) -> Iterator[pl.DataFrame]:
    """Yield the rows for the arms of one base model.

    An arm that lacks a seed gets no number, since the seeds that failed may not be a random sample.
    """
    arms = {point.arm: [seed.name for seed in point.seeds] for point in points}
    members = [points[0].base, *(name for seeds in arms.values() for name in seeds)]
    rows = metrics.filter(pl.col("model").is_in(members), task=task.name)
    sources = rows.partition_by("condition", "slice", "metric", as_dict=True)
    base, control = members[:1], next((names for arm, names in arms.items() if is_control(arm)), [])
    against = {VS_BASE: base, RELATIVE: base, VS_CONTROL: control, SHARE_KEPT: base + control}
    measurements, of_base = defaultdict(list), estimates.get(points[0].base, {})
    for condition, part, metric in dict.fromkeys(key for name in members for key in estimates.get(name, {})):
        if metric.endswith(CONTRASTS):
            continue
        seeds = {
            arm: [estimates[name][condition, part, metric] for name in names]
            for arm, names in arms.items()
            if all((condition, part, metric) in estimates.get(name, {}) for name in names)
        }
        taught = of_base.get((teacher, part, metric + CHANGE)) if teacher and condition == BASELINE else None
        conditions = pools.get(condition, [condition])
        source = pl.concat(sources[each, part, metric] for each in conditions)
        raised = source.select("model", "flags").drop_nulls().rows()
        for arm, ending, estimate in compare(
            of_base.get((condition, part, metric)), seeds, taught, task.bounds_of(metric)
        ):
            flags = _flags_of(raised, arms[arm] + against.get(ending, []))
            measurements[arm].append(
                Measurement(condition, part, metric + ending, estimate, source["n"][0], None, flags)
            )
    for point in (each for each in points if each.arm in measurements):
        step = None if point.name == arm_name(point.base, point.arm) else point.step  # A final model has none.
        about = {"model": point.name, "family": point.family, "size": point.size, "step": step}
        about |= {name: rows[name][0] for name in ("mode", "wordings")}
        yield metric_rows(measurements[point.arm], (), **about, task=task.name, data=task.data)


def _side_by_side(points: Sequence[ArmPoint]) -> Iterator[list[ArmPoint]]:
    """Yield the groups of arms to compare: those of one base model at one step, or all at their last steps."""
    for base in dict.fromkeys(point.base for point in points):
        of_base = [point for point in points if point.base == base]
        if all(point.is_last for point in of_base):
            yield of_base
        else:
            steps = sorted({point.step for point in of_base}, key=lambda step: step or 0)
            yield from ([point for point in of_base if point.step == step] for step in steps)


def arm_rows(
    manifest: Manifest, metrics: pl.DataFrame, resamples: pl.DataFrame, pools: Mapping[str, Pools], teacher: str | None
) -> Iterator[pl.DataFrame]:
    """Yield the rows of every arm.

    `pools` has each task's pooled conditions. `teacher` is the condition whose effect the arms were trained to have.
    """
    groups = list(_side_by_side(arm_points(manifest.models)))
    for task in manifest.tasks if groups else ():
        estimates = _estimates(task, task_pools := pools.get(task.name, {}), resamples)
        for points in groups:
            yield from _rows_for(points, task, estimates, metrics, task_pools, teacher)
