"""Confidence intervals from a cluster bootstrap.

The same clusters always get the same bootstrap draws, so a difference between two conditions or models is paired.
"""

import math
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from scipy import special

from selfcorrect.analysis.estimates.statistics import Floats, Statistic
from selfcorrect.analysis.estimates.wording_error import WordingEffects

NUM_DRAWS = 2000
_NUMBERS_AT_ONCE = 2**16  # A block then stays in the processor's cache.
# Enough for 100,000 clusters and all their slices. A limit on entries would be overrun by many small slices.
_KEPT_BYTES = 450 * 10**6


def _blocks(clusters: int) -> list[slice]:
    step = max(1, _NUMBERS_AT_ONCE // clusters)
    return [slice(start, start + step) for start in range(0, NUM_DRAWS, step)]


@cached(LRUCache(_KEPT_BYTES, getsizeof=lambda counts: counts.nbytes), lock=threading.Lock())
def _counts(copies: tuple[int, ...]) -> NDArray[Any]:
    """Return how often each cluster is in each draw, [draws, clusters]."""
    units = sum(copies)
    generator, chances = np.random.default_rng(units), np.array(copies) / units
    # A cluster is never drawn a hundred times more often than twice its share.
    counts = np.empty((NUM_DRAWS, len(copies)), np.min_scalar_type(2 * max(copies) + 100))
    for block in _blocks(len(copies)):
        counts[block] = generator.multinomial(units, chances, size=len(counts[block]))
    return counts


def resampled_totals(sums: Floats, copies: tuple[int, ...]) -> Floats:
    """Turn sums [terms, clusters] into totals [terms, draws], a block at a time to bound the memory."""
    counts = _counts(copies)
    return np.hstack([sums @ counts[block].astype(np.float64).T for block in _blocks(len(copies))])


LEVEL = 0.95
# A ratio to a base nearer to zero than this has no useful interval.
_CLEAR_OF_ZERO_SE = 3.0
_ROUNDING = 1e-12
MANY_UNITS = 10**9
# Shuffled, these are normal draws whose own mean and spread are not left to chance.
_NORMAL_SCORES = special.ndtri((np.arange(NUM_DRAWS) + 0.5) / NUM_DRAWS)
_VALUES_ONLY = ContextVar("values_only", default=False)


@contextmanager
def values_only() -> Iterator[None]:
    """Skip the resampling in this thread, so that every draw equals the value. That saves most of the time."""
    token = _VALUES_ONLY.set(True)
    try:
        yield
    finally:
        _VALUES_ONLY.reset(token)


def _shuffled_scores(seed: str) -> Floats:
    return np.random.default_rng(zlib.crc32(seed.encode())).permutation(_NORMAL_SCORES)


def _combined(*errors: float | None) -> float | None:
    known = [error for error in errors if error is not None]
    return math.hypot(*known) if known else None


@dataclass(frozen=True)
class Estimate:
    """A value, and its bootstrap draws over `units` independent units.

    `rounding_se` is the part of the draws' spread that stands for 16-bit arithmetic. Where the items were asked in
    several wordings, the draws include the error from the choice of wordings, which `wordings` describes.
    """

    value: float
    draws: Floats
    units: int
    rounding_se: float | None = None
    wordings: WordingEffects | None = None
    # Overrides the interval from the draws. A mean over seeds takes that of `Difference`, so that comparisons agree.
    stated_interval: tuple[float, float] | None = None

    def _with_wordings(self, wordings: WordingEffects | None) -> "Estimate":
        return replace(self, draws=self.draws + wordings.draws(NUM_DRAWS), wordings=wordings) if wordings else self

    @cached_property
    def _item_draws(self) -> Floats:
        """The draws without the wordings' error.

        Contrasts start from these, since a wording may move both sides alike.
        """
        return self.draws - self.wordings.draws(NUM_DRAWS) if self.wordings else self.draws

    @classmethod
    def of(cls, statistic: Statistic) -> "Estimate":
        with np.errstate(invalid="ignore", divide="ignore"):
            value = statistic.formula(statistic.sums @ np.array(statistic.copies, dtype=np.float64))
            if _VALUES_ONLY.get():
                return cls(float(value), np.broadcast_to(value, NUM_DRAWS), sum(statistic.copies))
            draws = statistic.formula(resampled_totals(statistic.sums, statistic.copies))
            wordings = WordingEffects.of(statistic.formula, statistic.cells) if statistic.cells else None
        return cls(float(value), draws, sum(statistic.copies))._with_wordings(wordings)

    @classmethod
    def summed(cls, terms: Sequence[tuple[float, "Estimate"]]) -> "Estimate":
        """Return a weighted sum.

        It is paired where the terms have the same clusters, and draws over other numbers of clusters are independent.
        """
        return cls(
            sum(weight * each.value for weight, each in terms),
            np.sum([weight * each._item_draws for weight, each in terms], axis=0),
            min(each.units for _, each in terms),
            _combined(*(each.rounding_se and weight * each.rounding_se for weight, each in terms)),
        )._with_wordings(WordingEffects.summed([(weight, each.wordings) for weight, each in terms]))

    @classmethod
    def stated(cls, value: float, se: float, seed: str, units: int = MANY_UNITS) -> "Estimate":
        """Return an estimate from a reported value and standard error.

        Estimates with different seeds are independent.
        """
        scores = _shuffled_scores(seed) / _NORMAL_SCORES.std()
        return cls(value, value + se * math.sqrt((units - 1) / units) * scores, units)

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        """Return an estimate with no interval, for a count or a summary."""
        return cls(value, np.zeros(0), 0)

    @cached_property
    def _defined_draws(self) -> Floats | None:
        draws = np.sort(self.draws[np.isfinite(self.draws)])
        usable = self.units > 1 and math.isfinite(self.value) and len(draws) > NUM_DRAWS / 2
        return draws if usable else None

    @cached_property
    def se(self) -> float | None:
        if self._defined_draws is None:
            return None
        se = float(self._defined_draws.std() * math.sqrt(self.units / (self.units - 1)))
        return se if se > _ROUNDING else 0.0

    @property
    def wording_share(self) -> float:
        """The share of the variance that more wordings would shrink, and more items would not."""
        if not (self.wordings and self.se and self._defined_draws is not None):
            return 0
        return min(1, self.wordings.variance / float(self._defined_draws.var()))

    @property
    def freedom(self) -> float:
        """Satterthwaite's degrees of freedom, combined from those of the clusters and of the wordings."""
        if not (self.wordings and (share := self.wording_share)):
            return self.units - 1
        return 1 / ((1 - share) ** 2 / (self.units - 1) + share**2 / (self.wordings.count - 1))

    @property
    def fewest_units(self) -> int:
        """The number of clusters, or of wordings if there are fewer and they add to the error."""
        return min(self.units, self.wordings.count) if self.wordings and self.wording_share else self.units

    @property
    def p_value(self) -> float:
        """The p-value of a two-sided t test against zero."""
        if not self.se:
            return float(self.se is None or abs(self.value) <= _ROUNDING)
        return float(2 * special.stdtr(self.freedom, -abs(self.value) / self.se))

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The expanded percentile interval (Hesterberg 2015, arXiv 1411.5279).

        The plain percentile interval is too narrow for a few dozen clusters. This one reads the draws
        further out, where a t interval would end.
        """
        if self.stated_interval or (draws := self._defined_draws) is None:
            return self.stated_interval
        quantile = special.stdtrit(self.freedom, (1 - LEVEL) / 2) * math.sqrt(self.units / (self.units - 1))
        cut = int(special.ndtr(quantile) * len(draws))
        return min(float(draws[cut]), self.value), max(float(draws[-1 - cut]), self.value)

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and self.interval[0] * self.interval[1] > 0

    @property
    def clear_of_zero(self) -> bool:
        """Whether the value is far enough from zero to divide by."""
        if self.se is None:
            return False
        return self.excludes_zero and abs(self.value) > max(_CLEAR_OF_ZERO_SE * self.se, _ROUNDING)

    def change_from(self, base: "Estimate") -> "Estimate":
        return Estimate.summed([(1, self), (-1, base)])

    def relative_change_from(self, base: "Estimate") -> "Estimate":
        """Return the change as a share of the base: −0.43 is a cut of 43%, whichever sign the base has."""
        ratio = self.share_of(base)
        return replace(ratio, value=(self.value - base.value) / base.value, draws=ratio.draws - 1)

    def share_of(self, total: "Estimate") -> "Estimate":
        with np.errstate(invalid="ignore", divide="ignore"):
            value, draws = self.value / total.value, self._item_draws / total._item_draws
        wordings = WordingEffects.summed([(1 / total.value, self.wordings), (-value / total.value, total.wordings)])
        return Estimate(value, draws, self.units, self._ratio_rounding(total))._with_wordings(wordings)

    def _ratio_rounding(self, base: "Estimate") -> float | None:
        """Return the rounding error of a ratio, to first order."""
        error = _combined(self.rounding_se, base.rounding_se and base.rounding_se * self.value / base.value)
        return error and error / abs(base.value)

    def with_rounding(self, error: float, seed: str) -> "Estimate":
        """Add an error that is independent of the items, and of any with another `seed`."""
        noise = _shuffled_scores(seed)
        return replace(self, draws=self.draws + error * noise, rounding_se=_combined(self.rounding_se, error))


# A sweep's estimates, by model, task, condition and metric.
Resamples = Mapping[tuple[str, ...], Estimate]
