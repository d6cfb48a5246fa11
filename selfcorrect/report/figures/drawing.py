"""What all figures share: the style, the axes, and how points, fits and legends are drawn."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from selfcorrect.analysis.verdicts.curves import Curve, Point
from selfcorrect.analysis.verdicts.fit import Posterior
from selfcorrect.analysis.verdicts.verdict import QUANTILES, SIZE, Range, Verdict
from selfcorrect.common.formatting import short_count, spoken
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import FigureNotice, Published, PublishedValue

STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "selfcorrect",  # The same figure gives the same bytes.
    "svg.fonttype": "none",  # This and the next setting keep text editable.
    "pdf.fonttype": 42,
    "text.parse_math": False,  # A $ in a name is a dollar sign.
}
# Okabe and Ito's palette for colour-blind readers. Shapes differ too, for print in grey.
_LOOKS = [("#000000", "o"), ("#0072B2", "s"), ("#D55E00", "^"), ("#009E73", "D"), ("#CC79A7", "v"), ("#E69F00", "P")]
_FAMILY_LINES: Sequence[Any] = "-", "--", ":", "-."
_GREY = "#777777"
_PAGE_INCHES = 9.0
INTERVALS = "Bars are 95% intervals."


def nudges(count: int, apart: float = 0.012) -> list[float]:
    """Return `count` small offsets around zero, which keep overlapping series apart."""
    return [(number - (count - 1) / 2) * apart for number in range(count)]


class Datum(NamedTuple):
    """One number that a figure shows. The fields from `model` on identify its row in metrics.csv."""

    series: str
    at: float | str | None
    value: float | None
    ci_low: float | None = None
    ci_high: float | None = None
    model: str | None = None
    task: str | None = None
    condition: str | None = None
    slice: str | None = None
    metric: str | None = None
    item: str | None = None

    @classmethod
    def of(cls, series: str, at: float | str | None, row: Mapping[str, Any]) -> "Datum":
        return cls(series, at, **{name: row.get(name) for name in cls._fields[2:]})


def _datum(series: str, point: Point, ticks: Sequence[str]) -> Datum:
    numbers = dict(zip(("value", "ci_low", "ci_high"), (point.value, *(point.interval or ())), strict=False))
    return Datum.of(series, ticks[point.at] if ticks else point.at, {**point.row, "model": point.model, **numbers})


def published_for(task: TaskRecord, *metrics: str | None) -> list[tuple[str, PublishedValue]]:
    """Return the published values of these metrics, each with its source."""
    views = (view for view in task.views if isinstance(view, Published))
    return [(view.source, each) for view in views for each in view.values if each.metric in metrics]


def mark_sizes(axes: Axes, sizes: Sequence[float]) -> None:
    """Make the x axis a logarithmic axis of model sizes."""
    distinct = np.unique(sizes)
    low, high = distinct[[0, -1]]
    axes.set_xscale("log")
    axes.set_xlim(low / 1.6, high * 1.6)
    if len(distinct) <= 4 and (distinct[1:] > 1.8 * distinct[:-1]).all() and high < 300 * low:
        axes.set_xticks(distinct)
    else:
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1,) if high > 300 * low else (1, 3) if high > 5 * low else (1, 2, 5))
        )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short_count(value)))


def _name_families(axes: Axes, curve: Curve) -> None:
    """Write each family's name above its largest model, since colour and shape stand for the conditions."""
    largest = {point.family: point.at for point in curve.points}
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(largest.values()), [str(name)[:16] for name in largest], rotation=90, fontsize=6.5)
    top.minorticks_off()
    top.spines["top"].set_visible(False)


