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
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum_of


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
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.page.writing import write_report
    from selfcorrect.store.mlflow.tracking import TrackingError, log_sweep
    from selfcorrect.store.mlflow.viewing import how_to_view, link_database

    folder = stored_sweep(out, name)
    with folder.writing():
        write_report(FittedSweep.read(folder))
        try:
            experiment = log_sweep(folder, click.echo)
        except TrackingError as error:
            raise click.ClickException(f"MLflow was not updated ({error}). Check MLFLOW_TRACKING_URI.") from error
    link_database(folder.root, Path.cwd())
    click.echo(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}")


@main.command(cls=Command)
@click.option(
    "--port", type=click.IntRange(1, 65535), default=5000, show_default=True, metavar="N", help="The port to listen on."
)
@out_option
def ui(port: int, out: Path) -> None:
    """Serve the results in MLflow's web UI, with one worker and no telemetry."""
    from selfcorrect.store.mlflow.database import is_usable
    from selfcorrect.store.mlflow.viewing import serve
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import stored_sweeps

    if not Root(out).database.is_file():
        raise InputError(f"{out} has no MLflow database. Run a sweep first, or see --out.")
    if not is_usable(Root(out).database):
        message = f"{Root(out).database} is damaged."
        if sweeps := stored_sweeps(Root(out)):
            message += f" `{sweeps[0].command('log')}` builds it again."
        raise InputError(message)
    serve(Root(out), port)


@main.command(cls=Command)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def prompts(folder: Path) -> None:
    """Copy the prompt files to DIR, to edit and pass to `run --prompts`."""
    from selfcorrect.store.transaction import Transaction
    from selfcorrect.studies import prompt_files

    files = prompt_files()
    with Transaction(folder) as transaction:
        for file in files:
            if (path := folder / file.name).exists() and checksum_of(path) != checksum_of(file):
                raise InputError(f"{path} exists, and would be overwritten. Choose another folder.")
            transaction.write(file.name, file.read_bytes())
        transaction.commit()
    for file in files:
        click.echo(folder / file.name)
