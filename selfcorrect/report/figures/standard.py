"""The figures that every task gets. A figure is skipped if the sweep has no data for it."""

import textwrap
from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Line, Point, curves_of, runs_of
from selfcorrect.analysis.verdicts.fit import Posterior
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP, Verdict
from selfcorrect.common.formatting import short_count, spoken
from selfcorrect.report.figures.declared import declared_charts, some_models
from selfcorrect.report.figures.drawing import INTERVALS, Chart, Datum, nudges
from selfcorrect.report.figures.made_sizes import made_charts
from selfcorrect.report.figures.training import arm_charts
from selfcorrect.report.fitted import MAX_FEATURED, FittedSweep
from selfcorrect.report.made_sizes import made_probes
from selfcorrect.report.verdicts import word_text
from selfcorrect.tasks.record import TaskRecord

_MAX_NAMED_STEPS = 16
_MAX_SLICES = 12


def _omission_note(results: FittedSweep, task: TaskRecord) -> str:
    """Return a sentence for the caption if some conditions are not shown, and otherwise ""."""
    shown = len(results.featured_conditions(task))
    if shown >= len(task.prompts):
        return ""
    return f" Of {len(task.prompts)} conditions, those with the largest effects are shown."


def _fit_of(verdict: Verdict) -> Posterior | None:
    """Return the fit to draw, or None if no shape describes the curve."""
    return None if verdict.pattern == "uneven" else verdict.posterior


