"""Finds which of a folder's files hold its weights. This module imports no heavy library."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from selfcorrect.common.errors import ModelError, describe

# These two are in the order in which transformers and peft look for them.
SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _listed_in(index: Path) -> list[str]:
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"its {index.name} is damaged ({describe(error)}). Copy or save it again") from error


def weight_sets(names: Collection[str], path_of: Callable[[str], Path]) -> list[list[str]]:
    """Return each complete set of weight files among `names`. The first is the one that transformers would load."""
    sets: list[list[str]] = []
    for single_file in SINGLE_FILES:
        if single_file in names:
            sets.append([single_file])
        if (index := f"{single_file}.index.json") not in names:
            continue
        try:
            listed = _listed_in(path_of(index))
            if absent := [name for name in listed if name not in names]:
                raise ModelError(f"its {index} lists {absent[0]}, which is not there. Copy or save the model again")
        except ModelError:
            if not sets:  # Beside a complete set, a broken index is only left over from an earlier save.
                raise
        else:
            if listed and listed not in sets:
                sets.append(listed)
    return sets


def weight_sets_in(folder: Path) -> list[list[Path]]:
    """Return a folder's `weight_sets`, and any complete set of numbered parts that an outdated index does not list."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    numbered = defaultdict(list)
    for name in names:
        if part := re.fullmatch(r"model-\d+-of-(\d+)\.safetensors", name):
            numbered[int(part[1])].append(name)
    if sets := weight_sets(names, folder.joinpath):
        sets += [parts for count, parts in numbered.items() if len(parts) == count and parts not in sets]
    return [[folder / name for name in each] for each in sets]
