import numpy as np
import polars as pl
import pytest

from selfcorrect.analysis.estimates import rounding
from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate
from selfcorrect.analysis.estimates.metrics import measure
from selfcorrect.analysis.estimates.seeds import compare
from selfcorrect.analysis.estimates.statistics import Clusters
from selfcorrect.tasks.scores import top_shares

GAP = pl.col("logprobs").list.first() - pl.col("logprobs").list.last()


def rows(gaps):
    logprobs = np.stack([gaps, np.zeros(len(gaps))], axis=1)
    return pl.DataFrame({"item_id": np.arange(len(gaps)), "logprobs": pl.Series(logprobs).arr.to_list()})


def measured(exact, rounded, value=GAP, seed="model"):
    """From each condition's gaps between two options, of which the first few are rechecked."""

    def measure_all(cells):
        statistics = {name: list(Clusters(each, by="item_id").mean("m", value)) for name, each in cells.items()}
        return measure(statistics, {"IF": "Q"})

    cells, count = {name: rows(gaps) for name, gaps in rounded.items()}, rounding.sample_size(len(exact["Q"]))
    errors = {name: [[[error, 0.0]] for error in (rounded[name] - exact[name])[:count]] for name in cells}
    widened = rounding.with_rounding(measure_all(cells), rounding.corrected_values(cells, errors, measure_all), seed)
    return {(each.condition, each.metric): each for each in widened}


def shares_held_and_widened(systematic, scatter):
    """Items scatter by 1, and their errors by `scatter` around `systematic`."""
    rng, items, found = np.random.default_rng(0), 190, []
    noise = rng.standard_normal(NUM_DRAWS)
    for trial in range(400):
        errors = rng.normal(systematic, scatter, items)
        rounded = rng.standard_normal(items) + errors
        plain = Estimate(rounded.mean(), rounded.mean() + noise * rounded.std() / items**0.5, items)
        widened = plain.with_rounding(rounding.shared_error(errors[: rounding.sample_size(items)]), str(trial))
        found.append((not widened.excludes_zero, not plain.excludes_zero, widened.se > plain.se))
    return np.mean(found, axis=0)


@pytest.mark.parametrize("scatter", [0.02, 0.2, 1])
@pytest.mark.parametrize("times", [2, 5, 20])
def test_intervals_hold_the_float32_value_where_items_share_an_error(times, scatter):
    held, held_without, _ = shares_held_and_widened(times * scatter, scatter)
    assert held >= 0.92
    assert times * scatter < 0.4 or held_without < 0.5


@pytest.mark.parametrize("scatter", [0.2, 1, 3])
def test_an_error_that_is_in_the_spread_between_items_is_not_added_again(scatter):
    held, _, widened = shares_held_and_widened(0, scatter)
    assert (0.92 <= held <= 0.98, widened < 0.075) == (True, True)


def test_a_systematic_error_does_not_shrink_with_more_items_and_leaves_the_value():
    rng, estimates = np.random.default_rng(0), []
    for items in (100, 1600):
        rounded = (exact := rng.normal(0, 0.1, items)) + rng.normal(0.05, 0.005, items)
        (row,) = measured({"Q": exact}, {"Q": rounded}).values()
        assert (row.estimate.value, row.all_flags) == (pytest.approx(rounded.mean()), ["mostly_rounding"])
        estimates.append(row.estimate)
    assert [each.rounding_se for each in estimates] == pytest.approx([0.05, 0.05], rel=0.1)
    assert estimates[1].se == pytest.approx(0.05, rel=0.1)


def test_top_options_get_an_error_although_no_sampled_answer_flips():
    exact = np.concatenate([np.full(12, 3.0), np.linspace(-1, 1, 988)])
    (row,) = measured({"Q": exact}, {"Q": exact + 0.1}, top_shares(2)[0]).values()
    assert row.estimate.rounding_se == pytest.approx(0.05, abs=0.002)


def test_an_error_that_conditions_share_cancels_in_their_contrast_and_can_cost_the_relative_change():
    gaps = np.random.default_rng(0).normal(0.2, 0.1, 100)
    exact = {"Q": gaps, "IF": gaps / 2}
    slight, large = (measured(exact, {name: each + error for name, each in exact.items()}) for error in (0.01, 0.2))
    assert large["IF", "m_change"].estimate.rounding_se == pytest.approx(0, abs=1e-12)
    assert (("IF", "m_relative_change") in slight, ("IF", "m_relative_change") in large) == (True, False)


def test_items_may_differ_in_their_rows_and_options():
    cell = pl.DataFrame({"item_id": ["a", "b", "a", "a"], "logprobs": [[0.0] * count for count in (2, 3, 2, 1)]})
    seen = []
    rounding.corrected_values({"Q": cell}, {"Q": [[[1, 2], [3, 4]]]}, lambda cells: seen.append(cells["Q"]) or ())
    assert seen[0]["logprobs"].to_list() == [[-1, -2], [-1, -2, -1], [-3, -4], [-1]]


def test_an_arms_rounding_does_not_average_out_over_its_seeds():
    base, *seeds = (Estimate(1, np.ones(NUM_DRAWS), 1000).with_rounding(0.1, str(seed)) for seed in range(9))
    rows = {ending: each for _, ending, each in compare(base, {"arm": seeds})}
    for ending, expected in ("_mean", 0.1), ("_vs_base", 0.141), ("_relative_vs_base", 0.141):
        assert (rows[ending].se, rows[ending].rounding_se) == pytest.approx((expected, expected), rel=0.06)
