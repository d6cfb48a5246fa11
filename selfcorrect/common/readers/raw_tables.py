"""Finds the header of a table, and the columns that a command wants in it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted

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
class RawTable:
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


MAX_ROWS_ABOVE = 100


@dataclass
class WantedColumns:
    path: Path
    required: Sequence[str]
    optional: Sequence[str]
    # From a normal heading to the column that it stands for, where no heading has that column's own name.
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
        """The number and cells of the first row that has every required column, and a note on any above it."""
        above = 0
        for number, cells in islice(records, MAX_ROWS_ABOVE):
            if self.is_header(cells):
                return number, cells, [f"not used: {counted(above, 'row')} above the header."] * bool(above)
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
        """A row may stop after its last required column."""
        columns = self.columns_in(header)
        return max(columns[column] for column in self.required) + 1


class NoHeaderError(InputError):
    """The table lacks a column that is needed."""


def too_wide(where: object) -> InputError:
    return InputError(f"{where} has more than the limit of {MAX_COLUMNS:,} columns. Remove those that are not needed.")


def too_long(where: object, most_rows: int) -> InputError:
    return InputError(f"{where} has more than the limit of {most_rows:,} rows. Split it.")
