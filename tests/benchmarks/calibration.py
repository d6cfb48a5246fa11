"""How often verdicts and intervals are right, on seeded simulations. Exits 1 if a target is missed.

Run it with `make calibrate`. A slow test runs a brief form of it.
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from selfcorrect.analysis.verdicts.next_probe import next_point
from selfcorrect.analysis.verdicts.parity import find_parity
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP, judge
from tests.benchmarks import ladders, metric_coverage, planted_caveats, planted_conclusions, wording_coverage

SIZES = np.array([0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175]) * 1e9
STEPS = np.array([50, *range(100, 1001, 100)])
LOW, HIGH = np.log10(SIZES[[0, -1]])
CURVES, LADDER_CURVES, PROBED_CURVES, MAX_PROBES = 1000, 400, 300, 8
SE, SCATTER = 0.03, 0.05


@dataclass
class Logistic:
    midpoint: float
    width: float

    @classmethod
    def drawn(cls, narrowest, widest):
        return lambda rng: cls(rng.uniform(*np.log10([5e9, 45e9])), rng.uniform(narrowest, widest))

    def __call__(self, x):
        return expit(math.log(81) * (x - self.midpoint) / self.width)


def hinge(rng):
    knee = rng.uniform(*np.log10([5e9, 45e9]))
    return lambda x: np.maximum(0, x - knee) / (HIGH - knee)


def power_law(rng):
    exponent = rng.uniform(0.3, 1)
    return lambda x: 10 ** (exponent * (x - HIGH))


TRUTHS = {
    "flat": lambda rng: lambda x: 0 * x,
    "log-linear": lambda rng: lambda x: (x - LOW) / (HIGH - LOW),
    "hinge": hinge,
    "power law": power_law,
    "ramp from 22B to 52B": lambda rng: lambda x: np.interp(x, np.log10([22e9, 52e9]), [0, 1]),
    "width 0.31 to 0.45": Logistic.drawn(0.31, 0.45),
    "width 0.6 to 1.5": Logistic.drawn(0.6, 1.5),
    "width 0.03 to 0.2": Logistic.drawn(0.03, 0.2),
}
WIDE, SHARP = "width 0.6 to 1.5", "width 0.03 to 0.2"
PROBED = [(SHARP, 0.05), (SHARP, 0.1), (WIDE, 0.05), ("width 0.31 to 0.45", 0.05)]


def observe(truth, sizes, rng, scatter=SCATTER):
    errors = SE * rng.uniform(0.7, 1.3, len(sizes))
    values = truth(np.log10(sizes)) + rng.normal(0, np.hypot(errors, scatter))
    return list(zip(sizes, values, errors, strict=True))


def covers(interval, value):
    return interval is not None and (interval.low or 0) <= value <= (interval.high or math.inf)


def verdict_rows(curves):
    for seed, (name, draw) in enumerate(TRUTHS.items()):
        rng = np.random.default_rng(seed)
        truths = [draw(rng) for _ in range(curves)]
        # Only the summaries are kept: each posterior takes megabytes.
        verdicts = (judge(observe(truth, SIZES, rng)) for truth in truths)
        words, midpoints, widths = zip(*((each.word, each.midpoint, each.width) for each in verdicts), strict=True)
        sharp, gradual = (words.count(word) / curves for word in ("sharp", "gradual"))
        yield f"{name}: called sharp", sharp, None, None if name == SHARP else 0.01
        if name == "flat":
            yield "flat: called sharp or gradual", sharp + gradual, None, 0.02
        if name == WIDE:
            yield f"{name}: called gradual", gradual, 0.7, None
        if name in (WIDE, SHARP):
            held = [covers(each, 10**truth.midpoint) for each, truth in zip(midpoints, truths, strict=True)]
            yield f"{name}: 90% interval holds the midpoint", np.mean(held), 0.88, None
            held = [covers(each, truth.width) for each, truth in zip(widths, truths, strict=True)]
            yield f"{name}: 90% interval holds the width", np.mean(held), 0.88, None


def probe_until_settled(truth, rng, scatter=SCATTER):
    points = observe(truth, SIZES, rng, scatter)
    while (advice := next_point(verdict := judge(points), SIZE)) and len(points) < len(SIZES) + MAX_PROBES:
        points += observe(truth, np.array(advice[:1]), rng, scatter)
    return verdict.word, len(points) - len(SIZES)


def probe_rows(curves, cases):
    for seed, (name, scatter) in enumerate(cases):
        rng = np.random.default_rng(100 + seed)
        runs = [probe_until_settled(TRUTHS[name](rng), rng, scatter) for _ in range(curves)]
        words, probes = zip(*runs, strict=True)
        label, targeted = f"{name}, scatter {scatter:.0%}, with probes", seed == 0
        yield f"{label}: mean number", np.mean(probes), None, 2 if targeted else None
        yield f"{label}: called sharp", words.count("sharp") / curves, 0.9 if targeted else None, None


def parity_rows(curves):
    rng = np.random.default_rng(200)
    order = np.arange(len(STEPS))
    covariance = SE**2 * np.eye(len(STEPS)) + SCATTER**2 * STEP.correlation ** np.abs(order[:, None] - order)
    held = []
    for _ in range(curves):
        truth = Logistic(rng.uniform(*np.log10([150, 600])), rng.uniform(0.3, 1))
        values = truth(np.log10(STEPS)) - 0.5 + rng.multivariate_normal(0 * order, covariance)
        posterior = judge([(step, value, SE) for step, value in zip(STEPS, values, strict=True)], STEP).posterior
        held.append(covers(find_parity(posterior, None, (0, 0)).step, 10**truth.midpoint))
    yield "parity along 11 steps: 90% interval holds the crossing", np.mean(held), 0.88, None


def main(brief, data=None):
    missed, divisor = 0, 4 if brief else 1
    groups = [
        verdict_rows(CURVES // divisor),
        probe_rows(PROBED_CURVES // divisor, PROBED[:1] if brief else PROBED),
        parity_rows(CURVES // divisor),
        # A few curves could miss the ladders' targets by chance, so the everyday tests hold one of each kind instead.
        [] if brief else ladders.rows(LADDER_CURVES),
        [] if brief else ladders.advice_rows(PROBED_CURVES),
        [] if brief else planted_caveats.rows(PROBED_CURVES),
        metric_coverage.rows(brief),
        [] if brief else metric_coverage.precision_rows(),
        [] if brief else wording_coverage.rows(data),
        [] if brief else planted_conclusions.rows(data),
    ]
    print("| Simulation | Result | Target |\n|---|---|---|")
    for rows in groups:
        for label, value, least, most in rows:
            met = (least is None or value >= least) and (most is None or value <= most)
            missed += not met
            layout = "{:.2f}" if label.endswith("number") else "{:.1%}"
            target = " and ".join(f"{sign} {layout.format(end)}" for sign, end in (("≥", least), ("≤", most)) if end)
            print(f"| {label} | {layout.format(value)} | {target}{'' if met else ' MISSED'} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="A folder of the benchmarks, whose items then replace the stand-ins.")
    sys.exit(main(brief=False, data=parser.parse_args().data))
