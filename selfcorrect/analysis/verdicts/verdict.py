"""Says whether one curve's change is sharp, gradual, absent or unresolved, and where it lies."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from selfcorrect.analysis.estimates.statistics import Floats
from selfcorrect.analysis.verdicts.fit import SAME_X, SHARP_SHARE, Ladder, Posterior, distinct
from selfcorrect.analysis.verdicts.patterns import Movement, Pattern, describe, furthest_apart
from selfcorrect.common.formatting import counted, probability, short_count

MIN_POINTS = 5
MIN_POINTS_FOR_A_PATTERN = 3
DEFAULT_FACTOR = 2.0
CONFIDENT = 0.9
LIKELY = 0.8
QUANTILES = (0.05, 0.5, 0.95)

Word = Literal["sharp", "gradual", "none", "unresolved"]


@dataclass(frozen=True)
class Axis:
    """What a curve runs along: model size, or training step."""

    name: Literal["size", "step"]
    # The correlation of neighbouring points' scatter. For checkpoints of one run it is assumed, not estimated.
    correlation: float

    def show(self, value: float) -> str:
        return short_count(value) if self.name == "size" else f"step {value:,.0f}"

    def between(self, low: float, high: float) -> str:
        return f"between {self.show(low)} and {self.show(high)}"


SIZE = Axis("size", 0.0)
STEP = Axis("step", 0.7)


class Range(NamedTuple):
    """A median in its 90% interval. None is an open end."""

    low: float | None
    median: float
    high: float | None


@dataclass(frozen=True)
class Verdict:
    """The judgement that one curve's change is sharp, gradual, absent or unresolved, with the reason.

    `midpoint` is a size or a step. `width` and `x`, the distinct points, are in decades.
    """

    word: Word
    reason: str
    ladder: Ladder
    midpoint: Range | None = None
    width: Range | None = None
    fit: Posterior | None = None  # There is no fit with fewer than three points.
    pattern: Pattern | None = None
    bracket: tuple[float, float] | None = None  # The two measured sizes or steps between which it jumps.
    turn: float | None = None  # Where an uneven curve turns, in decades.

    @property
    def x(self) -> Floats:
        return distinct(self.ladder.x)

    @property
    def posterior(self) -> Posterior | None:
        """The fit, if there are points enough for a verdict to rest on it."""
        return self.fit if self.ladder.usable >= MIN_POINTS else None

    @property
    def moves(self) -> bool:
        return self.pattern not in (None, "flat")


def _quantiles(grid: Floats, weights: Floats) -> list[float]:
    """Return the quantiles of a grid. Each value stands for the stretch around it, or intervals would have no width."""
    edges = np.concatenate([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])
    return list(np.interp(QUANTILES, np.concatenate([[0], weights.cumsum()]), edges).tolist())


def _gap_around(x: Floats, value: float) -> tuple[float, float]:
    """Return the two neighbouring measured points between which a value lies."""
    above = int(np.clip(np.searchsorted(x, value), 1, len(x) - 1))
    return float(x[above - 1]), float(x[above])


def _locate(posterior: Posterior, x: Floats) -> tuple[Range, Range]:
    """Return the change's midpoint and width."""
    shapes = posterior.shapes
    joint = posterior.given_logistic
    low, middle, high = _quantiles(shapes.midpoints, joint.sum(axis=1))
    narrowest, width, widest = (10**each for each in _quantiles(np.log10(shapes.widths), joint.sum(axis=0)))
    before, after = _gap_around(x, middle)
    if narrowest < (after - before) / 2:  # Nothing was measured finely enough to rule out a step.
        narrowest = 0.0
        widest = max(widest, after - before)
    # An interval has an end only on a side where the curve is seen to level off.
    midpoints = shapes.midpoints[:, None]
    halves = shapes.widths / 2
    levels_above = joint[midpoints + halves < x[-1]].sum() >= LIKELY and middle < x[-2]
    levels_below = joint[midpoints - halves > x[0]].sum() >= LIKELY and middle > x[1]
    return (
        Range(10**low if levels_below else None, 10**middle, 10**high if levels_above else None),
        Range(min(narrowest, float(x[-1] - x[0])), width, widest if levels_below and levels_above else None),
    )


