"""One curve's measured points, with what is known of how their errors go together."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from selfcorrect.analysis.ranges import NO_WIDTH
from selfcorrect.analysis.statistics import Floats

# Sizes this close, in decades, are one size.
SAME_X = 0.002


def distinct(x: Floats) -> Floats:
    x = np.sort(x)
    return x[np.diff(x, prepend=-np.inf) > SAME_X]


@dataclass(frozen=True)
class Ladder:
    """`x` is in decades, and ascends. `families` numbers each point's family, from 0 for the largest."""

    x: Floats
    y: Floats
    se: Floats
    families: NDArray[np.int64]
    correlation: Floats | None = None  # Of the errors, which models share through their items.

    @classmethod
    def of(
        cls,
        points: Sequence[tuple[float, float, float]],
        families: Sequence[Hashable] | None = None,
        correlation: Floats | None = None,
    ) -> "Ladder":
        """`points` are (size or step, value, standard error), with the first and the last above zero."""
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

    @cached_property
    def rungs(self) -> list[Floats]:
        """Each family's distinct points."""
        return [distinct(self.x[self.families == number]) for number in np.unique(self.families)]

    @property
    def usable(self) -> int:
        """Distinct points, less one for each further family, since that is spent on its level."""
        return min(len(distinct(self.x)), sum(len(each) - 1 for each in self.rungs) + 1)

    @cached_property
    def pair_variances(self) -> Floats:
        """Of the difference between each two points."""
        shared = 0 if self.correlation is None else 2 * self.correlation * np.outer(self.se, self.se)
        return np.asarray(np.maximum(0, np.add.outer(self.se**2, self.se**2) - shared))

    @cached_property
    def typical_error(self) -> float:
        """The part of a point's error that it does not share with the others."""
        if self.correlation is None:
            return float(np.median(self.se))
        return float(np.sqrt(np.median(self.pair_variances[np.triu_indices(len(self.x), 1)]) / 2))


def correlation_of(draws: Sequence[Floats], units: int) -> Floats | None:
    """From bootstrap draws that line up. It is drawn towards none, since few clusters would make it look perfect."""
    stacked = np.array(draws)
    stacked = stacked[:, np.isfinite(stacked).all(axis=0)]
    if stacked.shape[1] < 100 or (varies := np.ptp(stacked, axis=1) > NO_WIDTH).sum() < 2:
        return None
    # A point whose draws are all alike has an error that rests on its number of items, and is shared with no other.
    correlation, doubt = np.eye(len(draws)), max(0.002, 1 / max(1, units))
    correlation[np.ix_(varies, varies)] = np.corrcoef(stacked[varies])
    return np.asarray((1 - doubt) * correlation + doubt * np.eye(len(draws)))
