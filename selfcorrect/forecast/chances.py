"""Estimates each verdict's chance if the paper is right, by simulating curves and judging them as a run would."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from selfcorrect.analysis.verdicts.verdict import SIZE, Word, judge

SizesWithFamilies = tuple[tuple[int, str | None], ...]

OUTCOMES = (*get_args(Word), "bracket")
DRAWS = 60
_NEAR = 1.22  # A true threshold lies within this factor of the claimed one.
_WIDTHS = (0.03, 0.2)  # The least and the greatest width of a true change, in powers of ten of size.
_SCATTER = 0.05  # The standard deviation between models, as a share of the change.
# Standard errors, as shares of the change. Chances in between are interpolated, so that many grids share few fits.
_NOISES = (0.01, 0.05, 0.1, 0.15, 0.22, 0.33, 0.5, 1.0, 3.0)


@dataclass
class Simulator:
    """Simulates curves on a ladder, which is the sizes to be measured. `factor` is that of --sharp-factor."""

    factor: float
    _known: dict[tuple[SizesWithFamilies, float, float], Counter[str]] = field(default_factory=dict)

    def _outcomes(self, ladder: SizesWithFamilies, threshold: float, noise: float, draw: int) -> list[str]:
        """Simulate one curve. Return its verdict, and "bracket" too if that encloses the true threshold."""
        # The seeds are the draw and the size, so that two grids differ only by what was changed.
        truth = np.random.default_rng(draw)
        midpoint = threshold * _NEAR ** truth.uniform(-1, 1)
        width = truth.uniform(*_WIDTHS)
        errors = np.array([np.random.default_rng([draw, size]).normal() for size, _ in ladder])
        sizes = np.array([size for size, _ in ladder], dtype=float)
        rise = (1 + np.tanh(np.log(9) * np.log10(sizes / midpoint) / width)) / 2
        values = rise + errors * np.hypot(noise, _SCATTER)
        points = [(size, value, noise) for size, value in zip(sizes, values, strict=True)]
        verdict = judge(points, SIZE, self.factor, families=[family for _, family in ladder])
        if verdict.bracket and verdict.bracket[0] <= midpoint <= verdict.bracket[1]:
            return [verdict.word, "bracket"]
        return [verdict.word]

    def _counts(self, ladder: SizesWithFamilies, threshold: float, noise: float) -> Counter[str]:
        key = ladder, threshold, noise
        if key not in self._known:
            counts = Counter[str]()
            for draw in range(DRAWS):
                counts.update(self._outcomes(ladder, threshold, noise, draw))
            self._known[key] = counts
        return self._known[key]

    def chances(self, ladder: SizesWithFamilies, threshold: float, noise: float) -> dict[str, float]:
        """Return the chance of each verdict, and that of a bracket around the true threshold.

        `ladder` is in order of size. `noise` is one point's standard error, as a share of the whole change.
        """
        if not ladder:
            return {outcome: float(outcome == "unresolved") for outcome in OUTCOMES}
        above = min(max(bisect(_NOISES, noise), 1), len(_NOISES) - 1)
        levels = _NOISES[above - 1 : above + 1]
        if noise >= levels[1]:
            levels = levels[1:]
        elif noise <= levels[0]:
            levels = levels[:1]
        counts = [self._counts(ladder, threshold, level) for level in levels]
        return {name: float(np.interp(noise, levels, [each[name] for each in counts])) / DRAWS for name in OUTCOMES}
