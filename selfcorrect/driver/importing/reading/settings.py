"""Sorts a log's settings by what a difference in them would mean. Values are hashed, since any could be a secret."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from fnmatch import translate
from functools import cache
from typing import Any, NamedTuple

from selfcorrect.common.files import digest

# Any other text may hold a key or a password, whatever it is called, and so only its hash goes into a name.
_SHOWN = re.compile(r"(?:torch_)?dtype|backend|quantization|(?:reasoning_)?effort|verbosity")
_HIDDEN = re.compile(r"key|secret|pass|pin$|token$|credential|auth", re.IGNORECASE)
_LARGEST_SHOWN = 10**6
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")  # A Python function's address in memory.


class Rank(IntEnum):
    """A setting's priority for going into a condition's or a model's name, when several differ together."""

    ALWAYS = 0
    FIRST = 1
    LAST = 2


class Setting(NamedTuple):
    hash: str
    word: str  # It stands for the value in a name, and is empty for a default.
    rank: Rank = Rank.LAST


Settings = dict[str, Setting]  # A setting's name is its keys in the log, joined by dots.


@dataclass(frozen=True)
class LogSettings:
    """A log's settings, without the harmless ones."""

    condition: Settings = field(default_factory=dict)  # How the model was asked. Every unknown setting is here.
    model: Settings = field(default_factory=dict)  # How the model was chosen and loaded.
    observed: Settings = field(default_factory=dict)  # What the harness found out about the model, if it could.
    run: Settings = field(default_factory=dict)  # What may differ between models on a curve, such as results and seeds.

    @property
    def parts(self) -> tuple[Settings, ...]:
        return self.condition, self.model, self.observed, self.run

    def without(self, names: Collection[str]) -> "LogSettings":
        """Return a copy in which these settings distinguish only runs, and not models or conditions."""
        moved = {key: each for part in self.parts for key, each in part.items() if is_named(key, names)}
        condition, model, observed = ({key: part[key] for key in part if key not in moved} for part in self.parts[:3])
        return LogSettings(condition, model, observed, self.run | moved)


class KnownKeys(NamedTuple):
    """The keys that a harness is known to write, by the part of `LogSettings` that they belong to.

    Each field has patterns separated by spaces, and a key stands for all that is under it.
    """

    harmless: str
    model: str
    observed: str
    run: str


def is_named(key: str, names: Iterable[str]) -> bool:
    return any(f".{name}.".casefold() in f".{key}.".casefold() for name in names)


def setting(key: str, value: object, rank: Rank = Rank.LAST, word: str | None = None) -> Setting:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    hashed, name = digest(_ADDRESS.sub(">", json.dumps(value, sort_keys=True))), key.rpartition(".")[2][:30]
    is_small_number = isinstance(value, int | float) and abs(value) < _LARGEST_SHOWN and not _HIDDEN.search(name)
    if word is None and (isinstance(value, bool) or is_small_number or _SHOWN.fullmatch(name)):
        word = f"{name}={str(value)[:20]}"
    return Setting(hashed, f"{name}-{hashed[:4]}" if word is None else word, rank)


def flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key that has a value. Empty ones are skipped, since a harness's versions differ in those."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", []):
            yield f"{prefix}{key}", value


@cache
def _pattern(keys: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(key + end) for key in keys.split() for end in ("", ".*")) or "(?!)")


def sort_settings(record: Mapping[str, Any], fields: KnownKeys) -> LogSettings:
    recorded, patterns = LogSettings(), list(map(_pattern, fields))
    places: list[Settings] = [{}, recorded.model, recorded.observed, recorded.run]
    for key, value in flattened(record):
        matching = (place for place, pattern in zip(places, patterns, strict=True) if pattern.match(key))
        next(matching, recorded.condition)[key] = setting(key, value)
    return recorded


def hashes(settings: Settings) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((key, each.hash) for key, each in settings.items()))


def _values(variants: Iterable[Settings], keys: Sequence[str]) -> set[tuple[str | None, ...]]:
    return {tuple(each[key].hash if key in each else None for key in keys) for each in variants}


def differing(variants: Sequence[Settings]) -> list[str]:
    """Return the keys on which the variants do not all agree, in order of rank."""
    ranks = {key: each.rank for variant in variants for key, each in sorted(variant.items())}
    return sorted((key for key in ranks if len(_values(variants, [key])) > 1), key=lambda key: (ranks[key], key))


def words_for(variants: Sequence[Settings]) -> list[tuple[str, ...]]:
    """Return, for each variant, the fewest words that distinguish it from the others."""
    keys: list[str] = []
    for key in differing(variants):
        is_always = any(each[key].rank == Rank.ALWAYS for each in variants if key in each)
        if is_always or len(_values(variants, [*keys, key])) > len(_values(variants, keys)):
            keys.append(key)
    words: list[tuple[str, ...]] = []
    for number, each in enumerate(variants, 1):
        own = tuple(sorted(each[key].word for key in keys if key in each and each[key].word))
        words.append((*own, f"variant-{number}") if own in words else own)
    return words
