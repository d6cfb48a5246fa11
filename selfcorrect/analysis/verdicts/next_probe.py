"""Finds the size or step that would do most to settle one curve's verdict, or that more items would do more.

A gap is the range between two neighbouring measured sizes or steps.

Axis suffixes: D resampled cells of the posterior, C candidates, Y values that a new effect could have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from selfcorrect.analysis.estimates.statistics import Floats
from selfcorrect.analysis.verdicts.fit import Ladder, Posterior
from selfcorrect.analysis.verdicts.verdict import CONFIDENT, LIKELY, Axis, Verdict, is_too_short

_CELLS = 200  # D
_INNER_CANDIDATES = 60
_OUTCOMES = 96  # Y
_USEFUL_NATS = 0.01
# Where the plausible curves differ by less than this share of the noise's variance, a probe only measures noise.
_USEFUL_SPREAD = 0.25
# A size within a twentieth of a measured one is as good as measured.
_TOO_NEAR = math.log10(1.05)
_BLURRED_ERRORS = 8  # A change of fewer standard errors than this is blurred by the items.
_CLEAR_ERRORS = 20  # A change of this many is usually settled.


@dataclass(frozen=True)
class Ranking:
    """A merit for each candidate, which is 0 if it would not help, and the reason. Different curves' merits add up."""

    merits: Floats
    why: str


def _by_distance(measured: Floats, candidates: Floats, axis: Axis) -> Ranking:
    distances = np.abs(candidates[:, None] - measured).min(axis=1)
    inside = (measured.min() < candidates) & (candidates < measured.max())
    # Outside the range, nearer is cheaper.
    merits = np.where(inside, 0.1 + np.tanh(distances), 0.1 / (1 + distances))
    return Ranking(merits, f"it spreads the curve's {axis.name}s most evenly")


def _inside(lower: float, upper: float, candidates: Floats, why: str) -> Ranking:
    """Rank candidates by how near they are to the middle of a gap."""
    return Ranking(np.maximum(0, 1 - np.abs(2 * (candidates - lower) / (upper - lower) - 1)), why)


def _where_it_moves(verdict: Verdict, candidates: Floats) -> Ranking:
    """Rank candidates for a curve that has too few points for a fit, or that no shape describes."""
    if verdict.bracket:
        lower, upper = np.log10(verdict.bracket)
        return _inside(lower, upper, candidates, "it halves the gap that holds the change")
    ladder = verdict.ladder
    x = ladder.x_by_family[0]
    y = np.interp(x, ladder.x[ladder.in_largest_family], ladder.y[ladder.in_largest_family])
    # Most is unknown in a gap that is both wide and has a large change.
    steepest = int((np.abs(np.diff(y)) * np.diff(x)).argmax())
    return _inside(x[steepest], x[steepest + 1], candidates, "it halves the gap in which most is unknown of the change")


def _completed_pairs(posterior: Posterior, ladder: Ladder, candidates: Floats) -> Floats:
    """Return, for each candidate, the best chance that it and a point of the largest family would enclose the jump."""
    chances = np.zeros(len(candidates))
    reach = posterior.shapes.sharp_width
    for number, candidate in enumerate(candidates):
        inner = np.sort(np.append(ladder.x_by_family[0], candidate))[1:-1]
        added = np.clip(candidate, inner[0], inner[-1])
        near = inner[np.abs(inner - added) <= reach]
        chances[number] = posterior.p_jump_between(np.array([near[0], added]), np.array([added, near[-1]])).max()
    return chances


def _information(posterior: Posterior, candidates: Floats) -> tuple[Floats, Floats, Floats]:
    """Return three numbers for each candidate.

    The first two are the expected information, in nats, about whether the change is sharp and about the whole fit. The
    third is how far the plausible curves differ there, as a share of the noise's variance.
    """
    cells = posterior.cells(_CELLS)
    offsets_CD = (posterior.shapes.at(candidates)[cells.shapes_D] - cells.centres_D[:, None]).T
    means_CD = cells.levels_D + cells.changes_D * offsets_CD
    variances_CD = cells.noise_variances_D + cells.level_variances_D + cells.change_variances_D * offsets_CD**2
    errors_CD = np.sqrt(variances_CD)
    ends = (means_CD - 4 * errors_CD).min(axis=1), (means_CD + 4 * errors_CD).max(axis=1)
    outcomes_CY = np.linspace(*ends, _OUTCOMES, axis=1)
    errors_CD = np.maximum(errors_CD, np.diff(outcomes_CY[:, :2]) / 2)
    distances_CDY = (outcomes_CY[:, None] - means_CD[..., None]) / errors_CD[..., None]
    chances_CDY = np.exp(-0.5 * np.minimum(distances_CDY**2, 99))
    chances_CDY /= chances_CDY.sum(axis=2, keepdims=True)
    total_C = entr(chances_CDY.mean(axis=1)).sum(axis=1)
    narrow_D = posterior.shapes.narrow_G[cells.shapes_D]
    groups = [group for group in (narrow_D, ~narrow_D) if group.any()]
    within_groups_C = sum(group.mean() * entr(chances_CDY[:, group].mean(axis=1)).sum(axis=1) for group in groups)
    within_cells_C = entr(chances_CDY).sum(axis=2).mean(axis=1)
    spread_C = means_CD.var(axis=1) / variances_CD.mean(axis=1)
    return total_C - within_groups_C, total_C - within_cells_C, spread_C


