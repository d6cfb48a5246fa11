"""What a condition must provide, and the kind that is only templates in a prompt file."""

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
# The conditions that tell an instruction's effect from that of any sentence, and from that of any reasoning.
CONTROLS = "Q+Irrelevant", "Q+CoT", "Q+Think"


class WordingRecord(BaseModel, frozen=True):
    """What the manifest keeps of one wording: its templates by name, and the level of each feature."""

    texts: Mapping[str, str]
    features: Mapping[str, str] = {}


def first_wordings(records: Sequence[WordingRecord], count: int | None, origin: object) -> list[WordingRecord]:
    """The first `count` of a file's wordings, or all of them."""
    if len(records) > MAX_WORDINGS:
        raise InputError(f"{origin} has more than the limit of {MAX_WORDINGS} wordings.")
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
    """Each trial's wording, counted from 0. Trials that were dealt none have the first."""
    return (trials[WORDING] - 1).to_list() if has_wordings(trials) else [0] * len(trials)


def name_for(instruction: str) -> str:
    """Short enough for a table, and different for any other text."""
    return "-".join([*(word[:12] for word in re.findall(r"\w+", instruction.lower())[:3]), digest(instruction)[:4]])


@dataclass(frozen=True, eq=False, kw_only=True)
class Condition(ABC):
    """How a trial becomes a conversation."""

    name: str
    baseline: str | None = None  # The condition that it is contrasted with.
    on_request: bool = False  # Run only where it is named.
    is_own: bool = False  # Made from an --instruction.
    reasons: bool = False
    thinks: bool = False  # It reasons in the model's own thinking mode, which many models lack.
    # How often the model is asked about each trial. The last answer is the one that is measured.
    turns: int = 1
    # Its wording, and whatever else the manifest should say of it.
    record: Mapping[str, str | None] = field(default_factory=dict)
    # The ways in which it can be asked. With several, its trials have a column `wording` that numbers them from 1.
    wordings: Sequence[WordingRecord] = ()

    @abstractmethod
    def requests(self, trials: pl.DataFrame, cot_tokens: int, seed: int) -> Iterator[Request]:
        """One for each of the trials, in their order."""

    def follow_up_on(
        self, turn: int, rows: pl.DataFrame, requests: Sequence[Request]
    ) -> tuple[pl.DataFrame, list[Request]]:
        """The next turn's facts and requests, from this turn's `rows`, which hold the model's answers."""
        raise NotImplementedError
