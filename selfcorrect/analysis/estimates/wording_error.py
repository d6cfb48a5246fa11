"""How far each wording moves a metric, and what that adds to its error. docs/method.md gives the formulas.

A cell is the rows of one cluster in one wording. Axis suffixes: C cells, W wordings, G groups of cells, T terms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from selfcorrect.analysis.estimates.statistics import Floats, Formula, WordingCells
from selfcorrect.common.limits import MAX_WORDINGS

_BUCKETS = 1024  # A sketch of this size keeps the cells' sum of squares to within about 4%.
_STEP, _DECIMALS = 1e-5, 9  # The step of the numerical derivatives, and the decimals that they can resolve.
_MOST_SKEW = 2


@cache
def _normal_draws(count: int) -> Floats:
    """Return normal draws [wordings, draws] that are the same for all models.

    Stored draws include them, so they come from NumPy's legacy generator, whose numbers never change.
    """
    return np.random.RandomState(0).standard_normal((MAX_WORDINGS, count))


def _slopes(formula: Formula, sums_TC: Floats) -> Floats:
    totals_T1, steps_T = sums_TC.sum(axis=1, keepdims=True), _STEP * np.abs(sums_TC).sum(axis=1)
    rises_T = formula(totals_T1 + np.diag(steps_T)) - formula(totals_T1 - np.diag(steps_T))
    return np.where(steps_T > 0, rises_T / (2 * steps_T), 0)


def _sketch(values_C: Floats, cells: WordingCells) -> Floats:
    """Return a count sketch (Charikar et al. 2002). It is linear, and keeps the sum of squares in a fixed size."""
    mixed = (cells.clusters * MAX_WORDINGS + cells.wordings + 1).astype(np.uint64)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    signs = np.where(mixed >> np.uint64(63), -1, 1)
    return np.bincount((mixed % np.uint64(_BUCKETS)).astype(np.int64), signs * values_C, _BUCKETS).astype(np.float64)


@dataclass(frozen=True)
class WordingEffects:
    """How far each wording moves one metric.

    Both arrays are linear in the metric, so those of a paired change are the differences of those of its two sides.
    """

    effects: Floats  # Each wording's value less their mean. NaN for one that no item had.
    noise: Floats  # Its sum of squares is what the items alone would give `effects`.
    divisor: float  # What a variance of 1 between wordings would add to that. At 0, no two cells share a wording.
    shared: float  # The chance that two rows have the same wording, and lie in different clusters.
    # `WordingCells` explains this scale. Only the reported spread needs it, so it is not stored.
    single_prompt_scale: float = 1

    @classmethod
    def of(cls, formula: Formula, cells: WordingCells) -> "WordingEffects":
        wordings_C, shares_C = cells.wordings, cells.weights / cells.weights.sum()
        parts_C = np.nan_to_num(_slopes(formula, cells.sums) @ cells.sums, posinf=0, neginf=0)
        # Where clusters have several wordings each, those are compared within them, free of the clusters' own levels.
        has_several_wordings = len(shares_C) >= 2 * (cells.clusters.max() + 1)
        groups_C = cells.clusters if has_several_wordings else np.zeros_like(cells.clusters)
        shares_G = np.bincount(groups_C, shares_C)
        of_group_C = shares_C / shares_G[groups_C]
        residuals_C = parts_C - of_group_C * np.bincount(groups_C, parts_C)[groups_C]
        mix_GW = np.zeros((len(shares_G), wordings_C.max() + 1))
        np.add.at(mix_GW, (groups_C, wordings_C), of_group_C)
        shares_W, own_C = shares_G @ mix_GW, mix_GW[groups_C, wordings_C]
        # How much of each wording's true effect ends up in each wording's sum of residuals.
        design_WW = np.diag(shares_W) - (mix_GW.T * shares_G) @ mix_GW
        can_tell_W = np.diag(design_WW) > 1e-12
        scales_W = np.where(can_tell_W, (1 - 1 / (shares_W > 0).sum()) / np.diag(design_WW), 0)
        noise_scales_C = scales_W[wordings_C] * np.sqrt(np.where(own_C < 1 - 1e-9, (1 - own_C) / (1 - of_group_C), 0))
        # The wordings' effects are in the residuals too, and so a part of them is taken for noise.
        taken_C = (noise_scales_C * shares_C) ** 2 * (1 - 2 * own_C + (mix_GW**2).sum(axis=1)[groups_C])
        divisor = ((scales_W[:, None] * design_WW) ** 2).sum() - taken_C.sum()
        effects_W = np.where(shares_W > 0, scales_W * np.bincount(wordings_C, residuals_C), np.nan)
        return cls(
            effects_W.round(_DECIMALS),
            _sketch(noise_scales_C * residuals_C, cells).round(_DECIMALS),
            round(float(divisor), _DECIMALS),
            float(shares_W @ shares_W - shares_C @ shares_C),
            cells.single_prompt_scale,
        )

    @classmethod
    def summed(cls, terms: Sequence[tuple[float, "WordingEffects | None"]]) -> "WordingEffects | None":
        """Return the effects on a weighted sum of metrics. A wording that one metric lacks counts as average there."""
        if not (known := [(weight, each) for weight, each in terms if each]):
            return None
        effects = np.full((len(known), max(len(each.effects) for _, each in known)), np.nan)
        for row, (weight, each) in zip(effects, known, strict=True):
            row[: len(each.effects)] = weight * each.effects
        fullest = max((each for _, each in known), key=lambda each: each.divisor)
        return cls(
            np.where(np.isnan(effects).all(axis=0), np.nan, np.nansum(effects, axis=0)),
            np.sum([weight * each.noise for weight, each in known], axis=0),
            fullest.divisor,
            fullest.shared,
            float(np.mean([each.single_prompt_scale for _, each in known])),
        )

    @cached_property
    def count(self) -> int:
        return int(np.isfinite(self.effects).sum())

    def sd_given(self, scale: Floats | float) -> Floats:
        """Return the standard deviation between wordings, had the squared effects been `scale` times as large."""
        excess = scale * np.nansum(self.effects**2) - self.noise @ self.noise
        return np.asarray(np.sqrt(np.maximum(0, excess) / (self.divisor if self.divisor > 0 else np.nan)))

    @cached_property
    def sd(self) -> float:
        """The standard deviation between wordings, net of the items' noise.

        It is NaN where the two cannot be separated.
        """
        return float(self.sd_given(1))

    @property
    def variance(self) -> float:
        """What the choice of wordings adds to the variance that resampling the clusters gives."""
        return self.sd**2 * self.shared if self.sd > 0 else 0

    def draws(self, count: int) -> Floats:
        """Return the wordings' part of each draw's error."""
        if not self.variance:
            return np.zeros(count)
        scores = np.nan_to_num(self.effects) @ _normal_draws(count)[: len(self.effects)]
        scores = (scores - scores.mean()) / scores.std()
        # A few extreme wordings leave the truth further out on their side (Johnson 1978, JASA 73).
        skew = np.clip(np.nanmean(self.effects**3) / np.nanmean(self.effects**2) ** 1.5, -_MOST_SKEW, _MOST_SKEW)
        scores += skew / (3 * math.sqrt(self.count)) * np.maximum(0, np.sign(skew) * scores) ** 2
        return np.asarray(math.sqrt(self.variance) * (scores - scores.mean()))
