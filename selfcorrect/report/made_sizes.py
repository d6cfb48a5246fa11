"""Made sizes in the report: what is said of them, their held-out losses, and their figure."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.analysis.made_sizes import OUTCOME_WORDS, expected_loss, loss_of, worst
from selfcorrect.analysis.verdicts.curves import Curve, Line, Point
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.common.formatting import short_count
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import MakingSettings, Manifest, ModelRecord
from selfcorrect.tasks.record import TaskRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from selfcorrect.report.figures.drawing import Chart

_SERIES = {"real": "real siblings", "probe": "made sizes", "anchor": "anchors", "twin": "cut the other way"}
_MOST_CURVES = 5


def made_probes(manifest: Manifest) -> list[ModelRecord]:
    """Return the sizes that were made for the curves, without the models that only check them."""
    return [model for model in manifest.models if model.made and model.made.role == "probe"]


def check_summary(findings: Iterable[Finding]) -> str | None:
    """Say how the worst of these findings' anchor checks came out, or return None if they have none."""
    outcomes = [check.outcome for finding in findings for check in finding.checks]
    return f"anchor check {OUTCOME_WORDS[worst(outcomes)]}" if outcomes else None


def making_flags(settings: MakingSettings) -> list[str]:
    """Return the options of `selfcorrect probe --make` that make a further size in the same way."""
    flags = ["--make-tokens", str(settings.tokens)]
    if settings.text:
        flags += ["--make-text", settings.text]
    if settings.maker:
        return [*flags, "--maker", settings.maker]
    return [*flags, "--make-cut", settings.cut]


class Loss(NamedTuple):
    name: str
    size: int
    role: str  # "probe", "anchor" or "twin", or "real" for a published sibling.
    method: str
    loss: float
    expected: float | None


def losses(manifest: Manifest) -> Iterator[Loss]:
    """Yield the held-out losses. A real sibling has one for each method, since their texts may differ."""
    sizes, seen = {model.name: model.size or 1 for model in manifest.models}, set()
    for model in sorted(manifest.models, key=lambda model: model.size or 0):
        if (made := model.made) and model.size and {made.smaller, made.parent} <= sizes.keys():
            expected = expected_loss(made, model.size, sizes[made.smaller], sizes[made.parent])
            yield Loss(model.name, model.size, made.role, made.method, loss_of(made, model.name), expected)
            for name in (each for each in (made.smaller, made.parent) if (each, made.method) not in seen):
                seen.add((name, made.method))
                yield Loss(name, sizes[name], "real", made.method, loss_of(made, name), None)


def loss_lines(manifest: Manifest) -> list[str]:
    lines = (
        f"  {short_count(each.size):>6}  {each.loss:.3f}"
        + (f", where scaling predicts {each.expected:.3f}" if each.expected else "")
        + f": {each.name}"
        for each in sorted(losses(manifest), key=lambda each: (each.size, each.role != "real"))
    )
    return list(dict.fromkeys(lines))


def _draw(chart: "Chart", axes: "Axes", curve: Curve, points: list[Point]) -> None:
    roles = {model.name: model.made.role for model in chart.results.manifest.models if model.made}
    # The real siblings come last, since they span the axis.
    for role, series in reversed(_SERIES.items()):
        if shown_models := sorted(
            (each for each in points if roles.get(each.model, "real") == role), key=lambda each: each.at
        ):
            chart.curve(axes, replace(curve, condition=series, points=tuple(shown_models)), joined=role != "anchor")


def _chart(results: FittedSweep, task: TaskRecord, name: str, line: Line, findings: list[Finding]) -> "Chart":
    from selfcorrect.report.figures.drawing import INTERVALS, Chart  # The terminal's summary needs no matplotlib.

    caption = (
        f"{line}. An anchor is cut to the size of a real sibling, which it should match. The line between the real "
        f"siblings' losses is what scaling predicts. {INTERVALS}"
    )
    series, gaps = list(_SERIES.values()), [check.gap for check in findings[0].checks]
    chart = Chart(results, task, name, caption, series, starred=series[1:])
    names = {
        n for gap in gaps for n in (gap.smaller, gap.parent, gap.below, gap.above, *gap.probes, *gap.twins.values())
    }
    shown_models = [each for each in losses(results.manifest) if each.method == line.method and each.name in names]
    first, *others = chart.panels(1 + len(findings), 3, share=False)
    _draw(
        chart, first, findings[0].curve, [Point(each.name, None, each.size, None, each.loss) for each in shown_models]
    )
    low, high = min(each.loss for each in shown_models), max(each.loss for each in shown_models)
    first.set(ylabel="Held-out loss, nats per token", ylim=(0.95 * low, 1.05 * high))
    for axes, finding in zip(others, findings, strict=True):
        curve, outcome = finding.curve, worst([check.outcome for check in finding.checks])
        _draw(chart, axes, curve, results.made.points(curve, (each.name for each in shown_models)))
        title = f"Effect of {curve.condition}" if curve.is_effect else curve.condition
        axes.set_title(f"{title}:\nthe check {OUTCOME_WORDS[outcome]}")
        axes.set_ylabel(f"Change from {task.baseline_name}" if curve.is_effect else textwrap.fill(task.label, 36))
    for axes in (first, *others):
        axes.set_xlim(min(each.size for each in shown_models) / 1.15, max(each.size for each in shown_models) * 1.15)
    return chart.finish("")


def made_charts(results: FittedSweep, task: TaskRecord) -> Iterator["Chart"]:
    by_line: dict[Line, list[Finding]] = {}
    for finding in results.fits.findings:
        curve = finding.curve
        if curve.line.method and (curve.task, curve.metric.removesuffix(CHANGE)) == (task.name, task.headline):
            by_line.setdefault(curve.line, []).append(finding)
    for number, (line, findings) in enumerate(by_line.items(), 1):
        shown = sorted(findings, key=lambda finding: finding.curve.is_effect)[:_MOST_CURVES]
        yield _chart(results, task, f"made-{number}", line, shown)
