"""Reads a long table, from a file or a data frame, into polars columns. It keeps no Python object for each row."""

import io
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.formatting import counted
from selfcorrect.common.readers.json_parquet import damaged_parquet, open_parquet
from selfcorrect.common.readers.numbers import AmbiguousNumberError, decimal_mark_of, parse_number
from selfcorrect.common.readers.raw_tables import RawTable, Unreadable, WantedColumns, normal_heading, too_long
from selfcorrect.common.readers.tables import Row, UserTable, checked_records, header_of, read_raw_table, table_of
from selfcorrect.common.readers.text import read_bytes, suffix_of, too_large

MAX_ROWS, MAX_BYTES = 2_000_000, 300_000_000
# No normalised heading has a space or a capital, so no column of a table can take these names.
LINE, _OTHER = "Line", "other "
_ROWS_AT_ONCE = 5000
# How programs and people write that there is no number.
_NO_NUMBER = r"(?i)^(?:|[-+]?nan|n/?a|n\.a\.|#n/a|<na>|null|none|nil|missing|\\n|[-–—.?]+)$"
_AS_TYPED = r"^[-+−–‐‑]?[\d.,'’\s]+(?:[eE][-+−]?\d+)?\s*%?$"  # noqa: RUF001
_TRUTH_VALUES = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Columns:
    """A table whose cells are stripped text, in a polars frame. The column `LINE` has each row's number."""

    table: UserTable  # It has the headings and the notes, and no records.
    frame: pl.DataFrame
    unreadable: Mapping[str, InputError]  # The error of each column's first cell that cannot be trusted.

    @property
    def others(self) -> dict[str, str]:
        """The columns that were not asked for by name, from each one's normalised heading to its name in the frame."""
        return {name.removeprefix(_OTHER): name for name in self.table.columns if name.startswith(_OTHER)}

    def error(self, line: int, problem: str) -> InputError:
        return Row(self.table, line, [], "").error(problem)

    def rows(self, frame: pl.DataFrame) -> list[Row]:
        """Return a few rows of the frame as `Row`s, whose methods read one cell."""
        names = [name for name in frame.columns if name != LINE]
        records = [(line, cells, "") for line, *cells in frame.select(LINE, *names).iter_rows()]
        return list(replace(self.table, columns={name: at for at, name in enumerate(names)}, records=records))

    def _decimal_mark(self) -> str | None:
        """Return the table's decimal mark. It depends only on the numbers' layouts, so each is looked at once."""
        texts = pl.concat([self.frame[name] for name in self.others.values()])
        texts = texts.filter(texts.str.contains(r"^[-+−]?\d*[.,]\d+\s*(?:%|[eE][-+]?\d+)?$"))
        mark = decimal_mark_of(texts.str.replace_all(r"\d{4,}", "1111").str.replace_all("[2-9]", "1").unique())
        return None if self.table.is_typed and mark == "," else mark  # A stored number has a point whatever the rest.

    def _parsed(self, texts: pl.Series, mark: str | None) -> tuple[pl.Series, dict[str, str]]:
        """Return a column's numbers, and a message for each text that is an ambiguous number."""
        plain, problems, slow = texts.str.to_lowercase().replace(_TRUTH_VALUES), {}, {}
        if mark == ",":
            numbers = plain.str.replace(".", "_", literal=True).str.replace(",", ".").cast(pl.Float64, strict=False)
        else:
            numbers = plain.cast(pl.Float64, strict=False)
        for text in texts.filter(numbers.is_null() & texts.str.contains(_AS_TYPED)).unique():
            try:
                slow[text] = parse_number(text.removesuffix("%"), mark) / (100 if text.endswith("%") else 1)
            except AmbiguousNumberError as error:
                problems[text] = str(error)
            except ValueError:
                continue
        if slow:
            numbers = numbers.fill_null(texts.replace_strict(slow, default=None, return_dtype=pl.Float64))
        return numbers.set(~numbers.is_finite().fill_null(False), None), problems

    def numbers(self, needed: Collection[str], ignored: Collection[str], remarks: list[str]) -> dict[str, pl.Series]:
        """Parse the other columns that are `needed` or mostly hold numbers. A cell such as "n/a" becomes null.

        Any other text in such a column is an error. A column with only some numbers is skipped, and gets a remark.
        """
        found, mark = {}, self._decimal_mark() if self.others else None
        for name, column in self.others.items():
            if name in ignored:
                continue
            texts, lines = self.frame[column], self.frame[LINE]
            numbers, problems = self._parsed(texts, mark)
            is_filled = ~texts.str.contains(_NO_NUMBER)
            is_text = is_filled & numbers.is_null()
            words = (is_text & ~texts.is_in(list(problems))).sum()
            if name not in needed and 2 * words >= is_filled.sum():
                if numbers.count():
                    remarks.append(
                        f"{name} is no metric, since it has text in {counted(int(is_text.sum()), 'row')}, such as "
                        f"{texts.filter(is_text)[0][:40]!r} on {self.table.places([lines.filter(is_text)[0]])}."
                    )
                continue
            if column in self.unreadable:
                raise self.unreadable[column]
            if is_text.any():
                text, line = texts.filter(is_text)[0], lines.filter(is_text)[0]
                raise self.error(
                    line,
                    f"{name} {text[:40]!r} {problems.get(text, 'is not a number')}. The column has text in "
                    f"{counted(int(is_text.sum()), 'row')}. Correct or empty those cells, or give --ignore {name}",
                )
            is_percent = texts.str.ends_with("%")
            if is_percent.any() and len(bare := lines.filter(~is_percent & (numbers != 0))):
                raise self.error(bare[0], f"{name} has no % here, and has one in other rows. Write them all alike")
            found[name] = numbers
        return found


