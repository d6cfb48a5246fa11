"""Dataclass fields that are also options of the command line and of `Sweep.run`. It is cheap to import."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.common.values import convert_fields, plain

_KEY = "selfcorrect.option"
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def option(
    default: Any,
    *,
    help: str,
    flag: str | None = None,
    metavar: str | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    existing: Literal["file", "folder"] | None = None,
) -> Any:
    """Make a field an option. Its annotation is a bool, int, float, str, Path or Literal, or a Sequence of one.

    Args:
        default: Its value where it is not given.
        help: What `--help` says of it.
        flag: By default, the field's name with hyphens.
        metavar: What stands for its value in `--help`.
        least: A number's lowest value.
        above: What a number must exceed.
        most: A number's highest value.
        existing: What a path must lead to.
    """
    declared = {"help": help, "flag": flag, "metavar": metavar, "existing": existing}
    return dataclasses.field(
        default=default, metadata={_KEY: declared | {"least": least, "above": above, "most": most}}
    )


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yield the types and literal values inside an annotation, and `Sequence` if it is one."""
    if get_origin(annotation) in (Sequence, list, tuple):
        yield Sequence
    for part in get_args(annotation):
        yield from _leaves(part)
    if not get_args(annotation):
        yield annotation


@dataclass(frozen=True, kw_only=True)
class Option:
    """One option: its declaration, and the checks of a value that is given for it."""

    name: str
    default: Any
    annotation: Any
    help: str
    flag: str
    metavar: str | None
    least: float | None
    above: float | None
    most: float | None
    existing: str | None

    @property
    def is_repeatable(self) -> bool:
        return Sequence in _leaves(self.annotation)

    @property
    def choices(self) -> list[str]:
        return [each for each in _leaves(self.annotation) if isinstance(each, str)]

    @property
    def kind(self) -> type:
        """The type that the command line reads. From Python, any class in the annotation is accepted."""
        return next((each for each in _leaves(self.annotation) if each in _KINDS), str)

    def _number(self, value: float) -> float:
        for word, bound, holds in (
            ("at least", self.least, self.least is None or value >= self.least),
            ("above", self.above, self.above is None or value > self.above),
            ("at most the limit of", self.most, self.most is None or value <= self.most),
        ):
            if not holds:
                raise InputError(f"{self.flag} is {value:,}, and must be {word} {bound:,}.")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{self.flag} is {value}, and must be a finite number.")
        return value

    def _path(self, path: Path) -> Path:
        if self.existing and not (path.is_file() if self.existing == "file" else path.is_dir()):
            raise InputError(f"{self.flag} needs a {self.existing}, and there is none at {path}.")
        return path

    def _one(self, value: Any) -> Any:
        kind: Any = self.kind
        classes = tuple(each for each in _leaves(self.annotation) if isinstance(each, type))
        if kind in (int, float) and not isinstance(value, bool):
            if isinstance(value, numbers.Integral if kind is int else numbers.Real):
                return self._number(kind(value))
        elif kind in (str, Path) and isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            if kind is Path:
                return self._path(Path(text))
            return pick(text, self.choices, self.flag) if self.choices else text
        elif isinstance(value, tuple(set(classes) - {Sequence, int, type(None)})):
            return value
        raise InputError(f"{self.flag} takes {_KINDS[kind]}, and was given {value!r:.60}.")

    def checked(self, value: Any) -> Any:
        """Return a given value, checked and converted. A repeatable option also accepts a single value."""
        if (value := plain(value)) is None:
            return self.default
        if not self.is_repeatable:
            return self._one(value)
        return tuple(map(self._one, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


def fields_of(owner: Any) -> Sequence[dataclasses.Field[Any]]:
    """Return a dataclass's fields, or none for any other class, since one without options need not be a dataclass."""
    return dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()


class HasOptions:
    """A base for dataclasses, some of whose fields are made by `option`."""

    def __post_init__(self) -> None:
        """Convert options to plain Python values.

        Other fields are converted only if they are NumPy scalars, since a task may keep any data.
        """
        for field in fields_of(self):
            if _KEY in field.metadata or getattr(getattr(self, field.name, None), "shape", None) == ():
                convert_fields(self, plain, field.name)

    @classmethod
    def options(cls) -> dict[str, Option]:
        if any(isinstance(value, dataclasses.Field) for base in cls.__mro__ for value in vars(base).values()):
            raise InputError(f"{cls.__name__} has options, so it needs @dataclass(frozen=True, kw_only=True).")
        options = {}
        for field in fields_of(cls):
            if declared := field.metadata.get(_KEY):
                annotation = get_type_hints(cls)[field.name] if isinstance(field.type, str) else field.type
                named = declared | {"flag": declared["flag"] or f"--{field.name.replace('_', '-')}"}
                options[field.name] = Option(name=field.name, default=field.default, annotation=annotation, **named)
        return options

    def option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options()}

    def with_options(self, given: Mapping[str, Any]) -> Self:
        """Return a copy with the `given` options that it has, after checking all of its options."""
        values = {name: each.checked(given.get(name, getattr(self, name))) for name, each in self.options().items()}
        return dataclasses.replace(self, **values) if values else self  # type: ignore[type-var]
