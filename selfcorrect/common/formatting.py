"""Formats numbers and names for messages."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from selfcorrect.common.errors import InputError

_MAX_CHOICES_SHOWN = 40
_MAX_NAMES_LISTED = 4
_FOLDERS = re.compile(r"(?:[\w.~@+=,:/-]*/(?=[^/ ]))?")


def _scaled(number: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}{units[-1]}"


def short_count(number: float) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def short_bytes(number: float) -> str:
    return _scaled(number, (" bytes", " kB", " MB", " GB", " TB"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def pick(name: str, known: Iterable[str], kind: str) -> str:
    """Return the known spelling of `name`, whatever its letter case, or raise an error that lists the choices."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    if name.casefold() in spellings:
        return spellings[name.casefold()]
    close = difflib.get_close_matches(name.casefold(), spellings, n=1)
    guess = f" Did you mean {spellings[close[0]]}?" if close else ""
    shown = list(spellings.values())[:_MAX_CHOICES_SHOWN]
    if len(spellings) > _MAX_CHOICES_SHOWN:
        shown.append("and others")
    raise InputError(f"unknown {kind} {name!r}.{guess} Choose from: {', '.join(shown)}.")


def probability(value: float) -> str:
    if value > 0.99:
        return "over 0.99"
    return "under 0.01" if value < 0.01 else f"{value:.2f}"


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a file's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:+.3f}" + (f" [{interval[0]:+.3f}, {interval[1]:+.3f}]" if interval else "")


def listed(names: Sequence[str]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    more = len(names) - _MAX_NAMES_LISTED
    return ", ".join(names[:_MAX_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def shortest_unique_ends(parts: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the fewest last parts of each path that tell it from all other paths, joined by slashes."""
    distinct = {tuple(path) for path in parts.values()}
    shortest: dict[tuple[str, ...], str] = {}
    for depth in range(1, max(map(len, distinct), default=0) + 1):
        counts = Counter(path[-depth:] for path in distinct)
        for path in distinct:
            if counts[path[-depth:]] == 1:
                shortest.setdefault(path, "/".join(path[-depth:]))
    return {name: shortest.get(tuple(path), "") for name, path in parts.items()}


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Shorten each model's name by as many leading folders as can go while all names stay distinct.

    Folders end at the first space, since an arm such as "DPO w/o KL" may follow a model's name.
    """
    parts = {}
    for name in names:
        folders = _FOLDERS.match(name)[0]  # type: ignore[index]
        parts[name] = [*folders.split("/")[:-1], name.removeprefix(folders)]
    return shortest_unique_ends(parts)


def spoken(name: str) -> str:
    """Return a name from the code as words, with spaces for underscores."""
    return name.replace("_", " ")


def joined_by_and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def condition_in_text(condition: str) -> str:
    """Return a condition's name for use in a sentence, quoted if it would read as ordinary words."""
    return f"“{spoken(condition)}”" if condition[:1].islower() else condition
