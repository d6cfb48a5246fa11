"""Reads results, stores them as a sweep and publishes it, for `selfcorrect import` and `import_table`."""

from collections.abc import Sequence
from pathlib import Path

from selfcorrect.common.formatting import printable
from selfcorrect.driver.importing.options import ImportOptions
from selfcorrect.driver.importing.reading.answer_tables import read_answers
from selfcorrect.driver.importing.reading.formats import is_table
from selfcorrect.driver.importing.reading.logs import read_logs
from selfcorrect.driver.importing.reading.records import ImportedResults
from selfcorrect.driver.importing.storing.writing import store_results
from selfcorrect.driver.publishing.dependents import update_dependents
from selfcorrect.driver.publishing.publisher import track
from selfcorrect.driver.terminal import make_console
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.page.writing import write_report
from selfcorrect.report.terminal.summary import print_summary
from selfcorrect.store.mlflow.viewing import how_to_view, link_database
from selfcorrect.store.sweep_folder import SweepFolder


def _read(sources: Sequence[object], options: ImportOptions, notes: list[str]) -> ImportedResults:
    paths = [each for each in sources if isinstance(each, Path)]
    if all(map(is_table, paths)):
        return read_answers(sources, options, notes)
    return read_logs(paths, options.tasks, options.ignore, notes)


def import_results(folder: SweepFolder, sources: Sequence[object], options: ImportOptions) -> None:
    """Read logs and folders of logs, or else tables and data frames, and stage them as a sweep.

    The caller holds the folder's lock, and commits the sweep by calling `publish`.
    """
    folder.refuse_to_overwrite()
    notes: list[str] = []
    store_results(folder, _read(sources, options, notes), options, notes)


def publish(folder: SweepFolder) -> FittedSweep:
    """Write an imported sweep's report, print its summary and log it to MLflow.

    The caller holds the folder's lock. The report keeps the --at-step and --sharp-factor that it last had.
    """
    console = make_console()

    def warn(text: str) -> None:
        console.print(printable(text))

    write_report(results := FittedSweep.read(folder))
    print_summary(console, results)
    experiment = track(folder, warn)
    update_dependents(folder, warn)
    if experiment:
        link_database(folder.root, Path.cwd())
        console.print(printable(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}"))
    return results
