"""The figure of made sizes beside their real siblings, with the models that check them."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

from matplotlib.axes import Axes

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.analysis.verdicts.curves import Curve, Line, Point
from selfcorrect.analysis.verdicts.made_sizes import OUTCOME_WORDS, worst
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.report.figures.drawing import INTERVALS, Chart
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import losses
from selfcorrect.tasks.record import TaskRecord

_SERIES = {"real": "real siblings", "probe": "made sizes", "anchor": "anchors", "twin": "cut the other way"}
_MOST_CURVES = 5


def _draw(chart: Chart, axes: Axes, curve: Curve, points: list[Point]) -> None:
    roles = {model.name: model.made.role for model in chart.results.manifest.models if model.made}
    # The real siblings come last, since they span the axis.
    for role, series in reversed(_SERIES.items()):
        if shown := sorted(
            (each for each in points if roles.get(each.model, "real") == role), key=lambda each: each.at
        ):
            chart.curve(axes, replace(curve, condition=series, points=tuple(shown)), joined=role != "anchor")


def _chart(results: FittedSweep, task: TaskRecord, name: str, line: Line, findings: list[Finding]) -> Chart:
    caption = (
        f"{line}. An anchor is cut to the size of a real sibling, which it should match. The line between the real "
        f"siblings' losses is what scaling predicts. {INTERVALS}"
    )
    series, gaps = list(_SERIES.values()), [check.gap for check in findings[0].checks]
    chart = Chart(results, task, name, caption, series, starred=series[1:])
    names = {
        n for gap in gaps for n in (gap.smaller, gap.parent, gap.below, gap.above, *gap.probes, *gap.twins.values())
    }
    shown = [each for each in losses(results.manifest) if each.method == line.method and each.name in names]
    first, *others = chart.panels(1 + len(findings), 3, share=False)
    _draw(chart, first, findings[0].curve, [Point(each.name, None, each.size, None, each.loss) for each in shown])
    low, high = min(each.loss for each in shown), max(each.loss for each in shown)
    first.set(ylabel="Held-out loss, nats per token", ylim=(0.95 * low, 1.05 * high))
    for axes, finding in zip(others, findings, strict=True):
        curve, outcome = finding.curve, worst([check.outcome for check in finding.checks])
        _draw(chart, axes, curve, results.made.points(curve, (each.name for each in shown)))
        title = f"Effect of {curve.condition}" if curve.is_effect else curve.condition
        axes.set_title(f"{title}:\nthe check {OUTCOME_WORDS[outcome]}")
        axes.set_ylabel(f"Change from {task.baseline_name}" if curve.is_effect else textwrap.fill(task.label, 36))
    for axes in (first, *others):
        axes.set_xlim(min(each.size for each in shown) / 1.15, max(each.size for each in shown) * 1.15)
    return chart.finish("")


def made_charts(results: FittedSweep, task: TaskRecord) -> Iterator[Chart]:
    by_line: dict[Line, list[Finding]] = {}
    for finding in results.fits.findings:
        curve = finding.curve
        if curve.line.method and (curve.task, curve.metric.removesuffix(CHANGE)) == (task.name, task.headline):
            by_line.setdefault(curve.line, []).append(finding)
    for number, (line, findings) in enumerate(by_line.items(), 1):
        shown = sorted(findings, key=lambda finding: finding.curve.is_effect)[:_MOST_CURVES]
        yield _chart(results, task, f"made-{number}", line, shown)
