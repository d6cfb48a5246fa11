"""Reads the cells of an xlsx file as the text that its author saw."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.parsers import expat

import openpyxl
from openpyxl.utils import column_index_from_string, range_boundaries

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.formatting import counted, listed
from selfcorrect.common.readers.raw_tables import (
    MAX_COLUMNS,
    Continued,
    Number,
    RawTable,
    Records,
    Unreadable,
    WantedColumns,
    is_blank,
    too_long,
    too_wide,
)
from selfcorrect.common.readers.text import MAX_FILE_BYTES, too_large


class Merged(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class SheetLayout:
    """What openpyxl leaves out when it streams a sheet: merged cells, hidden rows and formulas that were never run.

    Rows and columns count from 1. `last_row` and `last_column` are the last that hold anything.
    """

    last_row: int = 0
    last_column: int = 0
    merged: list[Merged] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    # Formulas that state no text as their result. One that then has no value was never calculated.
    formulas: set[tuple[int, int]] = field(default_factory=set)


def _layout_of(sheet_xml: IO[bytes]) -> SheetLayout:
    layout, row, column, is_text = SheetLayout(), 0, 0, False

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, is_text
        space, _, tag = name.rpartition(" ")
        match tag if space.endswith("/main") and "microsoft" not in space else "":  # Extensions reuse these names.
            case "c":
                letters = attributes.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                is_text = attributes.get("t") == "str"
            case "v" | "is" | "f" as kind:
                layout.last_row, layout.last_column = max(row, layout.last_row), max(column, layout.last_column)
                if kind == "f" and not is_text:
                    layout.formulas.add((row, column))
            case "row":
                row, column = int(attributes.get("r", row + 1)), 0
                if attributes.get("hidden") in ("1", "true"):
                    layout.hidden_rows.add(row)
            case "mergeCell":
                left, top, right, bottom = range_boundaries(attributes["ref"])
                layout.merged.append(Merged(left or 1, top or 1, right or layout.last_column, bottom or row))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = start
    parser.ParseFile(sheet_xml)
    return layout


_MAX_CELLS = 2_000_000
_MAX_AREA = 20_000_000  # Gaps cost time too, though less than cells do.
_NEVER_RUN = Unreadable("is a formula with no saved value. Open the file in a spreadsheet program, and save it")
_LITERAL = r'(?:"[^"]*"|\\.|[ $£€¥])*'
# Commas after the digits scale the number, so that its unit would be wrong beside the whole value.
_FORMAT = re.compile(rf"({_LITERAL})(?:(0+)(?:\.(0+))?|General|[#0,]*[#0](?:\.[#0]*)?)(%|{_LITERAL})")


def _number(value: float, number_format: str) -> str:
    """Return a number with its format's zeros and unit, but never with fewer digits than the cell holds."""
    layout = _FORMAT.fullmatch(re.sub(r"_.|\[\$([^-\]]*)[^\]]*\]", r"\1", number_format.partition(";")[0]))
    before, unit = (re.sub(r'["\\]', "", layout[part]) if layout else "" for part in (1, 4))
    if "%" in re.sub(r'"[^"]*"|\\.', "", number_format):
        value, unit = value * 100, "%"
    if layout and layout[2]:
        digits, decimals = len(layout[2]), len(layout[3] or "")
        shown = f"{value:0{digits + bool(decimals) + decimals}.{decimals}f}"
        if abs(float(shown) - value) <= 1e-12 * abs(value):
            return before + shown + unit
    return f"{before}{value:.15g}{unit}"


def _text(cell: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, date | time | timedelta):
        return Unreadable("was saved as a date or time, as Excel does with 1/2. Format it as text, and type it again")
    if cell.data_type == "e":
        return Unreadable(f"holds the formula error {value}")
    if isinstance(value, bool):
        return str(value).upper()
    return Number(_number(value, cell.number_format)) if isinstance(value, int | float) else str(value)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # Damaged files surface as many types, from several libraries.
        raise InputError(f"{path} is no xlsx file, or is damaged or locked ({describe(error, 120)}).") from error


def _rows(path: Path, sheet: Any, layout: SheetLayout, placeholders: tuple[str, ...]) -> Records:
    """Yield a sheet's rows as text. Every cell of a merged range gets the range's text."""
    width = min(layout.last_column, MAX_COLUMNS)
    beginning: dict[int, list[Merged]] = defaultdict(list)
    for merged in layout.merged:
        if merged.left <= width:
            beginning[merged.top].append(merged)
    spanning: list[tuple[Merged, str]] = []
    rows = sheet.iter_rows(max_row=layout.last_row, max_col=width)
    for number in range(1, layout.last_row + 1):
        with _reading(path):
            cells = list(map(_text, next(rows)))
        if layout.formulas:
            for at, cell in enumerate(cells):
                if cell in placeholders and (number, at + 1) in layout.formulas:
                    cells[at] = _NEVER_RUN
        spanning = [each for each in spanning if each[0].bottom >= number]
        spanning += [(merged, cells[merged.left - 1]) for merged in beginning.pop(number, ())]
        # A range that reaches below the table does not make rows out of nothing.
        for merged, text in spanning if not is_blank(cells) else ():
            across = text if isinstance(text, Unreadable) else Continued(text)
            cells[merged.left - 1 : merged.right] = [text, *[across] * (min(merged.right, width) - merged.left)]
        yield number, cells


def read_workbook(path: Path, content: bytes, wanted: WantedColumns, most_rows: int) -> RawTable:
    """Read the one visible sheet that has the wanted columns."""
    with _reading(path):
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
            raise too_large(f"{path}, unzipped,")
        parts = [archive.read(name) for name in archive.namelist() if name.endswith(".xml")]
        if sum(part.count(b"<c ") for part in parts) > _MAX_CELLS:
            raise InputError(f"{path} has more than the limit of {_MAX_CELLS:,} cells. Save the table as CSV.")
        # Some libraries save 0 for every formula, and ask the spreadsheet program to calculate on opening.
        placeholders = ("", "0") if any(b'fullCalcOnLoad="1"' in part for part in parts) else ("",)
        sheets: list[Any] = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        layouts = {sheet: _layout_of(sheet._get_source()) for sheet in sheets}
    filled = [sheet for sheet in sheets if layouts[sheet].last_row]
    tables = []
    for sheet in (sheet for sheet in filled if sheet.sheet_state == "visible"):
        if found := wanted.find_header(rows := _rows(path, sheet, layouts[sheet], placeholders)):
            tables.append((sheet, rows, *found))
    if not tables:
        raise wanted.no_header()
    if len(tables) > 1:
        raise InputError(f"{path} has {len(tables)} sheets with these columns. Put all rows on one, or save one alone.")
    sheet, rows, top, header, notes = tables[0]
    layout = layouts[sheet]
    if layout.last_column > MAX_COLUMNS:
        raise too_wide(path)
    if layout.last_row - top > most_rows:
        raise too_long(path, most_rows)
    if layout.last_row * layout.last_column > _MAX_AREA:
        raise InputError(f"{path} spans more than the limit of {_MAX_AREA:,} cells. Remove those far from the table.")
    if others := [repr(each.title) for each in filled if each is not sheet]:
        notes.append(f"only the sheet {sheet.title!r} is read, and not {listed(others)}.")
    if hidden := sorted(row for row in layout.hidden_rows if top < row <= layout.last_row):
        notes.append(f"read like the others: {counted(len(hidden), 'hidden row')} ({listed(list(map(str, hidden)))}).")
    return RawTable(header, rows, "row", notes)
