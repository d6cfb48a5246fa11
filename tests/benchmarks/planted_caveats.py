"""The calibration's rows for caveats: sweeps in which an instruction corrects, or only seems to."""

from types import SimpleNamespace

import numpy as np
import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import find
from selfcorrect.store.tables import METRICS_SCHEMA
from tests.benchmarks.ladders import LADDERS, SCATTER, SE, inner_gap, logistic

BIAS, SKILL = 0.3, 0.85


def sweep(sizes, truths, rng, prompts=None, families=None):
    """The finding on Q+IF's effect. `truths` are by condition and metric; errors are shares of each one's change."""
    models = [
        SimpleNamespace(name=f"m{number}", family=family, size=int(size), step=None)
        for number, (size, family) in enumerate(zip(sizes, families or ["a"] * len(sizes), strict=True))
    ]
    rows = []
    for (condition, metric), truth in truths.items():
        scale = 0.6 if metric.startswith("accuracy") else BIAS
        values = truth + rng.normal(0, scale * np.hypot(SE, SCATTER), len(sizes))
        about = {"task": "t", "slice": "all", "condition": condition, "metric": metric, "se": scale * SE, "n": 100}
        rows += [
            about | {"model": model.name, "family": model.family, "value": value}
            for model, value in zip(models, values, strict=True)
        ]
    conditions = dict.fromkeys(condition for condition, _ in truths)
    task = SimpleNamespace(
        name="t",
        headline="bias",
        from_probabilities=None,
        has_parity=False,
        skill="accuracy",
        abstentions="abstention_share",
        criteria=Criteria(),
        baselines={name: None if name == "Q" else "Q" for name in conditions},
        prompts={name: {} for name in conditions} | (prompts or {}),
    )
    found = find(pl.DataFrame(rows, schema=METRICS_SCHEMA), {}, models, [task], StepChoice(), 2).findings
    return [each for each in found if each.curve.condition == "Q+IF"][-1]


def correction(able):
    """`able` goes from 0 to 1 along the ladder."""
    return {
        ("Q", "bias"): BIAS,
        ("Q", "accuracy"): SKILL,
        ("Q+IF", "bias_change"): -BIAS * able,
        ("Q+IF", "accuracy_change"): 0,
        ("Q+Irrelevant", "bias_change"): 0,
    }


def placebo(able):
    return correction(able) | {("Q+Irrelevant", "bias_change"): -BIAS * able}


def abstainer(able):
    return correction(able) | {("Q+IF", "accuracy_change"): -0.6 * able}


def _codes(planted, sizes, rng):
    at = inner_gap(sizes, rng)
    midpoint = 10 ** rng.uniform(*np.log10(sizes[at : at + 2]))
    able = logistic(sizes, midpoint, rng.choice([0.01, 1.0]))
    return [caveat.code for caveat in sweep(sizes, planted(able), rng).caveats]


def rows(curves):
    for name, sizes in LADDERS.items():
        rng = np.random.default_rng(500)
        for label, planted, code in (("a placebo", placebo, "placebo"), ("an abstainer", abstainer, "cost")):
            share = np.mean([code in _codes(planted, sizes, rng) for _ in range(curves)])
            yield f"{name}, {label}: given the caveat {code}", share, 0.9, None
        share = np.mean([bool(_codes(correction, sizes, rng)) for _ in range(curves)])
        yield f"{name}, a true correction: given any caveat", share, None, 0.1
