"""Reads curves from anyone's table of size, effect and se."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.common.readers.cells import normal_heading
from selfcorrect.common.readers.effects import EffectReader, column_under, in_unit
from selfcorrect.common.readers.numbers import SMALLEST_MODEL
from selfcorrect.common.readers.tables import Row, Table, is_summary, read_table

MAX_CURVES, MAX_POINTS = 5000, 300
_SUSPECT_RATIO = 30  # Of two standard errors. Percent beside fractions gives about 100.


@dataclass(frozen=True)
class TypedCurves:
    points: dict[tuple[str, ...], list[tuple[float, float, float]]]  # By the values of the grouping columns.
    notes: list[str]
    families: dict[tuple[str, ...], list[str]]  # Of each point, for curves that name all of theirs.


def _without_summaries(table: Table, by: Sequence[str]) -> Table:
    """A curve that is called Mean at several sizes is a curve like any other."""

    def words(row: Row) -> tuple[str, ...]:
        may_be_a_remark = re.search(r"\d", row.text("size")) and row.line != table.closing_line
        return tuple(filter(is_summary, ("" if may_be_a_remark else row.summary, *map(row.text, by))))

    sizes: dict[tuple[str, ...], set[str]] = defaultdict(set)
    has_plain_rows = set()
    for row in table:
        name = tuple(map(row.text, by))
        if words(row):
            sizes[name] |= {row.text("size")} if re.search(r"\d", row.text("size")) else set()
        else:
            has_plain_rows.add(name)

    def sums_up(row: Row) -> bool:
        name, size = tuple(map(row.text, by)), row.text("size")
        if is_summary(size) or size.casefold() == "all":
            return True
        return bool(words(row)) and (name in has_plain_rows or len(sizes[name]) < 2 or size not in sizes[name])

    return table.without_summaries(sums_up)


def _rows_by_curve(table: Table, by: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    curves = defaultdict(list)
    spellings: dict[tuple[str, ...], tuple[str, ...]] = {}
    for row in table:
        name = tuple(map(row.text, by))
        if name not in curves:
            if "" in name:
                raise row.error(f"{by[name.index('')]} is empty, so the row belongs to no curve")
            plainly = tuple(" ".join(part.casefold().split()) for part in name)
            if (earlier := spellings.setdefault(plainly, name)) != name:
                spelled = f"{', '.join(name)!r} was spelled {', '.join(earlier)!r}"
                raise row.error(f"{spelled} before. Write one curve one way")
        curves[name].append(row)
        if len(curves[name]) > MAX_POINTS:
            raise row.error(f"a curve may have {MAX_POINTS} rows. If these are several curves, give --by COLUMN")
        if len(curves) > MAX_CURVES:
            raise InputError(f"{table.path} has more than the limit of {MAX_CURVES:,} curves. Split it.")
    return curves


def _effects(reader: EffectReader, rows: Sequence[Row]) -> list[tuple[float, float]]:
    effects = list(map(reader.effect, rows))
    units = [effect.unit for effect in effects]
    usual = max(dict.fromkeys(units), key=units.count)
    for row, unit in zip(rows, units, strict=True):
        if unit != usual:
            other = f"{row.table.unit} {rows[units.index(usual)].line}"
            raise row.error(f"effect is {in_unit(unit)}, and that of {other} is {in_unit(usual)}. Write all alike")
    return [(effect.value, effect.se) for effect in effects]


def _only(table: Table, metrics: Sequence[str]) -> Table:
    names = [row.text("metric") for row in table]
    chosen = {pick(name, dict.fromkeys(names), "metric").casefold() for name in metrics}
    return replace(table, records=list(compress(table.records, (name.casefold() in chosen for name in names))))


def read_curves(path: Path, by: Sequence[str] = (), metrics: Sequence[str] = ()) -> TypedCurves:
    """`metrics` picks rows by the column metric."""
    named = set(map(normal_heading, by))
    needed = ["size", "effect", *by, *["metric"] * (bool(metrics) and "metric" not in named)]
    table = read_table(path, needed, ["se", *["family"] * ("family" not in named)], alias=column_under)
    table = _without_summaries(_only(table, metrics) if metrics else table, by)
    curves, reader = _rows_by_curve(table, by), EffectReader(table)
    points, uneven = {}, []
    first_rows: dict[bool, Row] = {}
    for name, rows in curves.items():
        sizes, effects = list(map(reader.size, rows)), _effects(reader, rows)
        for size, row in zip(sizes, rows, strict=True):
            first_rows.setdefault(size < SMALLEST_MODEL, row)
        points[name] = [(size, *effect) for size, effect in zip(sizes, effects, strict=True)]
        errors = [se for _, se in effects]
        if max(errors) > _SUSPECT_RATIO * min(errors):
            uneven.append(rows[errors.index(max(errors))].line)
    if len(first_rows) == 2:
        small, large = first_rows[True], first_rows[False]
        raise small.error(f"size {small.text('size')} is beside {large.text('size')}. Give it a unit, such as M or B")
    notes = table.notes(*reader.assumptions)
    if uneven:
        notes.append(
            f"The se of {table.places(uneven)} is over {_SUSPECT_RATIO} times another of its curve. "
            "Check that all rows have one unit."
        )
    if True in first_rows:
        notes.append("The sizes have no unit, so midpoints are in the table's own.")
    if any(len({size for size, _, _ in curve}) < len(curve) for curve in points.values()):
        notes.append("Rows of equal size count as independent models. If they are separate curves, give --by COLUMN.")
    families = {name: [" ".join(row.text("family").casefold().split()) for row in curves[name]] for name in curves}
    if any(any(each) and not all(each) for each in families.values()):
        notes.append("Where some rows of a curve have no family, all of its rows count as one family.")
    return TypedCurves(points, notes, {name: each for name, each in families.items() if all(each)})