def _with_others(wanted: WantedColumns, header: Sequence[str]) -> WantedColumns:
    """Add every other column that has a heading to the wanted ones. pandas writes a missing heading as `Unnamed: 0`."""
    taken = set(wanted.columns_in(header).values())
    names = [normal_heading(heading) for at, heading in enumerate(header) if heading and at not in taken]
    names = [name for name in names if not name.startswith("unnamed:")]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{wanted.path} has two columns named {twice}. Remove or rename one.")
    return replace(
        wanted,
        optional=[*wanted.optional, *(_OTHER + name for name in names)],
        alias=lambda heading: _OTHER + heading if heading in names else wanted.alias(heading),
    )


def _from_raw_table(wanted: WantedColumns, raw: RawTable) -> Columns:
    wanted = _with_others(wanted, header_of(raw))
    table, records = table_of(wanted, raw, []), checked_records(wanted, raw, MAX_ROWS, MAX_BYTES)
    frames, unreadable = [], dict[str, InputError]()
    while batch := list(islice(records, _ROWS_AT_ONCE)):
        lines, rows, _ = zip(*batch, strict=True)
        columns = dict(zip(table.columns, zip(*rows, strict=True), strict=True))
        for name, cells in columns.items():
            if name not in unreadable and Unreadable in set(map(type, cells)):
                at = list(map(type, cells)).index(Unreadable)
                unreadable[name] = Row(table, lines[at], [], "").error(f"{table.headings[name]} {cells[at]}")
        texts = [pl.Series(name, cells, pl.String).str.strip_chars() for name, cells in columns.items()]
        frames.append(pl.DataFrame([pl.Series(LINE, lines, pl.Int64), *texts]))
    return Columns(table, pl.concat(frames, rechunk=True), unreadable)


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # One empty cell makes floats of a column of whole numbers.
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0").fill_null("")
    return column.cast(pl.String).str.strip_chars().fill_null("")


def _from_series(wanted: WantedColumns, header: list[str], series: Sequence[pl.Series]) -> Columns:
    wanted = _with_others(wanted, header)
    places, rows = wanted.columns_in(header), len(series[0])
    unused = [repr(heading[:40]) for at, heading in enumerate(header) if at not in places.values()]
    table = table_of(wanted, RawTable(header, iter(()), "row", is_typed=True, unused=unused), [])
    if rows > MAX_ROWS:
        raise too_long(wanted.path, MAX_ROWS)
    texts, unreadable = {}, {}
    for name, at in places.items():
        if series[at].dtype.is_nested() or series[at].dtype in (pl.Binary, pl.Object, pl.Duration):
            unreadable[name] = InputError(f"{wanted.path}: the column {header[at]} holds neither text nor numbers.")
            texts[name] = pl.repeat("", rows, eager=True)
        elif series[at].dtype == pl.String and series[at].str.len_bytes().cast(pl.Int64).sum() > MAX_BYTES:
            raise too_large(f"{wanted.path}, unpacked,", MAX_BYTES)
        else:
            texts[name] = _as_text(series[at])
    frame = pl.DataFrame(texts).with_columns(pl.int_range(1, rows + 1).alias(LINE))
    if (frame := frame.filter(pl.any_horizontal(pl.exclude(LINE) != ""))).is_empty():
        raise InputError(f"{wanted.path} has a header but no rows.")
    return Columns(table, frame, unreadable)


def _from_parquet(wanted: WantedColumns) -> Columns:
    content = read_bytes(wanted.path, MAX_BYTES)
    open_parquet(wanted.path, content, MAX_ROWS, MAX_BYTES)
    try:
        frame = pl.read_parquet(io.BytesIO(content))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise damaged_parquet(wanted.path, error) from error
    return _from_series(wanted, frame.columns, frame.get_columns())


def _from_pandas(wanted: WantedColumns, frame: Any) -> Columns:
    """Read a pandas frame.

    A named index counts as a column, and columns of objects are read as text, since polars refuses mixed types.
    """
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    try:
        columns = (each.astype("string") if each.dtype == object else each for _, each in frame.items())
        series = [pl.Series(each.rename(""), nan_to_null=True) for each in columns]
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{wanted.path} cannot be read ({describe(error, 120)}).") from error
    return _from_series(wanted, list(map(str, frame.columns)), series)


def read_columns(
    source: object, required: Sequence[str], optional: Sequence[str], alias: Callable[[str], str] = str
) -> Columns:
    """Read every column of a file in any format of `read_table`, or of a polars or pandas data frame."""
    wanted = WantedColumns(source if isinstance(source, Path) else Path("the data frame"), required, optional, alias)
    if isinstance(source, Path) and suffix_of(source) == ".parquet":
        columns = _from_parquet(wanted)
    elif isinstance(source, Path):
        columns = _from_raw_table(wanted, read_raw_table(wanted, MAX_ROWS, MAX_BYTES))
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        frame = source.lazy().collect()
        columns = _from_series(wanted, frame.columns, frame.get_columns())
    elif "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        columns = _from_pandas(wanted, source)
    else:
        raise InputError(f"a table is a path, or a data frame of polars or pandas, and not a {type(source).__name__}.")
    for name in (*required, *optional):
        if name in columns.unreadable:
            raise columns.unreadable[name]
    return columns
