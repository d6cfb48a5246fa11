"""Cluster-bootstrap intervals, and paired contrasts from the same draws."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

from selfcorrect.analysis.statistics import Floats, Statistic

LEVEL = 0.95
NUM_DRAWS = 2000
# A ratio to a base nearer to zero than this has no useful interval.
_CLEAR_OF_ZERO_SE = 3.0
_ROUNDING = 1e-12


@lru_cache(maxsize=64)
def _draw_counts(copies: tuple[int, ...]) -> Floats:
    """How often each cluster is in each draw, [clusters, draws]. The same clusters get the same draws."""
    units = sum(copies)
    counts = np.random.default_rng(units).multinomial(units, np.array(copies) / units, size=NUM_DRAWS)
    return np.ascontiguousarray(counts.T, dtype=np.float64)


@dataclass(frozen=True)
class Estimate:
    """A value, and what it comes to on each resample of its `units` independent units."""

    value: float
    draws: Floats
    units: int

    @classmethod
    def of(cls, statistic: Statistic) -> "Estimate":
        with np.errstate(invalid="ignore", divide="ignore"):
            value = statistic.formula(statistic.sums @ np.array(statistic.copies, dtype=np.float64))
            draws = statistic.formula(statistic.sums @ _draw_counts(statistic.copies))
        return cls(float(value), draws, sum(statistic.copies))

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        """A count or a summary, which has no interval."""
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

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The expanded percentile interval (Hesterberg 2015, arXiv 1411.5279).

        The plain percentile interval is too narrow for a few dozen clusters. This one reads the draws
        further out, where a t interval would end.
        """
        if (draws := self._defined_draws) is None:
            return None
        quantile = special.stdtrit(self.units - 1, (1 - LEVEL) / 2) * math.sqrt(self.units / (self.units - 1))
        cut = int(special.ndtr(quantile) * len(draws))
        return min(float(draws[cut]), self.value), max(float(draws[-1 - cut]), self.value)

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and self.interval[0] * self.interval[1] > 0

    @property
    def clear_of_zero(self) -> bool:
        if self.se is None:
            return False
        return self.excludes_zero and abs(self.value) > max(_CLEAR_OF_ZERO_SE * self.se, _ROUNDING)

    def change_from(self, base: "Estimate") -> "Estimate":
        """Paired where the clusters are the same. Other numbers of clusters have independent draws."""
        return Estimate(self.value - base.value, self.draws - base.draws, min(self.units, base.units))

    def relative_change_from(self, base: "Estimate") -> "Estimate":
        """−0.43 is a cut of 43%, whichever sign the base has."""
        change = self.change_from(base)
        with np.errstate(invalid="ignore", divide="ignore"):
            return Estimate(change.value / base.value, change.draws / base.draws, self.units)