def by_size(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    # The last line over size has all the models.
    lines = dict([(line, models) for line, models in results.lines.items() if line.axis is SIZE][-1:])
    made = [model.name for model in made_probes(results.manifest) if model.size]
    metrics = {task.headline: task.label, task.headline + CHANGE: f"Change from {task.baseline_name}"}
    panels = {
        label: list(curves_of(results.featured(task), lines, task.name, metric)) for metric, label in metrics.items()
    }
    is_about_arms = results.arm_points and len({model.size for model in results.chosen}) < 2
    panels = {label: curves for label, curves in panels.items() if curves}
    if panels and not is_about_arms:
        caption = f"{task.label} against size, {results.choice}. {INTERVALS} Lines join models of one family."
        chart = Chart(results, task, "by-size", caption + _omission_note(results, task))
        for axes, label in zip(chart.panels(len(panels), 2, 2.8, False), panels, strict=True):
            chart.curves(axes, panels[label])
            axes.set_ylabel(label)
            for curve, nudge in zip(panels[label], nudges(len(panels[label])), strict=True):
                points = results.made.points(curve, made)
                chart.points(axes, curve.condition, points, [point.at * 4**nudge for point in points])
        yield chart.finish("")


def thresholds(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    featured = results.featured_conditions(task)
    fitted = [
        each for each in results.fits.findings if each.curve.task == task.name and each.curve.condition in featured
    ]
    fitted = [each for each in fitted if each.verdict.posterior or each.verdict.bracket]
    for number, line in enumerate(dict.fromkeys(each.curve.line for each in fitted if each.curve.line.axis is SIZE)):
        own = [each for each in fitted if each.curve.line == line]
        caption = f"The fitted threshold for {line}, {results.choice}. {INTERVALS}{_omission_note(results, task)}"
        chart = Chart(results, task, f"threshold-{number + 1}" if number else "threshold", caption)
        for axes, finding in zip(chart.panels(len(own), 3 if len(own) > 4 else 4, share=False), own, strict=True):
            curve = finding.curve
            chart.curve(axes, curve, joined=False)
            chart.band(axes, curve.condition, _fit_of(finding.verdict))
            chart.midpoint(axes, finding.verdict)
            subject = f"Effect of {curve.condition}" if curve.is_effect else curve.condition
            title = f"{subject}: {word_text(finding.verdict)}"
            caveats = f"Caveats: {', '.join(each.code for each in finding.caveats)}" if finding.caveats else ""
            axes.set_title("\n".join([*textwrap.wrap(spoken(title), 30), *textwrap.wrap(spoken(caveats), 30)]))
            axes.set_ylabel(textwrap.fill(task.label_of(curve.metric), 32))
        yield chart.finish("")


def mark_parity(chart: Chart, axes: Axes, task: TaskRecord, line: Line) -> None:
    for finding in chart.results.fits.findings:
        curve = finding.curve
        is_shown = (curve.task, curve.line, curve.level_metric) == (task.name, line, task.headline)
        if is_shown and curve.condition in chart.series and finding.parity and finding.parity.step:
            chart.band(axes, curve.condition, finding.parity.fit)
            chart.parity(axes, curve.condition, finding.parity.step)


def by_step(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    lines = {line: models for line, models in results.lines.items() if line.axis is STEP}
    verdicts = {finding.curve: finding.verdict for finding in results.fits.findings}
    for name, metric, label in (("by-step", task.headline, task.label), ("effect-by-step", task.headline + CHANGE, "")):
        if not (curves := list(curves_of(results.featured(task), lines, task.name, metric))):
            continue
        subject = label or f"The change from {task.baseline_name}"
        chart = Chart(
            results, task, name, f"{subject} against RL step at each size. {INTERVALS}{_omission_note(results, task)}"
        )
        for axes, line in zip(chart.panels(len(lines), height=2.1), lines, strict=True):
            own = [curve for curve in curves if curve.line == line]
            fits = {} if label else {c.condition: verdicts[c] for c in own if verdicts[c].posterior}
            chart.curves(axes, own, joined=not fits)
            for condition, verdict in fits.items():
                chart.band(axes, condition, _fit_of(verdict))
            if label:
                mark_parity(chart, axes, task, line)
            axes.set_title(textwrap.fill(str(line), 28))
        yield chart.finish(textwrap.fill(label, 32) or f"Change from {task.baseline_name}")


def heat_map(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    runs = {key: [m for m in run if m.step is not None] for key, run in runs_of(results.manifest.on_curves).items()}
    runs = {key: run for key, run in runs.items() if run}
    steps = sorted({model.step or 0 for run in runs.values() for model in run})
    rows = results.featured(task).filter(metric=task.headline + CHANGE, slice=ALL).drop_nulls("value")
    if len(runs) < 2 or len(steps) < 2 or rows.is_empty():
        return
    named = len(steps) <= _MAX_NAMED_STEPS
    caption = (
        f"Change from {task.baseline_name} over size and RL step. Grey was not measured.{_omission_note(results, task)}"
    )
    chart = Chart(results, task, "size-by-step", caption)
    cells = rows.partition_by("condition", as_dict=True)
    panels = chart.panels(len(cells), 3, height=1.2 + 0.2 * len(runs))
    scale = CenteredNorm(0, float(np.abs(rows["value"].to_numpy()).max()) or 1)
    for axes, ((condition,), part) in zip(panels, cells.items(), strict=True):
        measured = part.rows_by_key("model", named=True, include_key=True, unique=True)
        for row, run in enumerate(runs.values()):
            by_step = {model.step or 0: measured.get(model.name, {}) for model in run}
            if named:
                edges, line = np.arange(len(steps) + 1) - 0.5, {step: by_step.get(step, {}) for step in steps}
            else:
                shares = np.array(list(by_step)) / (max(by_step) or 1)
                edges, line = np.concatenate([[0], (shares[1:] + shares[:-1]) * 50, [100]]), by_step
            values = [each.get("value", np.nan) for each in line.values()]
            mesh = axes.pcolormesh(edges, [row - 0.5, row + 0.5], [values], cmap="PuOr_r", norm=scale)
            chart.data[mesh] = [Datum.of(short_count(run[0].size or 0), step, each) for step, each in line.items()]
        if named:
            axes.set_xticks(range(len(steps)), list(map(str, steps)), rotation=90)
        one_family = len({family for family, _ in runs}) == 1
        axes.set_yticks(range(len(runs)), [f"{'' if one_family else f} {short_count(size)}" for f, size in runs])
        axes.set(title=spoken(condition), xlabel="RL step" if named else "Share of the run (%)", facecolor="#bbbbbb")
    chart.figure.colorbar(mesh, ax=panels, label=f"Change from {task.baseline_name}")
    yield chart.finish("Parameters")


def by_slice(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    if (model := next(iter(some_models(results, task, 1)), None)) is None:
        return
    rows = results.featured(task).filter(pl.col("slice") != ALL, metric=task.headline, model=model.name)
    names = rows["slice"].unique().sort().to_list()
    if not 3 <= len(names) <= _MAX_SLICES or len(task.prompts) > MAX_FEATURED:
        return
    chart = Chart(results, task, "by-category", f"{task.label} by category, for the largest model. {INTERVALS}")
    (axes,) = chart.panels(1, height=3)
    chart.figure.set_figwidth(9)
    cells = rows.partition_by("condition", as_dict=True)
    for ((condition,), part), nudge in zip(cells.items(), nudges(len(cells), 0.18), strict=True):
        points = [Point.of(row, names.index(row["slice"])) for row in part.iter_rows(named=True)]
        chart.points(axes, str(condition), points, [point.at + nudge for point in points], ticks=names)
    axes.axhline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(names)), [textwrap.fill(spoken(name), 13, max_lines=4) for name in names])
    axes.set_title(textwrap.fill(model.name, 100))
    yield chart.finish(task.label)


def charts(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    """Yield all figures of a task, in the order of the page."""
    for draw in (arm_charts, declared_charts, by_size, made_charts, thresholds, by_step, heat_map, by_slice):
        yield from draw(results, task)
