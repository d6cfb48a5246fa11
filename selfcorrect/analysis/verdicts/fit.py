"""Fits y = a + b·g(x) + noise to one curve, for every shape g at once. docs/thresholds.md gives the method.

x is log10 of the size or step. `Ladder` holds the points, `Shapes` the grid of shapes, and `Posterior` the fit.

Axis suffixes: K levels of model-to-model scatter, G shapes, R priors on b, N points, F families, D draws.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from selfcorrect.analysis.estimates.ranges import NO_WIDTH
from selfcorrect.analysis.estimates.statistics import Floats

# Sizes this close, in decades, are one size.
SAME_X = 0.002


def distinct(x: Floats) -> Floats:
    x = np.sort(x)
    return x[np.diff(x, prepend=-np.inf) > SAME_X]


@dataclass(frozen=True)
class Ladder:
    """One curve's measured points, and the correlation of their errors.

    `x` is in decades, and ascends. `families` numbers each point's family, from 0 for the largest.
    """

    x: Floats
    y: Floats
    se: Floats
    families: NDArray[np.int64]
    correlation: Floats | None = None  # Errors are correlated because models answer the same items.

    @classmethod
    def of(
        cls,
        points: Sequence[tuple[float, float, float]],
        families: Sequence[Hashable] | None = None,
        correlation: Floats | None = None,
    ) -> "Ladder":
        """Make a ladder from points (size or step, value, standard error). Sizes, steps and errors must be above 0."""
        order = sorted(range(len(points)), key=lambda number: points[number])
        at, y, se = np.array([points[number] for number in order], dtype=np.float64).reshape(-1, 3).T
        names = [families[number] if families else None for number in order]
        numbers = {name: number for number, (name, _) in enumerate(Counter(names).most_common())}
        ordered = None if correlation is None else correlation[np.ix_(order, order)]
        return cls(np.log10(at), y, se, np.array([numbers[name] for name in names], dtype=np.int64), ordered)

    def without(self, number: int) -> "Ladder":
        kept = np.delete(np.arange(len(self.x)), number)
        points = list(zip(10 ** self.x[kept], self.y[kept], self.se[kept], strict=True))
        correlation = None if self.correlation is None else self.correlation[np.ix_(kept, kept)]
        return Ladder.of(points, self.families[kept].tolist(), correlation)

    @property
    def in_largest_family(self) -> NDArray[np.bool_]:
        return np.asarray(self.families == 0)

    @cached_property
    def x_by_family(self) -> list[Floats]:
        """Each family's distinct values of x, with the largest family first."""
        return [distinct(self.x[self.families == number]) for number in np.unique(self.families)]

    @property
    def usable(self) -> int:
        """The number of distinct points, minus one for each further family, whose own level uses up a point."""
        return min(len(distinct(self.x)), sum(len(each) - 1 for each in self.x_by_family) + 1)

    @cached_property
    def pair_variances(self) -> Floats:
        """The variance of the difference between each two points, [N, N]."""
        shared = 0 if self.correlation is None else 2 * self.correlation * np.outer(self.se, self.se)
        return np.asarray(np.maximum(0, np.add.outer(self.se**2, self.se**2) - shared))

    @cached_property
    def typical_error(self) -> float:
        """The part of a point's error that it does not share with the others."""
        if self.correlation is None:
            return float(np.median(self.se))
        return float(np.sqrt(np.median(self.pair_variances[np.triu_indices(len(self.x), 1)]) / 2))


def correlation_of(draws: Sequence[Floats], units: int) -> Floats | None:
    """Return the correlation of the points' errors, from their paired bootstrap draws.

    It is shrunk towards zero, since few clusters would make it look perfect.
    """
    stacked = np.array(draws)
    stacked = stacked[:, np.isfinite(stacked).all(axis=0)]
    if stacked.shape[1] < 100:
        return None
    varies = np.ptp(stacked, axis=1) > NO_WIDTH
    if varies.sum() < 2:
        return None
    # A point whose draws are all alike has an error that rests on its number of items, and is shared with no other.
    correlation = np.eye(len(draws))
    correlation[np.ix_(varies, varies)] = np.corrcoef(stacked[varies])
    shrinkage = max(0.002, 1 / max(1, units))
    return np.asarray((1 - shrinkage) * correlation + shrinkage * np.eye(len(draws)))


