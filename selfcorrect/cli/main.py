"""The `selfcorrect` command, and its small subcommands."""

from pathlib import Path

import click

from selfcorrect.cli.browse import show, status
from selfcorrect.cli.check import check
from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.cli.compare import compare
from selfcorrect.cli.export import export
from selfcorrect.cli.grade import grade
from selfcorrect.cli.importing import import_command
from selfcorrect.cli.plan import plan
from selfcorrect.cli.probe import probe
from selfcorrect.cli.run import run_command
from selfcorrect.cli.threshold import report, threshold
from selfcorrect.errors import InputError
from selfcorrect.results import read_fitted


@click.group(
    commands=[run_command, plan, check, threshold, compare, probe, report, export, show, status, grade, import_command],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="selfcorrect")
def main() -> None:
    """Find out at what size, and after how much RLHF, models avoid bias when told to.

    \b
    Examples:
      selfcorrect run
      selfcorrect plan --preset around-22b --hardware h100
      selfcorrect threshold grid-small
      selfcorrect probe grid-small
    """


@main.command(cls=Command)
@click.argument("name")
@out_option
def log(name: str, out: Path) -> None:
    """Log a stored sweep to MLflow, for instance after the server was down."""
    from selfcorrect.report.page import write_report
    from selfcorrect.store.tracking import TrackingError, log_sweep
    from selfcorrect.store.viewing import how_to_view, link_database

    folder = stored_sweep(out, name)
    with folder.root.writing(name):
        write_report(read_fitted(folder, folder.report_record.at_step, folder.report_record.sharp_factor))
        try:
            experiment = log_sweep(folder, click.echo)
        except TrackingError as error:
            raise click.ClickException(f"MLflow was not updated ({error}). Check MLFLOW_TRACKING_URI.") from error
    link_database(folder.root, Path.cwd())
    click.echo(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}")


@main.command(cls=Command)
@click.option("--port", type=click.IntRange(1, 65535), default=5000, show_default=True, metavar="N")
@out_option
def ui(port: int, out: Path) -> None:
    """Serve the results in MLflow's UI: like `mlflow ui`, with one worker and no telemetry."""
    from selfcorrect.store.database import is_usable
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import stored_sweeps
    from selfcorrect.store.viewing import serve

    if not Root(out).database.is_file():
        raise InputError(f"{out} has no MLflow database. Run a sweep first, or see --out.")
    if not is_usable(Root(out).database):
        advice = [f" `{each.command('log')}` builds it again." for each in stored_sweeps(Root(out))[:1]]
        raise InputError("".join([f"{Root(out).database} is damaged.", *advice]))
    serve(Root(out), port)


@main.command(cls=Command)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def prompts(folder: Path) -> None:
    """Copy the prompt files to DIR, to edit and pass to `run --prompts`."""
    from selfcorrect.files import write_atomically
    from selfcorrect.studies import prompt_files

    files = prompt_files()
    if taken := [folder / file.name for file in files if (folder / file.name).exists()]:
        raise InputError(f"{taken[0]} exists, and would be overwritten. Choose another folder.")
    for file in files:
        write_atomically(folder / file.name, file.read_bytes())
        click.echo(folder / file.name)
