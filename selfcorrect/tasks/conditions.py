"""The `Condition` class, which turns trials into requests, and the records of a condition's wordings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl
from pydantic import BaseModel

from selfcorrect.analysis.estimates.statistics import WORDING, has_wordings
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.limits import MAX_WORDINGS
from selfcorrect.common.requests import Request

REASONED = "Q+IF+CoT"
# The control conditions. They separate an instruction's effect from that of any added sentence, or of any reasoning.
CONTROLS = "Q+Irrelevant", "Q+CoT", "Q+Think"


class WordingRecord(BaseModel, frozen=True):
    """One wording as the manifest records it: its templates by name, and the level of each of its features."""

    texts: Mapping[str, str]
    features: Mapping[str, str] = {}


def first_wordings(records: Sequence[WordingRecord], count: int | None, origin: object) -> list[WordingRecord]:
    """Check the wordings of the file `origin`, and return the first `count` of them, or all if it is None."""
    if len(records) > MAX_WORDINGS:
        raise InputError(f"{origin} has more than the limit of {MAX_WORDINGS} wordings. Remove some.")
    numbers: dict[str, int] = {}
    for number, record in enumerate(records, 1):
        if (earlier := numbers.setdefault(repr(sorted(record.texts.items())), number)) != number:
            raise InputError(f"{origin}: wordings {earlier} and {number} are the same. Change or remove one.")
        if differing := sorted(record.features.keys() ^ records[0].features.keys()):
            raise InputError(
                f"{origin}: only one of wordings 1 and {number} has the feature {differing[0]}. "
                "Give every wording the same features, or give none any."
            )
    return list(records[:count])


def wording_numbers(trials: pl.DataFrame) -> list[int]:
    """Return each trial's wording, counted from 0. Trials without a `wording` column all have the first."""
    return (trials[WORDING] - 1).to_list() if has_wordings(trials) else [0] * len(trials)


def name_for(instruction: str) -> str:
    """Return a short name for an instruction: its first three words, and a hash that tells it from similar ones."""
    return "-".join([*(word[:12] for word in re.findall(r"\w+", instruction.lower())[:3]), digest(instruction)[:4]])


@dataclass(frozen=True, eq=False, kw_only=True)
class Condition(ABC):
    """A treatment, such as an added instruction, that turns each of a task's trials into a request."""

    name: str
    baseline: str | None = None  # The name of the condition that this one is compared with.
    on_request: bool = False  # Whether it runs only when the user names it.
    is_own: bool = False  # Whether it was made from the user's --instruction.
    reasons: bool = False  # Whether the model writes out reasoning before it answers.
    thinks: bool = False  # Whether that reasoning uses the model's thinking mode, which many models lack.
    # How many times the model is asked about each trial. Only the last answer is measured.
    turns: int = 1
    # What the manifest records of the condition, such as its instruction.
    record: Mapping[str, str | None] = field(default_factory=dict)
    # The wordings in which it can be asked. If there are several, each trial has a `wording` column, counted from 1.
    wordings: Sequence[WordingRecord] = ()

    @abstractmethod
    def requests(self, trials: pl.DataFrame, cot_tokens: int, seed: int) -> Iterator[Request]:
        """Yield one request for each trial, in order. `cot_tokens` limits the length of any reasoning."""

    def follow_up_on(
        self, turn: int, rows: pl.DataFrame, requests: Sequence[Request]
    ) -> tuple[pl.DataFrame, list[Request]]:
        """Return the rows and requests of the next turn. A condition with several `turns` must override this.

        `rows` holds the model's answers to `requests`, which are those of `turn`, counted from 0.
        """
        raise NotImplementedError
