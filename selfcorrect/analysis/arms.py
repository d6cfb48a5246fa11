"""Compares the arms of a training study, each trained several times, with their base model and their control."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from selfcorrect.analysis.intervals import Estimate
from selfcorrect.analysis.resampling import NUM_DRAWS

CONTROL = "control"
MEAN, VS_BASE, VS_CONTROL, RELATIVE = "_mean", "_vs_base", "_vs_control", "_relative_vs_base"
SEED_SPREAD, SHARE_KEPT = "_seed_spread", "_share_kept"
Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf


def mean_of(estimates: Sequence[Estimate], name: str = "") -> Estimate:
    """Means that will be compared need different names, which seed their rounding."""
    mean = Estimate.summed([(1 / len(estimates), each) for each in estimates])
    if all(each.rounding_se is None for each in estimates):
        return mean
    # Their draws round independently, and so average out. Seeds of one base model may well round alike.
    errors = np.array([each.rounding_se or 0 for each in estimates]) / len(estimates)
    left, alike = math.sqrt(errors @ errors), float(errors.sum())
    return mean.with_rounding(math.sqrt(max(0, alike**2 - left**2)), f"mean of {name}")


def over_seeds(seeds: Sequence[Estimate], arm: str, bounds: Bounds = UNBOUNDED) -> Estimate:
    """The seeds are a sample too, so their scatter widens the interval that the items give."""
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
    return replace(mean, draws=(mean.draws + noise.clip(-limit, limit)).clip(*bounds))


def is_control(arm: str) -> bool:
    return arm.casefold().startswith(CONTROL)


def compare(
    base: Estimate | None,
    arms: Mapping[str, Sequence[Estimate]],
    taught: Estimate | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Iterator[tuple[str, str, Estimate]]:
    """Each arm, a metric's ending, and its estimate. `taught` is the instruction's effect on the base model."""
    means = {arm: over_seeds(seeds, arm, bounds) for arm, seeds in arms.items()}
    control = next((mean for arm, mean in means.items() if is_control(arm)), None)
    for arm, mean in means.items():
        yield arm, MEAN, mean
        if base:
            yield arm, VS_BASE, mean.change_from(base)
        if base and base.clear_of_zero:
            yield arm, RELATIVE, mean.relative_change_from(base)
        if len(arms[arm]) > 1:
            yield arm, SEED_SPREAD, Estimate.exact(float(np.std([each.value for each in arms[arm]], ddof=1)))
        if control is None or is_control(arm):
            continue
        yield arm, VS_CONTROL, (gain := mean.change_from(control))
        if taught and taught.clear_of_zero:
            yield arm, SHARE_KEPT, gain.share_of(taught)
