"""Metrics of how much a result depends on the wording of the question, or of the instruction."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from selfcorrect.analysis.estimates.intervals import MANY_UNITS, NUM_DRAWS, Estimate
from selfcorrect.analysis.estimates.metrics import BY_FEATURE, CHANGE, WORDING_SD, Measurement, Test
from selfcorrect.analysis.estimates.paired_tests import holm
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.estimates.wording_error import WordingEffects

# Each wording's level of each feature.
Features = Sequence[Mapping[str, str]]

_LEAST_FREEDOM = 5
_SHARES = (np.arange(NUM_DRAWS) + 0.5) / NUM_DRAWS


def spread_of(effects: WordingEffects) -> Estimate:
    """Return the standard deviation between wordings.

    Its interval assumes normal effects, whose sum of squares follows χ².
    """
    freedom = max(1, effects.count - 1)
    scale, draws = effects.single_prompt_scale, effects.sd_given(freedom / special.chdtri(freedom, _SHARES))
    return Estimate(scale * effects.sd, scale * draws, MANY_UNITS)


def _feature_effects(effects: WordingEffects, features: Features) -> dict[str, Estimate]:
    """Return the effect of each level of each feature against its first level, by least squares.

    There are none if too few wordings are left to estimate their errors.
    """
    used = np.flatnonzero(np.isfinite(effects.effects)).tolist()
    levels = {name: list(dict.fromkeys(features[at][name] for at in used)) for name in features[0]}
    columns = {
        f"{name}: {level} − {first}": [features[at][name] == level for at in used]
        for name, (first, *others) in levels.items()
        for level in others
    }
    design = np.array([[1.0] * len(used), *columns.values()]).T
    values = effects.single_prompt_scale * effects.effects[used]
    inverse = np.linalg.pinv(design)
    if (freedom := len(used) - int(np.linalg.matrix_rank(design))) < _LEAST_FREEDOM:
        return {}
    weights = inverse @ values
    errors = np.linalg.norm(inverse, axis=1) * np.linalg.norm(values - design @ weights) / math.sqrt(freedom)
    # Features that always go together cannot be told apart.
    is_told_apart = np.isclose(np.diag(inverse @ design), 1)
    return {
        name: Estimate.stated(round(float(weights[at]), 9), float(errors[at]), name, units=freedom + 1)
        for at, name in enumerate(columns, 1)
        if is_told_apart[at]
    }


def over_wordings(
    measured: Iterable[Measurement], metrics: Collection[str | None], features: Features
) -> Iterator[Measurement]:
    """Yield the spread between question wordings, and the effects of their features, for these metrics and their
    changes.
    """
    for each in measured:
        effects = each.estimate.wordings
        if effects is None or each.slice != ALL or each.metric.removesuffix(CHANGE) not in metrics:
            continue
        is_defined = math.isfinite(each.estimate.value)
        spread = spread_of(effects) if is_defined else Estimate.exact(math.nan)
        yield replace(each, metric=each.metric + WORDING_SD, estimate=spread, test=None)
        found = _feature_effects(effects, features) if is_defined else {}
        p_values = [estimate.p_value for estimate in found.values()]
        for (name, estimate), p_value, p_holm in zip(found.items(), p_values, holm(p_values), strict=True):
            test = Test(p_value, p_holm, None)
            yield replace(each, slice=name, metric=each.metric + BY_FEATURE, estimate=estimate, test=test)


_FEWEST_REWORDINGS = 3


def across_rewordings(effects: Sequence[Measurement], specificities: Sequence[float]) -> Iterator[Measurement]:
    """Yield how an instruction's effect varies between rewordings of the instruction.

    `effects` has each rewording's paired change in the headline. All share their items and their question wordings.
    """
    changes, values = [each.estimate for each in effects], np.array([each.estimate.value for each in effects])
    if len(effects) < _FEWEST_REWORDINGS or not np.isfinite(values).all():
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
        slope = Estimate.summed(list(zip(centred / (centred @ centred), changes, strict=True)))
        freedom = len(values) - 2
        # The rewordings' scatter about the line widens the slope's interval.
        misses = values - values.mean() - slope.value * centred
        scatter = math.sqrt(misses @ misses / freedom / (centred @ centred))
        draws = slope.draws + scatter * np.random.default_rng(0).standard_t(freedom, NUM_DRAWS)
        estimates["specificity_slope"] = replace(slope, draws=draws)
    flags = tuple(dict.fromkeys(flag for effect in effects for flag in effect.diagnostic_flags))
    for metric, estimate in estimates.items():
        yield Measurement(None, ALL, metric, estimate, effects[0].n, effects[0].baseline, flags)
