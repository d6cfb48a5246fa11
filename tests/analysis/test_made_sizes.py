from types import SimpleNamespace

import numpy as np
import pytest

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate
from selfcorrect.analysis.verdicts.made_sizes import AnchorChecker, expected_loss, gaps_of

SIZES = {"small": 100, "parent": 400, "large": 800}


def standing(role, size, name, parent="parent", smaller="small"):
    losses = {"small": 3.0, "parent": 2.0, "large": 1.5}
    nats = {each: [10 * loss] * 8 for each, loss in (losses | {name: losses[smaller]}).items()}
    return SimpleNamespace(role=role, method="m", size=size, parent=parent, smaller=smaller, tokens=[10] * 8, nats=nats)


def outcome(probes, twins=(), below=0, above=None, se=0.01, parent=1, extra_nats=(0,) * 8, method="m"):
    rng, values = np.random.default_rng(0), {"small": 0, "parent": parent, "below": below, "above": above}
    made = {"below": standing("anchor", 100, "below")}
    made["below"].nats["below"], made["below"].method = list(np.add(made["below"].nats["below"], extra_nats)), method
    if above is not None:
        made["above"] = standing("anchor", 400, "above", "large", "parent")
    for role, own in (("probe", probes), ("twin", twins)):
        for number, value in enumerate(own):
            name = f"{role} {number}"
            made[name], values[name] = standing(role, 200 + 50 * number, name), value
    known = {name: value for name, value in values.items() if value is not None}
    estimates = {name: Estimate(value, rng.normal(value, se, NUM_DRAWS), 100) for name, value in known.items()}
    (gap,) = gaps_of(made)
    return AnchorChecker(made, SIZES, estimates.get).check(gap).outcome


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"above": 1}, "passed"),
        ({"above": 0.85, "below": 0.15}, "passed"),
        ({"above": 0.7}, "failed"),
        ({"above": 1, "below": 0.3}, "failed"),
        ({"above": 1, "se": 0.1}, "inconclusive"),
        ({"above": 0, "parent": 0}, "inconclusive"),
        ({"above": 1, "extra_nats": [5] * 8}, "failed"),
        ({"above": 1, "extra_nats": [3, -3] * 4}, "inconclusive"),
        ({"above": 1, "extra_nats": [1, -1] * 4}, "passed"),
        ({"above": 1, "method": "another"}, "not_run"),
        ({}, "not_run"),
        ({"below": 0.5}, "failed"),
        ({"twins": [0.1]}, "not_run"),
        ({"twins": [0.3, 0.8]}, "passed"),
        ({"twins": [0, 0]}, "failed"),
        ({"twins": [0.5, 1]}, "inconclusive"),
        ({"probes": [0, 0], "twins": [0, 0]}, "inconclusive"),
        ({"probes": [0, -1], "twins": [0, -1], "parent": -1}, "passed"),
    ],
)
def test_outcome(case, expected):
    assert outcome(**{"probes": [0, 1]} | case) == expected


def test_scaling_is_a_power_law_through_the_siblings():
    assert expected_loss(standing("probe", 200, "p"), 200, 100, 400) == pytest.approx(6**0.5)
    assert expected_loss(standing("probe", 200, "p"), 400, 100, 400) == pytest.approx(2)
