"""`selfcorrect probe`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.cli.options import given, takes
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import printable
from selfcorrect.config.options import MachineOptions, MakingOptions
from selfcorrect.config.parsing import parse_options
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.runtime.process_settings import borrowed_process


def _size(text: str) -> int:
    from selfcorrect.common.readers.numbers import parse_number, split_size

    number, unit = split_size(text)
    try:
        return round(max(0, parse_number(number) * unit))
    except (ValueError, OverflowError) as error:
        raise InputError(f"--make takes a number of parameters, such as 21B or 310M, and not {text[:40]!r}.") from error


@click.command(cls=Command)
@click.argument("name")
@click.option("--add", metavar="MODEL", help="Measure this model, and add it to the sweep.")
@click.option(
    "--make",
    multiple=True,
    metavar="SIZE",
    help="Make this size by pruning the next larger model. This is an experiment: no size made from a real model has "
    "passed its check. Repeatable.",
)
@click.option(
    "--step",
    "steps",
    multiple=True,
    type=click.IntRange(1, 10**7),
    metavar="N",
    help="Add this step of the sweep's own RL runs. Repeatable.",
)
@click.option("--check", is_flag=True, help="Check made sizes against real models. They count only if they pass.")
@click.option("--family", metavar="NAME", help="The family that the model joins, or that the size is made from.")
@out_option
@takes(MakingOptions)
@takes(MachineOptions)
def probe(
    name: str,
    add: str | None,
    make: tuple[str, ...],
    steps: tuple[int, ...],
    check: bool,
    family: str | None,
    out: Path,
    **options: Any,
) -> None:
    """Suggest which size or step to measure next, or add one to a stored sweep.

    \b
    Examples:
      selfcorrect probe grid-small
      selfcorrect probe grid-small --add allenai/OLMo-2-0425-1B-Instruct
      selfcorrect probe grid-small --make 310M --check
    """
    from selfcorrect.report.fitted import FittedSweep

    parsed = parse_options(SweepDefinition(), given(options) | {"name": name, "out": out})
    if add is not None and (make or check):
        raise InputError("--add cannot be combined with --make or --check. Run them as separate commands.")
    if family is not None and not (family.strip() and (add is not None or make)):
        raise InputError("--family takes a name, and goes with --add or --make.")
    if steps and (add is not None or make or check):
        raise InputError("--step cannot be combined with --add, --make or --check.")
    if not make:
        # A check uses the stored settings. It may need --maker, since a function given from Python is stored by name.
        unused = replace(parsed.making, maker=None) if check else parsed.making
        unused.refuse_without("--make")
    if steps or add is not None or make or check:
        with borrowed_process():
            from selfcorrect.driver.entry import add_probe, add_steps, make_sizes

            if steps:
                add_steps(steps, parsed, load_sweep)
            elif add is not None:
                add_probe(add, family, parsed, load_sweep)
            else:
                make_sizes(list(map(_size, make)), family, parsed, load_sweep, check=check)
        return
    from selfcorrect.cli.probe_advice import ProbeAdviser

    results = FittedSweep.read(stored_sweep(out, name))
    for text in [*ProbeAdviser(results, results.folder.command("probe")).lines(), *results.manifest.notes]:
        click.echo(printable(text))
