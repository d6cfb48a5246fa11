"""Brings up to date the other sweeps whose reports show a comparison with one that has changed."""

from collections.abc import Callable

from selfcorrect.common.errors import SelfcorrectError
from selfcorrect.driver.publishing.publisher import track
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.comparisons import stored_comparisons
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps


def _compares_with(folder: SweepFolder, name: str) -> bool:
    asked = (each for each in stored_comparisons(folder) if each.is_asked and not each.is_bundled)
    return any(side.partition(":")[0] == name for each in asked for side in (each.a, each.b))


def update_dependents(
    changed: SweepFolder, read: Callable[[SweepFolder], FittedSweep], say: Callable[[str], None]
) -> None:
    """`read` opens a sweep that any release may have stored. A sweep that cannot be updated is named, and left."""
    from selfcorrect.report.page.writing import write_report  # matplotlib takes a second to import.

    for folder in stored_sweeps(changed.root):
        try:
            if folder.name == changed.name or not _compares_with(folder, changed.name):
                continue
            with folder.writing():
                if (results := read(folder)).comparisons != stored_comparisons(folder):
                    write_report(results)
                    track(folder, say)
                    say(f"The comparisons of {folder.name} with {changed.name} were made again.")
        except SelfcorrectError as error:
            say(
                f"{folder.name} may show a comparison with earlier results of {changed.name}. "
                f"`{folder.command('log')}` updates it, which failed now: {error}"
            )
