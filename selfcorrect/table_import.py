"""`import_table`, which is `selfcorrect import` for Python. Importing this costs nothing."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from selfcorrect.results import Results
from selfcorrect.runner.process import borrowed_process


def _names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def import_table(
    table: Any,
    name: str,
    out: str | os.PathLike[str] = "mlruns",
    *,
    bias: str | Iterable[str] = (),
    metrics: str | Iterable[str] = (),
    baseline: str | None = None,
    tasks: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
) -> Results:
    """Store a table with a row for each model, condition and item as a sweep, with its report and MLflow runs.

    Args:
        table: A pandas or polars data frame, or the path of a file. It needs the columns `model` and `item`.
        name: The sweep's name.
        out: The results root.
        bias: The metric that measures bias, and so is best at zero. Conclusions need it.
        metrics: The headline, in place of a task's first metric.
        baseline: The condition that the others are contrasted with, in place of `Q`.
        tasks: The tasks to import. By default, all.
        ignore: Columns of numbers that are not metrics.

    Raises:
        InputError: The table cannot be read, or the import would replace other results.
        StorageError: Results cannot be written.
    """
    with borrowed_process():
        from selfcorrect.importing.options import ImportOptions
        from selfcorrect.importing.publishing import publish
        from selfcorrect.importing.storing import import_logs
        from selfcorrect.store.root import Root
        from selfcorrect.store.sweep_folder import SweepFolder

        folder = SweepFolder(Root(Path(out).absolute()), name)
        options = ImportOptions(
            tasks=_names(tasks), metrics=_names(metrics), bias=_names(bias), baseline=baseline, ignore=_names(ignore)
        )
        with folder.writing():
            import_logs(folder, [Path(table) if isinstance(table, str | os.PathLike) else table], options)
            return Results(publish(folder))
