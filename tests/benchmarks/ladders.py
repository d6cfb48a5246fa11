"""The calibration's rows for the sizes of real families: patterns, brackets, families and shared errors."""

import numpy as np

from selfcorrect.analysis.verdicts.next_probe import next_point, times_the_items
from selfcorrect.analysis.verdicts.verdict import SIZE, judge

LADDERS = {
    "paper": np.array([0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175]) * 1e9,
    "Qwen2.5": np.array([0.494, 1.54, 3.09, 7.62, 14.8, 32.8, 72.7]) * 1e9,
    "OLMo 2": np.array([1.48, 7.30, 13.7, 32.2]) * 1e9,
    "Pythia": np.array([0.0704, 0.162, 0.405, 1.01, 1.41, 2.78, 6.86, 11.8]) * 1e9,
}
SE, SCATTER = 0.03, 0.05


def logistic(sizes, midpoint, width):
    return 1 / (1 + 81 ** np.clip(-np.log10(sizes / midpoint) / width, -99, 99))


def observed(sizes, truth, rng, se=SE, scatter=SCATTER):
    errors = se * rng.uniform(0.7, 1.3, len(sizes))
    return list(zip(sizes, truth + rng.normal(0, np.hypot(errors, scatter)), errors, strict=True))


def inner_gap(sizes, rng):
    """The number of the point below it."""
    return rng.integers(1, len(sizes) - 2)


def with_close_sizes(sizes, rng):
    """Three more sizes around a threshold, as 18B, 22B and 27B are. The threshold lies between two of them."""
    centre = np.sqrt(sizes[(at := inner_gap(sizes, rng))] * sizes[at + 1])
    added = centre * np.array([0.82, 1, 1.22])
    return np.sort([*sizes, *added]), centre * rng.choice([0.905, 1.105]) * rng.uniform(0.97, 1.03)


def not_sharp(sizes, rng):
    x, midpoint = np.log10(sizes), 10 ** rng.uniform(*np.log10(sizes[[1, -2]]))
    ramp = np.maximum(0, x - np.log10(midpoint))
    truths = [
        0 * x,
        (x - x[0]) / np.ptp(x),
        ramp / ramp[-1],
        logistic(sizes, midpoint, rng.uniform(0.31, 0.45)),
        logistic(sizes, midpoint, rng.uniform(0.6, 1.5)),
    ]
    return truths[rng.integers(len(truths))]


def false_sharp(sizes, rng):
    sizes = with_close_sizes(sizes, rng)[0] if rng.random() < 0.5 else sizes
    return judge(observed(sizes, not_sharp(sizes, rng), rng)).word == "sharp"


def false_sharp_with_families(sizes, rng):
    """Two families of two sizes, and two lone models, among the ladder's own."""
    foreign = 10 ** rng.uniform(*np.log10(sizes[[1, -1]]), 6)
    families = np.array([0] * len(sizes) + [1, 1, 2, 2, 3, 4])
    order = np.argsort(pooled := np.array([*sizes, *foreign]))
    truth = not_sharp(pooled[order], rng) + rng.normal(0, 0.45, 5)[families[order]]
    return judge(observed(pooled[order], truth, rng), families=families[order].tolist()).word == "sharp"


def false_sharp_with_one_model_off(sizes, rng):
    sizes = with_close_sizes(sizes, rng)[0] if rng.random() < 0.5 else sizes
    truth = not_sharp(sizes, rng)
    truth[rng.integers(len(sizes))] += rng.choice([-0.5, 0.5])
    return judge(observed(sizes, truth, rng)).word == "sharp"


def flat_said_to_move(sizes, rng):
    return judge(observed(sizes, 0 * sizes, rng)).moves


def right_bracket(sizes, rng):
    at = rng.integers(len(sizes) - 1)
    return judge(observed(sizes, 1.0 * (sizes > sizes[at]), rng)).bracket == tuple(np.round(sizes[at : at + 2]))


