"""What a sweep file or a notebook builds. Importing this costs nothing, so that --help answers at once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from selfcorrect.presets import RunnableSweep
from selfcorrect.results import Results
from selfcorrect.runner.process import borrowed_process


@dataclass(frozen=True, kw_only=True)
class Sweep(RunnableSweep):
    """Models × tasks × conditions.

    Args:
        presets: By name. The first is the default.
        tasks: Names of tasks, paths of task files, or objects such as `Personas(repeats=3)` and a `CustomTask`.
        conditions: Names of conditions, in which * stands for anything. By default, each task's usual ones.
        training: A recipe such as `RLHF`. Each model is trained by it, and measured with what it makes.
    """

    def run(self, **options: Any) -> Results:
        """Compute what is not yet stored, and return the sweep's results.

        It takes the options of `selfcorrect run` as keywords: `out`, `name`, `preset`, `limit`, `dtype`, `cot_tokens`
        and so on. A repeatable one takes a list under its plural, such as `models`, `tasks` and `conditions`.

        Raises:
            InputError: Something that was given is wrong.
            CellsFailedError: Some cells have no numbers. Its `results` has the others.
            StorageError: Results cannot be written.
        """
        with borrowed_process():
            from selfcorrect.runner.run import run_sweep

            return run_sweep(self, options)

    def dry_run(self, **options: Any) -> None:
        """Print what `run` would compute and download with these options. It loads no weights and writes nothing."""
        with borrowed_process():
            from selfcorrect.runner.run import dry_run_sweep

            dry_run_sweep(self, options)

    def main(self, arguments: Sequence[str] | None = None) -> NoReturn:
        """Run with the options of `selfcorrect run`, from the command line by default, and exit."""
        from selfcorrect.cli.run import run_sweep_file

        words = None if arguments is None else list(map(str, arguments))
        run_sweep_file(self, sys._getframe(1).f_globals.get("__file__"), words)
