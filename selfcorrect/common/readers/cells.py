"""What every format's reader hands to the table: rows of text, some of which remembers what it was."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_COLUMNS = 1000
Records = Iterator[tuple[int, list[str]]]  # Each with the number of its line or row.


class Number(str):
    """Stored as a number, so its decimal mark is a point."""

    __slots__ = ()


class Nested(str):
    """A list, an object or null, as JSON."""

    __slots__ = ()


class Absent(str):
    """A key that one JSON object lacks."""

    __slots__ = ()


class Continued(str):
    """The text of a merged cell that begins further left."""

    __slots__ = ()


class Unreadable(str):
    """The reason why a cell cannot be trusted. It stops the reading only if the cell is used."""

    __slots__ = ()


@dataclass(frozen=True)
class Grid:
    """A table from its header on. Its notes and its unused columns are complete once its records have been read."""

    header: list[str]
    records: Records
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    is_typed: bool = False  # Whether its writer chose between the number 1 and the text "1".
    unused: list[str] = field(default_factory=list)


def normal_heading(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
