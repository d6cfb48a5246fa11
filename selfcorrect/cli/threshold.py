"""`selfcorrect threshold` and `selfcorrect report`."""

from pathlib import Path

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.cli.options import takes
from selfcorrect.common.errors import InputError
from selfcorrect.config.options import VerdictOptions


@click.command(cls=Command)
@click.argument("name", metavar="NAME|TABLE.csv")
@click.option("--by", multiple=True, metavar="COLUMN", help="A table's column that tells its curves apart. Repeatable.")
@click.option("--metric", multiple=True, metavar="NAME", help="Fit this in place of each headline. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each curve.")
@takes(VerdictOptions)
@out_option
def threshold(
    name: str,
    by: tuple[str, ...],
    metric: tuple[str, ...],
    as_json: bool,
    at_step: str | None,
    sharp_factor: float | None,
    out: Path,
) -> None:
    """Say whether each curve is sharp, gradual, none or unresolved, with its pattern and caveats.

    Give a stored sweep, its metrics.csv, or a table from any harness with the columns size, effect and se.

    \b
    Examples:
      selfcorrect threshold grid-olmo2 --at-step 50%
      selfcorrect threshold grid-olmo2 --metric bias_score_share_removed
      selfcorrect threshold effects.csv --by task --json
    """
    from selfcorrect.common.readers.tables import SUFFIXES
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.terminal.threshold import sweep_output, table_output

    VerdictOptions().with_options({"sharp_factor": sharp_factor})
    path = Path(name)
    is_table = (path.exists() and not path.is_dir()) or path.suffix.lower() in SUFFIXES
    if is_table:
        output = table_output(path, by, metric, at_step, sharp_factor, as_json=as_json)
    elif by:
        raise InputError(f"--by is for tables, and there is no file {name}.")
    else:
        results = FittedSweep.read(stored_sweep(out, name), at_step, sharp_factor)
        output = sweep_output(results, metric, as_json=as_json)
    for text, to_stderr in output:
        click.echo(text, err=to_stderr)


@click.command(cls=Command)
@click.argument("name")
@takes(VerdictOptions)
@out_option
def report(name: str, at_step: str | None, sharp_factor: float | None, out: Path) -> None:
    """Rebuild a stored sweep's report, figures, conclusions and verdicts.

    `selfcorrect log` sends them to MLflow.
    """
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.page.writing import write_report

    VerdictOptions().with_options({"sharp_factor": sharp_factor})
    folder = stored_sweep(out, name)
    with folder.writing():
        write_report(FittedSweep.read(folder, at_step, sharp_factor), force=True)
    click.echo(folder.report_path)
