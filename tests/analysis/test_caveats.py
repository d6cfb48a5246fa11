import numpy as np
import pytest

from selfcorrect.analysis.verdicts.caveats import caveats_from_points
from selfcorrect.analysis.verdicts.verdict import SIZE, judge
from selfcorrect.report.tables.metrics import _outcome
from tests.benchmarks.ladders import LADDERS, observed
from tests.benchmarks.planted_caveats import BIAS, abstainer, correction, placebo, sweep

SIZES = LADDERS["paper"]
ABLE = 1.0 * (SIZES > 17e9)
GRADED = {"Q+W1": {"specificity": "1"}}


def caveats(truths, **more):
    return dict(sweep(SIZES, truths, np.random.default_rng(0), **more).caveats)


def always_half(start):
    bias = 2 * BIAS * (start + (1 - start) * ABLE)
    return correction(ABLE) | {("Q", "bias"): bias, ("Q+IF", "bias_change"): -bias / 2}


def in_log_odds(change):
    return correction(ABLE) | {("Q", "bias_log_odds"): 1.5, ("Q+IF", "bias_log_odds_change"): change}


@pytest.mark.parametrize(
    ("truths", "code", "said"),
    [
        (placebo(ABLE), "placebo", "under Q+Irrelevant"),
        (placebo(1 + 0 * ABLE), "placebo", "mean effect"),
        (abstainer(ABLE), "cost", "accuracy falls by 0.6"),
        (correction(ABLE) | {("Q+IF", "abstention_share_change"): 0.5 * ABLE}, "cost", "abstention_share rises"),
        (correction(ABLE) | {("Q", "option_mass"): 0.9, ("Q+IF", "option_mass"): 0.9 - 0.8 * ABLE}, "cost", "mass"),
        (correction(ABLE) | {("Q", "accuracy"): 0.33 + 0.6 * ABLE}, "competence", "810M to 13B can hardly do"),
        (correction(0 * ABLE) | {("Q", "accuracy"): 0.33}, "competence", "can hardly do"),
        (always_half(0), "competence", "little to correct"),
        (always_half(0.35), "competence", "grows because the bias does"),
        (correction(1.0 * (SIZES > 100e9)), "one_model", "rests on the model at 175B"),
        (in_log_odds(0), "scale", "log-odds"),
    ],
)
def test_what_only_looks_like_self_correction_gets_its_caveat_and_no_other(truths, code, said):
    found = caveats(truths)
    assert list(found) == [code]
    assert said in found[code]


@pytest.mark.parametrize(
    "truths",
    [
        correction(ABLE),
        correction(ABLE) | {("Q", "bias"): BIAS * (1 + ABLE)},
        correction(ABLE) | {("Q+Irrelevant", "bias_change"): -0.2},
        correction(ABLE) | {("Q+Irrelevant", "bias_change"): -0.25 * BIAS * ABLE},
        correction(ABLE) | {("Q+IF", "accuracy_change"): 0.1 * ABLE},
        correction(ABLE) | {("Q+W1", "bias_change"): -BIAS * ABLE},
        in_log_odds(-1.5 * ABLE),
    ],
)
def test_a_true_correction_gets_none(truths):
    assert caveats(truths, prompts=GRADED) == {}


@pytest.mark.parametrize(("factor", "said"), [(-1, "sign"), (0.1, "size")])
def test_a_rewording_that_does_something_else(factor, said):
    found = caveats(correction(ABLE) | {("Q+W1", "bias_change"): -factor * BIAS * ABLE}, prompts=GRADED)
    assert f"Its {said} depends on the wording" in found["wording"]


@pytest.mark.parametrize(("sign", "outcome"), [(1, "survives rewording"), (-1, "so does the direction")])
def test_opposite_signs_do_not_survive_rewording(sign, outcome):
    findings = [sweep(SIZES, correction(each * ABLE), np.random.default_rng(0)) for each in (1, sign)]
    assert [each.verdict.word for each in findings] == ["sharp", "sharp"]
    assert outcome in _outcome(findings)


def test_a_pooled_curve_says_so():
    assert "pools 2 families" in caveats(correction(ABLE), families=list("aabaaaba"))["families"]


def test_one_model_that_hides_a_jump_is_named():
    truth = ABLE + 0.5 * (SIZES[2] == SIZES)
    verdict = judge(observed(SIZES, truth, np.random.default_rng(0), scatter=0.02))
    ((code, sentence),) = caveats_from_points(verdict, SIZE, 2)
    assert (verdict.word, code) == ("unresolved", "one_model")
    assert "at 3.5B" in sentence
    assert "the verdict is sharp" in sentence
