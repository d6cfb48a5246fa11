"""How far 16-bit arithmetic has moved a task's measurements, judged from a few items scored again in float32."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import polars as pl
from scipy import special

from selfcorrect.analysis.estimates.intervals import LEVEL, values_only
from selfcorrect.analysis.estimates.metrics import (
    RELATIVE_CHANGE,
    ROUNDING_UNMEASURED,
    SHARE_REMOVED,
    Measurement,
    level_of,
)
from selfcorrect.analysis.estimates.statistics import Floats

C = TypeVar("C")
# One item's 16-bit log-probabilities less its float32 ones, by row and option.
Errors = Sequence[Sequence[float]]
_Key = tuple[str | None, str, str, str | None]

_FEWEST, _MOST, _ONE_IN = 6, 12, 32


def sample_size(items: int) -> int:
    """Return how many items are scored again. They are few, because float32 is many times slower on a GPU."""
    return min(items, max(_FEWEST, min(_MOST, items // _ONE_IN)))


def shared_error(shifts: Floats) -> float:
    """Return the part of the rounding error that all items share.

    `shifts[k]` is how far a value is off if every item rounds as sampled item k does. The shifts' scatter is already in
    the spread between items, and by itself makes their mean nonzero. So the mean counts only where it is clear of that
    scatter, and the scatter's part is subtracted.
    """
    if (count := len(shifts)) < 2:
        return float(abs(shifts[0]))
    square, by_chance = shifts.mean() ** 2, shifts.var(ddof=1) / count
    is_clear = square > special.stdtrit(count - 1, (1 + LEVEL) / 2) ** 2 * by_chance
    return math.sqrt(square - by_chance) if is_clear else 0.0


def _corrected(rows: pl.DataFrame, errors: Errors) -> pl.DataFrame:
    """Subtract one item's errors from every item. They are repeated for an item with more rows or options."""
    places = rows.select(pl.int_range(pl.len()).over("item_id") % len(errors)).to_series()
    counts = rows["logprobs"].list.len()
    widest = int(counts.to_numpy().max())
    padded = pl.Series([np.resize(each, widest).tolist() for each in errors], dtype=pl.List(pl.Float64))
    return rows.with_columns(logprobs=pl.col("logprobs") - pl.lit(padded.gather(places)).list.head(pl.lit(counts)))


def _key(measurement: Measurement) -> _Key:
    return measurement.condition, measurement.slice, measurement.metric, measurement.baseline


def corrected_values(
    cells: Mapping[C, pl.DataFrame],
    errors: Mapping[C, Sequence[Errors]],
    measure: Callable[[Mapping[C, pl.DataFrame]], Iterable[Measurement]],
) -> list[dict[_Key, float]]:
    """Return, for each sampled item, every measurement's value had all items rounded as that one did.

    The sample's own metrics would be too coarse: one that counts top options would see no answer flip, or one.
    """
    values = []
    for item in range(max(map(len, errors.values()))):
        rows = {name: _corrected(cells[name], each[item % len(each)]) for name, each in errors.items()}
        with values_only():
            values.append({_key(each): each.estimate.value for each in measure(rows)})
    return values


def unmeasured(measurement: Measurement) -> Measurement:
    return replace(measurement, diagnostic_flags=(*measurement.diagnostic_flags, ROUNDING_UNMEASURED))


def _widened(measurement: Measurement, corrected: Sequence[Mapping[_Key, float]], seed: str) -> Measurement:
    estimate, key = measurement.estimate, _key(measurement)
    if estimate.se is None:
        return measurement
    shifts = estimate.value - np.array([values.get(key, math.nan) for values in corrected])
    if not np.isfinite(shifts).all():
        return unmeasured(measurement)
    return replace(measurement, estimate=estimate.with_rounding(shared_error(shifts), f"{seed} {key}"))


def with_rounding(
    measurements: Iterable[Measurement], corrected: Sequence[Mapping[_Key, float]], seed: str
) -> Iterator[Measurement]:
    """Yield the measurements with their intervals widened by the rounding error.

    A relative change is dropped if its base is no longer clear of zero.
    """
    widened = {_key(each): _widened(each, corrected, seed) for each in measurements}
    for each in widened.values():
        if each.metric.endswith((RELATIVE_CHANGE, SHARE_REMOVED)):
            base = widened.get((each.baseline, each.slice, level_of(each.metric), None))
            if base and not base.estimate.clear_of_zero:
                continue
        yield each
