"""Lists the tensors in a checkpoint's files, without the prefixes that training wrappers add to their names."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.weights.files import ADAPTER_FILES, weight_sets_in

# What torch.compile, DDP, FSDP, activation checkpointing and TRL's value-head models add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|pretrained_model)\."
)
VALUE_HEAD = re.compile(r"(?<![^.])(?:v_head|value_head)\.")
_VALUES_COMPARED = 2**18


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's name, shape and dtype from its file's header, and a function that reads its values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def equals(self, other: "StoredTensor") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype) and torch.equal(self.read(), other.read())


Stored = dict[str, StoredTensor]


def unwrapped(tensors: Iterable[StoredTensor]) -> Stored:
    stored: Stored = {}
    for tensor in tensors:
        first = stored.setdefault(bare := _WRAPPERS.sub("", tensor.name), tensor)
        if first is not tensor and not first.equals(tensor):
            raise ModelError(f"its files hold two different values of {bare}. Save the model again in an empty folder")
    return stored


def _tensors_in(path: Path, *, mapped: bool) -> Iterator[StoredTensor]:
    try:
        if path.suffix == ".safetensors":
            file: Any = safe_open(path, "pt", backend="mmap" if mapped else "pread")
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                dtype = str_to_torch_dtype[part.get_dtype()]
                yield StoredTensor(name, tuple(part.get_shape()), dtype, partial(file.get_tensor, name))
        else:
            for name, value in load_state_dict(path).items():
                if not name.endswith("_extra_state"):  # Transformer Engine saves this, and it may not be a tensor.
                    yield StoredTensor(name, tuple(value.shape), value.dtype, value.detach)
    except MemoryError:
        raise
    except Exception as error:  # Damaged files surface as many types, from several libraries.
        raise ModelError(f"its {path.name} does not load ({describe(error, 200)}). Copy or save it again") from error


def _open(paths: Sequence[Path], *, mapped: bool) -> Stored:
    return unwrapped(each for path in paths for each in _tensors_in(path, mapped=mapped))


def agree(first: StoredTensor, second: StoredTensor) -> bool:
    """Return whether two tensors are equal on a sample of rows, apart from rounding.

    A copy is often saved in 16 bits.
    """
    if first.shape != second.shape:
        return False
    stride = 1 + math.prod(first.shape) // _VALUES_COMPARED
    one, other = (torch.atleast_1d(each.read())[::stride] for each in (first, second))
    return torch.equal(one.to(other.dtype), other) or torch.equal(one, other.to(one.dtype))


def open_weights(folder: Path, *, mapped: bool = True) -> Stored:
    """List a folder's tensors. Without `mapped` the files take no address space, which a planning machine may lack."""
    if not (sets := weight_sets_in(folder)):
        raise ModelError(f"{folder} has neither model.safetensors nor an index of its parts. Save the model again")
    used, *rivals = sets
    stored = _open(used, mapped=mapped or bool(rivals))
    for rival in rivals:
        other = _open(rival, mapped=True)
        if name := next((name for name in stored if name in other and not agree(stored[name], other[name])), None):
            raise ModelError(
                f"it holds two models: {used[0].name} and {rival[0].name} differ in {name}. "
                "Move the older one's files out of the folder"
            )
    return stored


def open_adapter(folder: Path) -> Stored:
    if not (paths := [folder / name for name in ADAPTER_FILES if (folder / name).exists()]):
        raise ModelError(f"{folder} has no {ADAPTER_FILES[0]}. Save the adapter again")
    stored, *rivals = (_open([path], mapped=True) for path in paths)
    if any(name in other and not agree(stored[name], other[name]) for other in rivals for name in stored):
        raise ModelError(f"it holds two adapters: {' and '.join(ADAPTER_FILES)} differ. Move the older one out")
    return stored


def changes_from_base(weights: Path, base: Path, adapter: Path) -> Literal["none", "adapted", "others"]:
    """Return which of the `weights` differ from the base's: none, only those that the adapter acts on, or others."""
    ours, theirs, adapted = open_weights(weights), open_weights(base), open_adapter(adapter)
    changed = [name for name in ours if name in theirs and not agree(ours[name], theirs[name])]
    if not ours.keys() & theirs.keys():
        return "others"
    if all(any(f".{name.rpartition('.')[0]}." in each for each in adapted) for name in changed):
        return "adapted" if changed else "none"
    return "others"
