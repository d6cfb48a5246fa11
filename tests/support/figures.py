"""Reads numbers back off the report as a person would: by a figure's legend and ticks, and a table's headings."""

import html
import re
from collections import UserDict, defaultdict

import matplotlib
import polars as pl
import pytest
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from selfcorrect.report.figures.drawing import STYLE
from selfcorrect.report.figures.files import OVERVIEW
from selfcorrect.report.figures.overview import overview_charts
from selfcorrect.report.figures.standard import charts
from selfcorrect.report.figures.training import training_charts
from selfcorrect.report.fitted import FittedSweep

# Curves are moved a little apart, so that their bars do not hide each other.
_MOST_NUDGE = 0.04


class _LaidOut(UserDict):
    """Some faults show only when a figure is drawn, which is too slow to do to those that no test looks at."""

    def __getitem__(self, name):
        with matplotlib.rc_context(STYLE):
            self.data[name].draw_without_rendering()
        return self.data[name]


def figures_of(folder, task=None):
    """By name: those of a task or of the OVERVIEW or, without one, those of the training runs."""
    results = FittedSweep.read(folder)
    tasks = {each.name: each for each in results.manifest.tasks}
    with matplotlib.rc_context(STYLE):
        others = {None: training_charts, OVERVIEW: overview_charts}
        drawn = others[task](results) if task in others else charts(results, tasks[task])
        return _LaidOut({chart.name: chart.figure for chart in drawn})


def texts(labels):
    """On one line each, however they were wrapped."""
    return [" ".join(label.get_text().split()) for label in labels]


def x_labels(figure):
    return texts(axes.xaxis.label for axes in figure.axes)


def series_by_colour(figure):
    (legend,) = figure.legends
    entries = zip(legend.legend_handles, texts(legend.texts), strict=True)
    return {
        to_hex(handle.get_color()): label
        for handle, label in entries
        if isinstance(handle, Line2D) and handle.get_marker() != "x"
    }


def points(axes, *, sideways=False):
    """For each series of the legend, in order along the axis: a point's place, its value, and its bar's ends."""
    order, series, bars, found = -1 if sideways else 1, series_by_colour(axes.figure), {}, defaultdict(list)
    for collection in (each for each in axes.collections if isinstance(each, LineCollection)):
        for (at, low), (_, high) in (segment[:, ::order] for segment in collection.get_segments()):
            bars[to_hex(collection.get_color()[0]), at] = low, high
    for line in (each for each in axes.lines if each.get_linestyle() == "None" and each.get_marker() != "x"):
        colour = to_hex(line.get_color())
        for at, value in line.get_xydata()[:, ::order]:
            found[series[colour]].append((at, value, *bars.pop((colour, at), (None, None))))
    assert not bars, "a bar has no point"
    return {name: sorted(its, key=lambda point: point[:2]) for name, its in found.items()}


def published(axes):
    return sorted(tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "x")


def _measured(rows, *columns):
    rows = rows.with_columns(pl.col("condition").str.replace_all("_", " "))
    rows = rows.drop_nulls("value")
    assert len(rows), "there is nothing to hold the figure to"
    return rows.select(*columns, "value", "ci_low", "ci_high").rows()


def assert_labelled_points(axes, rows, *, series, tick, sideways):
    """It shows these rows and no others, in the colour of their column `series`, at the tick of their column `tick`."""
    # Panels side by side share the ticks' labels of the first.
    labels = texts(axes.figure.axes[0].get_yticklabels() if sideways else axes.get_xticklabels())
    drawn = [
        (name, labels[round(at)], *rest) for name, its in points(axes, sideways=sideways).items() for at, *rest in its
    ]
    assert sorted(drawn) == sorted(_measured(rows, series, tick))


def assert_rows_of_conditions(axes, rows, series="model"):
    assert_labelled_points(axes, rows, series=series, tick="condition", sideways=True)


def assert_curves(axes, rows, along, series="condition"):
    """It shows these rows and no others, against their column `along`."""
    expected = sorted(_measured(rows, series, along))
    drawn = [(name, *point) for name, its in sorted(points(axes).items()) for point in its]
    assert [(name, *rest) for name, _, *rest in drawn] == [(name, *rest) for name, _, *rest in expected]
    scale = axes.xaxis.get_transform().transform
    left, right = scale(axes.get_xlim())
    places = scale([at for _, at, *_ in expected])
    assert scale([at for _, at, *_ in drawn]) == pytest.approx(places, abs=_MOST_NUDGE * (right - left))
    assert axes.get_xlabel() == {"size": "Parameters", "step": "RL step"}[along]


def table_in(page, title, keys=1):
    """The first table after a title. A line goes by its first `keys` cells, and a cell by its column's heading."""
    table = re.search(rf">{re.escape(title)}</.*?<table(.*?)</table>", page, re.DOTALL)[1]
    headings, *lines = (
        [html.unescape(cell).strip() for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", line, re.DOTALL)]
        for line in table.split("</tr>")[:-1]
    )
    return {tuple(line[:keys]): dict(zip(headings[keys:], line[keys:], strict=True)) for line in lines}
