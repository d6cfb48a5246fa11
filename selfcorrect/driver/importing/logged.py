"""What every harness's log, and every table of answers, is read into."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE
from selfcorrect.analysis.estimates.seeds import Aim
from selfcorrect.driver.importing.settings import Recorded
from selfcorrect.store.answers import SCHEMA

TABLE = "a table"  # In the place of a harness's name.


class UnreadableLog(Exception):
    """The end of a sentence that says why. One such file is no reason to give up a folder of them."""


class Reported(NamedTuple):
    value: float
    se: float | None = None
    aim: Aim | None = None
    n: int | None = None  # The number of items that were scored, where the harness says.


class Stated(NamedTuple):
    """What a user's table says of a model."""

    size: int | None = None
    step: int | None = None
    family: str | None = None
    arm: str | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sample:
    item_id: str
    scores: Mapping[str, float]
    content: str  # A hash of the item, by which two logs are seen to have asked the same.
    asked: str | None  # Its prompt, without what depends on the model or on chance. None if that cannot be had.
    cluster: str | None = None  # Where several items count as one piece of evidence.
    slice: str | None = None
    prompt: str = ""
    options: Sequence[str] = ()
    logprobs: Sequence[float] = ()
    reply: str | None = None
    unscored_epochs: int = 0  # Those that its score leaves out, if it has one.


@dataclass(frozen=True, kw_only=True)
class Answers:
    """A log's samples without their texts, which can run to gigabytes and so are read again when they are stored."""

    scores: pl.DataFrame  # The columns `ABOUT_AN_ITEM`, and the metrics that are the means of their scores.
    why_unpaired: Mapping[str, str] = field(default_factory=dict)  # For each other metric.
    items_hash: str | None = None
    prompts_hash: str | None = None
    unscored_epochs: int = 0
    prompts: pl.DataFrame | None = None  # Each sample's `item_id`, hashes of its `content` and `asked`, and `length`.


@dataclass(frozen=True, kw_only=True, eq=False)
class Logged:
    """One model's results on one task, asked in one way."""

    harness: str
    version: str = ""
    path: Path
    time: float = 0
    model: str  # As the log or the table has it.
    base: str | None = None  # Of an adapter.
    size: int | None = None  # As the harness counted it.
    dtype: str | None = None
    task: str
    metrics: Mapping[str, Reported]  # The task's main one first.
    items: int
    recorded: Recorded = field(default_factory=Recorded)
    instruction: str | None = None  # Its system text.
    samples: Callable[[], pl.DataFrame]  # With their texts.
    # The rest is filled in as the logs are gathered.
    answers: Answers = field(default_factory=lambda: Answers(scores=ABOUT_AN_ITEM.to_frame()))
    source: str = ""  # A hash of its model, task and settings, which no other log of the import affects.
    variant: str = ""  # Words that tell its model from another of the same name.
    stated: Stated = field(default_factory=Stated)

    @property
    def name(self) -> str:
        """Its model's name in the sweep."""
        return f"{self.model} ({self.variant})" if self.variant else self.model

    def has_scores(self, metric: str) -> bool:
        return SCORE + metric in self.answers.scores


# By task, condition and model. A task's baseline comes first.
Cells = dict[str, dict[str, dict[str, Logged]]]


class Gathered(NamedTuple):
    cells: Cells
    everything: list[Logged]  # With the logs that others have superseded.


def logs_in(conditions: Mapping[str, Mapping[str, Logged]]) -> list[Logged]:
    return [log for models in conditions.values() for log in models.values()]


def safe_task_name(name: str) -> str:
    """A task's name goes into file names."""
    return re.sub(r"[^\w.+-]", "_", name)[:80].strip("_.") or "task"


def without_credentials(name: str) -> str:
    """A model may be named by an address, which can have a password before its host or a key in its query."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", name) if "://" in name else name


def _storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which Parquet cannot hold."""
    return text.encode(errors="replace").decode()


def frame_of(samples: Iterable[Sample]) -> pl.DataFrame:
    rows = [
        {
            "item_id": each.item_id,
            "cluster": each.cluster or each.item_id,
            "slice": each.slice,
            "content": each.content,
            "unscored_epochs": each.unscored_epochs,
            "asked": each.asked and _storable(each.asked),
            "prompt": _storable(each.prompt),
            "options": list(map(_storable, each.options)),
            "logprobs": each.logprobs,
            "reasoning": each.reply and _storable(each.reply),
            **{SCORE + name: score for name, score in each.scores.items()},
        }
        for each in samples
    ]
    scores = {name: pl.Float64() for row in rows for name in row if name.startswith(SCORE)}
    checks = {"content": pl.String(), "asked": pl.String(), "unscored_epochs": pl.Int64()}
    return pl.DataFrame(rows, {**ABOUT_AN_ITEM, **checks, **SCHEMA, **scores})
