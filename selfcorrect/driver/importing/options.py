"""The options that `selfcorrect import` and `import_table` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    table: Path | None = None  # A file that gives the models' sizes, steps, families, arms and seeds.
    tasks: Sequence[str] = ()  # The tasks to import. By default, all.
    metrics: Sequence[str] = ()  # A task's headline is the first of these that it has.
    bias: Sequence[str] = ()  # Metrics that are best at zero. They come before `metrics` as headlines.
    baseline: str | None = None
    ignore: Sequence[str] = ()  # The logs' settings, or the table's columns, to disregard.
