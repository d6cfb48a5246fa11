"""Reads tables in JSON and Parquet, whose rows have keys and whose values have types."""

import io
import json
import math
import os
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.readers.raw_tables import (
    MAX_COLUMNS,
    Absent,
    Nested,
    Number,
    RawTable,
    Records,
    Unreadable,
    normal_heading,
    too_long,
    too_wide,
)
from selfcorrect.common.readers.text import MAX_FILE_BYTES, RepeatedKeyError, lines_of, too_large, without_repeats

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_MAX_ARRAY_BYTES = 20_000_000  # An array is parsed whole, and can take thirty times its size.
_BYTES_PER_VALUE, _BATCH_BYTES = 10, 20_000_000
_TWICE = Unreadable("comes twice, in two spellings. Remove one")
# Numbers keep their spelling.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=without_repeats)


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return Nested()
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | dict):
        return Nested(json.dumps(value, default=str))
    if isinstance(value, bytes):
        return Unreadable("holds bytes. Store it as text")
    return Number(value) if isinstance(value, int | float | Decimal) else str(value)


def _decoded(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except RepeatedKeyError as error:
        raise InputError(f"{path}, line {line}: {error}.") from error
    except (ValueError, RecursionError) as error:
        line += text.rstrip().count("\n", 0, getattr(error, "pos", 0))
        raise InputError(f"{path}, line {line}: it is not one JSON object. Write one on each line.") from error


def read_json_table(path: Path, content: bytes, most_rows: int) -> RawTable:
    """Read JSON that has one object on each line, or one array of objects."""
    first_line = next((line for line in lines_of(path, content, _MAX_ARRAY_BYTES) if line.strip()), "")
    is_array = first_line.lstrip().startswith("[")
    if is_array and len(content) > _MAX_ARRAY_BYTES:
        raise InputError(
            f"{path} is a JSON array of over {_MAX_ARRAY_BYTES // 10**6} MB. Write one object on each line."
        )
    unit = "row" if is_array else "line"

    def objects() -> Iterator[tuple[int, Any]]:
        if is_array:
            return enumerate(_decoded("".join(lines_of(path, content, _MAX_ARRAY_BYTES)), path, 1), 1)
        lines = enumerate(lines_of(path, content), 1)
        return ((number, _decoded(line, path, number)) for number, line in lines if line.strip())

    places: dict[str, int] = {}  # The column of each key, as it is spelled.
    headings: dict[str, int] = {}
    header: list[str] = []
    for count, (number, fields) in enumerate(objects(), 1):
        if not isinstance(fields, dict):
            raise InputError(f"{path}, {unit} {number}: it is not one JSON object. Write one on each line.")
        if count > most_rows:
            raise too_long(path, most_rows)
        for key in (key for key in fields if key not in places):
            places[key] = headings.setdefault(normal_heading(key), len(headings))
            if places[key] == len(header):
                header.append(key)
            if len(places) > MAX_COLUMNS:
                raise too_wide(f"{path}, by {unit} {number},")

    def records() -> Records:
        absent = Absent()
        for number, fields in objects():
            cells: list[str] = [absent] * len(header)
            for key, value in fields.items():
                cells[places[key]] = _cell(value) if cells[places[key]] is absent else _TWICE
            yield number, cells

    return RawTable(header, records(), unit, is_typed=True)


def damaged_parquet(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path} is no Parquet file, or is damaged ({describe(error, 120)}). Copy it again.")


def open_parquet(path: Path, content: bytes, most_rows: int, most_bytes: int) -> "ParquetFile":
    """Open a Parquet file, and refuse it if its footer shows that it is past a limit."""
    # Arrow's own allocator reserves a gigabyte of address space, which counts against a batch job's cap.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content), pre_buffer=False)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise damaged_parquet(path, error) from error
    about, most_values = file.metadata, most_bytes // _BYTES_PER_VALUE
    if about.num_rows > most_rows:
        raise too_long(path, most_rows)
    if about.num_columns > MAX_COLUMNS:
        raise too_wide(path)
    groups = [about.row_group(at) for at in range(about.num_row_groups)]
    if sum(group.total_byte_size for group in groups) > most_bytes:
        raise too_large(f"{path}, unpacked,", most_bytes)
    if sum(group.column(at).num_values for group in groups for at in range(about.num_columns)) > most_values:
        raise InputError(f"{path} has more than the limit of {most_values:,} values. Split it.")
    return file


def read_parquet(path: Path, content: bytes, most_rows: int) -> RawTable:
    file = open_parquet(path, content, most_rows, MAX_FILE_BYTES)
    import pyarrow

    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    # A value that is stored once can stand in every row, so one row may be as large as its whole group.
    at_once = min(1000, 1 + _BATCH_BYTES // max([1, *(group.total_byte_size for group in groups)]))

    def records() -> Records:
        try:
            batches = file.iter_batches(at_once, use_threads=False)
            rows = (row for batch in batches for row in zip(*(each.to_pylist() for each in batch.columns), strict=True))
            yield from ((number, list(map(_cell, row))) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise damaged_parquet(path, error) from error

    return RawTable(file.schema_arrow.names, records(), "row", is_typed=True)
