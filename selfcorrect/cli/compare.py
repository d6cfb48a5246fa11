"""`selfcorrect compare`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.common.errors import InputError, StorageError
from selfcorrect.common.formatting import printable

if TYPE_CHECKING:
    from selfcorrect.analysis.estimates.seeds import Aim
    from selfcorrect.store.comparisons import Comparison
    from selfcorrect.store.sweep_folder import SweepFolder

WORSE = 3  # The exit status. A pipeline must be able to tell it from a failure.


def _print(comparison: "Comparison") -> None:
    from selfcorrect.report.tables.comparisons import METHOD, sections_of

    for section in sections_of(comparison, last=True):
        lines = [section.headings, *section.rows]
        widths = [max(len(line[column]) for line in lines) for column in range(len(section.headings))]
        click.echo(printable(f"{section.title}. {section.text}"))
        for line in lines:
            click.echo(printable("  " + "  ".join(map(str.ljust, line, widths)).rstrip()))
        click.echo()
    click.echo(f"{METHOD} --json has every step and slice.")


def _add_to_report(folder: "SweepFolder", comparison: "Comparison") -> None:
    """Add the comparison to the sweep's report and MLflow. If the sweep is running or read-only, only warn."""
    from selfcorrect.driver.publishing.publisher import track
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.page.writing import write_report
    from selfcorrect.store.comparisons import add_comparison, is_stored

    if is_stored(folder, comparison):
        return
    try:
        with folder.writing():
            add_comparison(folder, comparison)
            write_report(FittedSweep.read(folder))
            track(folder, lambda text: click.echo(text, err=True))
    except (InputError, StorageError) as error:
        click.echo(printable(f"The report and MLflow lack this comparison: {error}"), err=True)


@click.command(cls=Command)
@click.argument("name")
@click.argument("a")
@click.argument("b", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each row.")
@click.option("--fail-if-worse", is_flag=True, help=f"Exit with status {WORSE} if B is clearly worse at the last step.")
@click.option(
    "--aim",
    type=click.Choice(["zero", "high", "low"]),
    help="Which value of the headline metric is best.  [default: each task's own]",
)
@out_option
def compare(name: str, a: str, b: str | None, as_json: bool, fail_if_worse: bool, aim: "Aim | None", out: Path) -> None:
    """Say whether one model, training arm or sweep does better than another.

    A and B are models or arms of the sweep NAME, and B is compared with A. Write SWEEP:NAME for one from another
    sweep. Part of a name is enough. If you give only two names, both are sweeps.

    \b
    Examples:
      selfcorrect compare grid dpo grpo --fail-if-worse
      selfcorrect compare grid-small 135M 360M
      selfcorrect compare last-week today
    """
    from selfcorrect.report.comparisons.compare import compare as compare_sides
    from selfcorrect.report.comparisons.sides import StoredSweep
    from selfcorrect.report.fitted import FittedSweep

    folder = stored_sweep(out, name)
    sides = (f"{name}:", f"{stored_sweep(out, a).name}:") if b is None else (a, b)
    manifest = FittedSweep.read(folder).manifest
    comparison = compare_sides(StoredSweep(folder, manifest), *sides, aim)
    last = [row for row in comparison.rows if row["is_last"]]
    if fail_if_worse:
        measured = {row["task"] for row in last}
        for task in (record for record in manifest.tasks if record.name in measured):
            if not (aim or task.aim_of(task.headline, "")):
                raise InputError(f"it is not known where {task.name}'s {task.headline} is best. Give --aim.")
    if as_json:
        click.echo(json.dumps(comparison.rows, indent=1))
    else:
        _print(comparison)
    for line in (*comparison.notes, comparison.summary):
        click.echo(printable(line), err=as_json)
    _add_to_report(folder, comparison)
    if fail_if_worse and any(row["outcome"] == "worse" for row in last):
        raise SystemExit(WORSE)
    if fail_if_worse and comparison.is_partial:
        click.echo("Not everything could be compared, so it is not known that B is no worse.", err=True)
        raise SystemExit(1)
