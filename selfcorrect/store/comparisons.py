"""comparisons.json: the comparisons that a sweep's report and MLflow runs show."""

from typing import Any

import polars as pl
from pydantic import BaseModel, TypeAdapter

from selfcorrect.analysis.differences import Aim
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


class Comparison(BaseModel):
    """`a` and `b` are as a command takes them. One that a user has asked for is made again by every later run."""

    a: str
    b: str
    aim: Aim | None = None  # Given in place of the tasks' own.
    is_asked: bool = False
    is_partial: bool = False  # Whether some model, task or condition could not be compared.
    summary: str = ""
    notes: list[str] = []
    rows: list[dict[str, Any]] = []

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


def write_comparisons(folder: SweepFolder, comparisons: list[Comparison]) -> None:
    if comparisons:
        folder.transaction.write(folder.comparisons_path.name, _FILE.dump_json(comparisons, indent=1))
    else:
        folder.transaction.remove(folder.comparisons_path.name)
