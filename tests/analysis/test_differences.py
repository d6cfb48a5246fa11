import numpy as np
import pytest
from scipy import stats

from selfcorrect.analysis.estimates.seeds import difference, outcome_of
from tests.benchmarks.comparison_coverage import SCATTERS, coverage, estimate

ITEMS = np.random.default_rng(0).normal(0, 1, 200)
ITEMS -= ITEMS.mean()


def at(*values, spread=0.1):
    return [estimate(value + spread * ITEMS) for value in values]


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("scatter", ["none", "unequal"])
def test_the_interval_holds_the_truth(seeds, scatter):
    assert coverage(seeds, SCATTERS[scatter], 300) >= 0.92


def test_where_items_cancel_it_is_welchs_test():
    first, second = [0.1, 0.2, 0.4], [0.5, 0.9, 0.6, 1.0]
    welch, ours = stats.ttest_ind(second, first, equal_var=False), difference(at(*first), at(*second))
    assert ours.p_value == pytest.approx(welch.pvalue, rel=1e-3)
    assert ours.interval == pytest.approx(tuple(welch.confidence_interval()))


def test_with_one_seed_it_is_the_paired_test():
    after = ITEMS + np.random.default_rng(1).normal(0.02, 0.2, len(ITEMS))
    ours = difference([estimate(ITEMS)], [estimate(after)])
    assert ours.interval == pytest.approx(tuple(stats.ttest_rel(after, ITEMS).confidence_interval()), abs=2e-3)


@pytest.mark.parametrize(
    ("first", "second", "aim", "outcome"),
    [
        (0.3, 0.1, "zero", "better"),
        (-0.3, -0.1, "zero", "better"),
        (-0.1, 0.3, "zero", "worse"),
        (0.3, -0.3, "zero", "differs"),
        (0.3, 0.1, "high", "worse"),
        (0.3, 0.1, "low", "better"),
        (0.3, 0.1, None, "differs"),
    ],
)
def test_better_is_nearer_the_aim(first, second, aim, outcome):
    assert outcome_of(at(first), at(second), aim) == outcome


def test_two_seeds_a_side_are_not_trusted_with_welchs_degrees_of_freedom():
    low, high = difference(at(0.1, 0.3), at(0.5, 0.7)).interval
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 1) * 0.1 * 2**0.5)
