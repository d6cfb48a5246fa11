"""Changes several files of one folder together, so that a kill or a full disk leaves the old ones or the new ones.

New files are staged in a hidden folder, and one rename of that folder commits them. They are then moved into place, by
steps that the next command can repeat. This needs no links and no exchange of folders, which network file systems lack.
"""

import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import filelock

from selfcorrect.common.errors import InputError, StorageError
from selfcorrect.common.files import digest

_WORK = ".selfcorrect-writing"
_NEW, _REMOVED = "new", "removed"  # `removed` holds an empty marker for each file to delete.
_WAIT_SECONDS = 60


def _names_in(folder: Path) -> list[Path]:
    """Return the relative paths of all files, the deepest first, so that rows arrive before the tables about them."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(names, key=lambda name: (-len(name.parts), name))


def _sync_folder(path: Path | str) -> None:
    with suppress(OSError):  # Some file systems cannot do this.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Transaction:
    """A set of writes and removals that `commit` applies together. `close` drops whatever is not committed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work = folder, folder / _WORK
        self._staged, self._committed = self._work / f"staged-{digest(socket.gethostname())}", self._work / "committed"
        self._lock = filelock.FileLock(self._work / "lock", timeout=0, thread_local=False)
        self._failure: StorageError | None = None
        self.written: set[str] = set()
        self._removed: set[str] = set()

    def __enter__(self) -> Self:
        try:
            self._begin()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _storing(self) -> Iterator[None]:
        """Turn an OSError into a StorageError, and refuse all later writes, since the change is then incomplete."""
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError as error:
            self._failure = StorageError(f"cannot write in {self._folder}: {error.strerror or error}")
            raise self._failure from error

    def _try_lock(self) -> bool:
        with suppress(filelock.Timeout, FileNotFoundError, FileExistsError):  # Its last holder removes the folder.
            self._work.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        return self._lock.is_locked

    def _wait_for(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                raise InputError(f"another command is writing in {self._folder}. Wait for it to end.")
            time.sleep(0.05)

    def _begin(self) -> None:
        with self._storing():
            if not self._lock.is_locked:
                self._wait_for(self._try_lock)
                self._tidy()
                self._staged.mkdir()

    def path_of(self, name: str) -> Path:
        """Return the path at which to read a file, so that this transaction sees its own changes."""
        return self._staged / _NEW / name if name in self.written or name in self._removed else self._folder / name

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        self._begin()
        with self._storing():
            self._removed.discard(name)
            self.written.add(name)
            self.path_of(name).parent.mkdir(parents=True, exist_ok=True)
            with self.path_of(name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())

    def write(self, name: str, content: bytes) -> None:
        with self.open(name) as file:
            file.write(content)

    def copy(self, name: str, source: Path, *, may_link: bool) -> None:
        self._begin()
        if may_link:
            with suppress(OSError):  # Some file systems have no links.
                (staged := self._staged / _NEW / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source, staged)
                self.written.add(name)
                return
        with self.open(name) as file, source.open("rb") as original:
            shutil.copyfileobj(original, file)

    def remove(self, name: str) -> None:
        self._begin()
        with self._storing():
            self.written.discard(name)
            self._removed.add(name)
            self.path_of(name).unlink(missing_ok=True)

    def scratch(self) -> Path:
        """Return a folder for temporary files, which is deleted with the transaction, even after a kill."""
        self._begin()
        with self._storing():
            (path := self._staged / "scratch").mkdir(exist_ok=True)
        return path

    def commit(self) -> None:
        try:
            with self._storing():
                if not (self.written or self._removed):
                    return
                for name in self.written:
                    self.path_of(name).stat()  # Fails if the staged files were deleted meanwhile.
                for marker in (self._staged / _REMOVED / name for name in self._removed):
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
                for folder, _, _ in os.walk(self._staged):
                    _sync_folder(folder)
                self._staged.rename(self._committed)
                _sync_folder(self._work)
                self._apply()
        finally:
            self.close()

    def _apply(self) -> None:
        """Move the committed files into place. The old ones go first, so that no reader finds old and new together."""
        new, removed = self._committed / _NEW, self._committed / _REMOVED
        names = _names_in(new)
        for name in reversed(names[1:]):  # The first is replaced in one step, so a single file is never absent.
            (self._folder / name).unlink(missing_ok=True)
        for name in _names_in(removed):
            (self._folder / name).unlink(missing_ok=True)
            for parent in name.parents[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()
            (removed / name).unlink()
        for name in names:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new / name, self._folder / name)  # A folder inside may be a link to another disk.
        for parent in {name.parent for name in names}:
            _sync_folder(self._folder / parent)
        shutil.rmtree(self._committed)

    def _tidy(self) -> None:
        """Complete a commit that was interrupted, and delete whatever is staged."""
        if self._committed.exists():
            self._apply()
        for staged in self._work.glob("staged-*"):
            shutil.rmtree(staged)

    def close(self) -> None:
        """Drop what was not committed, and release the lock."""
        self.written, self._removed = set(), set()
        if self._lock.is_locked:
            try:
                with suppress(OSError):  # The next command tries again.
                    self._tidy()
                    Path(self._lock.lock_file).unlink()
            finally:
                self._lock.release()
        with suppress(OSError):
            self._work.rmdir()

    def recover(self) -> None:
        """Wait for a commit that is under way, complete one that was interrupted, and drop what a kill left staged."""
        if self._lock.is_locked or not self._work.exists():
            return
        try:
            self._wait_for(lambda: not self._committed.exists() or self._try_lock())
            if self._lock.is_locked:
                self._tidy()
            # Some file systems lock only within one machine, so another machine's writer may be alive.
            elif all(each == self._staged for each in self._work.glob("staged-*")):
                with suppress(OSError):  # A read-only copy can still be read.
                    self._try_lock()
        except OSError as error:
            raise StorageError(f"cannot complete an interrupted write in {self._folder}: {error.strerror}") from error
        finally:
            if self._lock.is_locked:
                self.close()
