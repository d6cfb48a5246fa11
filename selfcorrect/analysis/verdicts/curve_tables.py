"""Reads curves from a user's table of size, effect and se, as a paper or a spreadsheet shows them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.common.readers.numbers import SMALLEST_MODEL, decimal_mark_of, parse_number, split_mixture, split_size
from selfcorrect.common.readers.raw_tables import Number, normal_heading
from selfcorrect.common.readers.tables import Row, UserTable, is_summary, read_table

_LARGEST_NUMBER = 1e30
_LARGEST_MODEL = 1e14
_LONGEST_CELL = 200
_HEADING = re.compile(
    r"(size|effect|se)(?:[\s_]*(?:±|\+/[-_])[\s_]*se)?[\s_,]*(?:[(\[](.*)[)\]]|(%)|in[\s_](.*))?[*†‡]*", re.I
)
_MARK = r"\s*(?:[*†‡§¶ᵃᵇᶜᵈᵉ]|\[\^?\w{1,2}\]|\^[a-z]|<sup>[a-z*†‡]</sup>)"
_RAISED_DIGIT = r"(?<![⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹])(?<!\b10)(?<!x10)[¹²³⁴⁵⁶⁷⁸⁹]"  # After 10, it is a power.
_FOOTNOTE = re.compile(rf"(?:{_MARK}|{_RAISED_DIGIT})+$")
_PLUS_MINUS = re.compile(r"±|\+/?[-−]|\\pm")
_BRACKETED = re.compile(r"(.+?)\s*\((.+)\)")
_UNIT = re.compile(r"(.*?)\s*(?:(%|percent|pct)|(pp|p\.p\.|pts?|(?:percentage |% ?)?points?))", re.IGNORECASE)
_PERCENT, _POINTS = "percent", "points"


class _Effect(NamedTuple):
    value: float
    se: float
    unit: str  # The unit as it was written. The numbers are fractions if it is percent or points.


def column_under(heading: str) -> str:
    """Return the column that a heading stands for, such as size for `size (B)`."""
    return match[1] if (match := _HEADING.fullmatch(heading)) else heading


def _split_unit(text: str) -> tuple[str, str]:
    return (match[1], _PERCENT if match[2] else _POINTS) if (match := _UNIT.fullmatch(text)) else (text, "")


class _EffectReader:
    """Reads the size and the effect in each row. `assumptions` collects what it had to assume, for the user."""

    def __init__(self, table: UserTable) -> None:
        self.assumptions: dict[str, None] = {}
        columns = [column for column in ("size", "effect", "se") if column in table.columns]
        cells = (cells[table.columns[column]][:_LONGEST_CELL] for _, cells, _ in table.records for column in columns)
        self._mark = decimal_mark_of(number for cell in cells for number in re.findall(r"[\d.,]+", cell))
        self._units = {"se": ""}
        for column in columns:
            match = _HEADING.fullmatch(table.headings[column])
            self._units[column] = (match[2] or match[3] or match[4] or "").strip() if match else ""
        self._se_in_brackets = self._units["effect"].casefold() == "se"
        if self._se_in_brackets:
            self._units["effect"] = ""
        rest, self._size_unit = split_size(re.sub(r"(?i)^in |\bof\b|#|param\w*", "", self._units["size"]))
        if rest:
            raise InputError(f"{table.path}: the unit in {table.headings['size'][:40]!r} is not K, M, B or T.")

    def _text(self, row: Row, column: str) -> str:
        if len(text := row.text(column)) > _LONGEST_CELL:
            raise row.error(f"{column} {text[:40]!r} is not a number")
        return self._without_footnote(re.sub(r"^\*\*(.+)\*\*$|^\$(.+)\$$", r"\1\2", text))

    def _without_footnote(self, text: str) -> str:
        text = text.strip()
        plain = _FOOTNOTE.sub("", text)
        if plain != text:
            self.assumptions["footnote marks after numbers are passed over."] = None
        return plain

    def _number(self, row: Row, column: str, text: str) -> float:
        shown = row.text(column)[:40]
        try:
            number = parse_number(text, "." if isinstance(row.cell(column), Number) else self._mark)
        except ValueError as error:
            problem = f"{shown!r} {error}" if shown else "is empty. Fill it, or remove the row"
            raise row.error(f"{column} {problem}") from error
        if number and not 1 / _LARGEST_NUMBER < abs(number) < _LARGEST_NUMBER:
            raise row.error(f"{column} {shown!r} is out of range")
        return number

    def size(self, row: Row) -> float:
        text = self._text(row, "size")
        mixture = split_mixture(text)
        number, unit = split_size(mixture[0] if mixture else text)
        size = self._number(row, "size", number) * (unit if unit > 1 else self._size_unit)
        if size <= 0:
            raise row.error(f"size is {text}, and must be above 0")
        if unit < self._size_unit and unit == 1 and size > _LARGEST_MODEL:
            raise row.error(f"size {text} is too large to be in the unit of {row.table.headings['size']!r}")
        if mixture:
            size *= mixture[1]
            shared = ", which counts its shared layers once for each expert" if mixture[1] > 1 else ""
            self.assumptions[
                f"{text} is a mixture of experts, and is placed at its total of {size / 1e9:g}B parameters{shared}. "
                "To use another count, such as the active one, write it instead."
            ] = None
        return size

    def _parts(self, row: Row) -> tuple[str, str, bool]:
        """Return the texts of the effect and its error, and whether they share a cell."""
        effect, se = self._text(row, "effect"), self._text(row, "se")
        bracketed = _BRACKETED.fullmatch(effect) if self._se_in_brackets else None
        parts = bracketed.groups() if bracketed else _PLUS_MINUS.split(effect, maxsplit=1)
        if len(parts) == 2:
            if se:
                raise row.error("effect has an error after it, and se has one too. Remove one")
            if not re.search(r"\bse\b", row.table.headings["effect"], re.IGNORECASE):
                self.assumptions["the number after ± is taken as one standard error, and not as an interval."] = None
            return self._without_footnote(parts[0]), parts[1].strip(), True
        if "se" not in row.table.columns:
            raise row.error("there is no column se, and no ± in effect. Give each effect its standard error")
        return effect, re.sub(rf"^(?:{_PLUS_MINUS.pattern})\s*|^\((.*)\)$", r"\1", se), False

    def _unit(self, row: Row, column: str, written: str) -> str:
        heading = _split_unit(self._units[column].removeprefix("in "))[1] or self._units[column].casefold()
        if written and heading and written != heading:
            raise row.error(f"{column} is in {written}, under the heading {row.table.headings[column]!r}")
        return written or heading

    def effect(self, row: Row) -> _Effect:
        effect_text, se_text, together = self._parts(row)
        effect, effect_unit = _split_unit(effect_text)
        se, se_unit = _split_unit(se_text)
        se_column = "effect" if together else "se"
        value = self._number(row, "effect", effect)
        error = self._number(row, se_column, se)
        effect_unit = self._unit(row, "effect", effect_unit)
        se_unit = self._unit(row, se_column, se_unit)
        if together:  # 30 ± 2% has one unit for both.
            effect_unit, se_unit = effect_unit or se_unit, se_unit or effect_unit
        if effect_unit != se_unit and (value or effect_unit):
            raise row.error(f"effect is {_in_unit(effect_unit)}, and se is {_in_unit(se_unit)}. Write both alike")
        if error <= 0:
            raise row.error(f"se is {se_text}, and must be above 0. If it was rounded, give more digits")
        scale = 100 if se_unit in (_PERCENT, _POINTS) else 1
        return _Effect(value / scale, error / scale, se_unit)


def _in_unit(unit: str) -> str:
    return f"in {unit}" if unit else "a plain number"


MAX_CURVES, MAX_POINTS = 5000, 300
_SUSPECT_RATIO = 30  # Standard errors this far apart may be in different units, such as percent and fractions.


@dataclass(frozen=True)
class TableCurves:
    """The curves in a user's table. Each is keyed by its values in the columns of --by."""

    points: dict[tuple[str, ...], list[tuple[float, float, float]]]  # Each point's size, effect and standard error.
    notes: list[str]
    families: dict[tuple[str, ...], list[str]]  # Each point's family, for curves in which every point has one.


