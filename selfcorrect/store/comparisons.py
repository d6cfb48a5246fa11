"""comparisons.json: the comparisons that a sweep's report and MLflow runs show."""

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
    """The results that one side of a comparison was taken from."""

    sweep: str | None  # None for the sweep that holds the comparison, whatever it is called.
    contents: str  # A hash of that sweep's metrics.
    stored: str  # When it was stored with them.


class Comparison(BaseModel):
    """`a` and `b` are as a command takes them. One that a user has asked for is made again when a side changes."""

    a: str
    b: str
    aim: Aim | None = None  # Given in place of the tasks' own.
    is_asked: bool = False
    is_partial: bool = False  # Whether some model, task or condition could not be compared.
    summary: str = ""
    notes: list[str] = []
    rows: list[dict[str, Any]] = []
    sources: list[ComparedResults] = []  # Of A and B, if it was asked for.
    is_current: bool = True  # False where its names no longer lead to the results that were compared.
    is_bundled: bool = False  # Its names are those of the bundle's sender, so it is never made again.

    @property
    def frame(self) -> pl.DataFrame:
        return pl.DataFrame(self.rows, schema=SCHEMA)


_FILE = TypeAdapter(list[Comparison])


def stored_comparisons(folder: SweepFolder) -> list[Comparison]:
    """A file that is missing or damaged has none."""
    try:
        return _FILE.validate_json(folder.read(folder.comparisons_path.name) or b"[]")
    except ValueError:
        return []


def add_comparison(folder: SweepFolder, asked: Comparison) -> None:
    """Stage a comparison that a user has asked for, in place of an earlier one of the same sides."""
    others = [each for each in stored_comparisons(folder) if each.is_bundled or (each.a, each.b) != (asked.a, asked.b)]
    write_comparisons(folder, [*others, asked.model_copy(update={"is_asked": True})])


def is_stored(folder: SweepFolder, made: Comparison) -> bool:
    same = {"a", "b", "aim", "rows"}
    return any(each.model_dump(include=same) == made.model_dump(include=same) for each in stored_comparisons(folder))


def write_comparisons(folder: SweepFolder, comparisons: list[Comparison]) -> None:
    if comparisons:
        folder.transaction.write(folder.comparisons_path.name, _FILE.dump_json(comparisons, indent=1))
    else:
        folder.transaction.remove(folder.comparisons_path.name)
