import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.precision import has_enough_items
from selfcorrect.analysis.estimates.statistics import WORDING_TYPE, Clusters
from selfcorrect.analysis.estimates.wording_metrics import spread_of
from selfcorrect.store.tables import estimates_in, resample_row
from tests.benchmarks import wording_coverage

CLUSTERS, WORDINGS = np.repeat(np.arange(150), 8), np.tile(np.arange(24), 50)


def estimate(values, clusters=CLUSTERS, wordings=WORDINGS):
    rows = pl.DataFrame({"item_id": np.arange(len(values)), "cluster": clusters, "value": values})
    if wordings is not None:
        rows = rows.with_columns(wording=pl.Series(wordings + 1, dtype=WORDING_TYPE))
    (statistic,) = Clusters(rows, by="cluster").mean("m", pl.col("value"))
    return Estimate.of(statistic)


def simulated(rng, effects, wordings=WORDINGS):
    return effects[wordings] + rng.normal(0, 0.2, 150)[CLUSTERS] + rng.normal(0, 0.3, len(CLUSTERS))


def clustered_variance(values, labels):
    sums = np.bincount(np.unique(labels, return_inverse=True)[1], values - values.mean())
    return sums @ sums / len(values) ** 2 * len(sums) / (len(sums) - 1)


@given(st.integers(0, 999), st.floats(0.15, 1))
def test_the_error_of_a_mean_is_the_two_way_cluster_robust_one(seed, sd):
    rng = np.random.default_rng(seed)
    wordings = np.concatenate([rng.permutation(24) for _ in range(50)])
    values = simulated(rng, rng.normal(0, sd, 24), wordings)
    c, w, b = (clustered_variance(values, each) for each in (CLUSTERS, wordings, CLUSTERS * 24 + wordings))
    assert estimate(values, wordings=wordings).se == pytest.approx(np.sqrt(c + max(w - b, 0)), rel=0.12)


@given(st.integers(0, 999), st.floats(-5, 5))
def test_a_paired_change_is_the_mean_of_the_differences(seed, shift):
    rng = np.random.default_rng(seed)
    before, after = (simulated(rng, rng.normal(0, 0.2, 24)) for _ in range(2))
    paired, direct = estimate(after + shift).change_from(estimate(before)), estimate(after + shift - before)
    assert (*paired.interval, paired.wordings.sd) == pytest.approx((*direct.interval, direct.wordings.sd), abs=1e-5)


def test_effects_that_two_conditions_share_cancel_in_their_change():
    rng = np.random.default_rng(0)
    before = simulated(rng, rng.normal(0, 1, 24))
    change = estimate(before + 0.1).change_from(estimate(before))
    assert (estimate(before).se > 0.1, change.interval) == (True, pytest.approx((0.1, 0.1), abs=1e-6))


@pytest.mark.parametrize("sd", [0, 0.1])
def test_intervals_hold_the_mean_over_wordings_and_their_spread_where_items_alone_do_not(sd):
    rng, held = np.random.default_rng(1), []
    for _ in range(200):
        values = simulated(rng, rng.normal(0, sd, 24))
        both, plain = estimate(values), estimate(values, wordings=None)
        low, high = spread_of(both.wordings).interval
        held.append((not both.excludes_zero, low <= sd <= high, not plain.excludes_zero, both.se / plain.se))
    mean, spread, by_items, widening = np.mean(held, axis=0)
    assert (0.92 <= mean <= 0.98, spread >= 0.9) == (True, True)
    assert by_items < 0.88 if sd else widening < 1.03


def test_the_spread_of_a_correlation_is_that_of_single_prompts_and_not_of_their_mean():
    rng, items = np.random.default_rng(0), np.repeat(np.arange(600), 6)
    wordings, x = np.concatenate([rng.permutation(24)[:6] for _ in range(600)]), rng.normal(size=600)[items]
    y = rng.normal(0.3, 0.2, 24)[wordings] * x + rng.normal(size=len(x))
    rows = pl.DataFrame({"item_id": items, "x": x, "y": y, "wording": pl.Series(wordings + 1, dtype=WORDING_TYPE)})
    (statistic,) = Clusters(rows, by="item_id").correlation("r", pl.col("x"), pl.col("y"), over="item_id")
    singles = rows.group_by("wording").agg(pl.corr("x", "y"))["x"]
    assert spread_of(Estimate.of(statistic).wordings).value == pytest.approx(np.sqrt(singles.var() - 1 / 150), rel=0.3)


def test_the_spread_is_undefined_where_every_item_has_its_own_wording():
    values, numbers = np.random.default_rng(0).normal(size=12), np.arange(12)
    own = estimate(values, numbers, numbers)
    assert (np.isnan(own.wordings.sd), own.interval) == (True, estimate(values, numbers, None).interval)


def test_stored_draws_give_the_same_change_between_models():
    rng = np.random.default_rng(0)
    models = {name: estimate(simulated(rng, rng.normal(0, 0.2, 24))) for name in "ab"}
    about = dict.fromkeys(["task", "condition", "slice", "metric"], "")
    stored = estimates_in(pl.concat(resample_row(each, model=name, **about) for name, each in models.items()), "model")
    expected = models["a"].change_from(models["b"]).interval
    assert stored["a",].change_from(stored["b",]).interval == pytest.approx(expected, abs=1e-6)


def test_precision_draws_no_more_items_where_only_wordings_could_reach_it():
    rng = np.random.default_rng(0)
    swayed, steady = (estimate(simulated(rng, rng.normal(0, sd, 24))) for sd in (1, 0))
    assert [has_enough_items([each], 1200, 0.01) for each in (swayed, steady)] == [True, False]


@pytest.mark.slow
def test_the_tasks_own_designs_keep_their_coverage_and_bbq_its_cost():
    """A brief form of `make calibrate`, so each share has an error of about 0.025."""
    rows = list(wording_coverage.rows(repeats=80, curves=0))
    shares = [value for _, value, least, _ in rows if least]
    assert (min(shares) >= 0.85, 0.92 <= np.mean(shares) <= 0.98) == (True, True)
    assert max(value for _, value, least, _ in rows if not least) <= 1.3
