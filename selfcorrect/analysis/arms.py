"""Compares the arms of a training study, each trained several times, with their base model and their control."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from selfcorrect.analysis.differences import difference, interval_of_mean, mean_of
from selfcorrect.analysis.intervals import Estimate
from selfcorrect.analysis.ranges import UNBOUNDED, Bounds
from selfcorrect.analysis.resampling import NUM_DRAWS

CONTROL = "control"
MEAN, VS_BASE, VS_CONTROL, RELATIVE = "_mean", "_vs_base", "_vs_control", "_relative_vs_base"
SEED_SPREAD, SHARE_KEPT = "_seed_spread", "_share_kept"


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
    draws, interval = (mean.draws + noise.clip(-limit, limit)).clip(*bounds), interval_of_mean(seeds)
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
    """Each arm, a metric's ending, and its estimate. `taught` is the instruction's effect on the base model."""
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
