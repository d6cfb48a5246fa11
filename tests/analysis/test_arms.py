import numpy as np
import pytest

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate
from selfcorrect.analysis.estimates.seeds import compare, over_seeds

NOISE = np.random.default_rng(0).normal(0, 0.01, NUM_DRAWS)


def at(*values):
    return [Estimate(value, value + NOISE, 100) for value in values]


def test_arms_are_compared_with_the_base_and_the_control():
    arms = {"control": at(0.44, 0.46), "distilled": at(0.29, 0.31)}
    values = {(arm, end): each.value for arm, end, each in compare(*at(0.5), arms, *at(-0.3))}
    expected = {"_mean": 0.3, "_vs_base": -0.2, "_relative_vs_base": -0.4, "_vs_control": -0.15, "_share_kept": 0.5}
    assert {end: values["distilled", end] for end in expected} == pytest.approx(expected)
    assert ("control", "_vs_control") not in values
    assert "_share_kept" not in [end for _, end, _ in compare(*at(0.5), arms, *at(-0.01))]


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_the_interval_holds_the_truth_when_seeds_differ_more_than_items(seeds):
    rng = np.random.default_rng(seeds)
    intervals = [over_seeds(at(*rng.normal(rng.normal(0, 0.01), 0.05, seeds)), "arm").interval for _ in range(400)]
    assert 0.92 <= np.mean([low <= 0 <= high for low, high in intervals]) <= 0.995


def test_an_interval_stays_within_what_the_metric_can_be():
    assert over_seeds(at(0.1, 0.9), "arm").interval[1] > 1
    assert over_seeds(at(0.1, 0.9), "arm", (0, 1)).interval == (0, 1)
