"""Updates the reports of other sweeps that show a comparison with a sweep that has changed."""

from collections.abc import Callable

from selfcorrect.common.errors import SelfcorrectError
from selfcorrect.driver.publishing.publisher import track
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.comparisons import stored_comparisons
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps


def _compares_with(folder: SweepFolder, name: str) -> bool:
    asked = (
        comparison for comparison in stored_comparisons(folder) if comparison.is_asked and not comparison.is_bundled
    )
    return any(side.partition(":")[0] == name for comparison in asked for side in (comparison.a, comparison.b))


def update_dependents(changed: SweepFolder, say: Callable[[str], None]) -> None:
    """Redo the comparisons with `changed`. A failure gives only a warning."""
    from selfcorrect.report.page.writing import write_report  # matplotlib takes a second to import.

    for folder in stored_sweeps(changed.root):
        try:
            if folder.name == changed.name or not _compares_with(folder, changed.name):
                continue
            with folder.writing():
                if (results := FittedSweep.read(folder)).comparisons != stored_comparisons(folder):
                    write_report(results)
                    track(folder, say)
                    say(f"The comparisons of {folder.name} with {changed.name} were made again.")
        except SelfcorrectError as error:
            say(
                f"{folder.name} may show a comparison with earlier results of {changed.name}. "
                f"`{folder.command('log')}` updates it, which failed now: {error}"
            )
