"""What each format's reader produces: a header and rows of text. It also finds the wanted columns in a header.

A cell is a string. Its subclass, if it has one, records what the file stored there.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted

MAX_COLUMNS = 1000
Records = Iterator[tuple[int, list[str]]]  # Rows of cells, each with its line or row number.


class Number(str):
    """A cell that was stored as a number, so that its decimal mark is a point."""

    __slots__ = ()


class Nested(str):
    """A cell that holds a list, an object or null, written as JSON."""

    __slots__ = ()


class Absent(str):
    """The cell of a key that one JSON object lacks."""

    __slots__ = ()


class Continued(str):
    """A cell that repeats the text of a merged cell which begins further left."""

    __slots__ = ()


class Unreadable(str):
    """A cell that cannot be trusted. Its text is the reason, which is raised only if the cell is used."""

    __slots__ = ()


@dataclass(frozen=True)
class RawTable:
    """A table's header and unchecked rows. `notes` and `unused` are complete only once `records` has been read."""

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


MAX_ROWS_ABOVE = 100


@dataclass
class WantedColumns:
    """The columns that a command asks for in a file."""

    path: Path
    required: Sequence[str]
    optional: Sequence[str]
    # Maps a normalised heading to the column that it stands for. A heading with the column's own name comes first.
    alias: Callable[[str], str] = str
    _closest: set[str] = field(default_factory=set)

    def _places(self, cells: Sequence[str]) -> dict[str, list[int]]:
        named: dict[str, list[int]] = {}
        aliased: dict[str, list[int]] = {}
        for at, cell in enumerate(cells[:MAX_COLUMNS]):
            if cell and not isinstance(cell, Continued):
                named.setdefault(heading := normal_heading(cell), []).append(at)
                aliased.setdefault(normal_heading(self.alias(heading)), []).append(at)
        places = aliased | named
        columns = (*self.required, *self.optional)
        return {column: places[normal_heading(column)] for column in columns if normal_heading(column) in places}

    def is_header(self, cells: Sequence[str]) -> bool:
        found = self._places(cells).keys() & set(self.required)
        self._closest = max(self._closest, found, key=len)
        return found == set(self.required)

    def find_header(self, records: Records) -> tuple[int, list[str], list[str]] | None:
        """Return the number and cells of the first row with every required column, and notes on any rows above it."""
        above = 0
        for number, cells in islice(records, MAX_ROWS_ABOVE):
            if self.is_header(cells):
                notes = [f"not used: {counted(above, 'row')} above the header."] if above else []
                return number, cells, notes
            above += not is_blank(cells)
        return None

    def no_header(self, place: str = "a header row with") -> "NoHeaderError":
        lacking = ", ".join(column for column in self.required if column not in self._closest)
        needed = ", ".join(self.required)
        return NoHeaderError(f"{self.path} has no column {lacking}. It needs {place}: {needed}.")

    def columns_in(self, header: Sequence[str]) -> dict[str, int]:
        if not is_blank(list(header[MAX_COLUMNS:])):
            raise too_wide(self.path)
        if not self.is_header(header):
            raise self.no_header()
        for column, (first, *others) in (places := self._places(header)).items():
            if others:
                one, other = header[first].strip(), header[others[0]].strip()
                alike = normal_heading(one) == normal_heading(other)
                two = f"named {column}" if alike else f"that could be {column}, {one[:40]!r} and {other[:40]!r}"
                raise InputError(f"{self.path} has two columns {two}. Remove or rename one.")
        return {column: found[0] for column, found in places.items()}

    def fewest_cells(self, header: Sequence[str]) -> int:
        """Return how many cells a row must have. It may stop after its last required column."""
        columns = self.columns_in(header)
        return max(columns[column] for column in self.required) + 1


class NoHeaderError(InputError):
    """The table lacks a column that is needed."""


def too_wide(where: object) -> InputError:
    return InputError(f"{where} has more than the limit of {MAX_COLUMNS:,} columns. Remove those that are not needed.")


def too_long(where: object, most_rows: int) -> InputError:
    return InputError(f"{where} has more than the limit of {most_rows:,} rows. Split it.")
