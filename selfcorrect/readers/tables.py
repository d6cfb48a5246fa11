"""The one reader of users' tables, as text, xlsx or JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path

from selfcorrect.errors import InputError
from selfcorrect.readers.numbers import decimal_mark_of, parse_number
from selfcorrect.readers.text import MAX_FILE_BYTES, kind_of, numbered_lines, read_bytes, read_text
from selfcorrect.readers.workbooks import UNREADABLE, read_sheets

_MAX_ROWS_ABOVE_HEADER = 30
_SEPARATORS = ",;\t|"
Records = Iterable[tuple[int, list[str]]]  # Each with the number of its line or row.


def normal_heading(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, int]
    records: list[tuple[int, list[str]]]
    unit: str = "line"

    def __iter__(self) -> Iterator["Row"]:
        return (Row(self, line, cells) for line, cells in self.records)

    @cached_property
    def decimal_mark(self) -> str | None:
        return decimal_mark_of(cells[index] for _, cells in self.records for index in self.columns.values())


@dataclass(frozen=True, slots=True)
class Row:
    table: Table
    line: int
    cells: list[str]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.table.path}, {self.table.unit} {self.line}: {problem}.")

    def text(self, column: str) -> str:
        """Empty for an optional column that the table lacks."""
        text = self.cells[self.table.columns[column]].strip() if column in self.table.columns else ""
        if text.startswith(UNREADABLE):
            raise self.error(f"{column} {text.removeprefix(UNREADABLE)}")
        return text

    def number(self, column: str) -> float:
        text = self.text(column)
        try:
            return int(text) if text.isdecimal() else parse_number(text, self.table.decimal_mark)
        except ValueError as error:
            raise self.error(f"{column} {text[:40]!r} {error}") from error

    def whole_number(self, column: str) -> int:
        if (number := self.number(column)) != int(number):
            raise self.error(f"{column} {self.text(column)!r} is not a whole number")
        return int(number)


def _from_header_on(
    path: Path, readings: Iterable[Records], columns: Sequence[str]
) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """Of the ways to read a file, those with a row near the top that names every column, from that row on."""
    wanted, closest, found = set(map(normal_heading, columns)), set[str](), False
    for records in map(iter, readings):
        for number, cells in islice(records, _MAX_ROWS_ABOVE_HEADER):
            named = wanted & set(map(normal_heading, cells))
            closest = max(closest, named, key=len)
            if named == wanted:
                found = True
                yield chain([(number, cells)], records)
                break
    if not found:
        lacking = ", ".join(column for column in columns if normal_heading(column) not in closest)
        raise InputError(f"{path} has no column {lacking}. It needs a header row with: {', '.join(columns)}.")


def _text_records(path: Path, columns: Sequence[str]) -> Records:
    text = read_text(path)
    tried: list[str] = []

    def heads() -> Iterator[Records]:
        for separator in _SEPARATORS:
            tried.append(separator)
            rows = csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=separator, skipinitialspace=True)
            yield enumerate(rows)

    header_row, _ = next(next(_from_header_on(path, heads(), columns)))
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=tried[-1], skipinitialspace=True)
    try:
        for cells in islice(rows, header_row, None):
            yield rows.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}. Is a quotation mark left open?") from error


def _sheet_records(path: Path, columns: Sequence[str]) -> Records:
    first, *others = _from_header_on(path, read_sheets(path, read_bytes(path), MAX_FILE_BYTES), columns)
    if others:
        raise InputError(
            f"{path} has {len(others) + 1} sheets with these columns. Put all rows on one, or save one alone."
        )
    number, header = next(first)
    yield number, header
    yield from ((number, cells + [""] * (len(header) - len(cells))) for number, cells in first)


def _json_records(path: Path, columns: Sequence[str], most_rows: int | None) -> Records:
    """Numbers keep their spelling. A list of options or choices stands for the columns A, B and so on."""
    objects = []
    for number, line in islice(numbered_lines(path), most_rows and most_rows + 1):
        try:
            fields = {
                normal_heading(key): value for key, value in json.loads(line, parse_int=str, parse_float=str).items()
            }
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: it is not one JSON object. Write one on each line.") from error
        if isinstance(listed := fields.get("options", fields.get("choices")), list):
            fields |= dict(zip(map(chr, count(ord("a"))), listed, strict=False))
        objects.append((number, fields))
    header = list(dict.fromkeys(key for _, fields in objects for key in fields))
    yield from next(_from_header_on(path, [[(0, header)]], columns))
    for number, fields in objects:
        values = (fields.get(key) for key in header)
        yield (
            number,
            [value if isinstance(value, str) else "" if value is None else json.dumps(value) for value in values],
        )


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = (), most_rows: int | None = None) -> Table:
    """Read text, xlsx or JSON lines, whatever the separator, the headings' case, and any title or empty rows."""
    kind = kind_of(path)
    if kind in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    unit = "row" if kind == ".xlsx" else "line"
    if kind in (".jsonl", ".json"):
        rows = iter(_json_records(path, columns, most_rows))
    else:
        rows = iter((_sheet_records if kind == ".xlsx" else _text_records)(path, columns))
    header = list(map(normal_heading, next(rows)[1]))
    present = [column for column in (*columns, *optional) if normal_heading(column) in header]
    if twice := [column for column in present if header.count(normal_heading(column)) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
    indices = {column: header.index(normal_heading(column)) for column in present}
    records, needed = [], max(indices[column] for column in columns) + 1
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if "".join(cells[len(header) :]).strip() or len(cells) < needed:
            raise InputError(
                f"{path}, {unit} {number}: {len(cells)} cells under {len(header)} headings. "
                "Is the file cut short, or is there a separator in a cell without quotation marks?"
            )
        records.append((number, cells + [""] * (len(header) - len(cells))))
        if most_rows and len(records) > most_rows:
            raise InputError(f"{path} has more than the limit of {most_rows:,} rows. Split it.")
    if not records:
        raise InputError(f"{path} has a header but no rows.")
    return Table(path, indices, records, unit)
