"""Fits every curve of a sweep, and adds to each verdict the notes and caveats that a reader needs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import polars as pl

from selfcorrect.analysis.criteria import AnalysedTask
from selfcorrect.analysis.estimates.intervals import Estimate, Resamples
from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    FLAG_SEPARATOR,
    FRAME_DIFFERS,
    INSTRUCTED,
    MOSTLY_WORDING,
    control_among,
)
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.caveats import ABSENT, Caveat, Context, caveats_from_context, caveats_from_points
from selfcorrect.analysis.verdicts.curves import Curve, Line, Placed, Point, curves_of, lines_of, runs_of
from selfcorrect.analysis.verdicts.fit import correlation_of
from selfcorrect.analysis.verdicts.made_sizes import OUTCOME_WORDS, Check, MadeSizes, MaybeMade, check_note, worst
from selfcorrect.analysis.verdicts.parity import Parity, find_parity
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import CONFIDENT, LIKELY, MIN_POINTS, SIZE, STEP, Axis, Verdict, judge
from selfcorrect.common.formatting import counted, listed, short_count

NoteCode = Literal[
    "left_out", "frame_differs", "weak_cells", "ends_differ", "made_sizes", "starts_with_bias", "top_option_only"
]


class Note(NamedTuple):
    """A remark on a verdict. `code` says which kind it is, and `text` says it to the reader."""

    code: NoteCode
    text: str
    is_doubt: bool = False  # A doubt might change how the verdict is read, and so is always shown with it.


@dataclass(frozen=True)
class Neighbours:
    """Two points of a curve, and the paired change from the first to the second."""

    first: Point
    second: Point
    change: Estimate


@dataclass
class Finding:
    """One curve, its verdict, and all that is reported beside the verdict."""

    curve: Curve
    verdict: Verdict
    notes: list[Note] = field(default_factory=list)
    neighbours: list[Neighbours] = field(default_factory=list)
    parity: Parity | None = None
    caveats: list[Caveat] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # The checks of its family's made sizes.
    as_if_passed: Verdict | None = None  # The verdict if every made size counted whose check has not failed.
    made_sizes: list[int] = field(default_factory=list)

    @property
    def to_probe(self) -> Verdict:
        """The verdict from which the next probe is chosen."""
        return self.as_if_passed if self.as_if_passed and self.verdict.word == "unresolved" else self.verdict

    @property
    def left_out(self) -> list[int]:
        """The sizes or steps that the fit could not use. A probe near one of them would do no better."""
        return [point.at for point in self.curve.points if point.why_left_out and point.at]

    @property
    def tried(self) -> list[int]:
        return [*self.left_out, *self.made_sizes]

    @property
    def doubts(self) -> list[str]:
        """The sentences that must be shown wherever the verdict is."""
        return [*(each.sentence for each in self.caveats), *(note.text for note in self.notes if note.is_doubt)]

    @property
    def items(self) -> int | None:
        """The number of items behind each point."""
        return max((point.n or 0 for point in self.curve.fitted), default=0) or None

    @property
    def needs_wordings(self) -> bool:
        """Whether the choice of wordings is most of the error at most of its points."""
        flags = [(point.row.get("flags") or "").split(FLAG_SEPARATOR) for point in self.curve.fitted]
        return 2 * sum(MOSTLY_WORDING in point_flags for point_flags in flags) > len(flags)

    @property
    def p_trend(self) -> float:
        return 1 - self.verdict.posterior.p_flat if self.verdict.posterior else 0

    @property
    def p_narrow(self) -> float:
        return self.verdict.posterior.p_narrow if self.verdict.posterior else 0


@dataclass(frozen=True)
class Findings:
    """All of a sweep's findings, the notes on them as a whole, and the settings that they were fitted with."""

    findings: list[Finding]
    notes: list[str]
    choice: StepChoice
    factor: float


