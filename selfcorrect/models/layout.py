"""Finds a model by its name, and decides which weights and adapter in its folder to use."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import listed
from selfcorrect.models import hub
from selfcorrect.models.contents import ADAPTER_CONFIG, FolderFiles, Part, is_adapter, is_weights, names_in
from selfcorrect.models.naming import is_checkpoint
from selfcorrect.models.weights.files import ADAPTER_FILES, weight_sets

Location = FolderFiles | hub.HubFiles
_VERL_ADAPTER = "lora_adapter"
# Preference training keeps a frozen copy of the adapter under such a name.
_REFERENCE = re.compile(r"ref(?:erence)?(?:[-_](?:adapter|model))?", re.IGNORECASE)
_ADAPTER_MISSED = ("adapter folder",)
_SAVE_IT = "Convert it to transformers' format, and give that folder."
# Formats that transformers cannot load, by a file name that each one writes.
_OTHER_FORMATS = {
    "*model_world_size_*_rank_*.pt": "verl's FSDP shards. Merge them with "
    "`python -m verl.model_merger merge --backend fsdp --local_dir ACTOR_FOLDER --target_dir NEW_FOLDER`.",
    "*_model_states.pt": "DeepSpeed's shards. Merge them with `python zero_to_fp32.py . NEW_FOLDER "
    "--safe_serialization` in the checkpoint's folder, and copy config.json and the tokenizer there.",
    "*.distcp": "FSDP's or Megatron's shards. Merge them with `accelerate merge-weights SHARDS_FOLDER NEW_FOLDER`, "
    "or for Megatron with your trainer's converter, and copy config.json and the tokenizer there.",
    "shard-*-model-*.safetensors": "one file for each rank. Load it with transformers, and save it in one process.",
    "consolidated*": f"weights in Mistral's or Meta's own format. {_SAVE_IT}",
    "*.gguf": "a GGUF file. Serve it with llama.cpp, and use --served.",
}
# These are a trainer's state, a value head, and the same model in its publisher's format.
_HARMLESS = ("training_args*", "optim*", "scheduler*", "rng_state*", "scaler*", "*value_head*", "consolidated*")


@dataclass(frozen=True)
class CheckpointLayout:
    """The weights and the adapter that a model's name refers to."""

    weights: Location
    adapter: Location | None = None
    notes: tuple[str, ...] = ()
    special_handling: tuple[str, ...] = ()


def other_format(names: Collection[str]) -> str | None:
    """Return which unsupported format these files are in and how to convert it, or None if there is none."""
    return next((what for each, what in _OTHER_FORMATS.items() if any(fnmatch(name, each) for name in names)), None)


def _why_no_model(location: Location) -> str:
    if other := other_format(location.names):
        return f"It has {other}"
    if isinstance(location, FolderFiles):
        path = location.path
        if adapters := _adapter_folders(location.names):
            return f"It has adapters in {listed(adapters)}. Give the folder of the one to measure."
        if inside := sorted(each.parent for depth in ("*", "*/*") for each in path.glob(f"{depth}/config.json")):
            path = inside[-1]
            if any(map(is_weights, (each.name for each in path.glob("*model*")))):
                return f"Give a folder inside it, such as {path}."
        # verl keeps the configuration in a folder of its own, beside the shards.
        for pattern, what in _OTHER_FORMATS.items():
            if path.name == "huggingface" and any(path.parent.glob(pattern)):
                return f"{path.parent} has {what}"
    return "It needs config.json and weights, or an adapter, as save_pretrained writes them."


def _read(path: Path, part: Part = "model") -> FolderFiles:
    try:
        return FolderFiles.read(path.resolve(), part)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error


def _adapter_folders(names: Collection[str]) -> list[str]:
    """Return the subfolders that hold adapters, apart from a run's other checkpoints."""
    paths = [path for path in map(PurePosixPath, names) if path.name == ADAPTER_CONFIG and len(path.parts) > 1]
    return [str(path.parent) for path in paths if not is_checkpoint(path.parts[0])]


def named_adapter(folder: Path) -> Path | None:
    """Return the trained adapter of a checkpoint that holds it in a subfolder, as peft saves an adapter with a name."""
    with suppress(OSError):
        names = names_in(folder)
        adapters = _adapter_folders(names)
        trained = [name for name in adapters if not _REFERENCE.fullmatch(name)]
        is_saved_together = len(trained) < len(adapters) or (
            "trainer_state.json" in names and is_checkpoint(folder.name)
        )
        if len(trained) == 1 and is_saved_together and not (is_adapter(names) or _has_full_weights(folder)):
            return folder / trained[0]
    return None


def trainers_folder(model: Path) -> Path:
    """Return the folder that holds a model's tokenizer and trainer's state. For a named adapter, that is its parent."""
    return model.parent if (model / ADAPTER_CONFIG).exists() and named_adapter(model.parent) == model else model


def locate(name: str) -> Location:
    """Return the files of the folder with this name or, if there is none, of `ID[@REVISION]` on the hub."""
    path = Path(name).expanduser()
    location: Location
    if path.is_dir():
        location = _read(named_adapter(path) or path)
    elif path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json.")
    elif name.startswith((".", "/", "~")):
        raise InputError(f"there is no folder {name}. Check the path.")
    else:
        repo, _, revision = name.partition("@")
        location = hub.find(repo, revision or None)
    has_weights = any(is_weights(file.name) for file in location.files)
    if not is_adapter(location.names) and not ("config.json" in location.names and has_weights):
        raise InputError(f"{name} holds no model. {_why_no_model(location)}")
    return location


def _named_base(adapter: Location) -> str | None:
    try:
        settings = json.loads((adapter.folder() / ADAPTER_CONFIG).read_bytes())
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        return str(base + (f"@{revision}" if revision else "")) if base else None
    except (ValueError, AttributeError, TypeError) as error:
        raise ModelError(f"its {ADAPTER_CONFIG} is damaged. Copy or save it again") from error


