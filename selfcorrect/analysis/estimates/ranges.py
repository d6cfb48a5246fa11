"""Keeps every interval within its metric's range, and gives a width to one that resampling left with none."""

import math
from collections.abc import Callable

import polars as pl

Bounds = tuple[float, float]
UNBOUNDED, SHARE, SIGNED = (-math.inf, math.inf), (0.0, 1.0), (-1.0, 1.0)
NO_WIDTH = 1e-8
_ALPHA, _Z = 0.05, 1.96


def of_difference(bounds: Bounds) -> Bounds:
    """Return the range of a difference between two values in this range."""
    return bounds[0] - bounds[1], bounds[1] - bounds[0]


def without_spread(value: float, items: int, bounds: Bounds) -> tuple[float, Bounds]:
    """Return the standard error and interval of a value on which all the items agree.

    A share of about 3 / items could still differ, unseen. Those are taken to lie at the end of the range, or at ±1, or
    1 away from a value beyond that.
    """
    unseen = 1 - _ALPHA ** (1 / max(1, items))
    low, high = SIGNED if abs(value) <= 1 else (value - 1, value + 1)
    below, above = unseen * (value - max(bounds[0], low)), unseen * (min(bounds[1], high) - value)
    return max(below, above) / _Z, (value - below, value + above)


def with_possible_intervals(metrics: pl.DataFrame, bounds_of: Callable[[str, str], Bounds | None]) -> pl.DataFrame:
    """Clip the intervals of metrics.csv to their metrics' ranges, and widen those that have no width.

    `bounds_of` takes a task and a metric. It returns None for a metric of unknown scale, whose interval is dropped if
    it has no width.
    """
    keys = metrics.select("task", "metric").rows()
    known = {key: bounds_of(*key) for key in set(keys)}
    columns, mended = dict.fromkeys(("se", "ci_low", "ci_high"), pl.Float64), []
    for key, (value, items, se, low, high) in zip(keys, metrics.select("value", "n", *columns).rows(), strict=True):
        # A value outside the range shows that the range is wrong, and must stay within its own interval.
        bounds = known[key]
        if bounds and value is not None:
            bounds = min(bounds[0], value), max(bounds[1], value)
        if value is not None and (se == 0 or (low is not None and high - low < NO_WIDTH)):
            se, (low, high) = without_spread(value, items, bounds) if bounds and items else (0.0, (None, None))
        elif bounds and low is not None:
            low, high = max(low, bounds[0]), min(high, bounds[1])
        mended.append((se, low, high))
    return metrics.with_columns(pl.DataFrame(mended, columns, orient="row"))
