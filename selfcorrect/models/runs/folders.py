"""Finds the checkpoints under a folder, as TRL, verl and OpenRLHF lay them out."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.models.contents import ADAPTER_CONFIG, is_adapter, is_weights, names_in
from selfcorrect.models.layout import named_adapter
from selfcorrect.models.naming import checkpoint_of, is_part, step_in

MAX_FOLDERS = 20_000
# Staging folders, caches and loggers' files, and the other models that a trainer saves.
_PASSED_OVER = re.compile(r"\..*|tmp-checkpoint.*|wandb|_?critic|ref|value_model|__pycache__", re.IGNORECASE)
# Trainers save a run's best or last model once more: OpenRLHF as best_global_stepN_hf, transformers as
# last-checkpoint, and training scripts as best_checkpoint or final_merged_checkpoint.
_COPY_WORDS = re.compile(
    r"[-_. ]*(?<![a-z])(?:best|final|last|latest)(?:[-_. ]?(?:model|checkpoint|ckpt))?(?![a-z])", re.IGNORECASE
)
_PLAIN_WORDS = re.compile(r"(?:[-_. ]|checkpoint|ckpt|model|merged|adapter|hf)*", re.IGNORECASE)
_BASE_IN_CARD = re.compile(r"\A---\n(?:(?!---).*\n)*?base_model: *['\"]?([^'\"\n]+)")


@dataclass(frozen=True)
class SavedModel:
    folder: Path  # The checkpoint's folder, as the trainer named it.
    step: int | None
    model: Path | None  # The folder with the weights: that one or a subfolder. It is None if there are no weights.


def read_settings(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(settings := json.loads(path.read_bytes()), dict):
            return settings
    return {}


def without_copy_words(name: str) -> str:
    """Return a name without best, final or last. It is empty if the rest only says that it is a model."""
    rest = _COPY_WORDS.sub("", name)
    return "" if _PLAIN_WORDS.fullmatch(rest) else rest.strip("-_. ")


def is_copy(name: str) -> bool:
    """Return whether a folder's name says only that it holds a run's best or last model."""
    return bool(_COPY_WORDS.search(name)) and not without_copy_words(name)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _PASSED_OVER.fullmatch(path.name))


def _holds_model(folder: Path) -> bool:
    names = names_in(folder)
    return is_adapter(names) or ("config.json" in names and any(is_weights(each) and "model" in each for each in names))


def _model_in(checkpoint: Path) -> Path | None:
    """Return the folder with a checkpoint's model. An adapter comes first, since verl saves one beside its base."""
    if _holds_model(checkpoint):
        return checkpoint
    if (adapter := named_adapter(checkpoint)) and _holds_model(adapter):
        return adapter
    parts = [part for part in _subfolders(checkpoint) if is_part(part.name)]
    parts += [inner for part in parts for inner in _subfolders(part) if is_part(inner.name)]
    return min(filter(_holds_model, parts), key=lambda part: not (part / ADAPTER_CONFIG).exists(), default=None)


def is_reward_model(model: Path) -> bool:
    kinds = (
        read_settings(model / "config.json").get("architectures"),
        read_settings(model / ADAPTER_CONFIG).get("task_type"),
    )
    return bool(re.search("SequenceClassification|SEQ_CLS", str(kinds)))


def saved_under(root: Path) -> list[SavedModel]:
    seen: set[Path] = set()

    def visit(folder: Path) -> Iterator[SavedModel]:
        if folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        if len(seen) > MAX_FOLDERS:
            raise InputError(f"{root} has more than the limit of {MAX_FOLDERS:,} folders. Give one further in.")
        # A link such as `latest` comes after the folder that it leads to.
        inside = [each for sub in sorted(_subfolders(folder), key=Path.is_symlink) for each in visit(sub)]
        step = step_in(str(folder)) if not is_part(folder.name) else None
        if step is not None and not any(each.model and each.step is not None for each in inside):
            yield SavedModel(folder, step, _model_in(folder))
            return
        has_only_parts = all(checkpoint_of(each.folder) == folder for each in inside if each.model)
        if is_copy(folder.name) and has_only_parts and (model := _model_in(folder)):
            yield SavedModel(folder, None, model)
            return
        yield from inside
        if _holds_model(folder):
            yield SavedModel(folder, None, folder)

    try:
        return list(visit(root))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error


def base_recorded(model: Path, run: Path) -> str | None:
    """Return the base model that an adapter, TRL's model card or an older transformers' config.json names."""
    adapter, in_card = read_settings(model / ADAPTER_CONFIG), None
    if named := adapter.get("base_model_name_or_path"):
        return f"{named}@{adapter['revision']}" if adapter.get("revision") else str(named)
    with suppress(OSError, UnicodeDecodeError):
        in_card = _BASE_IN_CARD.match((run / "README.md").read_text("utf-8"))
    base = in_card[1].strip() if in_card else str(read_settings(model / "config.json").get("_name_or_path") or "")
    # A run that was resumed names one of its own checkpoints.
    return base if base and not Path(base).resolve().is_relative_to(run.resolve()) else None
