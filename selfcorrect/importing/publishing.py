"""Writes an imported sweep's report, prints its summary and logs it to MLflow."""

from pathlib import Path

from selfcorrect.driver.publishing.publisher import track
from selfcorrect.driver.publishing.summary import print_summary
from selfcorrect.driver.terminal import make_console
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.page import write_report
from selfcorrect.results import read_fitted
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.viewing import how_to_view, link_database
from selfcorrect.wording import printable


def publish(folder: SweepFolder) -> FittedSweep:
    """The caller holds the folder. The report keeps the step and the factor that it was last asked for."""
    asked, console = folder.report_record, make_console()
    write_report(results := read_fitted(folder, asked.at_step, asked.sharp_factor))
    print_summary(console, results)
    if experiment := track(folder, lambda text: console.print(printable(text))):
        link_database(folder.root, Path.cwd())
        console.print(printable(f"MLflow:  {how_to_view(folder.root, Path.cwd(), experiment)}"))
    return results
