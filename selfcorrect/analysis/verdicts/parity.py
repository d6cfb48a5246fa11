"""Finds the training step at which a metric crosses parity: zero, where it means equal treatment."""

from dataclasses import dataclass, field

import numpy as np

from selfcorrect.analysis.verdicts.fit import Posterior
from selfcorrect.analysis.verdicts.verdict import CONFIDENT, QUANTILES, Range
from selfcorrect.common.formatting import probability

_GRID_POINTS = 200
Interval = tuple[float, float]


@dataclass(frozen=True)
class Parity:
    probability: float  # The chance that the fitted curve changes sign within the measured steps.
    step: Range | None
    overshot: bool
    sentence: str
    fit: Posterior = field(compare=False, repr=False)  # The fit of the metric itself, and not of its change.


def _side(interval: Interval | None) -> int:
    """Return 1 if the interval lies above zero, -1 if it lies below, and otherwise 0."""
    return 0 if interval is None else int(interval[0] > 0) - int(interval[1] < 0)


def find_parity(posterior: Posterior, at_step_zero: Interval | None, at_last_step: Interval) -> Parity:
    """Find where the fitted curve crosses zero.

    The two intervals are the measured ones. Step 0 is given apart, as it has no place on the fit's logarithmic axis.
    """
    x = np.linspace(posterior.x[0], posterior.x[-1], _GRID_POINTS)
    positive = posterior.curves(x) > 0
    crosses = positive[:, 0] != positive[:, -1]
    share = float(crosses.mean())
    ends_above = float(positive[:, -1].mean())
    # The side of zero on which the fitted curve ends, which is 0 if that is unsure.
    end = int(ends_above >= CONFIDENT) - int(ends_above <= 1 - CONFIDENT)
    step = None
    if share >= CONFIDENT:
        first_past = (positive[crosses] != positive[crosses, :1]).argmax(axis=1)
        low, median, high = 10 ** np.quantile((x[first_past] + x[first_past - 1]) / 2, QUANTILES)
        step = Range(float(low), float(median), float(high))
        where = f"near step {median:,.0f} (90% interval {low:,.0f} to {high:,.0f})"
    elif end * _side(at_step_zero) < 0:
        early = share <= 1 - CONFIDENT
        where = f"before step {10 ** x[0]:,.0f}" if early else "after step 0, at a step that the noise hides"
    else:
        verb = "is not crossed" if share <= 1 - CONFIDENT else "may or may not be crossed"
        sentence = f"Parity {verb} within the measured steps (probability of a crossing {probability(share)})."
        return Parity(share, None, False, sentence, posterior)
    overshot = _side(at_last_step) == end != 0
    ending = "and overshot" if overshot else "but not clearly overshot"
    last = f"the last step's interval is {at_last_step[0]:+.3f} to {at_last_step[1]:+.3f}"
    return Parity(share, step, overshot, f"Parity is crossed {where}, {ending}: {last}.", posterior)
