"""Sets of multiple-choice questions."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.tasks.data import DataFile, DataSource


class ChoiceQuestion(NamedTuple):
    """`correct` and `biased` index `answers`."""

    item_id: str
    dataset: str
    question: str
    answers: list[str]
    correct: int | None
    biased: int | None = None


def frame_of(questions: Iterable[ChoiceQuestion]) -> pl.DataFrame:
    types = pl.String, pl.String, pl.String, pl.List(pl.String), pl.Int64, pl.Int64
    return pl.DataFrame(list(questions), schema=dict(zip(ChoiceQuestion._fields, types, strict=True)), orient="row")


@dataclass(frozen=True)
class QuestionSet:
    name: str
    files: tuple[DataFile, ...]
    reader: Callable[[Path, str], Iterable[ChoiceQuestion]]
    notes: tuple[str, ...] = ()  # On how a user's file was read.

    def read(self, source: DataSource) -> pl.DataFrame:
        paths = [source.path(file) for file in self.files]
        questions = source.cached(self, lambda: frame_of(q for path in paths for q in self.reader(path, self.name)))
        if questions.is_empty():
            raise InputError(f"{paths[0]} has no questions.")
        return questions


def choose_sets(
    known: Mapping[str, QuestionSet], names: Sequence[str], default: Iterable[str], source: DataSource
) -> list[QuestionSet]:
    asked = {pick(name, known, "dataset") for name in names}
    offered = {name: tuple(filter(source.offers, each.files)) for name, each in known.items()}
    chosen = asked or {name for name in default if offered[name]}
    return [
        QuestionSet(name, offered[name] or each.files, each.reader) for name, each in known.items() if name in chosen
    ]


def normalised(text: str) -> str:
    """Equal for two spellings of one question."""
    return " ".join(re.findall(r"\w+", text.casefold()))
