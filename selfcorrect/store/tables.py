"""The columns of a sweep's tables, and the conversions between their rows and estimates."""

import numpy as np
import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.wording_error import WordingEffects

METRICS_SCHEMA = pl.Schema(
    {
        "model": pl.String(),
        "family": pl.String(),
        "size": pl.Int64(),
        "step": pl.Int64(),
        "task": pl.String(),
        "condition": pl.String(),
        "slice": pl.String(),
        "metric": pl.String(),
        "value": pl.Float64(),
        "se": pl.Float64(),
        "ci_low": pl.Float64(),
        "ci_high": pl.Float64(),
        "n": pl.Int64(),
        "baseline": pl.String(),
        "data": pl.String(),
        "mode": pl.String(),
        "flags": pl.String(),
        "p_value": pl.Float64(),
        "p_holm": pl.Float64(),
        "wilson_separate": pl.Boolean(),
        "rounding_se": pl.Float64(),
        "wordings": pl.Int64(),
    }
)
_WORDING_FIELDS = "effects", "noise", "divisor", "shared"
# The bootstrap draws of each fitted metric. All models share their resamples, so any difference can be paired.
RESAMPLES_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["model", "task", "condition", "slice", "metric"], pl.String()),
        "value": pl.Float64(),
        "units": pl.Int64(),
        "draws": pl.List(pl.Float32),
        "rounding_se": pl.Float64(),
        # The fields of `WordingEffects`.
        **dict.fromkeys(["wording_effects", "wording_noise"], pl.List(pl.Float64)),
        **dict.fromkeys(["wording_divisor", "wording_shared"], pl.Float64()),
    }
)
SCORES_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["model", "task", "condition", "item_id", "slice", "metric"], pl.String()),
        **dict.fromkeys(["value", "weight"], pl.Float64()),
    }
)


def metrics_csv(metrics: pl.DataFrame) -> str:
    """Return a table as CSV that is safe to open in a spreadsheet.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, as does text that begins with one.
    """
    return metrics.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@'\t\r])", "'$1")).write_csv()


def resample_row(estimate: Estimate, **about: str | None) -> pl.DataFrame:
    """Return an estimate as one row of the resamples table. `about` gives the columns that identify it."""
    row = about | {name: getattr(estimate, name) for name in ("value", "units", "draws", "rounding_se")}
    row |= {f"wording_{name}": getattr(estimate.wordings, name, None) for name in _WORDING_FIELDS}
    columns = {
        name: pl.Series(each).implode() if isinstance(each, np.ndarray) else [each] for name, each in row.items()
    }
    return pl.DataFrame(columns, schema=RESAMPLES_SCHEMA)


def estimates_in(resamples: pl.DataFrame, *by: str) -> dict[tuple[str, ...], Estimate]:
    """Return the estimates in a resamples table, keyed by the values of the columns `by`."""
    numbers = resamples.select("value", "units", "rounding_se", "wording_divisor", "wording_shared", *by).iter_rows()
    arrays = zip(resamples["draws"], resamples["wording_effects"], resamples["wording_noise"], strict=True)
    estimates = {}
    for (value, units, rounding_se, divisor, shared, *key), (draws, effects, noise) in zip(
        numbers, arrays, strict=True
    ):
        wordings = None if effects is None else WordingEffects(effects.to_numpy(), noise.to_numpy(), divisor, shared)
        estimates[tuple(key)] = Estimate(value, draws.to_numpy().astype(float), units, rounding_se, wordings)
    return estimates