def _rank(verdict: Verdict, measured: Floats, at: Floats, axis: Axis) -> Ranking:
    posterior = verdict.posterior
    if posterior is None or verdict.midpoint is None:
        by_distance = _by_distance(measured, at, axis)
        if not verdict.moves:
            return by_distance
        ranking = _where_it_moves(verdict, at)
        if not ranking.merits.any():
            return by_distance
        return Ranking(ranking.merits + by_distance.merits / 100, ranking.why)
    if is_too_short(verdict.x, 10**posterior.shapes.sharp_width):
        beyond = np.maximum(verdict.x[0] - at, at - verdict.x[-1])
        return Ranking(np.clip(beyond, 0, posterior.shapes.sharp_width), "it lengthens a ladder that is too short")
    if posterior.p_narrow >= LIKELY:
        chances = _completed_pairs(posterior, verdict.ladder, at)
        if chances.max() >= CONFIDENT:
            why = f"it would give the jump a measured {axis.name} close by on each side"
            return Ranking(np.where(chances >= CONFIDENT, 1 + chances, 0), why)
    on_width, on_cell, spread = _information(posterior, at)
    near = np.abs(at - math.log10(verdict.midpoint.median)) <= posterior.shapes.sharp_width
    useful = near | (spread >= _USEFUL_SPREAD)
    telling = useful & (on_width >= _USEFUL_NATS)
    if telling.any():
        return Ranking(on_width * telling, "it is expected to tell most about whether the change is sharp")
    return Ranking(_USEFUL_NATS * np.tanh(on_cell) * useful, "it is expected to tell most about where the change lies")


def rank(verdict: Verdict, candidates: Sequence[float], axis: Axis, taken: Sequence[float] = ()) -> Ranking:
    """Rank sizes or steps as the next probe. `taken` are those that were measured but are not on the curve."""
    at = np.log10(np.array(candidates, dtype=np.float64))
    merits = np.zeros(len(at))
    measured = np.append(verdict.x, np.log10(taken))
    # Candidates near a measured point go first. Otherwise a rule that only they satisfy would leave no advice.
    new = np.abs(at[:, None] - measured).min(axis=1, initial=np.inf) > _TOO_NEAR
    if verdict.word != "unresolved" or not new.any() or not len(verdict.x):
        return Ranking(merits, "")
    ranking = _rank(verdict, measured, at[new], axis)
    merits[new] = ranking.merits
    return Ranking(merits, ranking.why)


def next_point(verdict: Verdict, axis: Axis, taken: Sequence[float] = ()) -> tuple[float, str] | None:
    """Return the best size or step to measure next, and why, or None if the verdict is resolved.

    It lies inside the measured range, unless that range is too short to show anything.
    """
    x = verdict.x
    if len(x) < 2:
        return None
    candidates = np.linspace(x[0], x[-1], _INNER_CANDIDATES + 2)[1:-1]
    # The nearest sizes that are new, of which one is often all that a pair lacks.
    beside = np.concatenate([x[:-1] + 1.05 * _TOO_NEAR, x[1:] - 1.05 * _TOO_NEAR])
    candidates = np.append(candidates, beside[(x[0] < beside) & (beside < x[-1])])
    if verdict.fit and is_too_short(x, 10**verdict.fit.shapes.sharp_width):
        if verdict.word != "unresolved":
            return None
        return float(10 ** (x[-1] + verdict.fit.shapes.sharp_width)), "it lengthens a ladder that is too short"
    ranking = rank(verdict, (10**candidates).tolist(), axis, taken)
    if not ranking.merits.any():
        return None
    return float(10 ** candidates[ranking.merits.argmax()]), ranking.why


def times_the_items(verdict: Verdict) -> int | None:
    """Return how many times as many items would resolve the verdict, or None if another size would help more."""
    fit = verdict.posterior
    if verdict.word != "unresolved" or fit is None or verdict.pattern == "uneven":
        return None
    error = verdict.ladder.typical_error
    change = max(2 * error, abs(fit.change) / max(1e-9, 1 - fit.p_flat))
    # Items do nothing for the scatter between models. A few noisy sizes cannot rule that out, so it must be likely.
    if change >= _BLURRED_ERRORS * error or fit.scatter_at(1 - LIKELY) > error:
        return None
    return math.ceil((_CLEAR_ERRORS * error / change) ** 2)