# Sharp means that this share of the change happens within a given factor.
SHARP_SHARE = 0.8
_HINGES = 20  # The lengths that are tried for a ramp.
_MIDPOINTS = 120
_WIDTHS = 20
# The number of shapes of each kind: flat, log-linear, a ramp at either end, and logistic.
_COUNTS = np.array([1, 1, 2 * _HINGES, _MIDPOINTS * _WIDTHS])
PRIOR_G = np.repeat(np.array([0.3, 0.1, 0.1, 0.5]) / _COUNTS, _COUNTS)
# Where the flat shape and the logistic ones lie along G.
FLAT = 0
LOGISTIC = slice(int(_COUNTS[:3].sum()), None)

# The grid of `jumps_and_slopes`: the jump's share of the change, and its width as a share of the sharp width.
_JUMP_SHARES = np.array([0.35, 0.5, 0.65])
_JUMP_WIDTHS = np.array([0.1, 0.3])


@dataclass(frozen=True)
class Shapes:
    """The grid of shapes that a curve may have.

    Each but the flat one runs from 0 at `low` to 1 at `high`. A width is the distance from 10% to 90%, in decades.
    """

    low: float
    high: float
    sharp_width: float

    @cached_property
    def midpoints(self) -> Floats:
        return np.linspace(self.low, self.high, _MIDPOINTS)

    @cached_property
    def widths(self) -> Floats:
        return np.geomspace(self.sharp_width / 10, self.sharp_width * 10, _WIDTHS)

    @cached_property
    def narrow_G(self) -> NDArray[np.bool_]:
        narrow = np.zeros(len(PRIOR_G), dtype=bool)
        narrow[LOGISTIC] = np.tile(self.widths < self.sharp_width, _MIDPOINTS)
        return narrow

    def logistics(self, x_N: Floats) -> Floats:
        """Return the logistic shapes before they are rescaled, [midpoints × widths, N]."""
        distances = (x_N - self.midpoints[:, None, None]) / self.widths[:, None]
        return np.asarray(expit(math.log(81) * distances).reshape(-1, len(x_N)))

    def at(self, x_N: Floats) -> Floats:
        """Return every shape's value at each point, [G, N]."""
        x = np.concatenate([[self.low, self.high], x_N])
        span = self.high - self.low
        lengths = np.linspace(min(span, self.sharp_width / SHARP_SHARE), span, _HINGES)[:, None]
        rising = np.vstack(
            [x, np.maximum(x, self.high - lengths), np.minimum(x, self.low + lengths), self.logistics(x)]
        )
        rescaled = (rising[:, 2:] - rising[:, :1]) / (rising[:, 1:2] - rising[:, :1])
        return np.vstack([np.zeros(len(x_N)), rescaled])

    def jumps(self, x_N: Floats) -> Floats:
        """Return the jump in each of `jumps_and_slopes`, from 0 to 1, [shapes, N]."""
        widths = self.sharp_width * _JUMP_WIDTHS[:, None]
        jumps = expit(math.log(81) * (x_N - self.midpoints[2:-2:2, None, None]) / widths).reshape(-1, len(x_N))
        return np.tile(jumps, (2 * len(_JUMP_SHARES), 1))

    def jumps_and_slopes(self, x_N: Floats) -> Floats:
        """Return shapes in which a part of the change jumps and the rest grows steadily, [shapes, N].

        The growth starts either at the jump or at the first point.
        """
        knees = np.repeat(self.midpoints[2:-2:2], len(_JUMP_WIDTHS))[:, None]
        starts = np.tile(np.vstack([knees, np.full_like(knees, self.low)]), (len(_JUMP_SHARES), 1))
        shares = np.repeat(_JUMP_SHARES, 2 * len(knees))[:, None]
        return np.asarray(shares * self.jumps(x_N) + (1 - shares) * np.maximum(0, x_N - starts) / (self.high - starts))


