"""Means and differences over training seeds, and the comparison of a training study's arms.

An arm is one way of training, run with several seeds. All seeds answer the same items.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import optimize, special

from selfcorrect.analysis.estimates.intervals import LEVEL, NUM_DRAWS, Estimate
from selfcorrect.analysis.estimates.ranges import UNBOUNDED, Bounds

Aim = Literal["zero", "high", "low"]  # Where a metric is best.
Outcome = Literal["better", "worse", "differs", "unclear"]
_SMALLEST_P, _ROUNDING = 1e-12, 1e-9
# With fewer seeds, Welch's degrees of freedom are too uncertain, and the interval too narrow if one side scatters more.
_SEEDS_FOR_WELCH = 3


@dataclass(frozen=True)
class Difference:
    """A difference between two means over seeds.

    `errors` are independent standard errors, each with its degrees of freedom. The one from the items comes first.
    """

    value: float
    errors: Sequence[tuple[float, float]]

    def _half_width(self, alpha: float) -> float:
        """Return half the interval's width.

        Each error gets its own t quantile, since a pooled one would let many items hide how few the seeds are.
        """
        return math.hypot(*(se * special.stdtrit(freedom, alpha / 2) for se, freedom in self.errors))

    @property
    def interval(self) -> tuple[float, float] | None:
        half = self._half_width(1 - LEVEL)
        return (self.value - half, self.value + half) if self.errors else None

    @property
    def p_value(self) -> float | None:
        """The level at which the interval reaches zero. If every item moved alike, it is that of a sign test."""
        if not self._half_width(1 - LEVEL):
            return max(_SMALLEST_P, 0.5 ** self.errors[0][1]) if self.errors and abs(self.value) > _ROUNDING else None
        if self._half_width(_SMALLEST_P) <= abs(self.value):
            return _SMALLEST_P
        if abs(self.value) <= self._half_width(1):
            return 1.0

        def excess(power: float) -> float:
            return self._half_width(10**power) - abs(self.value)

        return float(10 ** optimize.brentq(excess, math.log10(_SMALLEST_P), 0, xtol=1e-6))


def mean_of(estimates: Sequence[Estimate], name: str = "") -> Estimate:
    """Return the mean of some estimates.

    Means that will be compared need different names, which seed their rounding.
    """
    mean = Estimate.summed([(1 / len(estimates), each) for each in estimates])
    if all(each.rounding_se is None for each in estimates):
        return mean
    # Their draws round independently, and so average out. Seeds of one base model may well round alike.
    errors = np.array([each.rounding_se or 0 for each in estimates]) / len(estimates)
    left, alike = math.sqrt(errors @ errors), float(errors.sum())
    return mean.with_rounding(math.sqrt(max(0, alike**2 - left**2)), f"mean of {name}")


def _seed_errors(sides: Sequence[Sequence[Estimate]]) -> list[tuple[float, float]]:
    errors = [
        (float(np.std([each.value for each in seeds], ddof=1)) / math.sqrt(len(seeds)), len(seeds) - 1.0)
        for seeds in sides
        if len(seeds) > 1
    ]
    pooled = math.hypot(*(se for se, _ in errors))
    if not pooled or min(map(len, sides)) < _SEEDS_FOR_WELCH:
        return errors
    return [(pooled, 1 / sum((se / pooled) ** 4 / freedom for se, freedom in errors))]


def difference(first: Sequence[Estimate], second: Sequence[Estimate], *, as_sum: bool = False) -> Difference:
    """Return the second side's mean minus the first's.

    A side with one estimate is a fixed checkpoint, with no error from seeds.
    """
    before, after = mean_of(first, "first"), mean_of(second, "second")
    change = Estimate.summed([(1, after), (1 if as_sum else -1, before)])
    if change.se is None:
        return Difference(change.value, ())
    return Difference(change.value, [(change.se, change.freedom), *_seed_errors([first, second])])


def interval_of_mean(seeds: Sequence[Estimate]) -> tuple[float, float] | None:
    mean = mean_of(seeds)
    if mean.se is None:
        return None
    return Difference(mean.value, [(mean.se, mean.freedom), *_seed_errors([seeds])]).interval


def outcome_of(first: Sequence[Estimate], second: Sequence[Estimate], aim: Aim | None) -> Outcome:
    """Return whether the second side is better or worse, given that the two clearly differ."""
    rise = difference(first, second).value
    if aim == "zero":
        # |b| − |a| has the sign of (b − a)(b + a). If the sum's is in doubt, the bias may only have changed sides.
        low, high = difference(first, second, as_sum=True).interval or (0, 0)
        aim = "low" if low > 0 else "high" if high < 0 else None
    if aim is None:
        return "differs"
    return "better" if (rise > 0) == (aim == "high") else "worse"


CONTROL = "control"
MEAN, VS_BASE, VS_CONTROL, RELATIVE = "_mean", "_vs_base", "_vs_control", "_relative_vs_base"
SEED_SPREAD, SHARE_KEPT = "_seed_spread", "_share_kept"


def over_seeds(seeds: Sequence[Estimate], arm: str, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return an arm's mean over its seeds. The seeds are a sample too, so their scatter widens the interval."""
    mean = mean_of(seeds, arm)
    if len(seeds) < 2:
        return mean
    count, values = len(seeds), np.array([each.value for each in seeds])
    # Student's t, as weights on the seeds' own departures, so that an arm's steps err together as far as its seeds do.
    generator = np.random.default_rng(zlib.crc32(arm.encode()))
    weights = generator.normal(size=(NUM_DRAWS, count)) / np.sqrt(
        count * generator.chisquare(count - 1, (NUM_DRAWS, 1))
    )
    noise = weights @ (values - values.mean())
    # A t with so few degrees of freedom has no variance, and one wild draw would set the standard error.
    limit = np.quantile(np.abs(noise), 0.98)
    draws = (mean.draws + noise.clip(-limit, limit)).clip(*bounds)
    interval = interval_of_mean(seeds)
    interval = interval and (max(interval[0], bounds[0]), min(interval[1], bounds[1]))
    return replace(mean, draws=draws, stated_interval=interval)


def is_control(arm: str) -> bool:
    return arm.casefold().startswith(CONTROL)


def compare(
    base: Estimate | None,
    arms: Mapping[str, Sequence[Estimate]],
    taught: Estimate | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Iterator[tuple[str, str, Estimate]]:
    """Yield each arm's mean and its contrasts with the base model and the control, as (arm, metric suffix, estimate).

    `taught` is the effect that the instruction has on the base model.
    """
    means = {arm: over_seeds(seeds, arm, bounds) for arm, seeds in arms.items()}
    control = next(filter(is_control, arms), None)
    for arm, mean in means.items():
        yield arm, MEAN, mean
        if base:
            yield arm, VS_BASE, replace(mean.change_from(base), stated_interval=difference([base], arms[arm]).interval)
        if base and base.clear_of_zero:
            yield arm, RELATIVE, mean.relative_change_from(base)
        if len(arms[arm]) > 1:
            yield arm, SEED_SPREAD, Estimate.exact(float(np.std([each.value for each in arms[arm]], ddof=1)))
        if control is None or is_control(arm):
            continue
        gain = mean.change_from(means[control])
        yield arm, VS_CONTROL, replace(gain, stated_interval=difference(arms[control], arms[arm]).interval)
        if taught and taught.clear_of_zero:
            yield arm, SHARE_KEPT, gain.share_of(taught)