def best_enclosing_pair(posterior: Posterior, ladder: Ladder) -> tuple[float, float, float]:
    """Return the pair of points that most likely encloses a sharp jump, and that probability.

    Both points are of one family, and neither is at an end of the curve.
    """
    lower, upper = [], []
    for x in ladder.x_by_family:
        inner = x[(x > ladder.x[0] + SAME_X) & (x < ladder.x[-1] - SAME_X)]
        lower.append(inner)
        # A wider pair holds all that a narrower one does, so each point is tried with its furthest partner.
        upper.append(inner[np.searchsorted(inner, inner + posterior.shapes.sharp_width + 1e-9, side="right") - 1])
    lower_P, upper_P = np.concatenate(lower), np.concatenate(upper)
    chances = posterior.p_jump_between(lower_P, upper_P)
    best = int(chances.argmax())
    return float(lower_P[best]), float(upper_P[best]), float(chances[best])


def is_too_short(x: Floats, factor: float) -> bool:
    """Return whether the points span so little that even a straight line would rise mostly within the factor."""
    return bool(SHARP_SHARE * (x[-1] - x[0]) <= math.log10(factor))


def _why_unresolved(posterior: Posterior, ladder: Ladder, midpoint: Range, axis: Axis, factor: float) -> str:
    """Return why the verdict is unresolved, as a clause."""
    x = distinct(ladder.x)
    if is_too_short(x, factor):
        span = 10 ** (x[-1] - x[0])
        return f"the {axis.name}s span only {span:.3g}×, too little to show a change wider than {factor:g}×"
    if posterior.p_flat > 1 - CONFIDENT:
        return f"the noise is too large to be sure of a trend (probability of none {probability(posterior.p_flat)})"
    if midpoint.high is None or midpoint.low is None:
        side, end = ("largest", x[-1]) if midpoint.high is None else ("smallest", x[0])
        return f"there is a change, but no plateau is seen at the {side} {axis.name}s (to {axis.show(10**end)})"
    before, after = (10**each for each in _gap_around(ladder.x_by_family[0], math.log10(midpoint.median)))
    if after / before > factor * (1 + 1e-6):
        return (
            f"the change is centred {axis.between(before, after)}, a gap of {after / before:.3g}×, and no two "
            f"{axis.name}s within {factor:g}× are known to enclose it"
        )
    if posterior.p_narrow >= LIKELY:
        _, _, p_enclosed = best_enclosing_pair(posterior, ladder)
        return (
            f"a jump near {axis.show(midpoint.median)} is likely, but the noise leaves it open whether two "
            f"{axis.name}s within {factor:g}× enclose it (probability {probability(p_enclosed)})"
        )
    return (
        f"there is a change near {axis.show(midpoint.median)}, but the noise is too large to tell its width "
        f"(probability of sharp {probability(posterior.p_narrow)})"
    )


def _pattern_sentence(movement: Movement, ladder: Ladder, posterior: Posterior, axis: Axis) -> str:
    """Return a sentence that describes the pattern."""
    if movement.turn:
        sizes = [axis.show(10 ** ladder.x[at]) for at in movement.turn]
        first, turn, last = ladder.y[list(movement.turn)]
        return f"It is uneven: {first:+.2g} at {sizes[0]}, {turn:+.2g} at {sizes[1]}, and {last:+.2g} at {sizes[2]}."
    change = posterior.change / max(1e-9, 1 - posterior.p_flat)
    moves = f"It {'rises' if change > 0 else 'falls'} by {abs(change):.2g}"
    if movement.bracket is None:
        return f"{moves} {axis.between(10 ** ladder.x[0], 10 ** ladder.x[-1])}."
    where = f"{axis.between(*(10**end for end in movement.bracket))} (probability {probability(movement.probability)})"
    if movement.pattern == "jump":
        return f"{moves}, and that happens {where}."
    return f"{moves}: a part of that jumps {where}, and the rest is steady growth."


def too_few_points_text(ladder: Ladder, axis: Axis, subject: str = "curve") -> str:
    """Return the sentence that says how many more sizes or steps a verdict needs."""
    lacking = MIN_POINTS - ladder.usable
    needed = f"{lacking} more {'is' if lacking == 1 else 'are'} needed"
    sentence = f"A verdict needs {MIN_POINTS} {axis.name}s and this {subject} has {ladder.usable}, so {needed}."
    if ladder.usable < len(distinct(ladder.x)):
        sentence += f" Its models are of several families, and each after the first counts one {axis.name} fewer."
    return sentence


