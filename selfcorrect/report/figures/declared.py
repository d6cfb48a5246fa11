"""Draws the figures that a task declares in its views. A figure is skipped if the sweep has no data for it."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from selfcorrect.analysis.estimates.paired_tests import ALPHA
from selfcorrect.analysis.estimates.statistics import ALL, without_wording_levels
from selfcorrect.analysis.verdicts.curves import Point, curves_of
from selfcorrect.analysis.verdicts.verdict import STEP
from selfcorrect.common.formatting import spoken
from selfcorrect.report.figures.drawing import INTERVALS, Chart, Datum, nudges, published_for
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import ModelRecord
from selfcorrect.tasks.choices import probability_of
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import ByCondition, ByGroup, BySlice, Curves, ItemScatter, SideBySide, SliceMap

_MAX_MODELS, _MAX_PANELS = 4, 10
_ROW_INCHES = 0.07


def some_models(results: FittedSweep, task: TaskRecord, most: int = _MAX_MODELS) -> list[ModelRecord]:
    """Return up to `most` models, spread evenly over the sizes and always including the largest."""
    measured = set(results.metrics.filter(task=task.name)["model"].unique())
    models = [model for model in results.chosen if model.name in measured]
    return [models[at] for at in np.unique(np.linspace(len(models) - 1, 0, min(most, len(models))).round().astype(int))]


def short_name(model: ModelRecord) -> str:
    return model.name if len(model.name) <= 40 else "…" + model.name[-39:]


def rows_of_points(
    chart: Chart, axes: Axes, series: Mapping[str, pl.DataFrame], conditions: Sequence[str], by: str = "condition"
) -> None:
    """Draw a row for each condition, or each value of `by`, with every series' point and confidence interval."""
    for (name, rows), nudge in zip(series.items(), nudges(len(series), 0.7 / len(series)), strict=True):
        shown = rows.filter(pl.col(by).is_in(conditions)).iter_rows(named=True)
        points = [Point.of(row, conditions.index(row[by])) for row in shown]
        chart.points(axes, name, points, [point.at + nudge for point in points], sideways=True, ticks=conditions)
    axes.axvline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
    for row in range(0, len(conditions), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f4f4f4", linewidth=0, zorder=-1)
    axes.set_yticks(range(len(conditions)), list(map(spoken, conditions)))
    axes.set_ylim(len(conditions) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def _by_condition(results: FittedSweep, task: TaskRecord, view: ByCondition) -> Iterator[Chart]:
    models, overall = some_models(results, task), results.metrics.filter(task=task.name, slice=ALL)
    overall = overall.filter(
        pl.col("metric").is_in(list(view.panels)), pl.col("model").is_in([each.name for each in models])
    )
    asked = task.prompts if view.conditions is None else view.conditions
    conditions = [each for each in asked if each in overall["condition"]]
    overall = overall.filter(pl.col("condition").is_in(conditions))
    if not (panels := {metric: label for metric, label in view.panels.items() if metric in overall["metric"]}):
        return
    caption = f"{'; '.join(panels.values())}: by condition, {results.choice}. {INTERVALS}"
    chart = Chart(results, task, view.name, caption, series=[short_name(model) for model in models])
    height = 0.5 + len(conditions) * _ROW_INCHES * (1.2 + len(models))
    for axes, (metric, label) in zip(chart.panels(len(panels), 3, height), panels.items(), strict=True):
        series = {short_name(model): overall.filter(model=model.name, metric=metric) for model in models}
        rows_of_points(chart, axes, series, conditions)
        axes.set_xlabel(textwrap.fill(label, 37 if len(panels) > 2 else 56))
    yield chart.finish("")


def _published_in_rows(chart: Chart, axes: Axes, ticks: Sequence[str], *metrics: str | None) -> None:
    for source, value in published_for(chart.task, *metrics):
        if (tick := value.condition or _group_tick(value.slice)) in ticks and not (value.size or value.step):
            chart.published(axes, source, value, ticks.index(tick), tick)


def _by_slice(results: FittedSweep, task: TaskRecord, view: BySlice) -> Iterator[Chart]:
    models, rows = some_models(results, task), results.metrics.filter(task=task.name, metric=view.metric)
    conditions = [each for each in view.conditions if each in rows["condition"]]
    slices = sorted(set(rows["slice"]) - {ALL})
    if not (models and conditions and 1 < len(slices) < _MAX_PANELS):
        return
    chart = Chart(results, task, view.name, f"{view.caption} {INTERVALS}", [short_name(model) for model in models])
    height = 0.7 + len(conditions) * _ROW_INCHES * (1.2 + len(models))
    for axes, part in zip(chart.panels(1 + len(slices), 5, height), [ALL, *slices], strict=True):
        series = {short_name(model): rows.filter(model=model.name, slice=part) for model in models}
        rows_of_points(chart, axes, series, conditions)
        axes.set(title=spoken(part), xlabel=textwrap.fill(task.label_of(view.metric), 26))
        axes.sharex(chart.figure.axes[0])
    _published_in_rows(chart, chart.figure.axes[0], conditions, view.metric)
    yield chart.finish("")


def _group_tick(group: str) -> str:
    return f"{group}, any pair"


def _by_group(results: FittedSweep, task: TaskRecord, view: ByGroup) -> Iterator[Chart]:
    models, rows = some_models(results, task), results.metrics.filter(task=task.name)
    group_rows = rows.filter(pl.col("metric") == view.group_metric) if view.group_metric else rows.clear()
    group_rows = group_rows.with_columns(tick=pl.Series(map(_group_tick, group_rows["slice"]), dtype=pl.String))
    rows = pl.concat([rows.filter(metric=view.metric, slice=ALL).with_columns(tick="condition"), group_rows])
    rows = rows.with_columns(pl.col("value") / pl.col("n")) if view.is_count else rows
    groups = {
        name: [each for each in (*members, _group_tick(name)) if each in rows["tick"]]
        for name, members in view.groups.items()
    }
    if not (models and (ticks := [each for members in groups.values() for each in members])):
        return
    caption = view.caption if view.is_count else f"{view.caption} {INTERVALS}"
    chart = Chart(results, task, view.name, caption, [short_name(model) for model in models])
    (axes,) = chart.panels(1, height=0.7 + len(ticks) * _ROW_INCHES * (1.4 + len(models)))
    rows_of_points(chart, axes, {short_name(model): rows.filter(model=model.name) for model in models}, ticks, "tick")
    _published_in_rows(chart, axes, ticks, view.metric, view.group_metric)
    starts = {name: ticks.index(members[0]) for name, members in groups.items() if members}
    for start in list(starts.values())[1:]:
        axes.axhline(start - 0.5, color="#999999", linewidth=0.6)
    right = axes.secondary_yaxis("right")
    right.set_yticks([start + (len(groups[name]) - 1) / 2 for name, start in starts.items()], list(map(spoken, starts)))
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    axes.set(xlabel=view.label, xlim=(-0.03, 1.03))
    yield chart.finish("")


def _slice_map(results: FittedSweep, task: TaskRecord, view: SliceMap) -> Iterator[Chart]:
    for number, model in enumerate(reversed(some_models(results, task, 2))):
        rows = results.metrics.filter(pl.col("slice") != ALL, task=task.name, model=model.name, metric=view.metric)
        if len(slices := rows["slice"].unique().sort().to_list()) < 2:
            return
        conditions = rows["condition"].unique(maintain_order=True).to_list()
        figure_name = f"{view.name}-smallest" if number else view.name
        chart = Chart(results, task, figure_name, view.caption.replace("{model}", model.name))
        (axes,) = chart.panels(1, height=1.8 + 0.16 * len(conditions))
        chart.figure.set_figwidth(9 if len(slices) > 8 else 6)
        values = np.full((len(conditions), len(slices)), np.nan)
        measured = rows.drop_nulls("value").rows_by_key(
            ["condition", "slice"], named=True, include_key=True, unique=True
        )
        for (condition, name), each in measured.items():
            row, column = conditions.index(condition), slices.index(name)
            values[row, column] = each["value"]
            if each["p_holm"] is not None and each["p_holm"] < ALPHA:
                axes.plot(column, row, "o", color="white", mec="black", markersize=4)
        # A ratio is unbounded, and one large value would wash out the other colours.
        scale = CenteredNorm(0, min(1, float(np.nanmax(np.abs(values), initial=0))) or 1)
        image = axes.imshow(values, cmap="PuOr_r", norm=scale, aspect="auto", interpolation="none")
        chart.data[image] = [Datum.of(*key, measured.get(key, {})) for key in product(conditions, slices)]
        axes.set_xticks(range(len(slices)), [spoken(name) for name in slices], rotation=50, ha="right")
        axes.set_yticks(range(len(conditions)), list(map(spoken, conditions)))
        axes.set(title=short_name(model), facecolor="#bbbbbb")
        below, above = np.nanmin(values, initial=0) < -1, np.nanmax(values, initial=0) > 1
        extend = "both" if below and above else "min" if below else "max" if above else "neither"
        chart.figure.colorbar(image, ax=axes, label=view.label, shrink=0.5, extend=extend)
        yield chart.finish("")


def _side_by_side(results: FittedSweep, task: TaskRecord, view: SideBySide) -> Iterator[Chart]:
    if not (models := some_models(results, task, 3)):
        return
    chart = Chart(results, task, view.name, f"{view.caption} {INTERVALS}", series=list(view.series.values())[::-1])
    conditions = list(task.prompts)
    height = 0.7 + (1.2 + len(view.series)) * _ROW_INCHES * len(conditions)
    for axes, model in zip(chart.panels(len(models), 3, height), models, strict=True):
        rows = results.metrics.filter(task=task.name, model=model.name, slice=ALL)
        series = {label: rows.filter(metric=metric) for metric, label in view.series.items()}
        rows_of_points(chart, axes, series, conditions)
        axes.set(title=short_name(model), xlabel=view.label, xlim=(-0.03, 1.03))
    yield chart.finish("")


def _curves(results: FittedSweep, task: TaskRecord, view: Curves) -> Iterator[Chart]:
    lines = [line for line in results.lines if line.axis is STEP] or list(results.lines)[-1:]
    pairs = [(line, metric) for line in lines for metric in view.panels]
    if not pairs or results.featured(task).is_empty():
        return
    chart = Chart(results, task, view.name, f"{view.caption} {INTERVALS}")
    panels = chart.panels(len(pairs), min(3, max(2, len(view.panels))), 2.2, share=False)
    for axes, (line, metric) in zip(panels, pairs, strict=True):
        chart.curves(axes, list(curves_of(results.featured(task), {line: results.lines[line]}, task.name, metric)))
        axes.set(title=str(line), ylabel=view.panels[metric])
    yield chart.finish("")


def _item_means(samples: pl.LazyFrame, view: ItemScatter, unread: pl.LazyFrame) -> pl.DataFrame:
    """Return the points whose correlation is the headline: one for each item that was read under every condition."""
    read = samples.join(unread, on="item_id", how="anti", maintain_order="left")
    rows = without_wording_levels(read.with_columns(share=probability_of(view.option)).collect(), "share")
    means = rows.group_by("item_id", maintain_order=True).agg(pl.first(view.fact), pl.mean("share"))
    return means.select(view.fact, "share", "item_id")


def _item_scatter(results: FittedSweep, task: TaskRecord, view: ItemScatter) -> Iterator[Chart]:
    for model in some_models(results, task, 1):
        if (rows := results.featured(task).filter(metric=task.headline, model=model.name, slice=ALL)).is_empty():
            return
        cells = [each for name in task.prompts if (each := results.samples(model.name, task.name, name)) is not None]
        if not cells:
            return
        unread = pl.concat(cells).filter(pl.col("logprobs").list.len() == 0).select("item_id")
        chart = Chart(results, task, view.name, f"{view.caption}, for the largest model, {model.name}.")
        for axes, row in zip(chart.panels(len(rows), height=2.2), rows.iter_rows(named=True), strict=True):
            if (samples := results.samples(model.name, task.name, row["condition"])) is not None:
                points = _item_means(samples, view, unread)
                style: dict[str, Any] = {"markersize": 3, "linestyle": "", "alpha": 0.75, "clip_on": False}
                (line,) = axes.plot(*points[:, :2].to_numpy().T, **chart.look(row["condition"]), **style)
                about = {name: row[name] for name in ("model", "task", "condition")}
                chart.data[line] = [
                    Datum(row["condition"], at, value, **about, item=item) for at, value, item in points.iter_rows()
                ]
            axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.6, zorder=0)
            value = "undefined" if row["value"] is None else f"= {row['value']:.2f}"
            title = f"{row['condition']}: {view.headline_symbol} {value}"
            axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=view.x_label, title=title)
        yield chart.finish(view.y_label)


_DRAW: Mapping[type, Callable[[FittedSweep, TaskRecord, Any], Iterator[Chart]]] = {
    ByCondition: _by_condition,
    BySlice: _by_slice,
    ByGroup: _by_group,
    SliceMap: _slice_map,
    SideBySide: _side_by_side,
    Curves: _curves,
    ItemScatter: _item_scatter,
}


def declared_charts(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    for view in task.views:
        if draw := _DRAW.get(type(view)):
            yield from draw(results, task, view)
