"""A Markdown table. Markdown's own parsers drop a row's surplus cells and read 2*3*4 as emphasis, so none is used."""

import re
from itertools import islice, pairwise
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.common.readers.cells import Grid, Records
from selfcorrect.common.readers.headers import MAX_ROWS_ABOVE, Wanted, too_long
from selfcorrect.common.readers.text import lines_of

_PIPE = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?[-–—]++:?\s*+[|+]?)++\s*")
_BOLD = re.compile(r"(?<![\w\\*])\*\*(?=[^\s*])([^*]+)(?<=[^\s\\])\*\*(?![^\W\d]{2}|\d)")
_WRAPPED = re.compile(r"(\*{1,3}|_{1,2}|`)(?=[^\s*_])([^*_`]+)(?<=[^\s\\])\1")
_ESCAPED = re.compile(r"\\([|*_`])")
_BREAK = re.compile(r"<br ?/?>")


def _plain(cell: str) -> str:
    wrapped = _WRAPPED.fullmatch(cell := cell.strip())
    return _ESCAPED.sub(r"\1", _BREAK.sub("\n", wrapped[2] if wrapped else _BOLD.sub(r"\1", cell)))


def _cells(line: str) -> list[str]:
    cells = _PIPE.split(line.strip())
    cells = cells[not cells[0] : len(cells) - (not cells[-1])]
    return list(map(_plain if re.search(r"[*_`\\<]", line) else str.strip, cells))


def _records(path: Path, content: bytes, header_line: int, notes: list[str]) -> Records:
    prose, rows_in_block = 0, 2
    for number, line in islice(enumerate(lines_of(path, content), 1), header_line + 1, None):
        if not _PIPE.search(line):
            prose, rows_in_block = prose + bool(line.strip()), 0
        elif not _RULE.fullmatch(line):
            rows_in_block += 1
            yield number, _cells(line)
        elif rows_in_block == 1:
            raise InputError(f"{path}, line {number - 1}: a second table begins. Give each table a file of its own.")
    if prose:
        notes.append(f"not used: {counted(prose, 'line')} of text below the header.")


def markdown_grid(path: Path, content: bytes, wanted: Wanted, most_rows: int) -> Grid | None:
    """None unless a header stands over a row of dashes."""
    pairs = pairwise(islice(lines_of(path, content), MAX_ROWS_ABOVE + 1))
    # Any other line counts only as a row above the header.
    rows = (_cells(line) if _RULE.fullmatch(below) else ["…"] * bool(line.strip()) for line, below in pairs)
    if not (found := wanted.find_header(enumerate(rows, 1))):
        return None
    number, header, notes = found
    if content.count(b"\n|") > most_rows + MAX_ROWS_ABOVE:
        raise too_long(path, most_rows)
    return Grid(header, _records(path, content, number, notes), notes=notes)