def _judge(curve: Curve, resamples: Resamples, factor: float, points: Sequence[Point] | None = None) -> Verdict:
    points = curve.fitted if points is None else points
    stored = [resamples.get((point.model, curve.task, curve.condition, curve.metric)) for point in points]
    correlation = None
    known = [estimate for estimate in stored if estimate]
    if known and len(known) == len(points):
        correlation = correlation_of([each.draws for each in known], min(each.fewest_units for each in known))
    triples = [(point.at, point.value or 0, point.se or 0) for point in points]
    return judge(triples, curve.line.axis, factor, families=[each.family for each in points], correlation=correlation)


def _cell_notes(curve: Curve, verdict: Verdict, resamples: Resamples, factor: float) -> Iterator[Note]:
    show = curve.line.axis.show
    for reason in dict.fromkeys(point.why_left_out for point in curve.points if point.why_left_out and point.at):
        sizes = ", ".join(show(point.at) for point in curve.points if point.why_left_out == reason)
        yield Note("left_out", f"Left out: {sizes}, as {reason}.", is_doubt=True)
    # Step 0 is outside the fit, and so not among the weak cells, but changes and parity are read from it.
    odd = [show(point.at) for point in curve.points if FRAME_DIFFERS in point.marks]
    if curve.line.axis is STEP and odd:
        text = f"The chat template differs at {', '.join(odd)} ({FRAME_DIFFERS}), which may itself move the curve."
        yield Note("frame_differs", text, is_doubt=True)
    if marks := Counter(mark for point in curve.fitted for mark in point.marks):
        note = f"Weak cells, of {len(curve.fitted)}: {', '.join(f'{mark} on {n}' for mark, n in marks.items())}."
        clean = [point for point in curve.fitted if not point.marks]
        if clean and (without := _judge(curve, resamples, factor, clean)).word != verdict.word:
            yield Note("weak_cells", f"{note} Without them the verdict is {without.word}.", is_doubt=True)
        else:
            yield Note("weak_cells", note)


def _paired(curve: Curve, pairs: Iterable[tuple[Point, Point]], resamples: Resamples) -> Iterator[Neighbours]:
    """Yield the change between each pair of points. Every model answers the same items, so it is paired."""
    keys = {point: (point.model, curve.task, curve.condition, curve.metric) for point in curve.points}
    for first, second in pairs:
        if keys[first] in resamples and keys[second] in resamples:
            change = resamples[keys[second]].change_from(resamples[keys[first]])
            if change.se == 0 and first.se and second.se:
                change = Estimate.stated(change.value, max(first.se, second.se), second.model)
            yield Neighbours(first, second, change)


def _drift_notes(ends: Iterable[Neighbours], axis: Axis) -> Iterator[Note]:
    """Yield a note if the curve's ends differ. The fit allows for scatter between models, and so can miss that."""
    for pair in ends:
        if pair.change.se and pair.change.excludes_zero:
            assert pair.change.interval is not None
            low, high = pair.change.interval
            yield Note(
                "ends_differ",
                f"The ends do differ, by {pair.change.value:+.3g} [{low:+.3g}, {high:+.3g}] from "
                f"{axis.show(pair.first.at)} to {axis.show(pair.second.at)} when paired by item. "
                "That may be a trend too small for the fit, or scatter between models.",
                is_doubt=True,
            )


def _finding(curve: Curve, resamples: Resamples, factor: float) -> Finding:
    verdict = _judge(curve, resamples, factor)
    finding = Finding(curve, verdict, list(_cell_notes(curve, verdict, resamples, factor)))
    measured = [point for point in curve.points if point.value is not None]
    if len(verdict.x) < MIN_POINTS:
        finding.neighbours = list(_paired(curve, pairwise(measured), resamples))
    elif finding.p_trend < CONFIDENT and not verdict.moves and measured[0].family == measured[-1].family:
        finding.notes += _drift_notes(_paired(curve, [(measured[0], measured[-1])], resamples), curve.line.axis)
    return finding


