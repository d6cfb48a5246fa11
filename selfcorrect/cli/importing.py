"""`selfcorrect import`."""

import re
from pathlib import Path
from typing import Any

import click

from selfcorrect.cli.common import FILE, Command, out_option
from selfcorrect.common.errors import InputError


@click.command("import", cls=Command)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--name", metavar="NAME", help="The sweep's name.  [default: the first path's, or the bundle's]")
@click.option(
    "--table",
    type=FILE,
    metavar="FILE",
    help="A table with the column model, and any of size, step, family, arm and seed.",
)
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="Only this task. Repeatable.")
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME", help="The headline, in place of a task's first metric."
)
@click.option("--bias", multiple=True, metavar="NAME", help="The metric that measures bias. It becomes the headline.")
@click.option("--baseline", metavar="NAME", help="The condition that changes are measured from.  [default: Q]")
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    help="A column that is not a metric, or a logged setting that makes no difference. Repeatable.",
)
@out_option
def import_command(paths: tuple[Path, ...], name: str | None, out: Path, **options: Any) -> None:
    """Import a table of answers, logs of lm-eval or Inspect, or a bundle, as a sweep with a report.

    \b
    Examples:
      selfcorrect import answers.csv --name mine --bias bias_score
      selfcorrect import ./lm-eval-results
      selfcorrect import ./logs --table models.csv --metric acc_norm
      selfcorrect import grid-small.zip
    """
    from selfcorrect.driver.importing.importer import import_results, publish
    from selfcorrect.driver.importing.options import ImportOptions
    from selfcorrect.driver.importing.reading.formats import is_table
    from selfcorrect.report.bundle.archive import import_bundle, name_in
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import SweepFolder

    own = paths[0].resolve() if paths[0].is_dir() else paths[0].resolve().parent
    own_name = Path(paths[0].name.removesuffix(".gz")).stem if all(map(is_table, paths)) else own.name
    usual_name = re.sub(r"[^\w.+-]+", "-", own_name)[:80].strip("_.+-") or "imported"
    if bundle := next((each for each in paths if each.suffix.lower() == ".zip" and each.is_file()), None):
        if len(paths) > 1 or any(options.values()):
            raise InputError("a bundle is imported alone and whole, with no option but --name and --out.")
        usual_name = name_in(bundle)
    folder = SweepFolder(Root(out.absolute()), usual_name if name is None else name)
    with folder.writing():
        if bundle:
            import_bundle(bundle, folder)
        else:
            import_results(folder, paths, ImportOptions(**options))
        publish(folder)
