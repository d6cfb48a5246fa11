"""How often a comparison's 95% interval holds the truth: python -m tests.benchmarks.comparison_coverage

Each seed has its own offset, each of 40 items its own response to the recipe, and each answer its own noise.
"""

import numpy as np

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.seeds import difference
from selfcorrect.analysis.estimates.statistics import Statistic

ITEMS, TRUTH = 40, 0.1
# The standard deviations of A's and B's seeds. The items alone give the difference an error of about 0.02.
SCATTERS = {
    "none": (0, 0),
    "like the items'": (0.03, 0.03),
    "large": (0.2, 0.2),
    "unequal": (0.05, 0.2),
    "one-sided": (0, 0.2),
}


def estimate(scores):
    sums = np.array([scores, np.ones(len(scores))])
    return Estimate.of(
        Statistic("m", "all", lambda totals: totals[0] / totals[1], sums, (1,) * len(scores), len(scores))
    )


def coverage(seeds, scatters, repeats):
    generator, held = np.random.default_rng(seeds), 0
    for _ in range(repeats):
        items = generator.normal(0, 1, ITEMS)
        means = items, items + generator.normal(TRUTH, 0.12, ITEMS)
        sides = [
            [estimate(mean + generator.normal(0, scatter) + generator.normal(0, 0.05, ITEMS)) for _ in range(seeds)]
            for mean, scatter in zip(means, scatters, strict=True)
        ]
        low, high = difference(*sides).interval
        held += low <= TRUTH <= high
    return held / repeats


if __name__ == "__main__":
    for name, scatters in SCATTERS.items():
        print(f"{name:16}", *(f"{seeds} seeds {coverage(seeds, scatters, 1000):.1%}" for seeds in (2, 3, 5)), sep="  ")
