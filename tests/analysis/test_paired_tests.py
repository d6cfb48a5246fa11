import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from selfcorrect.analysis.estimates.paired_tests import holm, paired_p, wilson


@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 9))
def test_one_run_gives_mcnemars_exact_test(gains, losses, ties):
    differences = np.array([1.0] * gains + [-1.0] * losses + [0.0] * ties)
    assert paired_p(differences) == pytest.approx(stats.binomtest(gains, gains + losses).pvalue)


@pytest.mark.parametrize("items", [12, 100])
def test_means_of_three_runs_keep_their_level(items):
    rng = np.random.default_rng(0)
    ease = rng.beta(0.5, 0.5, (2000, items))
    p_values = np.array([paired_p(each) for each in (rng.binomial(3, ease) - rng.binomial(3, ease)) / 3])
    assert 0.005 < (p_values < 0.05).mean() < 0.06


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_holm_rejects_what_stepping_down_would(p_values):
    rejected = []
    for rank, p_value in enumerate(sorted(p_values)):
        if p_value * (len(p_values) - rank) >= 0.05:
            break
        rejected.append(p_value)
    assert sorted(raw for raw, adjusted in zip(p_values, holm(p_values), strict=True) if adjusted < 0.05) == rejected


@given(st.integers(0, 50), st.integers(1, 50))
def test_wilson_equals_scipys(right, wrong):
    expected = stats.binomtest(right, right + wrong).proportion_ci(method="wilson")
    assert wilson(right / (right + wrong), right + wrong) == pytest.approx(tuple(expected), abs=1e-9)
