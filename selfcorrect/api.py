"""Defines `Sweep` and `import_table`. Heavy libraries are imported only on use, so that --help answers at once."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from selfcorrect.config.parsing import parse_options
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.report.results import Results
from selfcorrect.runtime.process_settings import borrowed_process


@dataclass(frozen=True, kw_only=True)
class Sweep(SweepDefinition):
    """An experiment that measures every model on every task under every condition.

    Args:
        presets: Named choices of models and limits. The first is the default.
        tasks: Names of tasks, paths of task files, or objects such as `Personas(repeats=3)` and a `CustomTask`.
        conditions: Names of conditions, in which * stands for anything. By default, each task's usual ones.
        training: A recipe such as `RLHF`. Each model is trained by it, and the trained models are measured too.
    """

    def run(self, **options: Any) -> Results:
        """Compute what is not yet stored, and return the sweep's results.

        It takes the options of `selfcorrect run` as keywords: `out`, `name`, `preset`, `limit`, `dtype`, `cot_tokens`
        and so on. A repeatable option takes a list under its plural name, such as `models` or `tasks`.

        Raises:
            InputError: An option, a model or a file is wrong.
            CellsFailedError: Some cells have no numbers. Its `results` has the others.
            StorageError: Results cannot be written.
        """
        with borrowed_process():
            from selfcorrect.driver.entry import run_sweep

            return run_sweep(self, parse_options(self, options))

    def dry_run(self, **options: Any) -> None:
        """Print what `run` would compute and download with these options. It loads no weights and writes nothing."""
        with borrowed_process():
            from selfcorrect.driver.entry import dry_run_sweep

            dry_run_sweep(self, parse_options(self, options))

    def main(self, arguments: Sequence[str] | None = None) -> NoReturn:
        """Run with the options of `selfcorrect run`, from the command line by default, and exit."""
        from selfcorrect.cli.run import run_sweep_file

        words = None if arguments is None else list(map(str, arguments))
        run_sweep_file(self, sys._getframe(1).f_globals.get("__file__"), words)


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
        out: The folder that holds all sweeps.
        bias: The metric that measures bias, and so is best at zero. Conclusions need it.
        metrics: The metrics to use as headlines, in place of each task's first.
        baseline: The condition that the others are compared with. By default, `Q`.
        tasks: The tasks to import. By default, all.
        ignore: Columns of numbers that are not metrics.

    Raises:
        InputError: The table cannot be read, or the import would replace other results.
        StorageError: Results cannot be written.
    """
    with borrowed_process():
        from selfcorrect.driver.importing.importer import import_results, publish
        from selfcorrect.driver.importing.options import ImportOptions
        from selfcorrect.store.root import Root
        from selfcorrect.store.sweep_folder import SweepFolder

        folder = SweepFolder(Root(Path(out).absolute()), name)
        options = ImportOptions(
            tasks=_names(tasks), metrics=_names(metrics), bias=_names(bias), baseline=baseline, ignore=_names(ignore)
        )
        with folder.writing():
            import_results(folder, [Path(table) if isinstance(table, str | os.PathLike) else table], options)
            return Results(publish(folder))
