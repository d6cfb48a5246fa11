import math
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import find
from selfcorrect.common.errors import InputError
from selfcorrect.report.terminal.verdicts import main_verdicts
from selfcorrect.report.verdicts import finding_record
from selfcorrect.store.tables import METRICS_SCHEMA
from selfcorrect.studies.self_correction.bbq import BBQTask
from tests.benchmarks.calibration import SIZES, Logistic

JUMP, SLOPE = Logistic(math.log10(17e9), 0.05), Logistic(10, 1.5)
TASK = SimpleNamespace(
    baselines={"Q": None, "Q+IF": "Q"},
    **{
        name: getattr(BBQTask, name)
        for name in ("name", "headline", "from_probabilities", "has_parity", "skill", "abstentions", "criteria")
    },
    prompts={},
)


def models_of(sizes=SIZES, family="a", steps=(None,)):
    return [
        SimpleNamespace(name=f"{family}{size}@{step}", family=family, size=int(size), step=step)
        for size in sizes
        for step in steps
    ]


def found(models, shapes, at="last", changes=None, resamples=None):
    """`shapes` gives each metric's curve over size. Levels are under Q, and changes under Q+IF."""
    rng = np.random.default_rng(0)
    rows = [
        {"model": model.name, "task": "bbq", "condition": "Q+IF" if "change" in metric else "Q", "slice": "all"}
        | {"family": model.family, "step": model.step}
        | {"metric": metric, "value": shape(math.log10(model.size)) + rng.normal(0, 0.02), "se": 0.02}
        | (changes or {}).get(model.size, {})
        for model in models
        for metric, shape in shapes.items()
    ]
    return find(pl.DataFrame(rows, schema=METRICS_SCHEMA), resamples or {}, models, [TASK], StepChoice.parse(at), 2)


def notes(findings):
    return " ".join(note.text for note in findings.findings[0].notes)


@pytest.mark.parametrize(("bias", "said"), [(JUMP, True), (lambda x: 1, False), (Logistic(9.4, 0.05), False)])
def test_effect_that_starts_with_the_bias_is_pointed_out(bias, said):
    findings = found(models_of(), {"bias_score": bias, "bias_score_change": lambda x: -JUMP(x)})
    assert findings.findings[0].verdict.word == "sharp"
    assert ("little to correct below it" in notes(findings)) == said
    assert "2 curves were tested" in findings.notes[0]


@pytest.mark.parametrize(("from_probabilities", "said"), [(SLOPE, True), (JUMP, False)])
def test_jump_in_the_top_option_alone_is_pointed_out(from_probabilities, said):
    findings = found(models_of(), {"bias_score_change": JUMP, "bias_score_prob_change": from_probabilities})
    assert ("only in the top option" in notes(findings)) == said


def sharing_errors(values):
    """Nearly all of each model's error comes from the items, which all of them answer."""
    models, rng = models_of(), np.random.default_rng(0)
    from_items, resamples = rng.normal(0, 0.02, NUM_DRAWS), {}
    for model, value in zip(models, values, strict=True):
        draws = value + from_items + rng.normal(0, 0.001, NUM_DRAWS)
        resamples[model.name, "bbq", "Q", "bias_score"] = Estimate(value, draws, 1000)
    changes = {model.size: {"value": value} for model, value in zip(models, values, strict=True)}
    return found(models, {"bias_score": lambda x: 0}, changes=changes, resamples=resamples)


def test_trend_smaller_than_the_shared_error_is_found_by_pairing():
    values = np.linspace(0, 0.03, 8)
    assert sharing_errors(values).findings[0].verdict.word == "gradual"
    changes = {int(size): {"value": value} for size, value in zip(SIZES, values, strict=True)}
    assert found(models_of(), {"bias_score": lambda x: 0}, changes=changes).findings[0].verdict.word == "none"


@pytest.mark.parametrize(("last", "said"), [(0.01, True), (0.001, False)])
def test_ends_that_differ_amid_scatter_are_pointed_out(last, said):
    findings = sharing_errors([0, 0.009, 0.002, 0.008, 0.001, 0.007, 0.001, last])
    assert "The models differ" in findings.findings[0].verdict.reason
    assert ("by +0.01 [+0.007" in notes(findings) and "from 810M to 175B" in notes(findings)) == said


PYTHIA = [70_400_000, 162_000_000, 405_000_000, 1_010_000_000, 1_410_000_000]


def test_advice_keeps_away_from_a_size_that_was_left_out():
    (finding,) = found(
        models_of(PYTHIA), {"bias_score_change": lambda x: 0}, changes={PYTHIA[1]: {"se": None}}
    ).findings
    advised = finding_record(finding, "benchmark")["next_size"]
    assert min(abs(math.log(advised / size)) for size in PYTHIA) > math.log(1.5)


def test_a_runs_summary_names_a_headline_that_lost_a_size_beside_the_metric_that_kept_it():
    headline = found(models_of(PYTHIA), {"bias_score_change": lambda x: 0}, changes={PYTHIA[1]: {"se": None}})
    headline.findings.extend(found(models_of(PYTHIA), {"bias_score_prob_change": lambda x: 0}).findings)
    results = SimpleNamespace(
        fits=headline, manifest=SimpleNamespace(tasks=[TASK]), featured_conditions=lambda _: ["Q+IF"], arm_points=[]
    )
    text = "\n".join(main_verdicts(results))
    assert "bias_score_change under Q+IF, by size, a: unresolved" in text
    assert "bias_score_prob_change under Q+IF, by size, a: none" in text


def test_cells_without_an_error_are_left_out_and_weak_ones_marked():
    changes = {810_000_000: {"se": None}, 22 * 10**9: {"flags": "low_option_mass"}}
    findings = found(models_of(), {"bias_score_change": JUMP}, changes=changes)
    assert len(findings.findings[0].curve.fitted) == 7
    assert "Left out: 810M, as its standard error is unknown" in notes(findings)
    assert "low_option_mass on 1. Without them the verdict is unresolved" in notes(findings)


def test_each_family_is_fitted_and_the_pool_says_that_it_mixes_them():
    models = models_of() + models_of([30e9, 40e9], "b") + models_of([18e9], "c")
    curves = [each.curve for each in found(models, {"bias_score_change": JUMP}).findings]
    assert [(str(curve.line), len(curve.points)) for curve in curves] == [
        ("a", 8),
        ("b", 2),
        ("all models, mixing families", 11),
    ]


@pytest.mark.parametrize(
    ("at", "steps", "note"),
    [
        ("last", [2600, 360, None], ""),
        ("50%", [1200, 180, None], "a 3B has no steps"),
        ("0.5", [1200, 180, None], ""),
        ("200", [200, 180, None], "a 2B is taken at step 180"),
        ("1200", [1200, None], "a 2B has no checkpoint near step 1200"),
    ],
)
def test_step_choice_on_different_grids(at, steps, note):
    models = models_of([1e9], steps=[0, 200, 1200, 2600]) + models_of([2e9], steps=[60, 180, 360]) + models_of([3e9])
    findings = found(models, {"bias_score_change": JUMP}, at)
    by_size, by_step, _ = (each.curve for each in findings.findings)
    assert [point.step for point in by_size.points] == steps
    assert [point.at for point in by_step.fitted] == [200, 1200, 2600]
    assert note in " ".join(findings.notes)


@pytest.mark.parametrize("text", ["first", "150%", "1.5", "-3", "nan"])
def test_bad_step_choice(text):
    with pytest.raises(InputError, match="--at-step"):
        StepChoice.parse(text)
