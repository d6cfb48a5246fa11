"""Reads a table in any format as checked rows: delimited text, Markdown, xlsx, JSON or Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

from pydantic import ValidationError

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, printable
from selfcorrect.common.readers.json_parquet import read_json_table, read_parquet
from selfcorrect.common.readers.numbers import decimal_mark_of, parse_number
from selfcorrect.common.readers.raw_tables import (
    Absent,
    Continued,
    Nested,
    Number,
    RawTable,
    Unreadable,
    WantedColumns,
    too_long,
)
from selfcorrect.common.readers.text import MAX_FILE_BYTES, M, first_problem, read_bytes, suffix_of, too_large
from selfcorrect.common.readers.text_tables import read_delimited, read_markdown, read_without_header

MAX_ROWS = 500_000
_JSON, _WORKBOOKS, _NOT_READ = (".jsonl", ".ndjson", ".json"), (".xlsx", ".xlsm"), (".xls", ".ods", ".numbers")
SUFFIXES = (".csv", ".tsv", ".txt", ".md", ".markdown", ".parquet", ".gz", *_JSON, *_WORKBOOKS, *_NOT_READ)
_SUMMARY = re.compile(
    r"\W*(?:(?:grand|sub|macro|micro|weighted|overall)\W?)?(?:totals?|sum|mean|median|average|avg|overall)"
    r"(?: ?\(.*\))?\W*|.{1,40} (?-i:Total)",
    re.IGNORECASE,
)
_FENCE = re.compile(rb"(?:\xef\xbb\xbf)?\s*```")
Record = tuple[int, list[str], str]  # The fields of a `Row`, without its table.


def is_summary(text: str) -> bool:
    """Return whether a text is a word such as Total or Mean."""
    return len(text) < 50 and bool(_SUMMARY.fullmatch(text.strip()))


def _places(unit: str, lines: Sequence[int]) -> str:
    return f"{unit if len(lines) == 1 else unit + 's'} {listed(list(map(str, lines)))}"


@dataclass(frozen=True)
class UserTable:
    """The wanted columns of a user's table. Iterating over it gives its rows."""

    path: Path
    columns: dict[str, int]  # The wanted columns that it has, in the file's order, and their places in a record.
    headings: dict[str, str]  # Each column's heading, as the file spells it.
    records: list[Record]
    unit: str = "line"
    is_typed: bool = False
    unused: Sequence[str] = ()
    remarks: Sequence[str] = ()

    def __iter__(self) -> Iterator["Row"]:
        return (Row(self, *record) for record in self.records)

    @cached_property
    def decimal_mark(self) -> str | None:
        return decimal_mark_of(cell for _, cells, _ in self.records for cell in cells)

    def notes(self, *more: str) -> list[str]:
        """Return sentences about what the file holds and the command does not use, followed by `more`."""
        notes = [*self.remarks, *more]
        if self.unused:
            noun = "column" if len(self.unused) == 1 else "columns"
            notes.insert(0, f"not used: the {noun} {', '.join(self.unused)}.")
        return [printable(f"In {self.path.name}, {note}") for note in notes]

    def places(self, lines: Sequence[int]) -> str:
        return _places(self.unit, lines)

    @cached_property
    def closing_line(self) -> int | None:
        """The last row's line, if it is the only row that begins with its word such as Total.

        A word that recurs is a label or a value.
        """
        line, _, word = self.records[-1]
        return line if word and [each for *_, each in self.records].count(word) == 1 else None

    def without_summaries(self, sums_up: Callable[["Row"], bool]) -> "UserTable":
        if not (lines := [row.line for row in self if sums_up(row)]):
            return self
        if len(left_out := set(lines)) == len(self.records):
            raise InputError(f"{self.path} has only totals and means.")
        kept = [record for record in self.records if record[0] not in left_out]
        return replace(
            self, records=kept, remarks=[*self.remarks, f"left out as a total or mean: {self.places(lines)}."]
        )


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Its methods raise errors that name the file and the line."""

    table: UserTable
    line: int
    cells: list[str]
    summary: str  # Its first filled cell, in any column, if that is a word such as Total.

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.table.path}, {self.table.unit} {self.line}: {problem}.")

    def cell(self, column: str) -> str:
        """Return a cell, or an empty text for an optional column that the table lacks."""
        cell = self.cells[self.table.columns[column]] if column in self.table.columns else ""
        if isinstance(cell, Unreadable):
            raise self.error(f"{column} {cell}")
        return cell

    def text(self, column: str) -> str:
        return self.cell(column).strip()

    def number(self, column: str) -> float:
        text = self.text(column)
        try:
            if text.isdecimal() and len(text) < 100:
                return int(text)
            return parse_number(text, "." if isinstance(self.cell(column), Number) else self.table.decimal_mark)
        except ValueError as error:
            raise self.error(f"{column} {text[:40]!r} {error}") from error

    def whole_number(self, column: str) -> int:
        if (number := self.number(column)) != int(number):
            raise self.error(f"{column} {self.text(column)!r} is not a whole number")
        return int(number)

    def count(self, column: str) -> int:
        """Return a whole number that may have a thousands separator, such as a step."""
        grouped = re.fullmatch(r"([1-9]\d{0,2})([.,])(\d{3})", text := self.text(column))
        if not grouped or isinstance(self.cell(column), Number):
            return self.whole_number(column)
        if grouped[3] == "000" and grouped[2] == (self.table.decimal_mark or "."):
            raise self.error(f"{column} {text!r} could mean {grouped[1]} or {grouped[1]}000; write one of those")
        return int(grouped[1] + grouped[3])

    def record(self, layout: type[M]) -> M:
        """Return the row as a pydantic model, keeping the lists and nulls of JSON and Parquet."""
        cells = {column: self.cell(column) for column in self.table.columns}
        fields = {
            column: json.loads(cell or "null") if isinstance(cell, Nested) else str(cell)
            for column, cell in cells.items()
            if not isinstance(cell, Absent)
        }
        try:
            return layout.model_validate(fields)
        except ValidationError as error:
            raise self.error(first_problem(error)) from error


def read_raw_table(wanted: WantedColumns, most_rows: int, most_bytes: int) -> RawTable:
    path = wanted.path
    if (kind := suffix_of(path)) in _NOT_READ:
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    content = read_bytes(path, most_bytes)
    if kind in _WORKBOOKS:
        from selfcorrect.common.readers.workbooks import read_workbook

        return read_workbook(path, content, wanted, most_rows)
    if kind == ".parquet":
        return read_parquet(path, content, most_rows)
    is_json = kind in _JSON or content.startswith(b'{"')  # A pipe has no suffix.
    if not is_json and (markdown := read_markdown(path, content, wanted, most_rows)):
        return markdown
    if _FENCE.match(content):
        raise InputError(f"{path} is inside a Markdown code fence. Remove the lines that begin with ```.")
    if is_json:
        raw = read_json_table(path, content, most_rows)
        if not wanted.is_header(raw.header):
            raise wanted.no_header("these keys in each object, from line 1 on")
        return raw
    return read_delimited(path, content, wanted)


def header_of(raw: RawTable) -> list[str]:
    return ["" if isinstance(cell, Continued) else cell.strip() for cell in raw.header]


def _columns(wanted: WantedColumns, header: Sequence[str]) -> dict[str, int]:
    return dict(sorted(wanted.columns_in(header).items(), key=lambda item: item[1]))


def checked_records(
    wanted: WantedColumns, raw: RawTable, most_rows: int, most_bytes: int, keep_empty: bool = False
) -> Iterator[Record]:
    """Yield each row's wanted cells, in the file's order, without titles and repeated headers."""
    path, header = wanted.path, header_of(raw)
    places = list(_columns(wanted, header).values())
    fewest, width = wanted.fewest_cells(header), len(header)
    is_nameless = [not heading for heading in header]
    empty: list[Record] = []  # In text, the empty rows after the last filled one do not count.
    headings, count, length = [], 0, 0
    for number, cells in raw.records:
        text = "".join(cells)
        if (length := length + len(text)) > most_bytes:
            raise too_large(f"{path}, unpacked,", most_bytes)
        if not text.strip():
            if keep_empty and cells and count + len(empty) <= most_rows:
                empty.append((number, [cells[at] if at < len(cells) else "" for at in places], ""))
            continue
        if raw.is_typed and not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise InputError(f"{path}, {raw.unit} {number}: it has half of a \\u surrogate pair. Repair the text.")
        first = next(filter(str.strip, cells))
        summary = first if is_summary(first) else ""
        if "".join(cells[width:]).strip() or (len(cells) < fewest and not summary):
            raise InputError(
                f"{path}, {raw.unit} {number}: {len(cells)} cells under {width} headings. "
                "Is the file cut short, or is there a separator in a cell without quotation marks?"
            )
        cells += [""] * (width - len(cells))
        used = [cells[at] for at in places]
        is_merged = len(used) > 1 and used[0] and isinstance(used[1], Continued)
        is_title = is_merged and all(isinstance(cell, Continued) and cell == used[0] for cell in used[1:])
        if is_title or (not raw.is_typed and cells[:width] == raw.header):
            headings.append(number)
            continue
        if any(compress(cells, is_nameless)):
            for at in compress(range(width), is_nameless):
                is_nameless[at] = isinstance(cells[at], Continued) or not cells[at].strip()
        if (count := count + len(empty) + 1) > most_rows:
            raise too_long(path, most_rows)
        yield from empty
        empty.clear()
        yield number, used, summary
    if raw.is_typed and empty:
        yield from empty
    elif not count:
        raise InputError(f"{path} has a header but no rows.")
    raw.unused.extend(
        repr(heading[:40]) if heading else f"number {at + 1} (no heading)"
        for at, heading in enumerate(header)
        if at not in places and not is_nameless[at]
    )
    if headings:
        raw.notes.append(f"left out as a title or a repeated header: {_places(raw.unit, headings)}.")


def table_of(wanted: WantedColumns, raw: RawTable, records: list[Record]) -> UserTable:
    columns = _columns(wanted, header := header_of(raw))
    spellings = {column: header[at] for column, at in columns.items()}
    order = {column: at for at, column in enumerate(columns)}
    return UserTable(wanted.path, order, spellings, records, raw.unit, raw.is_typed, raw.unused, raw.notes)


def _table(wanted: WantedColumns, raw: RawTable, most_rows: int, keep_empty: bool = False) -> UserTable:
    return table_of(wanted, raw, list(checked_records(wanted, raw, most_rows, MAX_FILE_BYTES, keep_empty)))


def read_table(
    path: Path,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    most_rows: int = MAX_ROWS,
    *,
    alias: Callable[[str], str] = str,
    keep_empty: bool = False,
) -> UserTable:
    """Read a table in any format, whatever its separator, the headings' case, and any title or empty rows.

    `keep_empty` keeps empty rows, for a command whose output is matched to the rows by their order.
    """
    wanted = WantedColumns(path, columns, optional, alias)
    return _table(wanted, read_raw_table(wanted, most_rows, MAX_FILE_BYTES), most_rows, keep_empty)


def read_headless_csv(path: Path, columns: Sequence[str]) -> UserTable:
    return _table(WantedColumns(path, columns, ()), read_without_header(path, read_bytes(path), columns), MAX_ROWS)
