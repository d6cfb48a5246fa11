"""Chooses which of a sweep's candidates to measure next, over all of its curves."""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from selfcorrect.analysis.estimates.metrics import NOT_LEARNT
from selfcorrect.analysis.verdicts.curves import Line, at_step
from selfcorrect.analysis.verdicts.next_probe import next_point, rank
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.models.spec import absolute_if_folder
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Candidate

K = TypeVar("K")
_STEPS_TRIED = 80


@dataclass(frozen=True)
class ChosenProbe:
    candidate: Candidate
    why: str


@dataclass(frozen=True)
class CurveAdvice:
    finding: Finding
    at: float
    why: str
    closest: Candidate | None


def unsettled(results: FittedSweep) -> list[Finding]:
    """Return the unresolved findings: those of effects or, in a grid without effects, those of any curve."""
    findings = [each for each in results.fits.findings if each.curve.is_effect] or results.fits.findings
    return [each for each in findings if each.verdict.word == "unresolved" and not each.curve.line.method]


def _at(candidate: Candidate, line: Line) -> int:
    return candidate.size if line.axis is SIZE else candidate.step or 0


def _eligible(results: FittedSweep, line: Line, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that would become a point on this line."""
    if line not in results.lines:  # An arm's points are means over seeds, which no one model adds to.
        return []
    if line.axis is SIZE:
        # A further family's first model only fixes that family's offset, so a pooled line asks for its largest family.
        family = line.family or Counter(model.family for model in results.lines[line]).most_common(1)[0][0]
        measured = {(model.family, model.size) for model in results.manifest.models}
        new = [each for each in candidates if (each.family, each.size) not in measured]
        return [each for each in at_step(new, results.choice) if each.family == family]
    steps = [model.step or 0 for model in results.lines[line]]
    same_run = [each for each in candidates if (each.family, each.size) == (line.family, line.size)]
    return [each for each in same_run if each.step not in steps and steps[0] < (each.step or 0) < steps[-1]]


def _unmeasured(results: FittedSweep, skip: Collection[str] = (), *, with_known: bool) -> list[Candidate]:
    manifest = results.manifest
    taken = {*skip, *(absolute_if_folder(model.name) for model in manifest.models)}
    siblings = manifest.known_siblings if with_known else []
    listed = {each.name: each for each in (*siblings, *manifest.candidates)}
    return [each for each in listed.values() if each.name not in taken]


def advice(results: FittedSweep) -> Iterator[CurveAdvice]:
    """Yield the best size or step for each unresolved curve, whether or not a model has it."""
    candidates = _unmeasured(results, with_known=True)
    for finding in unsettled(results):
        line = finding.curve.line
        if best := next_point(finding.to_probe, line.axis, finding.tried):
            eligible = _eligible(results, line, candidates)
            merits = rank(finding.verdict, [_at(each, line) for each in eligible], line.axis, finding.left_out).merits
            useful = [each for each, merit in zip(eligible, merits, strict=True) if merit > 0]
            gap = partial(bisect, [point.at for point in finding.curve.points])
            useful = [each for each in useful if gap(_at(each, line)) == gap(best[0])]
            distances = [(abs(math.log(_at(each, line) / best[0])), each) for each in useful]
            yield CurveAdvice(finding, *best, min(distances, key=lambda pair: pair[0])[1] if distances else None)


def most_useful(merits: Mapping[K, Sequence[tuple[float, str]]]) -> tuple[K, str]:
    """Return the key whose merits add up to the most, and the reason for its largest merit."""
    best = max(merits, key=lambda key: sum(merit for merit, _ in merits[key]))
    return best, max(merits[best], key=lambda pair: pair[0])[1]


def pick(results: FittedSweep, skip: Collection[str] = (), *, with_known: bool = False) -> ChosenProbe | None:
    """Return the most useful candidate. A model serves every curve that it lies on, so its merits add up."""
    candidates = _unmeasured(results, skip, with_known=with_known)
    merits: defaultdict[Candidate, list[tuple[float, str]]] = defaultdict(list)
    for finding in unsettled(results):
        line = finding.curve.line
        eligible = _eligible(results, line, candidates)
        ranking = rank(finding.verdict, [_at(each, line) for each in eligible], line.axis, finding.left_out)
        for candidate, merit in zip(eligible, ranking.merits, strict=True):
            if merit > 0:
                merits[candidate].append((merit, f"for {finding.curve}, {ranking.why}"))
    return ChosenProbe(*most_useful(merits)) if merits else None


def step_to_add(results: FittedSweep) -> tuple[int, str] | None:
    """Return the most useful further step of the sweep's own RL runs, and why. Runs that did not learn get none."""
    merits: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
    for finding in unsettled(results):
        taken = [point.at for point in finding.curve.points]
        if finding.curve.line.axis is STEP and all(each.code != NOT_LEARNT for each in finding.caveats):
            steps = sorted({round(each) for each in np.geomspace(1, taken[-1], _STEPS_TRIED)} - set(taken))
            ranking = rank(finding.verdict, steps, STEP, finding.left_out)
            for step, merit in zip(steps, ranking.merits, strict=True):
                reasons = merits[step]  # Every step is entered, so that the earliest wins a tie.
                if merit > 0:
                    reasons.append((merit, f"for {finding.curve}, {ranking.why}"))
    useful = {step: reasons for step, reasons in merits.items() if reasons}
    return most_useful(useful) if useful else None


def has_failed(finding: Finding) -> bool:
    """Whether every way of making sizes for this curve has failed its check, so that more would not count."""
    return bool(finding.checks) and all(check.outcome == "failed" for check in finding.checks)


def why_no_probe(results: FittedSweep) -> str:
    if not (findings := unsettled(results)):
        return "every verdict is settled"
    if any(map(has_failed, findings)):
        return "the made sizes failed their anchor check, so more of them would not count"
    return "no candidate would help"
