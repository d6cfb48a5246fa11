"""Small helpers for paths and durable writes."""

import functools
import hashlib
import json
import os
import re
import uuid
from pathlib import Path

from selfcorrect.common.errors import StorageError

_PACKAGE = Path(__file__).resolve().parents[1]


def cache_folder() -> Path:
    """Return the folder for downloaded benchmarks and remembered file hashes."""
    import platformdirs  # `import selfcorrect` reaches this module, and the engine's check runs without platformdirs.

    return Path(os.environ.get("SELFCORRECT_CACHE") or platformdirs.user_cache_dir("selfcorrect"))


def studies_folder() -> Path:
    """Return the folder of the built-in sweep files. It is inside the package in a wheel, and beside it in a clone."""
    return _PACKAGE / "sweeps" if (_PACKAGE / "sweeps").exists() else _PACKAGE.parent / "sweeps"


def digest(*parts: object) -> str:
    """Return a short, stable hash of values that JSON can write."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def checksum_of(path: Path) -> str | None:
    """Return the checksum of a file's content, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except OSError:
        return None


def slug(text: str) -> str:
    """Return a file name for any text. Different texts get different names, even where letter case is ignored."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[-60:].strip("-") + "_" + digest(text)[:8]


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that readers see either the old content or all of the new, even if the machine dies."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write in {path.parent}: {error.strerror}") from error


@functools.cache
def _source() -> str:
    files = sorted(path for pattern in ("*.py", "*.jinja", "*.js", "*.css") for path in _PACKAGE.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def source_digest(*parts: object) -> str:
    """Return a hash of `parts` and of this package's source, to key what the code derives from them.

    A version number would miss a fix taken from git.
    """
    return digest(_source(), *parts)
