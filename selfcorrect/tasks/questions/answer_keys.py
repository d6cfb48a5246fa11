"""Works out which option an answer cell names: by letter or label, by text, or by position from 0 or from 1."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial

from selfcorrect.common.readers.raw_tables import Number
from selfcorrect.common.readers.tables import Row
from selfcorrect.tasks.choices import LETTERS

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_POSITION = re.compile(r"(0|[1-9]\d?)(?:\.0)?")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
# The option that each row's cell names under one way of reading it, by row number. Empty cells are left out.
_ColumnReading = dict[int, int | None]


def _by_letter(text: str, options: Sequence[str]) -> int | None:
    match = _LETTER.fullmatch(text)
    return LETTERS.index(match[1].upper()) if match and match[1].upper() in LETTERS[: len(options)] else None


def _by_text(text: str, options: Sequence[str]) -> int | None:
    if text in options:
        return options.index(text)
    same = [at for at, option in enumerate(options) if text.casefold() == option.casefold()]
    return same[0] if len(same) == 1 else None


def _by_value(text: str, options: Sequence[str]) -> int | None:
    """Find the option that holds this number, such as "3.00" or "3 km" for 3."""
    values = [Decimal(found[0]) if len(found := _NUMBER.findall(option)) == 1 else None for option in options]
    return values.index(Decimal(text)) if _NUMBER.fullmatch(text) and values.count(Decimal(text)) == 1 else None


def _by_position(first: int, text: str, options: Sequence[str]) -> int | None:
    match = _POSITION.fullmatch(text)
    return int(match[1]) - first if match and 0 <= int(match[1]) - first < len(options) else None


_AS_LETTER, _AS_TEXT, _FROM_0, _FROM_1 = "as a letter", "as an option's text", "counted from 0", "counted from 1"
_AS_VALUE = "as the number in an option"
_WAYS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    _AS_LETTER: _by_letter,
    _AS_TEXT: _by_text,
    _AS_VALUE: _by_value,
    _FROM_0: partial(_by_position, 0),
    _FROM_1: partial(_by_position, 1),
}


def _by_label(text: str, labels: Sequence[str]) -> int | None:
    bare = text.strip("().").upper()
    return labels.index(bare) if bare in labels else None


def _readings(
    column: str, rows: Sequence[Row], options: Sequence[Sequence[str]], labels: Sequence[Sequence[str]]
) -> dict[str, _ColumnReading]:
    """Return the ways of reading the column that fit all its cells, with the options that each way gives.

    If no way fits them all, the column may mix letters and texts, so both of those are returned.
    """
    texts = {at: text for at, row in enumerate(rows) if (text := row.text(column))}
    all_ways = {way: {at: read(text, options[at]) for at, text in texts.items()} for way, read in _WAYS.items()}
    # If a row labels its options, the labels replace the letters. A label is never read as a position or a value.
    labelled = {at: _by_label(text, labels[at]) for at, text in texts.items() if labels[at]}
    all_ways[_AS_LETTER] |= labelled
    fitting = {way: reading for way, reading in all_ways.items() if None not in reading.values()}
    if labelled and _AS_LETTER in fitting:
        return {way: fitting[way] for way in (_AS_LETTER, _AS_TEXT) if way in fitting}
    if _AS_TEXT in fitting:
        fitting.pop(_AS_VALUE, None)
    in_quotes = rows[0].table.is_typed and not any(isinstance(rows[at].cell(column), Number) for at in texts)
    # With lettered columns, an answer that equals an option's text means that option, unless some answer is 0.
    is_typed_out = "A" in rows[0].table.columns and not (_FROM_0 in fitting and "0" in texts.values())
    if (in_quotes or is_typed_out) and _AS_TEXT in fitting:
        return {way: fitting[way] for way in (_AS_LETTER, _AS_TEXT) if way in fitting}
    if fitting:
        return fitting
    likeliest = min(all_ways, key=lambda way: list(all_ways[way].values()).count(None))
    if likeliest in (_FROM_0, _FROM_1):
        at = next(at for at, option in all_ways[likeliest].items() if option is None)
        raise rows[at].error(
            f"{column} {texts[at][:40]!r} is none of its {len(options[at])} options {likeliest}, as other rows are"
        )
    return {way: all_ways[way] for way in (_AS_LETTER, _AS_TEXT)}


def _option(column: str, row: Row, found: dict[str, int | None], num_options: int, labels: Sequence[str]) -> int:
    """Return the one option that the ways in `found` agree on, or raise an error that explains the ambiguity."""
    options, text = {way: option for way, option in found.items() if option is not None}, row.text(column)[:40]
    if not options:
        name = f"one of the labels {', '.join(labels)}" if labels else f"a letter from A to {LETTERS[num_options - 1]}"
        raise row.error(f"{column} {text!r} is neither {name} nor an option's text")
    if len(distinct := set(options.values())) == 1:
        return distinct.pop()
    if _AS_LETTER in options:
        name = "label" if labels else "letter"
        raise row.error(f"{column} {text!r} is one option's {name} and another's text. Write the {name} in brackets")
    meanings = " or ".join(f"{LETTERS[option]} ({way})" for way, option in options.items())
    raise row.error(f"{column} {text!r} could be option {meanings}, and no other row settles it. Write letters instead")


def _is_also_a_position(text: str, options: Sequence[str]) -> bool:
    return any(_by_position(first, text, options) is not None for first in (0, 1))


def read_keys(
    columns: Sequence[str], rows: Sequence[Row], options: Sequence[Sequence[str]], labels: Sequence[Sequence[str]]
) -> tuple[list[list[int | None]], list[str]]:
    """Return the option that each column names in each row, and notes on how the columns were read.

    If a cell can be read in two ways, the other cells decide. `labels` has each row's names for its options, and is
    empty for a row whose options are lettered from A on.
    """
    readings = {column: _readings(column, rows, options, labels) for column in columns}
    counting = [ways for ways in readings.values() if ways.keys() & {_FROM_0, _FROM_1}]
    shared = set(_WAYS).intersection(*counting)
    keys, notes = [], []
    for column, ways in readings.items():
        if ways in counting:
            if not shared:
                raise rows[0].error(f"{' and '.join(columns)} count the options in different ways. Write letters")
            ways = {way: reading for way, reading in ways.items() if way in shared}
        key: list[int | None] = [None] * len(rows)
        for at in (filled := next(iter(ways.values()))):
            found = {way: reading[at] for way, reading in ways.items()}
            key[at] = _option(column, rows[at], found, len(options[at]), labels[at])
        keys.append(key)
        if filled and ways.keys() <= {_FROM_0, _FROM_1}:
            notes.append(f"{column} is read as the option's position, {next(iter(ways))}.")
        elif (
            _AS_TEXT in ways
            and filled
            and all(_is_also_a_position(rows[at].text(column), options[at]) for at in filled)
        ):
            notes.append(f"{column} is read as the option's text, and not as its position.")
    return keys, notes
