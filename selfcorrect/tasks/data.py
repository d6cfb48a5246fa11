"""A task's data files, and where they are read from: a download, a --data folder or the package's starter items."""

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
    """A file of a benchmark, which is downloaded from its publisher and checked against its hash."""

    name: str  # Its path inside a --data folder.
    url: str
    sha256: str  # This is empty if the hash is not known. Then only the commit in the URL pins the file.
    num_bytes: int

    @classmethod
    def user_file(cls, path: Path) -> "DataFile":
        """Describe a file that the user named. It has no URL, and is read where it is."""
        return cls(str(path.resolve()), "", "", 0)

    @property
    def is_user_file(self) -> bool:
        return not self.url


@dataclass(frozen=True)
class DataSource:
    """The place that data files are read from. Without a folder, they are downloaded on first use and cached."""

    folder: Path | None = None
    starter_folder: Path | None = None  # If `folder` is this folder, the results are labelled as starter items.
    _hashes: dict[DataFile, str] = field(default_factory=dict, compare=False)
    _tables: dict[object, pl.DataFrame] = field(default_factory=dict, compare=False)

    def cached(self, name: object, read: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Return the table that `read` gives, calling it only once for each name.

        A sweep asks for the same items many times, for instance in each round of --precision.
        """
        if name not in self._tables:
            self._tables[name] = read()
        return self._tables[name]

    @property
    def _is_starter(self) -> bool:
        return bool(self.folder and self.starter_folder and self.folder.resolve() == self.starter_folder.resolve())

    def offers(self, file: DataFile) -> bool:
        """Tell whether the file can be expected here. Only the starter items may lack some of a study's files."""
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
        return 0 if self.folder else sum(file.num_bytes for file in set(files) if not _download_path(file).exists())

    def hashes(self, files: Sequence[DataFile]) -> dict[str, str]:
        for file in set(files) - self._hashes.keys():
            self._hashes[file] = hashlib.sha256(read_bytes(self.path(file))).hexdigest()
        return {file.name: self._hashes[file] for file in files}

    def label(self, files: Sequence[DataFile]) -> DataLabel:
        """Return the label of the data's origin. It is "benchmark" only if every file is exactly as published."""
        if self._is_starter and not all(file.is_user_file for file in files):
            return "starter"
        return "own" if any(file.is_user_file for file in files) or self.not_as_published(files) else "benchmark"

    def not_as_published(self, files: Sequence[DataFile]) -> list[DataFile]:
        """Return the benchmark files that differ from the published ones.

        A file whose hash is not known counts as published only if it was downloaded from its URL.
        """
        hashes = self.hashes(files)
        return [
            file
            for file in files
            if not file.is_user_file and hashes[file.name] != file.sha256 and (file.sha256 or self.folder)
        ]


def _download_path(file: DataFile) -> Path:
    return cache_folder() / "data" / file.name


def _download(file: DataFile) -> Path:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    folder = _download_path(file).parent
    name = _download_path(file).name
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
        f"cannot download {file.url} to {_download_path(file).parent} ({problem}). "
        "Try again, or pass --data DIR with a copy of the benchmarks."
    )
