"""Records a sweep's downloads and the weights in use. All nodes that share a hub cache share this record."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
from huggingface_hub import constants

from selfcorrect.common.files import cache_folder, digest, write_atomically

# Another node may be removing weights, which takes minutes on a slow file system.
_LOCK_SECONDS = 1800

Revision = tuple[str, str]  # Repository and commit.
Entries = dict[Revision, dict[str, int]]  # The bytes of each file, with the oldest download first.


def bytes_in(entries: Entries) -> int:
    return sum(sum(files.values()) for files in entries.values())


def _folder() -> Path:
    """Return the record's folder. It is in the hub's cache, so nodes share it exactly when they share the weights."""
    # The hub's own tools report any other folder there as damage.
    folder = Path(constants.HF_HUB_CACHE) / ".locks" / f"selfcorrect-{os.getuid()}"
    with suppress(OSError):  # A cache that is read-only still serves the weights that it has.
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else cache_folder() / "downloads"


class Ledger:
    """One process's access to the record. Every method but `read` must be called inside `locked`.

    An in-use mark is a file that its process keeps locked, so it lapses when that process or its node dies.
    Each sweep has its own entries, but heeds the marks of all.
    """

    def __init__(self, sweep: str) -> None:
        self._folder = _folder()
        self._path = self._folder / f"{sweep}.json"
        self._marks: dict[Revision, filelock.BaseFileLock] = {}

    @contextmanager
    def locked(self) -> Iterator[Entries]:
        """Lock out other threads, processes and nodes, and yield the current entries."""
        with filelock.FileLock(self._folder / "ledger.lock", timeout=_LOCK_SECONDS):
            yield self.read()

    def read(self) -> Entries:
        try:
            return {(repo, commit): files for repo, commit, files in json.loads(self._path.read_bytes())}
        except FileNotFoundError:
            return {}

    def write(self, entries: Entries) -> None:
        if entries:
            write_atomically(self._path, json.dumps([[*key, files] for key, files in entries.items()]).encode())
        else:
            self._path.unlink(missing_ok=True)

    def mark(self, revision: Revision) -> None:
        if revision not in self._marks:
            path = self._folder / f"{digest(revision)}.{uuid.uuid4().hex}.in-use"
            mark = filelock.FileLock(path, thread_local=False)
            mark.acquire()
            self._marks[revision] = mark

    def unmark(self, revisions: Iterable[Revision]) -> None:
        for revision in revisions:
            if mark := self._marks.pop(revision, None):
                mark.release()
                Path(mark.lock_file).unlink(missing_ok=True)

    def unmark_all(self) -> None:
        self.unmark(list(self._marks))

    def is_in_use(self, revision: Revision) -> bool:
        """Return whether any living process has marked this revision. The marks of dead processes are removed."""
        for path in self._folder.glob(f"{digest(revision)}.*.in-use"):
            try:
                with filelock.FileLock(path, timeout=0):
                    pass
            except filelock.Timeout:
                return True
            path.unlink(missing_ok=True)
        return False
