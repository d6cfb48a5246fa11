"""The rule of --precision: draw more items until the intervals are narrow enough."""

from collections.abc import Iterable

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.metrics import MIN_CLUSTERS

# Fewer items could give a narrow interval by luck, and stop there.
FIRST_LIMIT = 400
_GROWTH = 1.5
# If n items all agree, a share of 3/n that would not have is the most that 95% confidence allows.
_RULE_OF_THREE = 3
# With this share of the variance from the wordings, any number of items would narrow an interval by a tenth at most.
_WORDINGS_DOMINATE = 0.8


def limits(total: int) -> list[int]:
    """The sizes of the rounds before the last, which takes all `total` items."""
    sizes, size = [], float(FIRST_LIMIT)
    while size * _GROWTH**0.5 < total:
        sizes.append(round(size))
        size *= _GROWTH
    return sizes


def has_enough_items(estimates: Iterable[Estimate], items: int, precision: float) -> bool:
    """Whether each 95% interval is within ± `precision`, on average over its two sides, or could not get there.

    It could not where the wordings alone make it wider than that, and are nearly all of its error.
    """
    for estimate in estimates:
        if estimate.interval is None or estimate.units < MIN_CLUSTERS:
            return False
        low, high = estimate.interval
        half, share = (high - low) / 2 if estimate.se else _RULE_OF_THREE / items, estimate.wording_share
        if half > precision and not (share >= _WORDINGS_DOMINATE and half * share**0.5 > precision):
            return False
    return True
