"""The records that every log and every table of answers is read into."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE
from selfcorrect.analysis.estimates.seeds import Aim
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.numbers import SMALLEST_MODEL, parse_number, split_size
from selfcorrect.common.readers.tables import Row
from selfcorrect.driver.importing.reading.settings import LogSettings
from selfcorrect.models.runs.table import as_first_spelled, count_in
from selfcorrect.store.answers import SCHEMA

MAX_TASKS = 60
TABLE = "a table"  # The value of `LoggedResult.harness` for results that come from a table.


class UnreadableLog(Exception):
    """A log cannot be read.

    It is left out with a note, and the import goes on. The message is a clause that says why, such as "it names no
    model".
    """


class ReportedMetric(NamedTuple):
    """A metric as the harness reported it."""

    value: float
    se: float | None = None
    aim: Aim | None = None
    n: int | None = None  # The number of items that were scored, where the harness says.


class ModelFacts(NamedTuple):
    """What a user's table says of a model."""

    size: int | None = None
    step: int | None = None
    family: str | None = None
    arm: str | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One item of a log, with its scores and texts."""

    item_id: str
    scores: Mapping[str, float]
    content: str  # A hash of the item, which shows whether two logs asked the same item.
    asked: str | None  # The prompt without its model-specific or random parts, or None if the log lacks that.
    cluster: str | None = None  # Items that share a cluster are resampled together.
    slice: str | None = None
    prompt: str = ""
    options: Sequence[str] = ()
    logprobs: Sequence[float] = ()
    reply: str | None = None
    unscored_epochs: int = 0  # The number of repeats of the item that got no score.


@dataclass(frozen=True, kw_only=True)
class Answers:
    """A log's samples without their texts, which can run to gigabytes and so are read again when they are stored."""

    scores: pl.DataFrame  # The columns `ABOUT_AN_ITEM`, and the per-item scores of each metric that is their mean.
    why_unpaired: Mapping[str, str] = field(default_factory=dict)  # Why each other metric has no per-item scores.
    items_hash: str | None = None
    prompts_hash: str | None = None
    unscored_epochs: int = 0
    prompts: pl.DataFrame | None = None  # Each sample's `item_id`, hashes of its `content` and `asked`, and `length`.


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedResult:
    """One model's results on one task, asked in one way."""

    harness: str
    version: str = ""
    path: Path
    time: float = 0
    model: str  # The model's name in the log or the table.
    base: str | None = None  # The base model, if this is an adapter.
    size: int | None = None  # The number of parameters, if the harness counted them.
    dtype: str | None = None
    task: str
    metrics: Mapping[str, ReportedMetric]  # The task's main metric comes first.
    items: int  # The number of items.
    recorded: LogSettings = field(default_factory=LogSettings)  # The settings that tell models and conditions apart.
    instruction: str | None = None  # The system prompt.
    samples: Callable[[], pl.DataFrame]  # A function that reads the samples, and returns `frame_of` them.
    # A format's reader does not set the fields below. They are filled in once all logs are read.
    answers: Answers = field(default_factory=lambda: Answers(scores=ABOUT_AN_ITEM.to_frame()))
    source: str = ""  # A hash of its model, task and settings, which no other log of the import affects.
    variant: str = ""  # Words that tell its model from another of the same name.
    stated: ModelFacts = field(default_factory=ModelFacts)

    @property
    def name(self) -> str:
        """Its model's name in the sweep."""
        return f"{self.model} ({self.variant})" if self.variant else self.model

    def has_scores(self, metric: str) -> bool:
        return SCORE + metric in self.answers.scores


class LogFormat(NamedTuple):
    """One harness's way of writing logs. Its reader's module defines it, and `formats.FORMATS` lists it."""

    harness: str
    suffixes: tuple[str, ...]  # The lower-case suffixes of the files to look for in a folder.
    # A function that says, from a file's path and first bytes, whether it is a log in this format.
    recognises: Callable[[Path, bytes], bool]
    # A function that reads a log, or raises `UnreadableLog`. Its second argument has the --task names, in lower case.
    read: Callable[[Path, Sequence[str]], list[LoggedResult]]


# The results by task, condition and model. A task's baseline is its first condition.
Cells = dict[str, dict[str, dict[str, LoggedResult]]]


class ImportedResults(NamedTuple):
    cells: Cells
    everything: list[LoggedResult]  # Every result, including those that a later or larger log replaced.


def logs_in(conditions: Mapping[str, Mapping[str, LoggedResult]]) -> list[LoggedResult]:
    return [log for models in conditions.values() for log in models.values()]


def safe_task_name(name: str) -> str:
    """Return a task's name in a form that can go into file names."""
    return re.sub(r"[^\w.+-]", "_", name)[:80].strip("_.") or "task"


def without_credentials(name: str) -> str:
    """Remove any password or query from a model's name, if that is an address."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", name) if "://" in name else name


def _storable(text: str) -> str:
    """Replace any half of a surrogate pair, which JSON can spell and Parquet cannot hold."""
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


def _size_in_row(row: Row) -> int | None:
    if not (text := row.text("size")):
        return None
    number, unit = split_size(text)
    try:
        size = parse_number(number, row.table.decimal_mark) * unit
    except ValueError as error:
        raise row.error(f"size {text[:40]!r} {error}") from error
    if not SMALLEST_MODEL <= size < 1e18:
        raise row.error(f"size {text[:40]!r} is no number of parameters. Give it a unit, as in 8B or 135M")
    return round(size)


def model_facts_in(row: Row, spellings: dict[str, str]) -> ModelFacts:
    family, arm = (as_first_spelled(row.text(column), spellings) for column in ("family", "arm"))
    return ModelFacts(_size_in_row(row), count_in(row, "step"), family, arm, count_in(row, "seed"))


def check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise InputError(f"this import has {count:,} tasks, and the limit is {MAX_TASKS}. Choose some with --task.")
