import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from selfcorrect.analysis.verdicts.fit import PRIOR_G, Ladder, Posterior
from selfcorrect.analysis.verdicts.next_probe import next_point, rank
from selfcorrect.analysis.verdicts.parity import find_parity
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP, best_enclosing_pair, judge
from tests.benchmarks import calibration
from tests.benchmarks.calibration import SIZES, STEPS, Logistic, observe


def curve(midpoint, width, sizes=SIZES):
    return observe(Logistic(math.log10(midpoint), width), np.array(sizes), np.random.default_rng(0), 0.01)


@pytest.mark.parametrize(
    ("correlation", "shared", "families"), [(0, 0, [0] * 8), (0.7, 0, [0] * 8), (0, 0.6, [0, 0, 1, 0, 1, 0, 2, 0])]
)
def test_closed_form_equals_plain_gaussian_likelihoods(correlation, shared, families):
    sizes, y, se = np.array(points := curve(1e10, 0.5)).T
    errors = shared + (1 - shared) * np.eye(8)
    ladder = Ladder.of(points, families, errors if shared else None)
    posterior, median = Posterior(ladder, 2, correlation), ladder.typical_error
    kin = np.equal.outer(families, families)
    tried = [0, 1, 5, 30, *np.argsort(posterior.probability_G)[-3:]]
    scatter = correlation ** np.abs(np.subtract.outer(range(8), range(8)))
    noises = [median * math.exp(k / 4) for k in range(99) if median * math.exp(k / 4) <= 3 * np.ptp(y)]
    plain = []
    for shape, g in zip(tried, posterior.shapes.at(np.log10(sizes))[tried], strict=True):
        # A very wide prior stands in for the flat one on each level.
        covariances = [
            errors * np.outer(se, se) + (noise**2 - median**2) * scatter + 1e4 * kin + (r * noise) ** 2 * np.outer(g, g)
            for noise in noises
            for r in (4, 16, 64)
        ]
        likelihoods = np.array([stats.multivariate_normal(0 * y, each).pdf(y) for each in covariances])
        plain.append(PRIOR_G[shape] * (likelihoods.sum() - likelihoods[:3].sum() / 2))
    fast = posterior.probability_G[tried]
    assert fast / fast.sum() == pytest.approx(np.array(plain) / sum(plain), rel=1e-3)


def test_jump_in_a_wide_gap_is_unresolved_until_a_pair_of_sizes_witnesses_it():
    before = judge(curve(33e9, 0.05))
    assert (before.word, before.width.low) == ("unresolved", 0)
    assert "between 22B and 52B" in before.reason
    assert 22e9 < next_point(before, SIZE)[0] < 52e9
    after = judge(curve(33e9, 0.05, [*SIZES, 40e9]))
    assert after.word == "sharp"
    assert after.midpoint.low < 33e9 < after.midpoint.high
    assert next_point(after, SIZE) is None


@pytest.mark.parametrize(("midpoint", "open_end"), [(100e9, "high"), (1.1e9, "low")])
def test_change_at_the_edge_is_never_sharp_and_leaves_its_interval_open(midpoint, open_end):
    verdict = judge(curve(midpoint, 0.05, [*SIZES, 90e9]))
    assert verdict.word == "unresolved"
    assert "no plateau" in verdict.reason
    assert getattr(verdict.midpoint, open_end) is verdict.width.high is None


@pytest.mark.parametrize(("midpoint", "added"), [(130e9, 100e9), (1e9, 1.3e9)])
def test_the_smallest_and_the_largest_size_witness_no_jump(midpoint, added):
    verdict = judge(curve(midpoint, 0.03, [*SIZES, added]))
    lower, upper, _ = best_enclosing_pair(verdict.posterior, verdict.ladder)
    assert verdict.x[0] < lower <= upper < verdict.x[-1]


def test_five_distinct_sizes_are_needed():
    verdict = judge(curve(1e10, 1, [1e9, 1e9, 2e9, 4e9, 64e9]))
    assert (verdict.word, verdict.midpoint) == ("unresolved", None)
    assert "1 more is needed" in verdict.reason
    assert next_point(verdict, SIZE)[0] == pytest.approx(16e9, rel=0.05)


def test_candidate_on_a_known_plateau_would_not_help():
    assert not rank(judge(curve(33e9, 0.05)), [1.1e9, 2.4e9], SIZE).merits.any()


@given(st.integers(0, 999), st.floats(-1e3, 1e3), st.sampled_from([-1e-4, 1, 1e6]), st.randoms())
def test_verdict_ignores_units_sign_and_order(seed, shift, scale, shuffler):
    rng = np.random.default_rng(seed)
    points = observe(Logistic.drawn(0.03, 1.5)(rng), SIZES, rng)
    moved = [(size / 1e9, (value + shift) * scale, se * abs(scale)) for size, value, se in points]
    first, second = judge(points), judge(shuffler.sample(moved, len(moved)))
    assert (first.word, first.posterior.p_narrow) == (second.word, pytest.approx(second.posterior.p_narrow, abs=1e-5))


@pytest.mark.parametrize("se", [1e-20, 1e-3, 1e9])
def test_constant_curve_has_no_trend_at_any_precision(se):
    assert judge([(size, 0.25, se) for size in SIZES]).word == "none"


@pytest.mark.parametrize(
    ("start", "end", "step_zero", "overshot", "sentence"),
    [
        (-0.15, 0.15, None, True, "is crossed near step"),
        (0.15, -0.15, None, True, "is crossed near step"),
        (-0.15, -0.05, None, False, "is not crossed"),
        (-0.15, 0, None, False, "may or may not"),
        (0.05, 0.1, (-0.2, -0.1), True, "is crossed before step 50"),
    ],
)
def test_parity(start, end, step_zero, overshot, sentence):
    values = start + (end - start) * Logistic(math.log10(250), 0.4)(np.log10(STEPS))
    posterior = judge([(step, value, 0.005) for step, value in zip(STEPS, values, strict=True)], STEP).posterior
    parity = find_parity(posterior, step_zero, (values[-1] - 0.01, values[-1] + 0.01))
    assert sentence in parity.sentence
    assert parity.overshot == overshot
    assert parity.step.low < 250 < parity.step.high if "near" in sentence else parity.step is None


@pytest.mark.slow
def test_calibration_meets_its_targets():
    assert calibration.main(brief=True) == 0
