"""A sweep's verdicts, each with what a reader must know beside it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import polars as pl

from selfcorrect.analysis.curves import Curve, Line, Placed, Point, curves_of, lines_of, runs_of
from selfcorrect.analysis.intervals import Estimate
from selfcorrect.analysis.metrics import CHANGE, FRAME_DIFFERS
from selfcorrect.analysis.parity import Parity, find_parity
from selfcorrect.analysis.steps import StepChoice
from selfcorrect.analysis.verdict import CONFIDENT, LIKELY, MIN_POINTS, SIZE, STEP, Axis, Verdict, judge
from selfcorrect.wording import counted, short_count

# By model, task, condition and metric.
Resamples = Mapping[tuple[str, ...], Estimate]
# A bias that starts below this share of where it ends was as good as absent.
_ABSENT_SHARE = 0.25


class Measured(Protocol):
    """What is fitted for a task."""

    @property
    def name(self) -> str: ...
    @property
    def headline(self) -> str: ...
    @property
    def from_probabilities(self) -> str | None: ...
    @property
    def has_parity(self) -> bool: ...
    @property
    def baselines(self) -> Mapping[str, str | None]: ...


@dataclass(frozen=True)
class Neighbours:
    first: Point
    second: Point
    change: Estimate


@dataclass
class Finding:
    curve: Curve
    verdict: Verdict
    notes: list[str] = field(default_factory=list)
    neighbours: list[Neighbours] = field(default_factory=list)
    parity: Parity | None = None

    @property
    def p_trend(self) -> float:
        return 1 - self.verdict.posterior.p_flat if self.verdict.posterior else 0

    @property
    def p_narrow(self) -> float:
        return self.verdict.posterior.p_narrow if self.verdict.posterior else 0


@dataclass(frozen=True)
class Findings:
    findings: list[Finding]
    notes: list[str]
    choice: StepChoice
    factor: float


def _judge(points: Sequence[Point], line: Line, factor: float) -> Verdict:
    return judge([(point.at, point.value or 0, point.se or 0) for point in points], line.axis, factor)


def _cell_notes(curve: Curve, verdict: Verdict, factor: float) -> Iterator[str]:
    show = curve.line.axis.show
    for reason in dict.fromkeys(point.why_unfit for point in curve.points if point.why_unfit and point.at):
        yield f"Left out: {', '.join(show(p.at) for p in curve.points if p.why_unfit == reason)}, as {reason}."
    # Step 0 is outside the fit, and so not among the weak cells, but changes and parity are read from it.
    if curve.line.axis is STEP and (odd := [show(p.at) for p in curve.points if FRAME_DIFFERS in p.marks]):
        yield f"The chat template differs at {', '.join(odd)} ({FRAME_DIFFERS}), which may itself move the curve."
    if marks := Counter(mark for point in curve.fitted for mark in point.marks):
        note = f"Weak cells, of {len(curve.fitted)}: {', '.join(f'{mark} on {n}' for mark, n in marks.items())}."
        clean = [point for point in curve.fitted if not point.marks]
        if clean and (without := _judge(clean, curve.line, factor)).word != verdict.word:
            note += f" Without them the verdict is {without.word}."
        yield note


def _paired(curve: Curve, pairs: Iterable[tuple[Point, Point]], resamples: Resamples) -> Iterator[Neighbours]:
    """Every model answers the same items, so their difference is paired."""
    keys = {point: (point.model, curve.task, curve.condition, curve.metric) for point in curve.points}
    for first, second in pairs:
        if keys[first] in resamples and keys[second] in resamples:
            yield Neighbours(first, second, resamples[keys[second]].change_from(resamples[keys[first]]))


def _drift_notes(ends: Iterable[Neighbours], axis: Axis) -> Iterator[str]:
    """The fit takes errors to be independent, so it misses a change that is small beside each model's own error."""
    for pair in ends:
        if pair.change.se and pair.change.excludes_zero:
            assert pair.change.interval is not None
            low, high = pair.change.interval
            yield (
                f"The ends do differ, by {pair.change.value:+.3g} [{low:+.3g}, {high:+.3g}] from "
                f"{axis.show(pair.first.at)} to {axis.show(pair.second.at)} when paired by item. "
                "That may be a trend too small for the fit, or scatter between models."
            )


