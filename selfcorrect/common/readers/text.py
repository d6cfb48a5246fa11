"""Reads a user's file as bytes, text or JSON."""

import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, RootModel, ValidationError

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.common.requests import Message

MAX_FILE_BYTES = 100_000_000
MAX_LINES, MAX_LINE_LENGTH = 3_000_000, 2_000_000
M = TypeVar("M", bound=BaseModel)


class RepeatedKeyError(ValueError):
    """A JSON object has a key twice. Parsers would silently keep its last value."""


def too_large(what: object, most_bytes: int = MAX_FILE_BYTES) -> InputError:
    return InputError(f"{what} is larger than the limit of {most_bytes // 10**6} MB. Split it.")


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').")


def read_bytes(path: Path, most_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's content, unzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content: bytes = file.read(most_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or download it again.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if len(content) > most_bytes:
        raise too_large(path, most_bytes)
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def suffix_of(path: Path) -> str:
    """Return a path's suffix in lower case, ignoring any final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines_of(path: Path, content: bytes, longest: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """Yield a file's lines with their endings.

    They are decoded one by one, since the whole text can take four times the file's size.
    """
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines. Split it.")
    file = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")
    try:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(line) > longest:
                raise InputError(f"{path}, line {number} is longer than the limit of {longest:,} characters.")
            if "\0" in line:
                raise InputError(f"{path}, line {number} has a zero byte, so the file is damaged or not UTF-8 text.")
            yield line
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines_of(path, read_bytes(path)), 1) if line.strip())


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKeyError(f"the key {key[:40]!r} comes twice in one object. Remove one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_int=str)


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return " ".join([*map(str, first["loc"][:3]), first["msg"]])


def _validated(text: str, layout: type[M], where: object) -> M:
    try:
        record = layout.model_validate_json(text)
        _DECODER.decode(text)
    except ValidationError as error:
        raise InputError(f"{where}: {first_problem(error)}. Repair the file, or copy it again.") from error
    except RepeatedKeyError as error:
        raise InputError(f"{where}: {error}.") from error
    return record


def read_json(path: Path, layout: type[M]) -> M:
    return _validated(read_text(path), layout, path)


def read_json_lines(path: Path, layout: type[M]) -> Iterator[tuple[str, M]]:
    """Yield each record of a file of JSON lines, after a text that names its file and line."""
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        yield where, _validated(line, layout, where)


def notes_on_keys(path: Path, used: Collection[str]) -> list[str]:
    """Return a note that names the keys of a file of JSON lines that are not `used`, if there are any."""
    records = (record for _, record in read_json_lines(path, RootModel[dict[str, Any]]))
    keys = dict.fromkeys(key for record in records for key in record.root if key not in used)
    names = [repr(key[:40]) for key in keys]
    if not names:
        return []
    noun = "key" if len(names) == 1 else "keys"
    shown = ", ".join(names) if len(names) <= 30 else listed(names)
    return [f"In {path.name}, not used: the {noun} {shown}."]


class Turn(BaseModel):
    """One turn of a conversation, as JSON files spell it."""

    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(lambda role: str(role).strip().lower())]
    content: str

    def as_message(self) -> Message:
        return Message(self.role, self.content)
