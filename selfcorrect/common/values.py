"""Converts what Python callers pass, such as NumPy values and iterators, to plain values. It is cheap to import."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.limits import MAX_ITEMS


def plain(value: Any) -> Any:
    """Return NumPy's scalars as Python's, and any collection or iterator as a list or tuple that can be read twice."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, str | bytes | range | tuple | Mapping) or not isinstance(value, Iterable):
        return value
    members = list(islice(value, MAX_ITEMS + 1))
    if len(members) > MAX_ITEMS:
        raise InputError(f"a {type(value).__name__} gives more than the limit of {MAX_ITEMS:,} items. Split it.")
    # A set's order changes from one process to the next.
    return plain(sorted(members, key=str) if isinstance(value, set | frozenset) else members)


def plain_name(value: Any) -> Any:
    """Return what `plain` does, or a path as text."""
    return os.fspath(value) if isinstance(value, os.PathLike) else plain(value)


def plain_names(value: Any) -> Any:
    """Return a list or tuple of `plain_name`s. A single value gives one, and None gives none."""
    value = () if value is None else plain(value)
    members = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return (tuple if isinstance(members, tuple) else list)(map(plain_name, members))


def convert_fields(owner: object, convert: Callable[[Any], Any], *names: str) -> None:
    """Replace these fields of a frozen dataclass, while it is being made."""
    for name in names:
        object.__setattr__(owner, name, convert(getattr(owner, name)))