def _without_summaries(table: UserTable, by: Sequence[str]) -> UserTable:
    """Leave out rows of totals and means. A curve that is called Mean at several sizes is kept like any other."""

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


def _rows_by_curve(table: UserTable, by: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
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


def _effects(reader: _EffectReader, rows: Sequence[Row]) -> list[tuple[float, float]]:
    effects = list(map(reader.effect, rows))
    units = [effect.unit for effect in effects]
    usual = max(dict.fromkeys(units), key=units.count)
    for row, unit in zip(rows, units, strict=True):
        if unit != usual:
            other = f"{row.table.unit} {rows[units.index(usual)].line}"
            raise row.error(f"effect is {_in_unit(unit)}, and that of {other} is {_in_unit(usual)}. Write all alike")
    return [(effect.value, effect.se) for effect in effects]


def _only(table: UserTable, metrics: Sequence[str]) -> UserTable:
    names = [row.text("metric") for row in table]
    chosen = {pick(name, dict.fromkeys(names), "metric").casefold() for name in metrics}
    return replace(table, records=list(compress(table.records, (name.casefold() in chosen for name in names))))


def read_curves(path: Path, by: Sequence[str] = (), metrics: Sequence[str] = ()) -> TableCurves:
    """Read a table's curves, one for each value of the columns `by`. `metrics` picks rows by the column metric."""
    named = set(map(normal_heading, by))
    required = ["size", "effect", *by]
    if metrics and "metric" not in named:
        required.append("metric")
    optional = ["se"] if "family" in named else ["se", "family"]
    table = read_table(path, required, optional, alias=column_under)
    table = _without_summaries(_only(table, metrics) if metrics else table, by)
    curves = _rows_by_curve(table, by)
    reader = _EffectReader(table)
    points = {}
    uneven = []  # The lines whose standard error is suspiciously large.
    # The first row whose size is too small to be a count of parameters (True), and the first whose size is not (False).
    first_rows: dict[bool, Row] = {}
    for name, rows in curves.items():
        sizes = [reader.size(row) for row in rows]
        effects = _effects(reader, rows)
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
    return TableCurves(points, notes, {name: each for name, each in families.items() if all(each)})
