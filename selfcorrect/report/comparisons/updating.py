"""Chooses the comparisons that a report shows, and keeps the stored ones up to date with their sides' results."""

from contextlib import suppress

from selfcorrect.analysis.estimates.seeds import is_control
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum
from selfcorrect.report.comparisons.compare import compare
from selfcorrect.report.comparisons.sides import StoredSweep, find_side
from selfcorrect.store.comparisons import ComparedResults, Comparison, stored_comparisons
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps

_MAX_AUTOMATIC = 12
_NOT_CURRENT = (
    "These names no longer lead to the results that were compared, so the comparison is shown as it was made."
)


def _metrics_hash(sweep: StoredSweep) -> str:
    return checksum(sweep.metrics.write_csv().encode())


def _recomputed(sweep: StoredSweep, asked: Comparison) -> Comparison:
    """Compute a stored comparison again, or raise InputError if a name now refers to something else."""
    sources = []
    for name, earlier in zip((asked.a, asked.b), asked.sources or (None, None), strict=False):
        side = find_side(sweep, name)
        source = ComparedResults(
            sweep=None if side.sweep is sweep else side.sweep.folder.name,
            contents=_metrics_hash(side.sweep),
            stored=side.sweep.manifest.updated,
        )
        if side.name != name or (earlier and earlier.sweep != source.sweep):
            raise InputError(f"{name!r} no longer names what was compared.")
        sources.append(earlier if earlier and earlier.contents == source.contents else source)
    made = compare(sweep, asked.a, asked.b, asked.aim)
    # A page cannot know that another sweep has changed, so it gives the date of the results that it shows.
    dates = {each.sweep: each.stored[:19].replace("T", " ") for each in sources if each.sweep}
    made.notes += [f"The sweep {name} is compared as it was stored on {date} UTC." for name, date in dates.items()]
    return made.model_copy(update={"is_asked": True, "sources": sources})


def _has_changed(sweep: StoredSweep, source: ComparedResults) -> bool:
    """Return whether a side's results have changed. A sweep that is gone or unreadable counts as unchanged."""
    if source.sweep is None:
        return _metrics_hash(sweep) != source.contents
    for folder in stored_sweeps(sweep.folder.root):
        with suppress(InputError):
            if folder.name == source.sweep:
                return _metrics_hash(StoredSweep(folder, folder.manifest())) != source.contents
    return False


def _up_to_date(sweep: StoredSweep, asked: Comparison) -> Comparison:
    try:
        return asked if asked.is_bundled else _recomputed(sweep, asked)
    except InputError as error:
        if asked.rows and asked.sources and not any(_has_changed(sweep, each) for each in asked.sources):
            notes = list(dict.fromkeys([*asked.notes, _NOT_CURRENT]))
            return asked.model_copy(update={"notes": notes, "is_current": False})
        summary = f"{asked.a} and {asked.b} cannot be compared now: {error}"
        return asked.model_copy(update={"summary": summary, "rows": [], "notes": [], "is_current": False})


def comparisons_of(folder: SweepFolder, manifest: Manifest) -> list[Comparison]:
    """Return the comparisons that a user asked for, then each arm against the control or else against the first arm."""
    sweep = StoredSweep(folder, manifest)
    arms = sorted(
        dict.fromkeys(model.arm for model in manifest.models if model.arm), key=lambda arm: not is_control(arm)
    )
    asked = [each for each in stored_comparisons(folder) if each.is_asked]
    if asked or len(arms) > 1:
        _ = sweep.metrics  # A fault in this sweep's own tables must not pass for one of a comparison.
    made, taken = [_up_to_date(sweep, each) for each in asked], [{each.a, each.b} for each in asked]
    others = [arm for arm in arms[1:] if {arms[0], arm} not in taken]
    for arm in others[:_MAX_AUTOMATIC]:
        try:
            made.append(compare(sweep, arms[0], arm))
        except InputError as error:
            made.append(Comparison(a=arms[0], b=arm, summary=f"{arms[0]} and {arm} cannot be compared: {error}"))
    if rest := others[_MAX_AUTOMATIC:]:
        made[-1].notes.append(
            f"Not compared with {arms[0]}: {', '.join(rest)}. The report makes at most {_MAX_AUTOMATIC} comparisons by "
            "itself, and `selfcorrect compare` adds others."
        )
    return made
