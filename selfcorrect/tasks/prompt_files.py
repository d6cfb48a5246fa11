"""Reads and checks the TOML files that hold all wording."""

import string
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.text import read_text


class Section(BaseModel):
    """A misspelt key would leave the default in place, unnoticed."""

    model_config = ConfigDict(extra="forbid")


S = TypeVar("S", bound=Section)


def read_toml(layout: type[S], path: Path) -> S:
    try:
        return layout.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path}: {where}{': ' * bool(where)}{first['msg'].removeprefix('Value error, ')}.") from error


def read_prompts(layout: type[S], path: Path, folder: Path | None) -> tuple[S, Path]:
    """From the file of that name in `folder` if there is one, and else from `path`."""
    if folder is not None and (folder / path.name).exists():
        path = folder / path.name
    return read_toml(layout, path), path


def literally(text: str) -> str:
    """A template that gives this very text."""
    return text.replace("{", "{{").replace("}", "}}")


def fields_of(template: str, known: Collection[str], origin: object, needed: Collection[str] = ()) -> set[str]:
    """The `{fields}` of a template. Only plain names are allowed, since format() can reach into objects."""
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise InputError(f"{origin}: {error}. Write a literal brace twice.") from error
    for _, name, layout, conversion in parts:
        if name not in known or layout or conversion:
            names = ", ".join(f"{{{each}}}" for each in known) or "none"
            raise InputError(f"{origin}: cannot fill {{{name}}}. Use, as they stand: {names}.")
    fields = {str(part[1]) for part in parts}
    if lacking := sorted(set(needed) - fields):
        raise InputError(f"{origin}: {template[:60]!r} needs {{{lacking[0]}}} in it.")
    return fields