def _is_verls(adapter: Location) -> bool:
    """Return whether verl's merger wrote this adapter. It names no base, and lies in a subfolder of its base model."""
    return (
        isinstance(adapter, FolderFiles)
        and adapter.path.name == _VERL_ADAPTER
        and (adapter.path.parent / "config.json").exists()
    )


def base_of(location: Location) -> str | None:
    """Return the name of an adapter's base model, or None if this is not an adapter."""
    if not is_adapter(location.names):
        return None
    if base := _named_base(location):
        return base
    if _is_verls(location):
        return str(location.folder().parent)
    raise ModelError(f"its {ADAPTER_CONFIG} does not name a base model. Set base_model_name_or_path in it")


def adapters_inside(location: Location) -> list[str]:
    """Return the subfolders that hold adapters, apart from a run's other checkpoints and TRL's reference copy."""
    return [name for name in _adapter_folders(location.names) if name != "ref"]


def _locate_base(name: str) -> Location:
    path = Path(name).expanduser()
    return _read(path, "base") if (path / "config.json").exists() and _has_full_weights(path) else locate(name)


def _has_full_weights(folder: Path) -> bool:
    return any(is_weights(path.name) and path.name not in ADAPTER_FILES for path in folder.glob("*model*"))


def _beside_weights(holder: Location, adapter: Location) -> CheckpointLayout:
    """Decide whether the full weights beside an adapter are its base model, or have the adapter merged in."""
    from selfcorrect.models.weights.tensors import changes_from_base

    name, is_inside = _named_base(adapter), adapter is not holder
    where = f"{adapter.folder().name}/" if is_inside else "its folder"
    full_weights = _read(holder.path, "base") if isinstance(holder, FolderFiles) else None
    try:
        base = _locate_base(name) if name else None
    except hub.RateLimited:
        raise
    except InputError:
        base = None
    if full_weights and (base == full_weights or (base is None and _is_verls(adapter))):
        return CheckpointLayout(
            full_weights, adapter, (f"The adapter in {where} is applied to the weights beside it.",), _ADAPTER_MISSED
        )
    changes = None
    if full_weights and base and not (isinstance(base, hub.HubFiles) and base.missing()):
        changes = changes_from_base(full_weights.folder(), base.folder(), adapter.folder())
    if base is None or changes == "others":
        cause = f"they are not those of its base, {name}" if base else "its base is not named or cannot be found"
        raise ModelError(
            f"it has whole weights beside the adapter in {where}, and {cause}. If the adapter is merged into them, "
            f"move it out. If it is not, set base_model_name_or_path in its {ADAPTER_CONFIG} to the weights' folder"
        )
    if is_inside and changes == "adapted":
        return CheckpointLayout(
            holder, None, (f"The adapter in {where} is taken to be merged in, and is not applied again.",)
        )
    note = f"The adapter in {where} is applied to its base, {name}. The whole weights beside it are not used."
    return CheckpointLayout(base, adapter, (note,), _ADAPTER_MISSED if is_inside else ())


def _not_used(adapters: list[str]) -> tuple[str, ...]:
    return (f"The adapters in {listed(adapters)} are not used. To measure one, give its folder.",) if adapters else ()


def lay_out(location: Location) -> CheckpointLayout:
    """Decide which weights and adapter to use, and raise if an adapter would silently go unused."""
    names, inside = location.names, adapters_inside(location)
    unused = _not_used(inside)
    if isinstance(location, FolderFiles) and (holder := trainers_folder(location.path)) != location.path:
        unused += _not_used([name for name in _adapter_folders(names_in(holder)) if name != location.path.name])
    if is_adapter(names):
        if any(fnmatch(name, "model*.safetensors") or fnmatch(name, "pytorch_model*.bin") for name in names):
            return _beside_weights(location, location)
        return CheckpointLayout(_locate_base(base_of(location) or ""), location, unused)
    if stray := [name for name in ADAPTER_FILES if name in names]:
        raise ModelError(f"its {stray[0]} would go unused, as it has no {ADAPTER_CONFIG}. Add that, or move it out")
    trained = [name for name in inside if not _REFERENCE.fullmatch(name)] or inside
    if isinstance(location, FolderFiles) and len(trained) == 1:
        layout = _beside_weights(location, locate(str(location.path / trained[0])))
        return replace(layout, notes=layout.notes + _not_used([name for name in inside if name not in trained]))
    if _VERL_ADAPTER in inside or (inside and isinstance(location, FolderFiles)):
        raise ModelError(f"the adapters in {listed(inside)} would go unused. Give one of them as a local folder")
    if ADAPTER_CONFIG in names:
        unused += (f"Its {ADAPTER_CONFIG} has no weights of its own, so the adapter is taken to be merged in.",)
    return CheckpointLayout(location, None, unused)


def notes_on_files(location: Location, *, as_adapter: bool) -> list[str]:
    """Return a note that names the weight files that are neither used nor known to be harmless, if there are any."""
    if as_adapter:  # Full weights beside an adapter get a note of their own.
        known = [*ADAPTER_FILES, "model*.safetensors", "pytorch_model*.bin"]
    else:
        known = [*ADAPTER_FILES, *(name for each in weight_sets(location.names, location.path_of) for name in each)]
    unused = [
        name
        for name in location.names
        if "/" not in name
        and name.endswith((".safetensors", ".bin", ".pt", ".pth"))
        and not any(fnmatch(name, pattern) for pattern in (*known, *_HARMLESS))
    ]
    if not unused:
        return []
    return [f"These files are no part of the model that its folder describes, and are not used: {listed(unused)}."]
