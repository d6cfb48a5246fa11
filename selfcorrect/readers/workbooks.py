"""The cells of an xlsx file, as the text that its author saw."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from selfcorrect.errors import InputError, describe

# Begins a cell that cannot be trusted, before the reason. It stops the reading only if the cell is used.
UNREADABLE = "\0"
_MAX_COLUMNS = 1000


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, date | time | timedelta):
        return f"{UNREADABLE}was saved as a date or time, as Excel does with 1/2. Format it as text, and type it again"
    if cell.data_type == "e":
        return f"{UNREADABLE}holds the formula error {value}"
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if layout := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
        digits, decimals = len(layout[1]), len(layout[2] or "")
        shown = f"{value * (100 if layout[3] else 1):0{digits + bool(decimals) + decimals}.{decimals}f}"
        # A format that hides digits is not followed.
        if abs(float(shown) / (100 if layout[3] else 1) - value) < 1e-12:
            return shown + layout[3]
    return f"{value:.15g}"


def read_sheets(path: Path, content: bytes, most_bytes: int) -> list[Iterator[tuple[int, list[str]]]]:
    """The numbered rows of each visible sheet."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
        sheet.reset_dimensions()  # Some writers state them wrongly, and rows would be lost.
        try:
            for number, cells in enumerate(sheet.iter_rows(), 1):
                yield number, list(map(_text, cells[:_MAX_COLUMNS]))
        except Exception as error:
            raise InputError(f"{path} is damaged ({describe(error)[:120]}). Save it again.") from error

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > most_bytes:
            raise InputError(f"{path}, unzipped, is larger than the limit of {most_bytes // 10**6} MB. Split it.")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except InputError:
        raise
    except Exception as error:  # Damaged files surface as many types, from several libraries.
        raise InputError(f"{path} is no xlsx file, or is damaged or locked ({describe(error)[:120]}).") from error
    return [rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