# The prior standard deviation of b, in units of the noise.
_CHANGE_SCALES_R = np.array([4.0, 16.0, 64.0])
# Errors further than this factor from the curve's own scale would only cost precision.
_DYNAMIC_RANGE = 1e6


@dataclass(frozen=True)
class GridSample:
    """Equally likely samples from the posterior's grid. In each, y at shape value g is level + b·(g − centre)."""

    shapes_D: NDArray[np.int64]
    centres_D: Floats
    levels_D: Floats
    level_variances_D: Floats
    changes_D: Floats
    change_variances_D: Floats
    noise_variances_D: Floats


class Posterior:
    """The posterior distribution over the shapes, given one curve's points.

    `correlation` is that of neighbouring points' scatter. Each family has a level of its own.
    """

    def __init__(self, ladder: Ladder, factor: float, correlation: float = 0) -> None:
        self.x = ladder.x
        self.shapes = Shapes(self.x[0], self.x[-1], math.log10(factor))
        # From here on, y is in units of its typical error.
        self._unit = max(ladder.typical_error, float(np.ptp(ladder.y)) / _DYNAMIC_RANGE)
        self._origin = float(np.median(ladder.y))
        y_N = (ladder.y - self._origin) / self._unit
        se_N = np.clip(ladder.se / self._unit, _DYNAMIC_RANGE**-0.5, _DYNAMIC_RANGE)

        # The noise is the points' own errors, plus each of K levels of scatter between models.
        members_NF = (ladder.families[:, None] == np.unique(ladder.families)).astype(np.float64)
        widest = max(np.ptp(y_N[members > 0]) for members in members_NF.T)
        self._noise_K = np.exp(np.arange(int(4 * math.log(3 * max(widest, 2))) + 1) / 4)
        order = np.arange(len(y_N))
        scatter_NN = correlation ** np.abs(order[:, None] - order)
        errors_NN = np.diag(se_N**2) if ladder.correlation is None else ladder.correlation * np.outer(se_N, se_N)
        root_KNN = np.linalg.cholesky(errors_NN + (self._noise_K**2 - 1)[:, None, None] * scatter_NN)
        whiten_KNN = np.linalg.inv(root_KNN)

        # Each family's level is integrated out.
        members_KNF = whiten_KNN @ members_NF
        level_covariance_KFF = np.linalg.inv(members_KNF.mT @ members_KNF)
        means_KFN = level_covariance_KFF @ members_KNF.mT @ whiten_KNN
        # This takes each family's weighted mean off a vector, and whitens it. Curves are drawn at family 0's level.
        self._centre_KNN = whiten_KNN - members_KNF @ means_KFN
        self._precision_K = 1 / level_covariance_KFF[:, 0, 0]
        g_GN = self.shapes.at(self.x)
        self._y_KN = self._centre_KNN @ y_N
        self._level_K = means_KFN[:, 0] @ y_N
        self._centre_KG = means_KFN[:, 0] @ g_GN.T

        # Twice the flat shape's log-likelihood comes first, and every other shape's is built on it.
        log_determinant_K = 2 * np.log(np.diagonal(root_KNN, axis1=1, axis2=2)).sum(axis=1)
        self._flat_K = np.linalg.slogdet(level_covariance_KFF)[1] - log_determinant_K - (self._y_KN**2).sum(axis=1)
        self._flat_K[0] -= 2 * math.log(2)  # No scatter at all is the end of the grid, and stands for half a step.
        self._gy_KG, self._variance_RKG, twice_log = self._fit(g_GN)
        peak = twice_log.max()
        weights_RKG = np.exp((twice_log - peak) / 2) * PRIOR_G
        self._log_evidence = peak / 2 + math.log(weights_RKG.sum())
        self._weights_RKG = weights_RKG / weights_RKG.sum()
        self.probability_G: Floats = self._weights_RKG.sum(axis=(0, 1))

    def _fit(self, g_GN: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each shape's product with y, the variance of its b, and twice its log-likelihood."""
        g_KNG = self._centre_KNN @ g_GN.T
        gg_KG = np.einsum("kng,kng->kg", g_KNG, g_KNG)
        gy_KG = np.einsum("kn,kng->kg", self._y_KN, g_KNG)
        prior_variance_RK1 = (_CHANGE_SCALES_R[:, None, None] * self._noise_K[:, None]) ** 2
        variance_RKG = prior_variance_RK1 / (1 + prior_variance_RK1 * gg_KG)
        twice_log = self._flat_K[:, None] + np.log(variance_RKG / prior_variance_RK1) + variance_RKG * gy_KG**2
        return gy_KG, variance_RKG, twice_log

    def weigh(self, g_GN: Floats) -> tuple[float, Floats]:
        """Return how much likelier the points are under some further shapes, and each one's probability among them."""
        log_RKG = self._fit(g_GN)[2] / 2
        weights_G = np.exp(log_RKG - log_RKG.max()).sum(axis=(0, 1))
        log_odds = log_RKG.max() + math.log(weights_G.mean()) - self._log_evidence
        return math.exp(min(log_odds, 100)), weights_G / weights_G.sum()

    @property
    def p_flat(self) -> float:
        return float(self.probability_G[FLAT])

    @property
    def p_narrow(self) -> float:
        return float(self.probability_G[self.shapes.narrow_G].sum())

    @property
    def p_wide(self) -> float:
        return 1 - self.p_flat - self.p_narrow

    @property
    def scatter(self) -> float:
        """The median of τ, the spread between models beyond their standard errors."""
        return self.scatter_at(0.5)

    def scatter_at(self, quantile: float) -> float:
        noise = self._noise_K[np.searchsorted(self._weights_RKG.sum(axis=(0, 2)).cumsum(), quantile)]
        return math.sqrt(noise**2 - 1) * self._unit

    @property
    def change(self) -> float:
        """The mean of b, the change from one end of the range to the other."""
        return float((self._weights_RKG * self._variance_RKG * self._gy_KG).sum()) * self._unit

    @cached_property
    def given_logistic(self) -> Floats:
        """The probability of each logistic shape, given that the shape is logistic, [midpoints, widths]."""
        weights = self.probability_G[LOGISTIC].reshape(len(self.shapes.midpoints), -1) + 1e-300
        return np.asarray(weights / weights.sum())

    def p_jump_between(self, lower: Floats, upper: Floats) -> Floats:
        """Return, for each pair of points, the probability of a logistic shape that rises mostly between them."""
        rises = self.shapes.logistics(upper) - self.shapes.logistics(lower)
        return np.asarray(self.probability_G[LOGISTIC] @ (rises >= SHARP_SHARE))

    def cells(self, count: int) -> GridSample:
        """Sample the grid systematically, so that no seed is involved."""
        by_shape = self._weights_RKG.T
        chosen = np.searchsorted(by_shape.cumsum(), (np.arange(count) + 0.5) / count)
        shape, level, scale = np.unravel_index(chosen, by_shape.shape)
        variance = self._variance_RKG[scale, level, shape]
        return GridSample(
            shape,
            self._centre_KG[level, shape],
            self._origin + self._level_K[level] * self._unit,
            self._unit**2 / self._precision_K[level],
            variance * self._gy_KG[level, shape] * self._unit,
            variance * self._unit**2,
            (self._noise_K[level] * self._unit) ** 2,
        )

    def curves(self, x_N: Floats, count: int = 1000) -> Floats:
        """Return draws of the curve without its noise, [D, N]. They are the same on every call."""
        cells = self.cells(count)
        first, second = np.random.default_rng(0).standard_normal((2, count))
        levels = cells.levels_D + first * np.sqrt(cells.level_variances_D)
        changes = cells.changes_D + second * np.sqrt(cells.change_variances_D)
        offsets = self.shapes.at(x_N)[cells.shapes_D] - cells.centres_D[:, None]
        return np.asarray(levels[:, None] + changes[:, None] * offsets)
