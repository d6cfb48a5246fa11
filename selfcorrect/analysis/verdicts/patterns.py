"""Describes what a curve's points show, even where they cannot say how sharp it is.

docs/thresholds.md gives the rules. Axis suffixes: G shapes, N points, P pairs of points.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from selfcorrect.analysis.estimates.statistics import Floats
from selfcorrect.analysis.verdicts.fit import SAME_X, SHARP_SHARE, Ladder, Posterior

Pattern = Literal["flat", "rising", "falling", "jump", "jump_and_slope", "uneven"]
# Two points differ clearly if they are _CLEAR_Z errors apart, even with _ALLOWED_SCATTER errors between models.
_CLEAR_Z = 3.0
_ALLOWED_SCATTER = 3.0
_REVERSAL_SHARE = 0.4  # A turn counts if it is this share of the curve's range.
# The probabilities needed to report a trend, that two points hold the jump, and a jump on top of a slope.
_TREND = 0.8
_HOLDS = 0.6
_JUMP_AND_SLOPE = 0.6
_JUMP_AND_SLOPE_PRIOR = 0.2


@dataclass(frozen=True)
class Movement:
    """The pattern that a curve's points show.

    `bracket` is the range that holds its jump, in decades. `turn` has the indices of the points before, at and after an
    uneven curve's turn.
    """

    pattern: Pattern | None = None
    bracket: tuple[float, float] | None = None
    probability: float = 0  # The chance that the bracket holds the jump.
    turn: tuple[int, int, int] | None = None


def _clear_rises(ladder: Ladder) -> Floats:
    """Return the rise from each point to each later one of its family, or 0 where it is not clear, [N, N]."""
    rises = ladder.y - ladder.y[:, None]
    margin = _CLEAR_Z * np.sqrt(ladder.pair_variances + 2 * (_ALLOWED_SCATTER * ladder.typical_error) ** 2)
    comparable = (ladder.x - ladder.x[:, None] > SAME_X) & (ladder.families == ladder.families[:, None])
    return np.asarray(rises * (comparable & (np.abs(rises) > margin)))


def furthest_apart(ladder: Ladder) -> tuple[int, int] | None:
    """Return the two points of one family that differ most surely, or None if errors explain all differences."""
    errors = np.sqrt(np.minimum(ladder.pair_variances, np.add.outer(ladder.se**2, ladder.se**2)))
    scores = np.triu(np.abs(ladder.y - ladder.y[:, None]) / np.maximum(errors, 1e-300), 1)
    scores *= ladder.families == ladder.families[:, None]
    first, second = np.unravel_index(scores.argmax(), scores.shape)
    return (int(first), int(second)) if scores.max() > _CLEAR_Z else None


def _turn(rises: Floats) -> tuple[int, int, int] | None:
    """Return the points around the highest hump or the deepest dip, if it is large enough to count."""
    depth, turn = 0.0, None
    for signed in (rises, -rises):
        depths = np.minimum(signed.max(axis=0), (-signed).max(axis=1))
        at = int(depths.argmax())
        if depths[at] > depth:
            depth = float(depths[at])
            before = int(signed[:, at].argmax())
            after = int(signed[at].argmin())
            turn = before, at, after
    return turn if depth >= _REVERSAL_SHARE * np.abs(rises).max() else None


def _pairs(ladder: Ladder, reach: float) -> tuple[Floats, Floats]:
    """Return pairs of points of one family that might hold a jump, narrowest first.

    They are neighbours, pairs with one point between them, and the widest pairs within `reach`.
    """
    pairs = set()
    for x in ladder.x_by_family:
        furthest = x[np.searchsorted(x, x + reach + 1e-9, side="right") - 1]
        pairs |= {*pairwise(x), *zip(x, x[2:], strict=False), *zip(x, furthest, strict=True)}
    ends = ladder.x[0], ladder.x[-1]
    ordered = sorted((pair for pair in pairs if pair[0] < pair[1] and pair != ends), key=lambda pair: pair[1] - pair[0])
    lower, upper = np.array(ordered).reshape(-1, 2).T
    return lower, upper


def _narrowest(lower_P: Floats, upper_P: Floats, chances_P: Floats, pattern: Pattern) -> Movement | None:
    likely = np.flatnonzero(chances_P >= _HOLDS)
    if not len(likely):
        return None
    at = likely[0]
    return Movement(pattern, (float(lower_P[at]), float(upper_P[at])), float(chances_P[at]))


def _jump(ladder: Ladder, posterior: Posterior) -> Movement | None:
    shapes = posterior.shapes
    lower_P, upper_P = _pairs(ladder, shapes.sharp_width)
    if not len(lower_P):
        return None
    odds, given_G = posterior.weigh(shapes.jumps_and_slopes(ladder.x))
    odds *= _JUMP_AND_SLOPE_PRIOR
    if odds / (1 + odds) >= _JUMP_AND_SLOPE:
        holds_GP = shapes.jumps(upper_P) - shapes.jumps(lower_P) >= SHARP_SHARE
        # Between points that are far apart, a jump cannot be told from a steeper part of the slope.
        is_narrow_P = upper_P - lower_P <= shapes.sharp_width + 1e-9
        chances_P = np.where(is_narrow_P, given_G @ holds_GP, 0)
        if found := _narrowest(lower_P, upper_P, chances_P, "jump_and_slope"):
            return found
    holds_GP = shapes.at(upper_P) - shapes.at(lower_P) >= SHARP_SHARE
    chances_P = posterior.probability_G @ holds_GP / max(1e-300, 1 - posterior.p_flat)
    return _narrowest(lower_P, upper_P, chances_P, "jump")


def describe(ladder: Ladder, posterior: Posterior) -> Movement:
    """Return the curve's pattern. No pattern means that the points show no movement, not that there is none."""
    rises = _clear_rises(ladder)
    if rises.any() and (turn := _turn(rises)):
        return Movement("uneven", turn=turn)
    if 1 - posterior.p_flat < _TREND and not rises.any():
        return Movement()
    direction = rises.flat[np.abs(rises).argmax()] or posterior.change
    return _jump(ladder, posterior) or Movement("rising" if direction > 0 else "falling")
