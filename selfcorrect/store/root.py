"""The layout and locking of the results root, which is the folder given as --out. Several sweeps share it."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from selfcorrect.common.errors import InputError, StorageError
from selfcorrect.common.files import write_atomically

FORMAT_VERSION = 1
DEFAULT_OUT = Path("mlruns")
# The root's own folders begin with an underscore, so no sweep can take their names.
_NAME = re.compile(r"[^\W_][\w.+-]{0,99}")
_LONGEST_FILE_NAME = 255  # Bytes.
_TAKEN = re.compile(r"mlflow\.db.*|readme\.md|default", re.IGNORECASE)


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} is in format {version}, and this selfcorrect reads format {FORMAT_VERSION}. Upgrade selfcorrect."
        )


def sqlite_uri(path: Path) -> str:
    """Return a database's URI, with the % and ? escaped that SQLAlchemy would otherwise interpret."""
    return "sqlite:///" + str(path.resolve()).replace("%", "%25").replace("?", "%3F")


@dataclass(frozen=True)
class Root:
    """A results root, with a folder for each sweep and the answers, training runs and database that they share."""

    path: Path

    @property
    def answers(self) -> Path:
        return self.path / "_answers"

    @property
    def trained(self) -> Path:
        return self.path / "_trained"

    @property
    def artifacts(self) -> Path:
        return self.path / "_artifacts"

    @property
    def database(self) -> Path:
        return self.path / "mlflow.db"

    @property
    def database_uri(self) -> str:
        return sqlite_uri(self.database)

    @property
    def _marker(self) -> Path:
        return self.path / "_store.json"

    def sweep(self, name: str) -> Path:
        """Return the folder of the sweep with this name, or raise InputError if the name is not allowed."""
        if not _NAME.fullmatch(name) or _TAKEN.fullmatch(name) or len(name.encode()) > _LONGEST_FILE_NAME:
            raise InputError(
                f"{name[:120]!r} cannot name a sweep. Give --name up to 100 letters, digits and . _ + -, "
                "starting with a letter or digit, other than default, mlflow.db and README.md."
            )
        return self.path / name

    def identifier(self) -> str | None:
        """Return the id that tells this root's runs from others on an MLflow server, or None if it has no sweep yet."""
        if not self._marker.is_file():
            return None
        try:
            marker = json.loads(self._marker.read_bytes())
            check_version(marker["format_version"], self.path)
            return str(marker["id"])
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise InputError(f"{self._marker} is damaged. Restore it, or delete it to have a new one made.") from error

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Lock a sweep's folder against other commands. The operating system frees the lock if this one is killed."""
        folder = self.sweep(name)
        lock = filelock.FileLock(folder / ".lock", timeout=0)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".lock"):
                if self.identifier() is None:
                    for partial in self.path.glob(f".{'[0-9a-f]' * 32}.partial"):
                        partial.unlink()
                    marker = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
                    write_atomically(self._marker, json.dumps(marker).encode())
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"another driver is running the sweep {name} in {self.path}. Wait for it, or give another --name."
            ) from error
        except (OSError, StorageError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"cannot write to {folder} ({reason}). Choose another --out.") from error
        try:
            for partial in folder.rglob(".*.partial"):  # Left by a driver that was killed.
                partial.unlink()
            yield
        finally:
            lock.release()