def _with_made_sizes(curve: Curve, made: MadeSizes, factor: float) -> list[Finding]:
    """Return the curve's finding, and then one for each method by which sizes were made for it."""
    if (extended := made.extend(curve)) is None:
        return [_finding(curve, made.resamples, factor)]
    finding = _finding(extended.counted, made.resamples, factor)
    alone = {method: _finding(each, made.resamples, factor) for method, each in extended.alone.items()}
    finding.checks = extended.checks
    finding.as_if_passed = _judge(extended.as_if_passed, made.resamples, factor)
    for check in extended.checks:
        of_method = alone[check.gap.method]
        of_method.checks.append(check)
        points = [point for point in of_method.curve.points if point.model in (*check.gap.probes, check.gap.parent)]
        finding.made_sizes += [point.at for point in points[:-1]]
        verdict = _judge(of_method.curve, made.resamples, factor, [each for each in points if not each.why_left_out])
        finding.notes.append(Note("made_sizes", check_note(check, points, verdict)))
    for of_method in alone.values():
        outcome = OUTCOME_WORDS[worst([check.outcome for check in of_method.checks])]
        of_method.notes.append(
            Note("made_sizes", f"A cut can fake a threshold. Its anchor check {outcome}.", is_doubt=True)
        )
    return [finding, *alone.values()]


def _starts_with_the_bias(effect: Finding, bias: Finding, factor: float) -> bool:
    """Return whether an effect appears where the bias that it removes appears."""
    effect_midpoint = effect.verdict.midpoint
    bias_midpoint = bias.verdict.midpoint
    posterior = bias.verdict.posterior
    if not (effect_midpoint and bias_midpoint and posterior) or min(effect.p_trend, bias.p_trend) < CONFIDENT:
        return False
    start, end = abs(posterior.curves(posterior.x[[0, -1]]).mean(axis=0))
    is_near = abs(math.log(effect_midpoint.median / bias_midpoint.median)) <= math.log(factor)
    return bool(start < ABSENT * end) and is_near


def _add_notes_across_curves(found: Mapping[tuple[str, str, Line], Finding], task: AnalysedTask, factor: float) -> None:
    """Add the notes that come from comparing a task's curves with one another."""
    for (condition, metric, line), finding in found.items():
        baseline = task.baselines.get(condition)
        bias = found.get((baseline or "", metric.removesuffix(CHANGE), line))
        if finding.curve.is_effect and bias and _starts_with_the_bias(finding, bias, factor):
            assert bias.verdict.midpoint is not None
            start = line.axis.show(bias.verdict.midpoint.median)
            text = f"The bias under {baseline} itself appears near {start}, so there was little to correct below it."
            finding.notes.append(Note("starts_with_bias", text))
        if metric.removesuffix(CHANGE) == task.headline and task.from_probabilities:
            smooth = found.get((condition, metric.replace(task.headline, task.from_probabilities), line))
            if smooth and smooth.verdict.posterior and finding.p_narrow >= LIKELY and smooth.p_narrow < 0.5:
                text = (
                    f"The jump shows only in the top option. From the probabilities the verdict is "
                    f"{smooth.verdict.word}, so it may be an artefact of the metric."
                )
                finding.notes.append(Note("top_option_only", text, is_doubt=True))


def _parity(level: Curve, resamples: Resamples, factor: float) -> Parity | None:
    posterior = _judge(level, resamples, factor).posterior
    if posterior is None:
        return None
    first, last = level.points[0], level.fitted[-1]
    if last.interval is None:
        return None
    at_step_zero = first.interval if first.at == 0 else None
    return find_parity(posterior, at_step_zero, last.interval)


