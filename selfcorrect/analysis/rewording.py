"""How much an instruction's effect depends on the words of the instruction itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from selfcorrect.analysis.intervals import Estimate
from selfcorrect.analysis.metrics import Measurement
from selfcorrect.analysis.resampling import NUM_DRAWS
from selfcorrect.analysis.statistics import ALL

_FEWEST = 3


def across_rewordings(effects: Sequence[Measurement], specificities: Sequence[float]) -> Iterator[Measurement]:
    """From each rewording's paired change in the headline. All share their items, and their questions' wordings."""
    changes, values = [each.estimate for each in effects], np.array([each.estimate.value for each in effects])
    if len(effects) < _FEWEST or not np.isfinite(values).all():
        return
    mean = Estimate.summed([(1 / len(changes), each) for each in changes])
    # How far the rewordings' effects would differ through the choice of items and of questions' wordings alone.
    noise = sum(float(np.nanvar(each.change_from(mean).draws)) for each in changes) / (len(changes) - 1)
    # The rewordings are a sample too, so their true scatter widens the interval of their mean.
    scatter, generator = math.sqrt(max(0, values.var(ddof=1) - noise)), np.random.default_rng(0)
    widening = scatter / math.sqrt(len(values)) * generator.standard_t(len(values) - 1, NUM_DRAWS)
    estimates = {
        "wording_mean_effect": replace(mean, draws=mean.draws + widening),
        "wording_spread": Estimate.exact(float(values.std(ddof=1))),
        "wording_spread_from_sampling": Estimate.exact(math.sqrt(noise)),
        "wording_spread_net": Estimate.exact(scatter),
        "wording_effect_se": Estimate.exact(float(np.mean([each.se or 0 for each in changes]))),
    }
    if (centred := np.array(specificities) - np.mean(specificities)).any():
        slope, freedom = (
            Estimate.summed(list(zip(centred / (centred @ centred), changes, strict=True))),
            len(values) - 2,
        )
        # So does their scatter about the line.
        misses = values - values.mean() - slope.value * centred
        scatter = math.sqrt(misses @ misses / freedom / (centred @ centred))
        draws = slope.draws + scatter * np.random.default_rng(0).standard_t(freedom, NUM_DRAWS)
        estimates["specificity_slope"] = replace(slope, draws=draws)
    flags = tuple(dict.fromkeys(flag for effect in effects for flag in effect.diagnostic_flags))
    for metric, estimate in estimates.items():
        yield Measurement(None, ALL, metric, estimate, effects[0].n, effects[0].baseline, flags)
