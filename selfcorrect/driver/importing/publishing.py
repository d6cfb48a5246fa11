"""Writes an imported sweep's report, prints its summary and logs it to MLflow."""

from pathlib import Path

from selfcorrect.common.formatting import printable
from selfcorrect.driver.publishing.dependents import update_dependents
from selfcorrect.driver.publishing.publisher import track
from selfcorrect.driver.terminal import make_console
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.page.writing import write_report
from selfcorrect.report.results import read_fitted
from selfcorrect.report.terminal.summary import print_summary
from selfcorrect.store.mlflow.viewing import how_to_view, link_database
from selfcorrect.store.sweep_folder import SweepFolder


def publish(folder: SweepFolder) -> FittedSweep:
    """The caller holds the folder. The report keeps the step and the factor that it was last asked for."""
    console = make_console()

    def warn(text: str) -> None:
        console.print(printable(text))

    write_report(results := read_fitted(folder))
    print_summary(console, results)
    experiment = track(folder, warn)
    update_dependents(folder, read_fitted, warn)
    if experiment:
        link_database(folder.root, Path.cwd())
        console.print(printable(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}"))
    return results