def _add_caveats(
    findings: Iterable[Finding], rows: pl.DataFrame, resamples: Resamples, task: AnalysedTask, factor: float
) -> None:
    points = {(row["condition"], row["metric"], row["model"]): Point.of(row, 0) for row in rows.iter_rows(named=True)}
    control = control_among(task.prompts)
    graded = [name for name, record in task.prompts.items() if record.get("specificity")]

    def refit(curve: Curve, metric: str) -> Verdict:
        known = [(each, points.get((curve.condition, metric, each.model))) for each in curve.points]
        others = tuple(replace(other, at=each.at, family=each.family) for each, other in known if other)
        return _judge(replace(curve, metric=metric, points=others), resamples, factor)

    for finding in findings:
        curve, verdict = finding.curve, finding.verdict
        rewordings = graded if curve.condition in (*graded, INSTRUCTED) else []
        baseline = task.baselines.get(curve.condition)
        context = Context(
            points,
            baseline,
            control,
            rewordings,
            task.skill,
            task.abstentions,
            task.criteria.margin,
            partial(refit, curve),
        )
        finding.caveats = [
            *caveats_from_context(curve, verdict, context),
            *caveats_from_points(verdict, curve.line.axis, factor),
        ]


def _uncontrolled(findings: Sequence[Finding], tasks: Sequence[AnalysedTask]) -> Iterator[str]:
    moving = {
        (each.curve.task, each.curve.condition) for each in findings if each.curve.is_effect and each.verdict.moves
    }
    names = [task.name for task in tasks if (task.name, INSTRUCTED) in moving and not control_among(task.prompts)]
    if names:
        yield f"For {listed(names)}, no irrelevant sentence (Q+Irrelevant) was run, so a placebo is not ruled out."


def _sweep_notes(findings: Sequence[Finding], models: Sequence[Placed], choice: StepChoice) -> Iterator[str]:
    tested = sum(finding.verdict.posterior is not None for finding in findings)
    if tested > 1:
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


def _findings_of_task(
    task: AnalysedTask, lines: Mapping[Line, Sequence[Placed]], made: MadeSizes, factor: float, asked: Sequence[str]
) -> list[Finding]:
    found: dict[tuple[str, str, Line], Finding] = {}
    rows = made.metrics.filter(task=task.name, slice=ALL)
    headlines = [metric for metric in (task.headline, task.from_probabilities) if metric]
    for metric in asked or headlines:
        levels = list(curves_of(rows, lines, task.name, metric))
        changes = list(curves_of(rows, lines, task.name, metric + CHANGE))
        # Where nothing is contrasted, each condition's own level is all that there is to fit.
        fits_every_level = bool(asked) and not changes
        baselines = [curve for curve in levels if fits_every_level or not task.baselines.get(curve.condition)]
        for curve in [*changes, *baselines]:
            for finding in _with_made_sizes(curve, made, factor):
                found[curve.condition, curve.metric, finding.curve.line] = finding
        has_parity = task.has_parity and metric in headlines
        for level in levels:
            fitted_metric = metric if level in baselines else metric + CHANGE
            owner = found.get((level.condition, fitted_metric, level.line))
            if owner and has_parity and level.line.axis is STEP:
                owner.parity = _parity(level, made.resamples, factor)
    _add_notes_across_curves(found, task, factor)
    _add_caveats(found.values(), rows, made.resamples, task, factor)
    return list(found.values())


def find(
    metrics: pl.DataFrame,
    resamples: Resamples,
    models: Sequence[Placed],
    tasks: Sequence[AnalysedTask],
    choice: StepChoice,
    factor: float,
    asked: Sequence[str] = (),
    all_models: Sequence[MaybeMade] = (),
    arm_lines: Mapping[Line, Sequence[Placed]] | None = None,
) -> Findings:
    """Fit each intervention's effect, and the baseline itself, along size and along steps.

    `asked` names metrics to fit in place of the tasks' headlines. A contrast among them is fitted alone. `all_models`
    includes the made sizes, which `models` does not.
    """
    lines = {**lines_of(models, choice), **(arm_lines or {})}
    made = MadeSizes(all_models, metrics, resamples)
    findings = [finding for task in tasks for finding in _findings_of_task(task, lines, made, factor, asked)]
    findings.sort(key=lambda finding: finding.curve.line.axis is not SIZE)
    notes = [*_sweep_notes(findings, models, choice), *_uncontrolled(findings, tasks)]
    return Findings(findings, notes, choice, factor)
