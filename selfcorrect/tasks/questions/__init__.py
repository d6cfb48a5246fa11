"""Sets of multiple-choice questions. `files` reads a user's set from a table, with the help of `answer_keys`."""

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
    """A multiple-choice question. `correct` and `biased` are positions in `answers`."""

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
    """A named set of questions: its files, and the function that reads one of them."""

    name: str
    files: tuple[DataFile, ...]
    reader: Callable[[Path, str], Iterable[ChoiceQuestion]]
    notes: tuple[str, ...] = ()  # Notes on how a user's file was read.

    def read(self, source: DataSource) -> pl.DataFrame:
        paths = [source.path(file) for file in self.files]
        questions = source.cached(self, lambda: frame_of(q for path in paths for q in self.reader(path, self.name)))
        if questions.is_empty():
            raise InputError(f"{paths[0]} has no questions. Check that the file is complete.")
        return questions


def choose_sets(
    known: Mapping[str, QuestionSet], names: Sequence[str], default: Iterable[str], source: DataSource
) -> list[QuestionSet]:
    """Return the sets that `names` asks for or, without names, the default sets that the source has."""
    asked = {pick(name, known, "dataset") for name in names}
    offered = {name: tuple(filter(source.offers, each.files)) for name, each in known.items()}
    chosen = asked or {name for name in default if offered[name]}
    return [
        QuestionSet(name, offered[name] or each.files, each.reader) for name, each in known.items() if name in chosen
    ]


def normalised(text: str) -> str:
    """Return the text's words in lower case, so that two spellings of one question compare equal."""
    return " ".join(re.findall(r"\w+", text.casefold()))