@dataclass
class Chart:
    """One figure of one task: a grid of panels, and a legend that lists only what was drawn."""

    results: FittedSweep
    task: TaskRecord
    name: str
    caption: str
    series: Sequence[str] = ()  # What colour and shape stand for. By default, the featured conditions.
    starred: Sequence[str] = ()  # The series that have only made sizes.
    figure: Figure = field(default_factory=lambda: Figure(layout="constrained"))
    data: dict[Artist, list[Datum]] = field(default_factory=dict)  # In the order of each one's points or cells.
    _legend: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.series:
            self.series = self.results.featured_conditions(self.task)

    def panels(self, count: int, most_across: int = 4, height: float = 2.4, share: bool = True) -> list[Axes]:
        down = math.ceil(count / most_across)
        across = math.ceil(count / down)
        self.figure.set_size_inches(_PAGE_INCHES if across > 1 else 6, 0.9 + height * down)
        grid = list(self.figure.subplots(down, across, sharey=share, squeeze=False).flat)
        for spare in grid[count:]:
            spare.remove()
        return grid[:count]

    def look(self, name: str) -> dict[str, Any]:
        """Return a series' colour and marker, and add it to the legend."""
        colour, marker = _LOOKS[self.series.index(name)]
        shown, size = ("*", 8) if name in self.starred else (marker, 4)
        self._legend[name] = Line2D([], [], color=colour, marker=shown, markersize=size, linestyle="")
        return {"color": colour, "marker": marker}

    def points(
        self,
        axes: Axes,
        name: str,
        points: Sequence[Point],
        x: Sequence[float],
        *,
        sideways: bool = False,
        ticks: Sequence[str] = (),
    ) -> None:
        """Draw points with their confidence intervals.

        A point is hollow if its diagnostics are weak, ringed if it is a probe, and a star if it is a made size. With
        `ticks`, each point's `at` is an index into them.
        """
        look = self.look(name)
        made = self.results.made_names
        probes = {model.name for model in self.results.manifest.models if model.probe} - made
        shown = [(at, point.value, point) for at, point in zip(x, points, strict=True) if point.value is not None]
        bars = [(at, *point.interval) for at, _, point in shown if point.interval]
        if bars:
            (axes.hlines if sideways else axes.vlines)(*np.array(bars).T, color=look["color"], linewidth=0.8)
        ring: dict[str, Any] = {
            "marker": "o",
            "markersize": 10,
            "markerfacecolor": "none",
            "color": _GREY,
            "linestyle": "",
        }
        plain: dict[str, Any] = {**look, "markersize": 4, "linestyle": "", "zorder": 3}
        hollow: dict[str, Any] = {"markerfacecolor": "white"}
        star: dict[str, Any] = {"marker": "*", "markersize": 8, "markeredgewidth": 0.6}
        real = [each for each in shown if each[2].model not in made]
        cut = [each for each in shown if each[2].model in made]
        # A starred series already has its star in the legend.
        made_label = "" if name in self.starred else "made size"
        for label, symbol, style, chosen in (
            ("", "o", plain, [each for each in real if not each[2].marks]),
            ("weak diagnostics", "o", plain | hollow, [each for each in real if each[2].marks]),
            (made_label, "*", plain | star, [each for each in cut if not each[2].marks]),
            ("made size, weak diagnostics", "*", plain | star | hollow, [each for each in cut if each[2].marks]),
            ("probe", "o", ring, [each for each in shown if each[2].model in probes]),
        ):
            if chosen:
                (line,) = axes.plot(*np.array([each[:2] for each in chosen]).T[:: -1 if sideways else 1], **style)
                self.data[line] = [_datum(name, point, ticks) for *_, point in chosen if style is not ring]
                if label:
                    grey: dict[str, Any] = {"color": _GREY, "marker": symbol}
                    self._legend[label] = Line2D([], [], **style | grey)

    def curve(self, axes: Axes, curve: Curve, *, joined: bool, nudge: float = 0) -> None:
        """Draw one curve. `nudge` shifts it sideways by that share of its range, so that intervals stay visible."""
        at = np.array([point.at for point in curve.points], dtype=float)
        if curve.line.axis is SIZE:
            x = at * max(4, at.max() / at.min()) ** nudge
            mark_sizes(axes, at.tolist())
        else:
            x = at + nudge * at.max()
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set_xlabel("Parameters" if curve.line.axis is SIZE else "RL step")
        axes.axhline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
        self.points(axes, curve.condition, curve.points, x.tolist())
        families = list(dict.fromkeys(point.family for point in curve.points))
        for family, dashes in zip(families if joined else (), cycle(_FAMILY_LINES), strict=False):
            in_family = [number for number, point in enumerate(curve.points) if point.family == family]
            values = np.array([curve.points[number].value for number in in_family], dtype=float)
            axes.plot(x[in_family], values, color=self.look(curve.condition)["color"], linewidth=0.9, linestyle=dashes)
            if len(families) > 1 and len(in_family) > 1:
                self._legend[f"{family} models"] = Line2D([], [], color=_GREY, linewidth=0.9, linestyle=dashes)
        if len(families) > 1 and not axes.child_axes:
            _name_families(axes, curve)

    def curves(self, axes: Axes, curves: Sequence[Curve], *, joined: bool = True) -> None:
        for curve, nudge in zip(curves, nudges(len(curves)), strict=True):
            self.curve(axes, curve, joined=joined, nudge=nudge)

    def band(self, axes: Axes, condition: str, posterior: Posterior | None) -> None:
        if posterior is None:
            return
        x, colour = np.linspace(posterior.x[0], posterior.x[-1], 150), self.look(condition)["color"]
        low, median, high = np.quantile(posterior.curves(x), QUANTILES, axis=0)
        axes.fill_between(10**x, low, high, color=colour, alpha=0.16, linewidth=0)
        axes.plot(10**x, median, color=colour, linewidth=1)
        self._legend["fit, with 90% band"] = Patch(color=_GREY, alpha=0.3, linewidth=0)

    def midpoint(self, axes: Axes, verdict: Verdict) -> None:
        if verdict.bracket:
            axes.axvspan(*verdict.bracket, color="#E69F00", alpha=0.15, linewidth=0)
            self._legend["holds the jump"] = Patch(color="#E69F00", alpha=0.15, linewidth=0)
        if verdict.midpoint:
            style: dict[str, Any] = {"color": _GREY, "linestyle": "--", "linewidth": 0.8}
            axes.axvline(verdict.midpoint.median, **style)
            self._legend["midpoint"] = Line2D([], [], **style)

    def parity(self, axes: Axes, condition: str, step: Range) -> None:
        style: dict[str, Any] = {"linestyle": ":", "linewidth": 1.2}
        colour = self.look(condition)["color"]
        axes.axvspan(step.low or step.median, step.high or step.median, color=colour, alpha=0.1, linewidth=0)
        line = axes.axvline(step.median, color=colour, **style)
        self.data[line] = [Datum(f"{condition} crosses parity", round(step.median, 1), 0)]
        self._legend["the fit crosses parity, with 90% interval"] = Line2D([], [], color=_GREY, **style)

    def published(
        self, axes: Axes, source: str, value: PublishedValue, at: float, tick: str = "", colour: str = "#000000"
    ) -> None:
        """Draw a published value as a cross. With a `tick`, it goes in that row of a horizontal plot."""
        style: dict[str, Any] = {"marker": "x", "markersize": 6, "linestyle": "", "zorder": 4}
        (line,) = axes.plot(*(at, value.value)[:: -1 if tick else 1], color=colour, **style)
        self.data[line] = [Datum.of(source, tick or at, value.model_dump())]
        self._legend[source] = Line2D([], [], color=_GREY if not tick else colour, **style)

    def _notices(self, task: TaskRecord, about_task: bool) -> list[str]:
        modes = set(self.results.metrics.filter(task=task.name)["mode"])
        notices = {
            "Model-written starter items, not the benchmark.": task.data == "starter",
            "Own data, not the benchmark.": about_task and task.data == "own",
            "A simulation, not a measurement.": self.results.manifest.is_simulated,
            "Choices read from written replies.": modes == {"parsed"},
            "Some models' choices read from written replies.": len(modes) > 1,
            **{view.text: about_task for view in task.views if isinstance(view, FigureNotice)},
        }
        return [notice for notice, applies in notices.items() if applies and notice]

    def finish(self, y_label: str, *, about_task: bool = True, others: Sequence[TaskRecord] = ()) -> "Chart":
        """Add the y label, the legend and any warnings, which must be in the figure since it may be copied alone."""
        tasks = self.task, *others
        for axes in self.figure.axes:
            if (place := axes.get_subplotspec()) and place.is_first_col() and not axes.get_ylabel():
                axes.set_ylabel(y_label)
        if self._legend:
            labels = sorted(self._legend, key=lambda label: label not in self.series)
            room, widths = 15 * self.figure.get_figwidth(), [len(label) + 8 for label in labels]  # In letters.
            across = len(labels) if sum(widths) <= room else max(1, int(room / max(widths)))
            words = [spoken(each) if any(each in task.prompts for task in tasks) else each for each in labels]
            self.figure.legend([self._legend[each] for each in labels], words, loc="outside upper center", ncols=across)
        if text := " ".join(dict.fromkeys(each for task in tasks for each in self._notices(task, about_task))):
            self.figure.supxlabel(
                textwrap.fill(text, int(19.5 * self.figure.get_figwidth())), fontsize=7, color="#555555"
            )
        return self