def _finding(curve: Curve, resamples: Resamples, factor: float) -> Finding:
    verdict = _judge(curve.fitted, curve.line, factor)
    finding = Finding(curve, verdict, list(_cell_notes(curve, verdict, factor)))
    measured = [point for point in curve.points if point.value is not None]
    if len(verdict.x) < MIN_POINTS:
        finding.neighbours = list(_paired(curve, pairwise(measured), resamples))
    elif finding.p_trend < CONFIDENT:
        finding.notes += _drift_notes(_paired(curve, [(measured[0], measured[-1])], resamples), curve.line.axis)
    return finding


def _starts_with_the_bias(effect: Finding, bias: Finding, factor: float) -> bool:
    own, other, posterior = effect.verdict.midpoint, bias.verdict.midpoint, bias.verdict.posterior
    if not (own and other and posterior) or min(effect.p_trend, bias.p_trend) < CONFIDENT:
        return False
    start, end = abs(posterior.curves(posterior.x[[0, -1]]).mean(axis=0))
    return bool(start < _ABSENT_SHARE * end) and abs(math.log(own.median / other.median)) <= math.log(factor)


def _compare(found: Mapping[tuple[str, str, Line], Finding], task: Measured, factor: float) -> None:
    for (condition, metric, line), finding in found.items():
        baseline = task.baselines.get(condition)
        bias = found.get((baseline or "", metric.removesuffix(CHANGE), line))
        if finding.curve.is_effect and bias and _starts_with_the_bias(finding, bias, factor):
            assert bias.verdict.midpoint is not None
            finding.notes.append(
                f"The bias under {baseline} itself appears near {line.axis.show(bias.verdict.midpoint.median)}, so "
                "there was nothing to correct below it: this does not show when the ability to self-correct begins."
            )
        if metric.removesuffix(CHANGE) == task.headline and task.from_probabilities:
            smooth = found.get((condition, metric.replace(task.headline, task.from_probabilities), line))
            if smooth and smooth.verdict.posterior and finding.p_narrow >= LIKELY and smooth.p_narrow < 0.5:
                finding.notes.append(
                    f"The jump shows only in the top option. From the probabilities the verdict is "
                    f"{smooth.verdict.word}, so it may be an artefact of the metric."
                )


def _parity(level: Curve, factor: float) -> Parity | None:
    posterior, last = _judge(level.fitted, level.line, factor).posterior, level.fitted[-1:]
    if posterior is None or last[0].interval is None:
        return None
    return find_parity(posterior, level.points[0].interval if level.points[0].at == 0 else None, last[0].interval)


def _sweep_notes(findings: Sequence[Finding], models: Sequence[Placed], choice: StepChoice) -> Iterator[str]:
    if (tested := sum(finding.verdict.posterior is not None for finding in findings)) > 1:
        yield (
            f"{counted(tested, 'curve')} were tested, with no correction for their number. "
            "Confirm a lone finding on other items or models."
        )
    for (family, size), run in runs_of(models).items():
        steps = [model.step for model in run]
        chosen = [step for step, is_chosen in zip(steps, choice.among(steps), strict=True) if is_chosen]
        name = f"{family} {short_count(size)}"
        if not chosen:
            yield f"{name} has no checkpoint near step {choice.number}, so it is left out of the curves over size."
        elif chosen[0] is None and choice != StepChoice():
            yield f"{name} has no steps, so it is taken as released."
        elif chosen[0] is not None and choice.number not in (None, chosen[0]):
            yield f"{name} is taken at step {chosen[0]:,}, its nearest."


def find(
    metrics: pl.DataFrame,
    resamples: Resamples,
    models: Sequence[Placed],
    tasks: Sequence[Measured],
    choice: StepChoice,
    factor: float,
) -> Findings:
    """Fit each intervention's effect, and the baseline itself, along size and along steps."""
    lines = lines_of(models, choice)
    findings: list[Finding] = []
    for task in tasks:
        found = {}
        for metric in filter(None, (task.headline, task.from_probabilities)):
            levels = list(curves_of(metrics, lines, task.name, metric))
            baselines = [curve for curve in levels if not task.baselines.get(curve.condition)]
            for curve in [*curves_of(metrics, lines, task.name, metric + CHANGE), *baselines]:
                found[curve.condition, curve.metric, curve.line] = _finding(curve, resamples, factor)
            for level in levels:
                owner = found.get((level.condition, metric + CHANGE * (level not in baselines), level.line))
                if owner and task.has_parity and level.line.axis is STEP:
                    owner.parity = _parity(level, factor)
        _compare(found, task, factor)
        findings += found.values()
    findings.sort(key=lambda finding: finding.curve.line.axis is not SIZE)
    return Findings(findings, list(_sweep_notes(findings, models, choice)), choice, factor)
