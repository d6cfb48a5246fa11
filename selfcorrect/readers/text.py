"""A user's file as bytes, text or JSON."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from selfcorrect.errors import InputError

MAX_FILE_BYTES = 100_000_000
M = TypeVar("M", bound=BaseModel)


def read_bytes(path: Path) -> bytes:
    """A file's content, unzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content: bytes = file.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or download it again.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error


def kind_of(path: Path) -> str:
    """Its suffix, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that JSON allows inside strings.
    return ((number, line) for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1) if line.strip())


def _validated(text: str, layout: type[M], where: object) -> M:
    try:
        return layout.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        problem = " ".join([*map(str, first["loc"][:3]), first["msg"]])
        raise InputError(f"{where}: {problem}. Repair the file, or copy it again.") from error


def read_json(path: Path, layout: type[M]) -> M:
    return _validated(read_text(path), layout, path)


def read_json_lines(path: Path, layout: type[M]) -> Iterator[tuple[str, M]]:
    """Each record, after the words that name its place."""
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        yield where, _validated(line, layout, where)