def slope_called_a_jump(sizes, rng):
    x = np.log10(sizes)
    truth = logistic(sizes, 10 ** rng.uniform(*x[[1, -2]]), rng.uniform(1, 1.5)) if rng.random() < 0.5 else x
    return judge(observed(sizes, truth / np.ptp(truth), rng)).bracket is not None


def uneven(sizes, rng):
    x = np.log10(sizes)
    hump = np.exp(-(((x - x[rng.integers(1, len(x) - 1)]) / rng.uniform(0.1, 0.4)) ** 2))
    collapse = np.append((x[:-1] - x[0]) / (x[-2] - x[0]), 0)
    return judge(observed(sizes, hump if rng.random() < 0.5 else collapse, rng)).pattern == "uneven"


def jump_and_slope(sizes, rng):
    sizes, threshold = with_close_sizes(sizes, rng)
    growth = np.maximum(0, np.log10(sizes / threshold))
    verdict = judge(observed(sizes, 0.5 * (sizes > threshold) + 0.5 * growth / growth[-1], rng))
    return verdict.pattern == "jump_and_slope" and verdict.bracket[0] < threshold < verdict.bracket[1]


def sharing_errors(sizes, truth, rng):
    correlation = 0.9 + 0.1 * np.eye(len(sizes))
    values = truth + rng.multivariate_normal(0 * sizes, 0.2**2 * correlation + 0.02**2 * np.eye(len(sizes)))
    return judge([(size, value, 0.2) for size, value in zip(sizes, values, strict=True)], correlation=correlation)


def sharp_through_shared_errors(sizes, rng):
    sizes, threshold = with_close_sizes(sizes, rng)
    return sharing_errors(sizes, 1.0 * (sizes > threshold), rng).word == "sharp"


def flat_through_shared_errors(sizes, rng):
    return sharing_errors(sizes, 0 * sizes, rng).moves


CASES = [
    ("not sharp: called sharp", false_sharp, None, 0.02),
    ("the same with families offset: called sharp", false_sharp_with_families, None, 0.02),
    ("the same with one model off by half the change: called sharp", false_sharp_with_one_model_off, None, 0.02),
    ("flat: given a trend, a bracket or uneven", flat_said_to_move, None, 0.05),
    ("a jump: given the right bracket", right_bracket, 0.85, None),
    ("a line or a width over 1: given a bracket", slope_called_a_jump, None, None),
    ("a hump or a collapse: called uneven", uneven, 0.85, None),
    ("a jump then growth, with close sizes: jump_and_slope", jump_and_slope, 0.7, None),
    ("errors shared through items, with close sizes: sharp found", sharp_through_shared_errors, 0.7, None),
    ("the same, flat: given a trend, a bracket or uneven", flat_through_shared_errors, None, 0.05),
]


def share(case, sizes, curves, seed):
    rng = np.random.default_rng(seed)
    return np.mean([case(sizes, rng) for _ in range(curves)])


def rows(curves, cases=CASES):
    for seed, (label, case, least, most) in enumerate(cases):
        for name, sizes in LADDERS.items():
            yield f"{name}, {label}", share(case, sizes, curves, 300 + seed), least, most


def advice_rows(curves):
    """Curves of a quarter of their change in error, of which the advice asks for more items."""
    rng, sizes, settled = np.random.default_rng(400), LADDERS["Qwen2.5"], []
    while len(settled) < curves:
        midpoint, width = 10 ** rng.uniform(*np.log10(sizes[[1, -2]])), rng.uniform(0.6, 1.5)
        points = observed(sizes, logistic(sizes, midpoint, width), rng, se=0.25)
        if times := times_the_items(verdict := judge(points)):
            size = np.array((next_point(verdict, SIZE) or [midpoint])[:1])
            with_size = judge(points + observed(size, logistic(size, midpoint, width), rng, se=0.25))
            with_items = judge(observed(sizes, logistic(sizes, midpoint, width), rng, se=0.25 / times**0.5))
            settled.append([each.word == "gradual" for each in (with_items, with_size)])
    by_items, by_size = np.mean(settled, axis=0)
    yield "where more items are advised: found gradual with those items", by_items, 0.6, None
    yield "the same: found gradual with the next size instead", by_size, None, None