def _with_movement(verdict: Verdict, movement: Movement) -> Verdict:
    # The measured sizes themselves, less the round-off of a logarithm.
    ends = [float(f"{10**end:.12g}") for end in movement.bracket or ()]
    turn = float(verdict.ladder.x[movement.turn[1]]) if movement.turn else None
    return replace(verdict, pattern=movement.pattern, bracket=(ends[0], ends[1]) if ends else None, turn=turn)


def _without_a_trend(ladder: Ladder, posterior: Posterior, axis: Axis) -> Verdict:
    """Return the verdict on a curve that has no trend: none, or unresolved if its models clearly differ."""
    evidence = f"{probability(posterior.p_flat)}; scatter between models τ = {posterior.scatter:.2g}"
    if pair := furthest_apart(ladder):
        first, second = (f"{ladder.y[at]:+.2g} at {axis.show(10 ** ladder.x[at])}" for at in pair)
        reason = (
            f"The models differ, with {first} and {second}, but no steady trend is seen (probability of none "
            f"{evidence})."
        )
        return Verdict("unresolved", reason, ladder, fit=posterior)
    x = distinct(ladder.x)
    level = f"{posterior.curves(x).mean():+.2g}" if len(ladder.x_by_family) == 1 else "each family's own level"
    reason = (
        f"It stays near {level}, with no steady trend over {counted(len(x), axis.name)} "
        f"{axis.between(10 ** x[0], 10 ** x[-1])} (probability {evidence})."
    )
    return Verdict("none", reason, ladder, fit=posterior, pattern="flat")


def judge_ladder(ladder: Ladder, axis: Axis = SIZE, factor: float = DEFAULT_FACTOR) -> Verdict:
    if ladder.usable < MIN_POINTS_FOR_A_PATTERN:
        return Verdict("unresolved", too_few_points_text(ladder, axis), ladder)
    x = distinct(ladder.x)
    posterior = Posterior(ladder, factor, axis.correlation)
    movement = describe(ladder, posterior)
    shown = f"{_pattern_sentence(movement, ladder, posterior, axis)} " if movement.pattern else ""
    if ladder.usable < MIN_POINTS or movement.turn:
        obstacle = "No single threshold describes that." if movement.turn else too_few_points_text(ladder, axis)
        return _with_movement(Verdict("unresolved", shown + obstacle, ladder, fit=posterior), movement)
    midpoint, width = _locate(posterior, x)
    lower, upper, p_jump = best_enclosing_pair(posterior, ladder)
    moves = f"It {'rises' if posterior.change > 0 else 'falls'} by {abs(posterior.change):.2g}"
    word: Word
    if p_jump >= CONFIDENT:
        where = f"{axis.between(10**lower, 10**upper)}, which are within {factor:g}×"
        word = "sharp"
        reason = f"{moves}, at least 80% of that {where} (probability {probability(p_jump)})."
        is_closer = movement.pattern == "jump" and movement.probability >= CONFIDENT
        movement = movement if is_closer else Movement("jump", (lower, upper), p_jump)
    elif posterior.p_wide >= CONFIDENT and not is_too_short(x, factor):
        spread = f"spread over more than {factor:g}× in {axis.name} (probability {probability(posterior.p_wide)})."
        word = "gradual"
        reason = f"{moves}, {spread}"
        if movement.pattern == "jump_and_slope":
            reason = f"{shown}As a whole it is {spread}"
        else:
            movement = Movement("rising" if posterior.change > 0 else "falling")
    elif posterior.p_flat >= 0.5 and not movement.pattern:
        return _without_a_trend(ladder, posterior, axis)
    else:
        obstacle = _why_unresolved(posterior, ladder, midpoint, axis, factor)
        word = "unresolved"
        reason = f"{shown}{obstacle[0].upper()}{obstacle[1:]}."
    return _with_movement(Verdict(word, reason, ladder, midpoint, width, posterior), movement)


def judge(
    points: Sequence[tuple[float, float, float]],
    axis: Axis = SIZE,
    factor: float = DEFAULT_FACTOR,
    *,
    families: Sequence[Hashable] | None = None,
    correlation: Floats | None = None,
) -> Verdict:
    """Return the verdict on points (size or step, value, standard error). `correlation` is that of their errors."""
    return judge_ladder(Ladder.of(points, families, correlation), axis, factor)
