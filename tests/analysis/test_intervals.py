import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate, resampled_totals
from selfcorrect.analysis.estimates.metrics import measure
from selfcorrect.analysis.estimates.statistics import Clusters


def mean_of(values, metric="m", **options):
    """`values` are [clusters, rows of each]."""
    values = np.array(values, dtype=float)
    cluster = np.repeat(np.arange(len(values)), values.shape[1])
    rows = pl.DataFrame({"item_id": range(values.size), "cluster": cluster, "value": values.ravel()})
    return next(Clusters(rows, by="cluster").mean(metric, pl.col("value"), **options))


def rows_of(cells):
    return {
        (each.condition, each.metric): each for each in measure(cells, {name: "Q" for name in cells if name != "Q"})
    }


def test_interval_equals_a_plain_bootstrap_of_clusters():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 1)) + rng.normal(size=(200, 20))
    plain = stats.bootstrap([values.mean(axis=1)], np.mean, method="percentile", rng=rng)
    estimate = Estimate.of(mean_of(values))
    assert estimate.se == pytest.approx(plain.standard_error, rel=0.05)
    assert estimate.interval == pytest.approx(tuple(plain.confidence_interval), abs=0.2 * estimate.se)
    assert estimate.se > 2.5 * stats.sem(values.ravel())


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=30), st.integers(2, 5))
def test_copies_of_a_row_add_no_certainty(values, copies):
    once, repeated = (Estimate.of(mean_of([[value] * count for value in values])) for count in (1, copies))
    assert repeated.interval == pytest.approx(once.interval, abs=1e-9)
    assert once.interval[0] <= once.value <= once.interval[1]


def test_contrast_is_paired_and_relative_only_where_the_base_is_clear_of_zero():
    noise = np.random.default_rng(0).normal(size=(50, 1))
    rows = rows_of({"Q": [mean_of(noise + 2)], "IF": [mean_of(noise + 1.5)]})
    assert rows["IF", "m_change"].estimate.interval == pytest.approx((-0.5, -0.5))
    assert rows["IF", "m_relative_change"].estimate.value == pytest.approx(-0.5 / (noise.mean() + 2))
    assert ("Q", "m_change") not in rows
    assert ("IF", "m_relative_change") not in rows_of({"Q": [mean_of(noise)], "IF": [mean_of(noise + 1.5)]})


def test_contrast_carries_the_flags_of_both_sides():
    values = np.arange(40).reshape(20, 2)
    low_mass = mean_of(values * 0 + 0.1, "option_mass", diagnostic=True)
    rows = rows_of({"Q": [mean_of(values), low_mass], "IF": [mean_of(values**2)]})
    assert rows["IF", "m"].all_flags == []
    assert rows["IF", "m_change"].all_flags == ["low_option_mass"]


def test_one_cluster_has_no_interval_and_says_so():
    only = rows_of({"Q": [mean_of([[1, 2, 3]])]})["Q", "m"]
    assert (only.as_row()["value"], only.as_row()["ci_low"], only.all_flags) == (2, None, ["few_clusters"])


def test_interval_on_few_clusters_is_as_wide_as_students():
    values = stats.norm.ppf((np.arange(10) + 0.5) / 10)
    low, high = Estimate.of(mean_of(values[:, None])).interval
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 9) * stats.sem(values), rel=0.08)


@given(st.lists(st.sampled_from([1, 1, 2, 300]), min_size=1, max_size=400))
def test_totals_from_blocks_of_small_integers_equal_one_plain_product(copies):
    sums, units = np.random.default_rng(0).random((2, len(copies))), sum(copies)
    counts = np.random.default_rng(units).multinomial(units, np.array(copies) / units, size=NUM_DRAWS)
    assert np.allclose(resampled_totals(sums, tuple(copies)), sums @ counts.T, rtol=1e-12)
