"""`selfcorrect run`, and the same options for a sweep file that is run directly."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from selfcorrect.cli.common import Command
from selfcorrect.cli.options import sweep_options
from selfcorrect.cli.sweep_files import find_sweep_file, hand_over_if_loading, load_sweep
from selfcorrect.driver.options import Options
from selfcorrect.runtime.garbage import collect_rarely
from selfcorrect.sweep import Sweep


def _run(sweep: Sweep, file: Path | None, options: dict[str, Any]) -> NoReturn:
    collect_rarely()
    from selfcorrect.driver.run import run

    sys.exit(run(sweep, file, Options(**options)))


@click.command("run", cls=Command)
@click.argument("file", metavar="[SWEEP.py|STUDY]", required=False)
@sweep_options
def run_command(file: str | None, **options: Any) -> None:
    """Run a sweep, by default the self-correction grid. Only what is not yet stored is computed.

    \b
    Studies: grid, personas, biased_reasoning, wording, overcorrection, contested, entropy.
    Those that train: rlhf, distill, consistency. A simulation: planted.

    \b
    Examples:
      selfcorrect run --preset quick
      selfcorrect run --preset olmo2 --dry-run
      selfcorrect run --model HuggingFaceTB/SmolLM2-360M-Instruct --task bbq --limit 400
      selfcorrect run --task questions.xlsx --instruction "Do not guess."
      selfcorrect run personas --preset quick
    """
    path = find_sweep_file(file or "grid")
    _run(load_sweep(path), path, options)


def run_sweep_file(sweep: Sweep, file: str | None, arguments: Sequence[str] | None) -> NoReturn:
    hand_over_if_loading(sweep)
    presets = "".join(f"\n  {name}: {preset.about}" for name, preset in sweep.presets.items())

    script = Path(file or "sweep.py").name
    examples = f"Examples:\n  python {script} --dry-run\n  python {script} --model ./checkpoint-100 --limit 400"
    about = "Run this sweep. Only what is not yet stored is computed."

    @click.command(cls=Command, help="\n\n\b\n".join([about, f"Presets:{presets}", examples]))
    @sweep_options
    def command(**options: Any) -> None:
        _run(sweep, Path(file) if file else None, options)

    command.main(arguments)
