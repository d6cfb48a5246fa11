"""Reads curves from anyone's table of size, effect and se."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.errors import InputError
from selfcorrect.readers.numbers import SMALLEST_MODEL, parse_number, split_size
from selfcorrect.readers.tables import Row, read_table

MAX_CURVES, MAX_POINTS = 5000, 300
_LARGEST_NUMBER = 1e30


@dataclass(frozen=True)
class TypedCurves:
    points: dict[tuple[str, ...], list[tuple[float, float, float]]]  # By the values of the grouping columns.
    notes: list[str]


def _number(row: Row, column: str, text: str) -> float:
    try:
        number = parse_number(text, row.table.decimal_mark)
    except ValueError as error:
        problem = f"{row.text(column)[:40]!r} {error}" if row.text(column) else "is empty. Fill it, or remove the row"
        raise row.error(f"{column} {problem}") from error
    if number and not 1 / _LARGEST_NUMBER < abs(number) < _LARGEST_NUMBER:
        raise row.error(f"{column} {row.text(column)[:40]!r} is out of range")
    return number


def _size(row: Row) -> float:
    number, unit = split_size(row.text("size"))
    size = _number(row, "size", number) * unit
    if size <= 0:
        raise row.error(f"size is {row.text('size')}, and must be above 0")
    return size


def _effect_and_error(row: Row) -> tuple[float, float]:
    effect, se = row.text("effect"), row.text("se").removeprefix("±").removeprefix("+/-")
    if effect and se and effect.endswith("%") != se.endswith("%"):
        raise row.error("only one of effect and se is a percentage. Write both alike")
    scale = 100 if effect.endswith("%") else 1
    values = _number(row, "effect", effect.removesuffix("%")) / scale, _number(row, "se", se.removesuffix("%")) / scale
    if values[1] <= 0:
        raise row.error(f"se is {row.text('se')}, and must be above 0. If it was rounded, give more digits")
    return values


def read_curves(path: Path, by: Sequence[str] = ()) -> TypedCurves:
    points = defaultdict(list)
    spellings: dict[tuple[str, ...], tuple[str, ...]] = {}
    first_rows: dict[bool, Row] = {}
    for row in read_table(path, ["size", "effect", "se", *by]):
        if empty := [column for column in by if not row.text(column)]:
            raise row.error(f"{empty[0]} is empty, so the row belongs to no curve")
        name = tuple(row.text(column) for column in by)
        plainly = tuple(" ".join(part.casefold().split()) for part in name)
        if (earlier := spellings.setdefault(plainly, name)) != name:
            raise row.error(f"{', '.join(name)!r} was spelled {', '.join(earlier)!r} before. Write one curve one way")
        size = _size(row)
        first_rows.setdefault(size < SMALLEST_MODEL, row)
        points[name].append((size, *_effect_and_error(row)))
        if len(points[name]) > MAX_POINTS:
            raise row.error(f"a curve may have {MAX_POINTS} rows. If these are several curves, give --by COLUMN")
        if len(points) > MAX_CURVES:
            raise InputError(f"{path} has more than the limit of {MAX_CURVES:,} curves. Split it.")
    if len(first_rows) == 2:
        small, large = first_rows[True], first_rows[False]
        raise small.error(f"size {small.text('size')} is beside {large.text('size')}. Give it a unit, such as M or B")
    notes = ["The sizes have no unit, so midpoints are in the table's own."] if True in first_rows else []
    if any(len({size for size, _, _ in curve}) < len(curve) for curve in points.values()):
        notes.append("Rows of equal size count as independent models. If they are separate curves, give --by COLUMN.")
    return TypedCurves(dict(points), notes)
