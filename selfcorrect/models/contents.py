"""Chooses which files of a model's folder or repository are fingerprinted, and hashes a folder's files."""

import hashlib
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from selfcorrect.common.errors import ModelError, StorageError
from selfcorrect.common.files import cache_folder, digest, write_atomically
from selfcorrect.models.weights.files import ADAPTER_FILES, weight_sets

ADAPTER_CONFIG = "adapter_config.json"
# This file is not fingerprinted. Only its end tokens are used, and they enter the fingerprint if no other file has
# them.
GENERATION_CONFIG = "generation_config.json"
# In the order in which transformers and peft look for them.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_SETTINGS = ("config.json", ADAPTER_CONFIG, "*.index.json")
_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*")
_NOTABLE_IN_SUBFOLDERS = (
    f"*/{ADAPTER_CONFIG}",
    f"lora*/*/{ADAPTER_CONFIG}",
    "*/*.distcp",
    "*/*_model_states.pt",
    "*/*_rank_0.pt",
)
# A newer file's hash is not cached, since the file could change again without a new timestamp.
_MIN_AGE_SECONDS = 2

Key = tuple[object, ...]
# Which files of a folder to read: its model or adapter, the full weights beside an adapter, or only its tokenizer.
Part = Literal["model", "base", "tokenizer"]


@dataclass(frozen=True)
class File:
    name: str
    num_bytes: int
    # The hash that the hub would give: SHA-256 for weights, and git's blob id for the small files.
    hash: str


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def is_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_FILES)


def is_tokenizer(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOKENIZER)


def fingerprinted_names(names: Collection[str], path_of: Callable[[str], Path], *, as_base: bool = False) -> list[str]:
    """Return the names of the files to fingerprint. With `as_base`, an adapter beside full weights is left out."""
    names = sorted(name for name in names if "/" not in name and not (as_base and name == ADAPTER_CONFIG))
    patterns = ADAPTER_FILES if is_adapter(names) else _WEIGHTS
    weights = next(filter(None, ([name for name in names if fnmatch(name, each)] for each in patterns)), [])
    if not is_adapter(names):
        with suppress(ModelError):  # The error is reported later, when the weights are inspected.
            weights += [name for each in weight_sets(names, path_of)[:1] for name in each if name not in weights]
    return weights + [name for name in names if is_tokenizer(name) or any(fnmatch(name, p) for p in _SETTINGS)]


def _cache_file(kind: str, key: Key) -> Path:
    return cache_folder() / kind / digest(*key)


def recall(kind: str, key: Key) -> str | None:
    return path.read_text() if (path := _cache_file(kind, key)).exists() else None


def remember(kind: str, key: Key, text: str) -> None:
    with suppress(StorageError):  # If it cannot be cached, it is simply computed again.
        write_atomically(_cache_file(kind, key), text.encode())


def remembered(kind: str, key: Key, compute: Callable[[], str]) -> str:
    """Return the text that is cached on disk under this key, or compute and cache it."""
    if not (text := recall(kind, key)):
        remember(kind, key, text := compute())
    return text


def _remembered_sha256(path: Path) -> str:
    stat = path.stat()
    state = str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
    if len(known := recall("hashes", state) or "") == 64:
        return known
    is_old_enough = time.time() - stat.st_ctime > _MIN_AGE_SECONDS
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if is_old_enough:
        remember("hashes", state, sha256)
    return sha256


def local_file(path: Path) -> File:
    if is_weights(path.name):
        return File(path.name, path.stat().st_size, _remembered_sha256(path))
    content = path.read_bytes()
    return File(path.name, len(content), hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest())


def names_in(folder: Path) -> tuple[str, ...]:
    """Return the names of a folder's files, and of those in subfolders that show an adapter or a trainer's shards."""
    inside = (path for pattern in _NOTABLE_IN_SUBFOLDERS for path in folder.glob(pattern))
    return tuple(sorted(path.relative_to(folder).as_posix() for path in (*folder.iterdir(), *inside) if path.is_file()))


def _stamps(folder: Path, part: Part) -> tuple[tuple[str, int, int], ...]:
    names = [path.name for path in folder.iterdir() if path.is_file()]
    if part == "tokenizer":
        names = sorted(filter(is_tokenizer, names))
    else:
        names = fingerprinted_names(names, folder.joinpath, as_base=part == "base")
    stats = {name: (folder / name).stat() for name in names}
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())


@dataclass(frozen=True)
class Files:
    files: tuple[File, ...]  # The files that are fingerprinted.
    names: tuple[str, ...] = field(compare=False)  # The names of all the files.

    @property
    def hashed(self) -> dict[str, str]:
        return {file.name: file.hash for file in self.files}


@dataclass(frozen=True)
class FolderFiles(Files):
    path: Path
    stamps: tuple[tuple[str, int, int], ...]
    part: Part = field(compare=False)

    @classmethod
    def read(cls, path: Path, part: Part = "model") -> "FolderFiles":
        stamps = _stamps(path, part)
        names = () if part == "tokenizer" else names_in(path)
        return cls(tuple(local_file(path / name) for name, _, _ in stamps), names, path, stamps, part)

    def path_of(self, name: str) -> Path:
        return self.path / name

    def folder(self) -> Path:
        """Return the folder.

        Raise if this machine cannot see it, or if its files have changed since they were hashed.
        """
        if not self.path.is_dir():
            raise ModelError(
                f"a worker cannot see the folder {self.path}. Put it on storage that every node mounts "
                "at that path, or use a hub id"
            )
        if _stamps(self.path, self.part) != self.stamps:
            raise ModelError(
                f"the files in {self.path} changed after the sweep was planned, or differ between nodes "
                "in size or time. Run the command again"
            )
        return self.path
