"""Reads numbers and model sizes as people type them."""

import math
import re
from collections.abc import Iterable

# One mark before exactly three digits can be a decimal mark or a thousands separator.
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"([-+−]?\d*([.,])\d+)\s*(?:[a-zA-Z%]*|[eE][-+]?\d+)")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([.,' ])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
_PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_UNITS = {
    **dict.fromkeys(["k", "thousand", "thousands"], 1e3),
    **dict.fromkeys(["m", "mn", "mio", "million", "millions"], 1e6),
    **dict.fromkeys(["b", "bn", "g", "mrd", "billion", "billions"], 1e9),
    **dict.fromkeys(["t", "tn", "trillion", "trillions"], 1e12),
}
_SIZE = re.compile(rf"[~≈]?(.*?)\s*({'|'.join(_UNITS)})?(?:\s*param(?:eter)?s)?", re.IGNORECASE | re.DOTALL)
_UNIT_AS_POINT = re.compile(r"(\d+)([mbt])(\d{1,2})", re.IGNORECASE)  # BLOOM's 1b7 is 1.7B.
_EXPERTS_TIMES_SIZE = re.compile(r"([1-9]\d{0,3}) ?[x×] ?(\d[\d.,]* ?[a-z]+)", re.IGNORECASE)
_TOTAL_AND_ACTIVE = re.compile(
    r"(.+?[a-z])[-_ /(]+(?:a[\d.,]+ ?[mbt]|[\d.,]+ ?[mbt] activ(?:e|ated))\)?", re.IGNORECASE
)
_POWER_OF_TEN = re.compile(r" ?[x×·*] ?10(?:\^([-+]?\d+)|([⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+))$")
_RAISED = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
_LONGEST = 100
# No language model is smaller. A bare number under this is in some unit that the table does not give.
SMALLEST_MODEL = 1e5


class AmbiguousNumberError(ValueError):
    """A number such as 1,234 has two readings, and nothing in its file decides between them."""


def parse_number(text: str, decimal_mark: str | None = None) -> float:
    """Read a number as people type it. `decimal_mark` is the one that the rest of the file uses."""
    if len(text) > _LONGEST:
        raise ValueError("is not a number")
    text = " ".join(re.sub("[−–‐‑] ?", "-", text).replace("’", "'").split())  # noqa: RUF001
    text = _POWER_OF_TEN.sub(lambda power: "e" + (power[1] or power[2].translate(_RAISED)), text)
    grouped = _GROUPED.fullmatch(text)
    if _EITHER_WAY.fullmatch(text):
        if decimal_mark is None and "," in text:
            as_decimal, as_thousands = text.replace(",", "."), text.replace(",", "")
            raise AmbiguousNumberError(f"could mean {as_decimal} or {as_thousands}; write one of those")
        if (decimal_mark or ".") in text:
            grouped = None
    if grouped:
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    text = text.replace(",", ".")
    if not _PLAIN.fullmatch(text) or not math.isfinite(number := float(text)):
        raise ValueError("is not a number")
    return number


def decimal_mark_of(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the numbers that can be read in only one way, or None if they do not agree."""
    matches = filter(None, (_DECIMAL.fullmatch(text.strip()) for text in texts if len(text) <= _LONGEST))
    marks = {match[2] for match in matches if not _EITHER_WAY.fullmatch(match[1].lstrip("−"))}
    return marks.pop() if len(marks) == 1 else None


def split_size(text: str) -> tuple[str, float]:
    """Split a size such as 6.4B into the text of its number and its unit's multiplier."""
    if len(text := text.strip()) > _LONGEST:
        return text, 1
    if pointed := _UNIT_AS_POINT.fullmatch(text):
        return f"{pointed[1]}.{pointed[3]}", _UNITS[pointed[2].casefold()]
    match = _SIZE.fullmatch(text)
    assert match is not None
    return match[1], _UNITS.get((match[2] or "").casefold(), 1)


def split_mixture(text: str) -> tuple[str, int] | None:
    """Split a mixture of experts, such as 8x7B or 30B-A3B, into a size and how many times it goes into the total."""
    if len(text) > _LONGEST:
        return None
    if experts := _EXPERTS_TIMES_SIZE.fullmatch(text):
        return experts[2], int(experts[1])
    return (total[1], 1) if (total := _TOTAL_AND_ACTIVE.fullmatch(text)) else None
