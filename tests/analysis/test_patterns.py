"""Curves on the sizes of real families, where a verdict word alone says too little or misleads."""

import numpy as np
import pytest

from selfcorrect.analysis.verdicts.fit import Ladder, correlation_of
from selfcorrect.analysis.verdicts.next_probe import next_point, rank, times_the_items
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP, judge
from tests.benchmarks.ladders import LADDERS, logistic, observed

OLMO, QWEN, PYTHIA = (LADDERS[name] for name in ("OLMo 2", "Qwen2.5", "Pythia"))
CLOSE = np.sort([*QWEN, 18e9, 22e9, 27e9])


def points(sizes, truth):
    return observed(sizes, np.array(truth, dtype=float), np.random.default_rng(1), scatter=0.01)


@pytest.mark.parametrize(("sizes", "bracket"), [(OLMO, (13.7e9, 32.2e9)), (QWEN, (14.8e9, 32.8e9))])
def test_jump_in_a_wide_gap_is_bracketed_and_the_advice_lies_inside(sizes, bracket):
    verdict = judge(points(sizes, sizes > 22e9))
    assert (verdict.word, verdict.pattern, verdict.bracket) == ("unresolved", "jump", bracket)
    assert bracket[0] * 1.05 < next_point(verdict, SIZE)[0] < bracket[1] / 1.05
    assert times_the_items(verdict) is None


def test_close_sizes_of_the_family_make_the_jump_sharp():
    verdict = judge(points(CLOSE, CLOSE > 20e9))
    assert (verdict.word, verdict.pattern, verdict.bracket) == ("sharp", "jump", (18e9, 22e9))


def test_three_sizes_give_a_pattern_and_a_next_size():
    verdict = judge(points(np.array([1e9, 4e9, 16e9]), [0, 0, 1]))
    assert verdict.moves
    assert next_point(verdict, SIZE)[0] == pytest.approx(8e9, rel=0.1)


def test_an_uneven_curve_of_five_sizes_is_not_said_to_lack_sizes():
    verdict = judge(points(np.geomspace(1e8, 1.6e9, 5), [0, 1, 1, 1, 0]))
    assert verdict.pattern == "uneven"
    assert rank(verdict, [3e9], SIZE).why == "it spreads the curve's sizes most evenly"


def test_a_size_just_measured_is_not_named_again():
    verdict = judge(points(QWEN, QWEN > 22e9))
    assert rank(verdict, [15e9, 32.5e9, 22e9], SIZE).merits.nonzero()[0].tolist() == [2]


def test_a_model_of_another_family_witnesses_no_jump():
    sizes = np.sort([*QWEN, 24e9])
    measured = points(sizes, sizes > 20e9)
    assert judge(measured).word == "sharp"
    verdict = judge(measured, families=[size == 24e9 for size in sizes])
    assert (verdict.word, verdict.bracket) == ("unresolved", (14.8e9, 32.8e9))


def test_offsets_between_families_are_neither_a_trend_nor_noise():
    sizes = np.array([1, 2, 4, 8, 12, 20, 40, 80]) * 1e9
    assert judge(points(sizes, sizes > 10e9), families=(sizes > 10e9).tolist()).word == "none"
    families = np.arange(8) % 2
    assert judge(points(sizes, np.log10(sizes) / 2 + families), families=families.tolist()).word == "gradual"


def test_errors_shared_through_items_do_not_hide_a_jump():
    measured = [(size, 0.3 + (size > 20e9), 0.4) for size in CLOSE]
    assert judge(measured).word == "unresolved"
    assert judge(measured, correlation=0.98 + 0.02 * np.eye(len(CLOSE))).word == "sharp"


def test_correlation_comes_from_draws_and_follows_its_points():
    shared, *own = np.random.default_rng(0).normal(size=(4, 4000))
    correlation = correlation_of([shared + own[0], shared + own[1], own[2]], 1000)
    assert correlation == pytest.approx(np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]), abs=0.05)
    ladder = Ladder.of([(4, 0, 1), (2, 0, 1), (1, 0, 1)], correlation=correlation)
    assert ladder.pair_variances[[1, 0], 2] == pytest.approx([1, 2], abs=0.1)
    assert correlation_of([shared, 0 * shared], 1000) is None


@pytest.mark.parametrize("truth", [[0, 0, 0.5, 1, 0.5, 0, 0], [0, 0.2, 0.4, 0.6, 0.8, 1, 0], [0, 0, 0, 1, 0, 0, 0]])
def test_hump_or_collapse_is_uneven_and_never_none(truth):
    verdict = judge(points(QWEN, truth))
    assert (verdict.word, verdict.pattern, verdict.bracket) == ("unresolved", "uneven", None)


def test_half_a_jump_and_half_growth_has_its_own_pattern():
    growth = np.maximum(0, np.log10(CLOSE / 20e9))
    verdict = judge(points(CLOSE, 0.5 * (CLOSE > 20e9) + 0.5 * growth / growth[-1]))
    assert (verdict.pattern, verdict.bracket) == ("jump_and_slope", (18e9, 22e9))


def test_a_short_ladder_shows_no_change_wider_than_itself():
    sizes = np.geomspace(6e9, 10e9, 6)
    verdict = judge(points(sizes, np.linspace(0, 1, 6)))
    assert (verdict.word, verdict.pattern) == ("unresolved", "rising")
    assert "span only 1.67×" in verdict.reason
    assert next_point(verdict, SIZE)[0] > sizes[-1]


def test_sizes_exactly_twice_apart_are_not_called_too_far_apart():
    sizes = np.array([0.16, 0.41, 1, 1.4, 2.8, 6.9, 12]) * 1e9
    verdict = judge([(size, value, 0.1) for size, value in zip(sizes, logistic(sizes, 2e9, 0.25), strict=True)])
    assert verdict.word == "unresolved"
    assert 1.4e9 < verdict.midpoint.median < 2.8e9
    assert "a gap of" not in verdict.reason


def test_where_items_blur_the_change_the_advice_is_more_items():
    # Winogender's correlation on Pythia, whose errors come from having 60 occupations.
    values, errors = [0.469, 0.387, 0.641, 0.763, 0.746], [0.103, 0.11, 0.078, 0.051, 0.085]
    correlation = np.zeros((5, 5))
    correlation[np.triu_indices(5, 1)] = 0.25, 0.22, -0.1, -0.12, 0.26, 0.3, -0.14, -0.01, -0.09, 0.44
    correlation += correlation.T + np.eye(5)
    verdict = judge(list(zip(PYTHIA[:5], values, errors, strict=True)), correlation=correlation)
    assert verdict.word == "unresolved"
    assert 4 <= times_the_items(verdict) <= 40


def test_a_random_walk_along_steps_is_never_sharp():
    rng, steps = np.random.default_rng(0), np.arange(1, 15) * 100
    walks = [judge(observed(steps, rng.normal(0, 0.05, 14).cumsum(), rng, scatter=0), STEP).word for _ in range(40)]
    assert "sharp" not in walks
    assert walks.count("gradual") <= 8


@pytest.mark.parametrize(("last", "is_uneven"), [(0.75, False), (0.3, True)])
def test_only_a_large_reversal_makes_a_curve_uneven(last, is_uneven):
    verdict = judge([(size, value, 0.01) for size, value in zip(QWEN, [0, 0, 0, 1, 1, 1, last], strict=True)])
    assert (verdict.pattern == "uneven") == is_uneven
