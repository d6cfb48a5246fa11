"""Finds stored numbers that this version of selfcorrect would measure differently from the same files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from selfcorrect.common.errors import InputError
from selfcorrect.driver.planning.engines import EngineChoice
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.contents import is_weights
from selfcorrect.models.spec import Model
from selfcorrect.store.manifest import Manifest, ModelRecord

FileHashes = Sequence[Mapping[str, str]]  # The hash of each file, in each of a model's folders or repositories.


def _hashes(files: FileHashes) -> set[str]:
    return {file_hash for location in files for file_hash in location.values()}


def is_outdated(stored: ModelRecord, files: FileHashes, fingerprint: str) -> bool:
    """Return whether a model has another fingerprint today, although all its stored files are unchanged."""
    return fingerprint != stored.fingerprint and _hashes(stored.file_hashes) <= _hashes(files)


def _outdated_checkpoints(manifest: Manifest, engine: EngineChoice) -> Iterator[ModelRecord]:
    checked: set[str] = set()
    for record in manifest.models:
        # A look-up can be slow, so one model stands for all that differ from it only in their weights.
        kind = str([{name: files[name] for name in files if not is_weights(name)} for files in record.file_hashes])
        if kind in checked or not (record.locations and record.fingerprint):
            continue
        try:
            model = engine.put_on(resolve([Model(record.locations[-1])])[0])
        except InputError:  # Its folder may be gone, which does not stop a probe.
            continue
        fingerprint = model.fingerprint(record.dtype or manifest.settings.dtype)
        if fingerprint == record.fingerprint:
            checked.add(kind)
        elif model.checkpoint and fingerprint and is_outdated(record, model.checkpoint.identity, fingerprint):
            yield record


def refuse_outdated_models(manifest: Manifest, engine: EngineChoice) -> None:
    """Raise an error if a sweep's stored numbers are outdated. A probe would be compared with them as they are."""
    # A served model has no files to compare, so it is marked when its record is upgraded.
    marked = (record for record in manifest.models if record.is_outdated)
    if record := next(chain(marked, _outdated_checkpoints(manifest, engine)), None):
        raise InputError(
            f"{record.name} would now be measured differently than when {manifest.name} ran, so a probe would not be "
            "comparable with its numbers. Run the sweep again first."
        )
