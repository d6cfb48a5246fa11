"""Reads delimited text, such as CSV and TSV, and Markdown tables.

The csv module accepts misplaced quotation marks, so each row is checked here too. Markdown's own parsers drop a row's
surplus cells and read 2*3*4 as emphasis, so none is used.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice, pairwise
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.common.readers.raw_tables import MAX_ROWS_ABOVE, RawTable, Records, WantedColumns, too_long
from selfcorrect.common.readers.text import MAX_LINE_LENGTH, lines_of

_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_MISPLACED = (
    "a quotation mark opens a cell and does not close at the cell's end. Remove it, or put the whole cell in "
    'quotation marks and double those inside it ("")'
)


def _parsed(path: Path, content: bytes, separator: str) -> Iterator[tuple[int, list[str], str]]:
    """Yield each row's first line number, its cells, and its text as it stands in the file."""
    taken: list[str] = []
    number, length = 1, 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in lines_of(path, content):
            taken.append(line)
            if (length := length + len(line)) > MAX_LINE_LENGTH:
                raise csv.Error
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            yield number, cells, "".join(taken)
            number, length = number + len(taken), 0
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: it is past the limit of {csv.field_size_limit():,} characters in a cell, or "
            f"{MAX_LINE_LENGTH:,} in a row. Is a quotation mark left open?"
        ) from error


def _well_quoted(separator: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    cell = rf' *+(?:{_QUOTED.pattern}[^\S{mark}\r\n]*+|(?!")[^{mark}\r\n]*+)'
    return re.compile(rf"{cell}(?:{mark}{cell})*+[\r\n]*")


def _swallows_rows(cells: Sequence[str], text: str, separator: str, widths: range) -> bool:
    """Return whether every line of a quoted cell would be a whole row without the quotation marks."""
    # Prose has a space after its commas. They can be separators only if the row's real ones have it too.
    spaced = separator == "\t" or f"{separator} " in _QUOTED.sub("", text)
    for at, cell in enumerate(cells):
        if len(lines := re.split(r"\r\n?|\n", cell)) > 1:
            if not spaced:
                lines = [line.replace(f"{separator} ", "… ") for line in lines]
            counts = [1 + line.count(separator) for line in lines]
            first, *inner, last = counts
            inner = [count for count, line in zip(inner, lines[1:], strict=False) if line.strip()]
            if all(count in widths for count in (at + first, *inner, last + len(cells) - at - 1)):
                return True
    return False


def _quoted_records(path: Path, content: bytes, separator: str, after: int, widths: range, notes: list[str]) -> Records:
    well_quoted, is_noted = _well_quoted(separator), False
    for number, cells, text in _parsed(path, content, separator):
        if number >= after and '"' in text:
            if not well_quoted.fullmatch(text):
                raise InputError(f"{path}, line {number}: {_MISPLACED}.")
            if more := len(re.findall(r"\r\n?|\n", text.rstrip())):
                if _swallows_rows(cells, text, separator, widths):
                    raise InputError(
                        f"{path}, line {number}: a quotation mark opens here and closes on line {number + more}, and "
                        "the lines look like rows of their own. Remove the marks or, if it is one cell, save as xlsx."
                    )
                if not widths and not is_noted:  # With one column, nothing tells a cell's lines from rows.
                    notes.append(f"quoted text over several lines is read as one cell, first on line {number}.")
                    is_noted = True
        if number > after:
            yield number, cells


def _literal_records(path: Path, content: bytes, after: int) -> Records:
    """Yield the rows of tab-separated text that quotes nothing, so that every quotation mark belongs to its cell."""
    rows = enumerate(csv.reader(lines_of(path, content), delimiter="\t", quoting=csv.QUOTE_NONE), 1)
    for number, cells in dropwhile(lambda row: row[0] <= after, rows):
        for cell in cells:
            if cell.lstrip().startswith('"') and (cell.count('"') % 2 or '""' in cell):
                raise InputError(f"{path}, line {number}: {_MISPLACED}.")
        yield number, cells


def _quotes_nothing(path: Path, content: bytes, after: int) -> bool:
    """Return whether tab-separated text is written without quoting.

    The sign is a cell that goes on after its closing mark, as in `"Stop," he said`, under a header without marks.
    """
    if b'"' not in content:
        return False
    well_quoted = _well_quoted("\t")
    for number, _, text in _parsed(path, content, "\t"):
        if number >= after and '"' in text and (number == after or not well_quoted.fullmatch(text)):
            return number > after and len(text.splitlines()) == 1
    return False


def read_delimited(path: Path, content: bytes, wanted: WantedColumns) -> RawTable:
    failure = None
    for separator in _SEPARATORS:
        try:
            found = wanted.find_header((number, cells) for number, cells, _ in _parsed(path, content, separator))
        except InputError as error:  # Under another separator, the same text may be sound.
            failure, found = failure or error, None
        if found:
            number, header, notes = found
            if separator == "\t" and _quotes_nothing(path, content, number):
                return RawTable(header, _literal_records(path, content, number), notes=notes)
            widths = range(max(2, wanted.fewest_cells(header)), len(header) + 1)
            return RawTable(header, _quoted_records(path, content, separator, number, widths, notes), notes=notes)
    raise failure or wanted.no_header()


def read_without_header(path: Path, content: bytes, header: Sequence[str]) -> RawTable:
    return RawTable(list(header), _quoted_records(path, content, ",", 0, range(len(header), len(header) + 1), []))


_PIPE = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?[-–—]++:?\s*+[|+]?)++\s*")
_BOLD = re.compile(r"(?<![\w\\*])\*\*(?=[^\s*])([^*]+)(?<=[^\s\\])\*\*(?![^\W\d]{2}|\d)")
_WRAPPED = re.compile(r"(\*{1,3}|_{1,2}|`)(?=[^\s*_])([^*_`]+)(?<=[^\s\\])\1")
_ESCAPED = re.compile(r"\\([|*_`])")
_BREAK = re.compile(r"<br ?/?>")


