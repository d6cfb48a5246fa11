"""`selfcorrect import`."""

import re
from pathlib import Path

import click

from selfcorrect.cli.common import FILE, Command, out_option
from selfcorrect.errors import InputError
from selfcorrect.results import read_fitted
from selfcorrect.wording import printable


@click.command("import", cls=Command)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--name", metavar="NAME", help="The sweep's name.  [default: the first path's, or the bundle's]")
@click.option(
    "--table", type=FILE, metavar="FILE", help="Has the column model, and any of size, step, family, arm and seed."
)
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="Only this task. Repeatable.")
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME", help="The headline, in place of a task's first metric."
)
@out_option
def import_command(
    paths: tuple[Path, ...],
    name: str | None,
    table: Path | None,
    tasks: tuple[str, ...],
    metrics: tuple[str, ...],
    out: Path,
) -> None:
    """Make a sweep, with verdicts and a report, from the logs of lm-eval or Inspect, or from a bundle.

    \b
    Examples:
      selfcorrect import ./lm-eval-results
      selfcorrect import ./logs --table models.csv --metric acc_norm
      selfcorrect import grid-small.zip
    """
    from selfcorrect.driver.publishing.dependents import update_dependents
    from selfcorrect.driver.publishing.publisher import track
    from selfcorrect.driver.publishing.summary import print_summary
    from selfcorrect.driver.terminal import make_console
    from selfcorrect.importing.storing import import_logs
    from selfcorrect.paper.bundle import import_bundle, name_in
    from selfcorrect.report.page import write_report
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import SweepFolder
    from selfcorrect.store.viewing import how_to_view, link_database

    own = paths[0].resolve() if paths[0].is_dir() else paths[0].resolve().parent
    usual_name = re.sub(r"[^\w.+-]+", "-", own.name)[:80].strip("_.+-") or "imported"
    if bundle := next((each for each in paths if each.suffix.lower() == ".zip" and each.is_file()), None):
        if len(paths) > 1 or table or tasks or metrics:
            raise InputError("a bundle is imported alone and whole, with no --table, --task or --metric.")
        usual_name = name_in(bundle)
    folder, console = SweepFolder(Root(out.absolute()), usual_name if name is None else name), make_console()
    with folder.writing():
        if bundle:
            import_bundle(bundle, folder)
        else:
            import_logs(folder, paths, table, tasks, metrics)
        write_report(results := read_fitted(folder))
        print_summary(console, results)
        experiment = track(folder, lambda text: console.print(printable(text)))
        update_dependents(folder, read_fitted, lambda text: console.print(printable(text)))
    if experiment:
        link_database(folder.root, Path.cwd())
        console.print(printable(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}"))
