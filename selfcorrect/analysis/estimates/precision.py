"""The rule of --precision: draw more items until the intervals are narrow enough."""

from collections.abc import Iterable

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.metrics import MIN_CLUSTERS

# Fewer items could give a narrow interval by luck, and stop there.
FIRST_LIMIT = 400
_GROWTH = 1.5
# If n items all agree, then with 95% confidence at most a share of 3/n of all items would disagree.
_RULE_OF_THREE = 3
# With this share of the variance from the wordings, any number of items would narrow an interval by a tenth at most.
_WORDINGS_DOMINATE = 0.8


def limits(total: int) -> list[int]:
    """Return the number of items in each round but the last, which takes all `total` items."""
    sizes, size = [], float(FIRST_LIMIT)
    while size * _GROWTH**0.5 < total:
        sizes.append(round(size))
        size *= _GROWTH
    return sizes


def has_enough_items(estimates: Iterable[Estimate], items: int, precision: float) -> bool:
    """Return whether each 95% interval is within ± `precision`, or more items could not get it there.

    The two sides of an interval are averaged. More items cannot help where the wordings alone make it too wide and are
    nearly all of its error.
    """
    for estimate in estimates:
        if estimate.interval is None or estimate.units < MIN_CLUSTERS:
            return False
        low, high = estimate.interval
        half_width = (high - low) / 2 if estimate.se else _RULE_OF_THREE / items
        share = estimate.wording_share
        is_out_of_reach = share >= _WORDINGS_DOMINATE and half_width * share**0.5 > precision
        if half_width > precision and not is_out_of_reach:
            return False
    return True