def _without_markup(cell: str) -> str:
    wrapped = _WRAPPED.fullmatch(cell := cell.strip())
    return _ESCAPED.sub(r"\1", _BREAK.sub("\n", wrapped[2] if wrapped else _BOLD.sub(r"\1", cell)))


def _markdown_cells(line: str) -> list[str]:
    cells = _PIPE.split(line.strip())
    start = 0 if cells[0] else 1  # The pipes at both ends are optional.
    end = len(cells) if cells[-1] else len(cells) - 1
    cells = cells[start:end]
    return list(map(_without_markup if re.search(r"[*_`\\<]", line) else str.strip, cells))


def _markdown_records(path: Path, content: bytes, header_line: int, notes: list[str]) -> Records:
    prose, rows_in_block = 0, 2
    for number, line in islice(enumerate(lines_of(path, content), 1), header_line + 1, None):
        if not _PIPE.search(line):
            prose, rows_in_block = prose + bool(line.strip()), 0
        elif not _RULE.fullmatch(line):
            rows_in_block += 1
            yield number, _markdown_cells(line)
        elif rows_in_block == 1:
            raise InputError(f"{path}, line {number - 1}: a second table begins. Give each table a file of its own.")
    if prose:
        notes.append(f"not used: {counted(prose, 'line')} of text below the header.")


def _header_cells(line: str, below: str) -> list[str]:
    """Return a line's cells if it stands over dashes. Any other text becomes one cell that matches no heading."""
    if _RULE.fullmatch(below):
        return _markdown_cells(line)
    return ["…"] if line.strip() else []


def read_markdown(path: Path, content: bytes, wanted: WantedColumns, most_rows: int) -> RawTable | None:
    """Read a Markdown table, or return None if no header stands over a row of dashes."""
    pairs = pairwise(islice(lines_of(path, content), MAX_ROWS_ABOVE + 1))
    rows = (_header_cells(line, below) for line, below in pairs)
    if not (found := wanted.find_header(enumerate(rows, 1))):
        return None
    number, header, notes = found
    if content.count(b"\n|") > most_rows + MAX_ROWS_ABOVE:
        raise too_long(path, most_rows)
    return RawTable(header, _markdown_records(path, content, number, notes), notes=notes)
