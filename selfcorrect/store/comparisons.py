"""comparisons.json, which holds the comparisons that a sweep's report and MLflow runs show."""

from typing import Any

import polars as pl
from pydantic import BaseModel, TypeAdapter

from selfcorrect.analysis.estimates.seeds import Aim
from selfcorrect.store.sweep_folder import SweepFolder

SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["task", "condition", "metric", "slice"], pl.String()),
        **dict.fromkeys(["size", "step"], pl.Int64()),
        **dict.fromkeys(["difference", "ci_low", "ci_high", "p_value", "p_holm"], pl.Float64()),
        **dict.fromkeys(["outcome", "role", "a", "b"], pl.String()),
        **dict.fromkeys(["value_a", "value_b"], pl.Float64()),
        **dict.fromkeys(["seeds_a", "seeds_b"], pl.Int64()),
        "is_last": pl.Boolean(),
        "flags": pl.String(),
    }
)


class ComparedResults(BaseModel):
    """Identifies the results that one side of a comparison was taken from."""

    sweep: str | None  # None means the sweep that holds the comparison, which may be renamed.
    contents: str  # A hash of that sweep's metrics.
    stored: str  # The time at which that sweep stored those metrics.


class Comparison(BaseModel):
    """A comparison of side B with side A. The sides are named as `selfcorrect compare` takes them.

    A comparison that a user asked for is computed again whenever a side's results change.
    """

    a: str
    b: str
    aim: Aim | None = None  # The user's choice of which direction is better, in place of each task's.
    is_asked: bool = False  # Whether a user asked for it. The report makes the others by itself.
    is_partial: bool = False  # Whether some model, task or condition could not be compared.
    summary: str = ""
    notes: list[str] = []
    rows: list[dict[str, Any]] = []
    sources: list[ComparedResults] = []  # A's and B's results. Only recorded if a user asked for it.
    is_current: bool = True  # Whether its names still refer to the results that were compared.
    is_bundled: bool = False  # Whether it came in a bundle, and so names the sender's sweeps.

    @property
    def frame(self) -> pl.DataFrame:
        return pl.DataFrame(self.rows, schema=SCHEMA)


_FILE = TypeAdapter(list[Comparison])


def stored_comparisons(folder: SweepFolder) -> list[Comparison]:
    """Return a sweep's stored comparisons, or none if their file is missing or damaged."""
    try:
        return _FILE.validate_json(folder.read(folder.comparisons_path.name) or b"[]")
    except ValueError:
        return []


def add_comparison(folder: SweepFolder, asked: Comparison) -> None:
    """Stage a comparison that a user has asked for, in place of an earlier one of the same sides."""
    others = [each for each in stored_comparisons(folder) if each.is_bundled or (each.a, each.b) != (asked.a, asked.b)]
    write_comparisons(folder, [*others, asked.model_copy(update={"is_asked": True})])


def is_stored(folder: SweepFolder, made: Comparison) -> bool:
    """Return whether the sweep already has this comparison, with the same numbers."""
    same = {"a", "b", "aim", "rows"}
    return any(each.model_dump(include=same) == made.model_dump(include=same) for each in stored_comparisons(folder))


def write_comparisons(folder: SweepFolder, comparisons: list[Comparison]) -> None:
    if comparisons:
        folder.transaction.write(folder.comparisons_path.name, _FILE.dump_json(comparisons, indent=1))
    else:
        folder.transaction.remove(folder.comparisons_path.name)
