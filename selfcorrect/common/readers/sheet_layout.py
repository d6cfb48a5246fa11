"""What openpyxl leaves out when it streams a sheet: merged cells, hidden rows and formulas that were never run."""

from dataclasses import dataclass, field
from typing import IO, NamedTuple
from xml.parsers import expat

from openpyxl.utils import column_index_from_string, range_boundaries


class Merged(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Layout:
    """Rows and columns count from 1. The last of each is the last that holds anything."""

    last_row: int = 0
    last_column: int = 0
    merged: list[Merged] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    # Formulas that state no text as their result. One that then has no value was never calculated.
    formulas: set[tuple[int, int]] = field(default_factory=set)


def layout_of(sheet_xml: IO[bytes]) -> Layout:
    layout, row, column, is_text = Layout(), 0, 0, False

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
