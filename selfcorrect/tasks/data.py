"""Where a task's files come from: their owners, a folder, or the package's starter items."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import polars as pl

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import cache_folder
from selfcorrect.common.readers.text import read_bytes

STARTER_NOTICE = "Starter items: model-written, and not the benchmark. Do not report these numbers."
_DOWNLOAD_ATTEMPTS = 3

DataLabel = Literal["benchmark", "starter", "own", "generated"]


@dataclass(frozen=True)
class DataFile:
    """A file of a benchmark, which is downloaded from its owner and checked by its hash."""

    name: str  # Its path inside a --data folder.
    url: str
    sha256: str  # Empty where it is not known. Then the commit in the address is all that pins it.
    num_bytes: int

    @classmethod
    def user_file(cls, path: Path) -> "DataFile":
        return cls(str(path.resolve()), "", "", 0)

    @property
    def is_user_file(self) -> bool:
        return not self.url


@dataclass(frozen=True)
class DataSource:
    """With no folder, files are downloaded on first use, checked by hash and cached."""

    folder: Path | None = None
    starter_folder: Path | None = None  # Its files are labelled as starter items.
    _hashes: dict[DataFile, str] = field(default_factory=dict, compare=False)
    _tables: dict[object, pl.DataFrame] = field(default_factory=dict, compare=False)

    def cached(self, name: object, read: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Each round of --precision samples the same items again."""
        if name not in self._tables:
            self._tables[name] = read()
        return self._tables[name]

    @property
    def _is_starter(self) -> bool:
        return bool(self.folder and self.starter_folder and self.folder.resolve() == self.starter_folder.resolve())

    def offers(self, file: DataFile) -> bool:
        """The starter items stand in for only some of a study's datasets. Any other source must have all."""
        return not self._is_starter or Path(self.folder or "", file.name).exists()

    def path(self, file: DataFile) -> Path:
        if file.is_user_file:
            return Path(file.name)
        if self.folder is None:
            return _download(file)
        for path in (self.folder / file.name, self.folder / f"{file.name}.gz"):
            if path.is_file():
                return path
        if self._is_starter:
            raise InputError(f"the starter items have no {file.name}. Use a preset with the benchmarks, or --data.")
        raise InputError(
            f"{self.folder} has no {file.name} or {file.name}.gz. Get it from {file.url}, "
            "or narrow the grid with --task or the task's own options."
        )

    def bytes_to_download(self, files: Sequence[DataFile]) -> int:
        return 0 if self.folder else sum(file.num_bytes for file in set(files) if not _cached(file).exists())

    def hashes(self, files: Sequence[DataFile]) -> dict[str, str]:
        for file in set(files) - self._hashes.keys():
            self._hashes[file] = hashlib.sha256(read_bytes(self.path(file))).hexdigest()
        return {file.name: self._hashes[file] for file in files}

    def label(self, files: Sequence[DataFile]) -> DataLabel:
        """Only the published bytes count as the benchmark."""
        if self._is_starter and not all(file.is_user_file for file in files):
            return "starter"
        return "own" if any(file.is_user_file for file in files) or self.not_as_published(files) else "benchmark"

    def not_as_published(self, files: Sequence[DataFile]) -> list[DataFile]:
        """One without a known hash counts as published only if it came from its address."""
        hashes = self.hashes(files)
        return [
            file
            for file in files
            if not file.is_user_file and hashes[file.name] != file.sha256 and (file.sha256 or self.folder)
        ]


def _cached(file: DataFile) -> Path:
    return cache_folder() / "data" / file.name


def _download(file: DataFile) -> Path:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    folder = _cached(file).parent
    name = _cached(file).name
    cache = pooch.create(
        folder,
        "",
        registry={name: file.sha256 or None},
        urls={name: file.url},
        retry_if_failed=_DOWNLOAD_ATTEMPTS - 1,
    )
    try:
        return Path(cache.fetch(name))
    except ValueError as error:
        problem = "it does not have the published hash"
        raise _download_error(file, problem) from error
    except OSError as error:
        raise _download_error(file, describe(error, 160)) from error


def _download_error(file: DataFile, problem: str) -> InputError:
    return InputError(
        f"cannot download {file.url} to {_cached(file).parent} ({problem}). "
        "Try again, or pass --data DIR with a copy of the benchmarks."
    )
