"""The overview figures: the sweep's tasks side by side, over size and over steps, with published values."""

import textwrap
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import ScalarFormatter

from selfcorrect.analysis.verdicts.curves import Line, curves_of
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.report.figures.drawing import INTERVALS, Chart, mark_sizes, published_for
from selfcorrect.report.figures.standard import mark_parity
from selfcorrect.report.fitted import MAX_FEATURED, FittedSweep
from selfcorrect.tasks.record import TaskRecord

_MOST_TASKS = 6
_FAR_LONGER = 4  # A published run that is this much longer would squeeze ours into the margin.


def _overlay(chart: Chart, axes: Axes, task: TaskRecord, line: Line, measured_at: Sequence[int]) -> None:
    """Draw the task's published values, and widen the axis to hold them."""
    places = []
    for source, value in published_for(task, task.headline):
        at = value.size if line.axis is SIZE else value.step
        if at and value.condition in chart.series and value.condition in task.prompts:
            chart.published(axes, source, value, at, colour=chart.look(value.condition)["color"])
            places.append(at)
    if places and line.axis is SIZE:
        mark_sizes(axes, [*measured_at, *places])
    elif places and max(places) > _FAR_LONGER * max(measured_at):
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xlim(-0.3, 1.4 * max(places))
        axes.xaxis.set_major_formatter(ScalarFormatter())


def _chart(results: FittedSweep, tasks: Sequence[TaskRecord], line: Line) -> Iterator[Chart]:
    series = list(dict.fromkeys(each for task in tasks for each in results.featured_conditions(task)))[:MAX_FEATURED]
    panels = [
        (task, curves)
        for task in tasks
        for found in [curves_of(results.metrics, {line: results.lines[line]}, task.name, task.headline)]
        if (curves := [each for each in found if each.condition in series])
    ]
    if not panels:
        return
    where = f"size, {results.choice}" if line.axis is SIZE else f"RL step, for {line}"
    chart = Chart(results, panels[0][0], f"by-{line.axis.name}", f"Each task against {where}. {INTERVALS}", series)
    for axes, (task, curves) in zip(chart.panels(len(panels), 3, 2.6, False), panels, strict=True):
        chart.curves(axes, curves)
        _overlay(chart, axes, task, line, [point.at for point in curves[0].points])
        if line.axis is STEP:
            mark_parity(chart, axes, task, line)
        axes.set(title=task.title, ylabel=textwrap.fill(task.label, 36))
    yield chart.finish("", others=[task for task, _ in panels[1:]])


def overview_charts(results: FittedSweep) -> Iterator[Chart]:
    """Yield the overviews, if several tasks share conditions or the first task's paper has curves."""
    first, *others = results.manifest.tasks
    tasks = [first, *(each for each in others if each.prompts.keys() & first.prompts.keys())][:_MOST_TASKS]
    has_published_curves = any(value.size for _, value in published_for(first, first.headline))
    if (len(tasks) > 1 or has_published_curves) and not (results.arm_points and len(results.chosen) < 2):
        for axis in SIZE, STEP:  # The last line has all the models, or is the largest's.
            for line in [each for each in results.lines if each.axis is axis][-1:]:
                yield from _chart(results, tasks, line)
