"""The figures of training: its loss and reward curves, and each arm against its base model."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl

from selfcorrect.analysis.estimates.metrics import BASELINE
from selfcorrect.analysis.estimates.seeds import VS_BASE
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Curve, Line, Point, curves_of
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.common.formatting import short_count, spoken
from selfcorrect.report.figures.declared import rows_of_points, short_name, some_models
from selfcorrect.report.figures.drawing import Chart, Datum
from selfcorrect.report.fitted import MAX_FEATURED, FittedSweep
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import ArmsBySize

_CURVES = {
    ("reward", "loss"): "Reward model's loss",
    ("rl", "reward"): "Mean reward",
    ("rl", "kl"): "KL from step 0, per token",
    ("supervised", "loss"): "Loss on the replies",
    ("size", "kl"): "KL from the parent while healing",
}
_INTERVALS = "Bars are 95% intervals, over items and seeds."


def training_charts(results: FittedSweep) -> Iterator[Chart]:
    """Yield the figure of the training curves, coloured by arm or, if there are no arms, by size."""
    manifest = results.manifest
    panels = [key for key in _CURVES if any(key[0] == run.kind and run.curves.get(key[1]) for run in manifest.training)]
    if not panels:
        return
    labels = {
        model.origin.training: model.origin.arm or short_count(model.size or 0)
        for model in manifest.models
        if model.origin and model.origin.training
    }
    labels |= {each.name: f"{short_count(each.made.size)} {each.made.role}" for each in manifest.models if each.made}
    series = list(dict.fromkeys(labels.values()))[-MAX_FEATURED:]
    chart = Chart(results, manifest.tasks[0], "curves", "Each training run's curves.", series or ["reward model"])
    for axes, (kind, name) in zip(chart.panels(len(panels), 3, share=False), panels, strict=True):
        for run in manifest.training:
            if run.kind == kind and (points := run.curves.get(name)):
                label = labels.get(run.name, "")
                colour = chart.look(label)["color"] if label in series else "#777777"
                marker = "." if len(points) < 30 else ""
                (line,) = axes.plot(*zip(*points, strict=True), color=colour, linewidth=0.9, marker=marker)
                chart.data[line] = [Datum(run.name, step, value, metric=name) for step, value in points]
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.set(xlabel="Step", ylabel=_CURVES[kind, name])
    yield chart.finish("", about_task=False)


def _arm_names(results: FittedSweep) -> list[str]:
    return list(dict.fromkeys(point.arm for point in results.arm_points))[:MAX_FEATURED]


def _point_names(results: FittedSweep, arm: str, base: str | None = None) -> list[str]:
    return [point.name for point in results.arm_points if point.arm == arm and base in (None, point.base)]


def _by_step(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    lines = {line: points for line, points in results.arm_lines.items() if line.axis is STEP}
    lines = {line: points for line, points in lines.items() if points[0].arm in _arm_names(results)}
    curves = list(curves_of(results.seed_means[0], lines, task.name, task.headline))
    conditions = [each for each in results.featured_conditions(task) if any(c.condition == each for c in curves)]
    if not (panels := list(product(dict.fromkeys(points[0].base for points in lines.values()), conditions))):
        return
    caption = f"{task.label} along training. Faint lines are single seeds. {_INTERVALS}"
    chart = Chart(results, task, "arms-by-step", caption, _arm_names(results))
    rows = results.metrics.filter(task=task.name, metric=task.headline, slice=ALL)
    values = {(model, condition): value for model, condition, value in rows["model", "condition", "value"].rows()}
    for axes, (base, condition) in zip(chart.panels(len(panels), 3), panels, strict=True):
        selected = [each for each in curves if each.condition == condition and lines[each.line][0].base == base]
        chart.curves(axes, [replace(each, condition=lines[each.line][0].arm) for each in selected])
        for points in (lines[each.line] for each in selected):
            for seed in range(len(points[-1].seeds)):
                models = [point.seeds[seed % len(point.seeds)] for point in points]  # All share the base.
                heights = np.array([values.get((model.name, condition)) for model in models], dtype=float)
                colour = chart.look(points[0].arm)["color"]
                axes.plot([point.step or 0 for point in points], heights, color=colour, linewidth=0.5, alpha=0.35)
        axes.set(title=f"{base.rpartition('/')[2][-30:]}, {spoken(condition)}", xlabel="Training step")
    yield chart.finish(textwrap.fill(task.label, 32))


def _by_condition(results: FittedSweep, task: TaskRecord, rows: pl.DataFrame) -> Iterator[Chart]:
    arms, conditions = _arm_names(results), rows["condition"].unique(maintain_order=True).to_list()
    caption = f"{task.label}: each arm's change from its base model. {_INTERVALS}"
    chart, bases = Chart(results, task, "arms", caption, arms), {point.base for point in results.arm_points}
    if not (models := [model for model in some_models(results, task, 3) if model.name in bases]):
        return
    height = 0.7 + 0.08 * len(conditions) * (1.2 + len(arms))
    for axes, model in zip(chart.panels(len(models), 3, height), models, strict=True):
        series = {arm: rows.filter(pl.col("model").is_in(_point_names(results, arm, model.name))) for arm in arms}
        rows_of_points(chart, axes, series, conditions)
        axes.set(title=short_name(model), xlabel=textwrap.fill(f"{task.label}: change from the base", 40))
    yield chart.finish("")


def _by_size(results: FittedSweep, task: TaskRecord, rows: pl.DataFrame) -> Iterator[Chart]:
    asked = next((view.conditions for view in task.views if isinstance(view, ArmsBySize)), [BASELINE])
    shown = [each for each in asked if each in rows["condition"]]
    if not shown or rows["size"].n_unique() < 2:
        return
    caption = f"{task.label}: each arm's change from its base model, against size. {_INTERVALS}"
    chart = Chart(results, task, "arms-by-size", caption, _arm_names(results))
    for axes, condition in zip(chart.panels(len(shown)), shown, strict=True):
        curves = []
        for arm in reversed(chart.series):  # The last sets the axis, and the control has every size.
            selected = rows.filter(pl.col("model").is_in(_point_names(results, arm)), condition=condition).sort("size")
            points = tuple(Point.of(row, row["size"]) for row in selected.iter_rows(named=True))
            curves += [Curve(task.name, arm, task.headline, Line(SIZE, None), points)] if points else []
        chart.curves(axes, curves)
        axes.set_title(spoken(condition))
    yield chart.finish(textwrap.fill(f"{task.label}: change from the base", 32))


def arm_charts(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    yield from _by_step(results, task)
    if len(rows := results.arms_at_end.filter(task=task.name, slice=ALL, metric=task.headline + VS_BASE)):
        yield from _by_condition(results, task, rows)
        yield from _by_size(results, task, rows)
