"""Detects a checkpoint that is still being written. It goes by the files, since waiting would delay a pipeline."""

import zipfile
from contextlib import suppress
from pathlib import Path

from selfcorrect.common.errors import ModelError
from selfcorrect.models.contents import is_tokenizer, names_in
from selfcorrect.models.runs.folders import SavedModel
from selfcorrect.models.weights.files import ADAPTER_FILES, weight_sets

_VERL_MARK = "latest_checkpointed_iteration.txt"


def _is_cut_short(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    if path.suffix == ".bin":  # An old torch wrote no archive.
        with path.open("rb") as file:
            return file.read(2) in (b"", b"PK") and not zipfile.is_zipfile(file)
    try:
        with safe_open(path, "numpy"):
            return False
    except SafetensorError:
        return True


def _written_last(model: Path) -> set[str]:
    return {name for name in names_in(model) if is_tokenizer(name) or name == "trainer_state.json"}


def why_unfinished(saved: SavedModel, before: SavedModel | None) -> str | None:
    """Return why a checkpoint seems unfinished, or None.

    For a run's newest checkpoint, `before` is the previous one.
    """
    assert saved.model is not None
    with suppress(OSError, ValueError):
        if (saved.step or 0) > int((saved.folder.parent / _VERL_MARK).read_text()):
            return f"{_VERL_MARK} has an earlier step"
    names = names_in(saved.model)
    try:
        weights = [name for name in ADAPTER_FILES if name in names]
        weights += [name for each in weight_sets(names, saved.model.joinpath)[:1] for name in each]
        if short := [name for name in weights if _is_cut_short(saved.model / name)]:
            return f"{short[0]} is cut short"
    except (ModelError, OSError):
        weights = []
    if not weights:
        return "some of its weights are missing"
    if before and before.model and (lacking := sorted(_written_last(before.model) - set(names))):
        return f"it has no {lacking[0]} yet"
    return None
