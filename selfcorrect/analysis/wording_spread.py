"""The rows that say how much a metric differs between wordings, and which of their features move it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from selfcorrect.analysis.intervals import MANY_UNITS, Estimate
from selfcorrect.analysis.metrics import BY_FEATURE, CHANGE, WORDING_SD, Measurement, Test
from selfcorrect.analysis.paired_tests import holm
from selfcorrect.analysis.resampling import NUM_DRAWS
from selfcorrect.analysis.statistics import ALL
from selfcorrect.analysis.wording_effects import WordingEffects

# Each wording's level of each feature.
Features = Sequence[Mapping[str, str]]

_LEAST_FREEDOM = 5
_SHARES = (np.arange(NUM_DRAWS) + 0.5) / NUM_DRAWS


def spread_of(effects: WordingEffects) -> Estimate:
    """Its interval takes the effects to be normal, so that the sum of their squares follows χ²."""
    freedom = max(1, effects.count - 1)
    scale, draws = effects.single_prompt_scale, effects.sd_given(freedom / special.chdtri(freedom, _SHARES))
    return Estimate(scale * effects.sd, scale * draws, MANY_UNITS)


def _feature_effects(effects: WordingEffects, features: Features) -> dict[str, Estimate]:
    """Each level less its feature's first, by least squares. None where too few wordings are left to judge them by."""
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
    """For these metrics and their changes, over all items."""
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
