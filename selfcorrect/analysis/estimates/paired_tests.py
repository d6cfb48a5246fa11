"""Tests of whether two conditions differ on the same items."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from selfcorrect.analysis.estimates.statistics import Floats

ALPHA = 0.05
_ROUNDING = 1e-9


def paired_p(differences: Floats) -> float:
    """Return the two-sided p-value of a sign-flip test on the items' differences.

    Where all differences have one size, this is McNemar's exact test. Otherwise it is the normal approximation, with a
    continuity correction.
    """
    differences = differences[np.abs(differences) > _ROUNDING]
    if not len(sizes := np.abs(differences)):
        return 1.0
    if np.ptp(sizes) < _ROUNDING:
        fewer = int(min((differences > 0).sum(), (differences < 0).sum()))
        return min(1.0, 2 * float(special.bdtr(fewer, len(sizes), 0.5)))
    z = max(0.0, abs(differences.sum()) - sizes.min()) / math.sqrt((sizes**2).sum())
    return 2 * float(special.ndtr(-z))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return p-values after Holm's correction, which bounds the chance of any false finding among them."""
    order, count = np.argsort(p_values), len(p_values)
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(np.array(p_values)[order] * (count - np.arange(count))))
    return [float(value) for value in adjusted]


def wilson(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a share."""
    z = float(special.ndtri(1 - ALPHA / 2))
    centre, half = share + z * z / (2 * count), z * math.sqrt((share * (1 - share) + z * z / (4 * count)) / count)
    return (centre - half) / (1 + z * z / count), (centre + half) / (1 + z * z / count)


def wilson_separate(first: float, second: float, count: int) -> bool:
    """Return whether two Wilson intervals do not overlap, which is the rule of Gupta et al. 2024. It ignores the
    pairing and the number of comparisons.
    """
    return wilson(min(first, second), count)[1] < wilson(max(first, second), count)[0]
