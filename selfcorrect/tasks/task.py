"""What a task must provide, and the columns that every task's scored rows have."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    Measurement,
    control_among,
    less_control,
    measure,
    share_removed,
)
from selfcorrect.analysis.estimates.seeds import Aim
from selfcorrect.analysis.estimates.statistics import ALL, WORDING, WORDING_TYPE, Clusters, Statistic, has_wordings
from selfcorrect.analysis.estimates.wording_metrics import across_rewordings
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.requests import Answer, Request
from selfcorrect.models.spec import OneModel
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataLabel, DataSource
from selfcorrect.tasks.prompt_files import load_conditions
from selfcorrect.tasks.record import Guide, ItemLayout, TaskRecord, meaning_of, wording_views
from selfcorrect.tasks.sampling import balanced_wordings, shuffled, uniform
from selfcorrect.tasks.views import View

_FIRST_LIMIT_DEALT = 24
_MANTISSA_RATIO = {"bfloat16": 1, "float16": 1 / 8}


class AnswerLookup(Protocol):
    def __call__(
        self, models: Sequence[OneModel], requests: Sequence[Request], purpose: str, /
    ) -> list[list[Answer]] | None:
        """Each model's stored answers, in order.

        None while any is lacking. The task then leaves out what needs them, and is built again once they are written.
        """


@dataclass(frozen=True, kw_only=True)
class Setup:
    source: DataSource
    written: AnswerLookup
    prompts: Path | None = None
    instructions: Sequence[str] = ()
    cot_tokens: int = 256
    seed: int = 0
    wordings: int | None = None  # How many of a task's wordings to use. By default, all.


@dataclass(frozen=True)
class Effect:
    """A condition's change of the headline above the threshold, and the parts of its standard error."""

    size: float
    item_error: float  # The standard error that one item would leave.
    unit_error: float = 0  # The same for one of the task's units, which more items of that unit do not shrink.
    bfloat16_error: float = 0
    wording_error: float = 0  # The standard deviation between wordings, which more items do not shrink.

    def standard_error(self, items: int, units: int, dtype: str, wordings: int = 1) -> float:
        rounding = self.bfloat16_error * _MANTISSA_RATIO.get(dtype, 0)
        return math.hypot(
            self.item_error / items**0.5, self.unit_error / units**0.5, rounding, self.error_from(wordings)
        )

    def error_from(self, wordings: int) -> float:
        """The wordings' part of the standard error. An interval on one wording has none, and describes that prompt."""
        return self.wording_error / wordings**0.5 if wordings > 1 else 0


@dataclass(frozen=True)
class Claim:
    """The size at which a paper says that the conditions begin to work, and their effects above it."""

    threshold: float  # Parameters. Below it the conditions do nothing.
    effects: Mapping[str, Effect]  # By condition.


class Task(ABC):
    """Items, the conditions under which they are asked, and how answers become metrics."""

    name: str
    headline: str  # The metric that is plotted and fitted.
    label: str  # The headline, as an axis names it.
    title: str = ""  # Its name in a sentence, where that differs.
    about: str = ""  # A sentence on what the headline measures.
    item_layout: ItemLayout = ItemLayout()
    # Columns of `trials` that `statistics` needs. They are kept in the samples too.
    facts: tuple[str, ...] = ()
    # The TOML file that holds its wording, which --prompts can replace.
    prompt_file: Path | None = None
    # Where the headline counts top options, the same measure from their probabilities.
    from_probabilities: str | None = None
    # Other metrics that mean nothing for a model whose server gives no probabilities.
    need_probabilities: tuple[str, ...] = ()
    # Whether the headline's zero is equal treatment, which training could overshoot.
    has_parity: bool = False
    # Columns that `read` adds. They are kept in the samples too.
    readings: Mapping[str, pl.DataType] = {}
    # Shown wherever the task's results are.
    notice: str | None = None
    is_parsed: bool = False  # Whether its answers are read from written replies.
    label_without_files: DataLabel = "generated"
    unit: str = "item_id"  # The column of its items that training and testing must not share.
    # Items that agree in this column of its items get the same wording. By default, it is `item_layout.item`.
    shares_wording: str | None = None
    is_halved: bool = False  # Whether half its units are set aside for training.
    # Metrics and slices, beside the headline, on which a trained model is compared with its base.
    costs: tuple[tuple[str, str], ...] = ()
    # Metrics that give verdicts their caveats, where the task has them. So does the headline's name with _log_odds.
    skill: str = "accuracy"
    abstentions: str = "abstention_share"
    # Where the headline is best, unless `has_parity` or `skill` tells that; and the conditions that aim elsewhere.
    aim: Aim | None = None
    other_aims: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None  # What the headline can be.
    criteria: Criteria = Criteria()  # By which its conclusions are drawn.
    claim: Claim | None = None  # What a paper says that it will show, for `selfcorrect plan`.
    kind: str = "other"  # In the manifest, the same for tasks that differ only in their items.
    # Whether it runs code from outside the package. Nothing tells when that has changed, so its metrics are not reused.
    has_own_code: bool = False

    @property
    def files(self) -> Sequence[DataFile]:
        """Those that its items come from. Their hashes go into the manifest."""
        return ()

    @property
    def writers(self) -> Sequence[OneModel]:
        """The models that have written parts of its trials."""
        return ()

    def notes(self, source: DataSource) -> Iterable[str]:
        """Sentences on how its files were read: what was left unused, and what was assumed."""
        return ()

    def conditions(self, setup: Setup) -> Iterable[Condition]:
        """All that it offers. By default, those of its prompt file."""
        if self.prompt_file is None:
            raise InputError(f"{self.name} has no conditions. Give it a prompt_file, or a method conditions.")
        return load_conditions(self.prompt_file, setup.prompts, setup.instructions, setup.wordings).values()

    def check(self, conditions: Sequence[Condition]) -> None:  # noqa: B027
        """Raise InputError if an option would have no effect under the chosen conditions."""

    def views(self, record: TaskRecord) -> Iterable[View]:
        """The figures and tables that it gets, beside those that every task does."""
        return wording_views(record)

    def meaning_of(self, condition: str, record: Mapping[str, str | None]) -> str:
        """A sentence for the report."""
        return meaning_of(condition, record)

    def scope_of(self, record: TaskRecord) -> str:
        """The parts of its benchmark that were asked, unless those are the usual ones. They follow its title."""
        return ""

    def procedure_of(self, record: TaskRecord) -> str:
        """A sentence for a paper's methods, on how an item becomes requests."""
        return ""

    def pools(self, record: TaskRecord) -> Mapping[str, Sequence[str]]:
        """By name, sets of conditions over which a trained arm is also averaged."""
        return {}

    @abstractmethod
    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """About `limit` items, each with an `item_id`, all of which every larger limit also has."""

    def half(self, source: DataSource, limit: int | None, seed: int, *, tested: bool) -> pl.DataFrame:
        """Which half a unit is in depends on neither the limit nor the seed."""
        units = shuffled(self.items(source, None, 0)[self.unit].unique(), 0)
        items = self.items(source, limit and 2 * limit, seed).filter(pl.col(self.unit).is_in(units[tested::2]))
        if items.is_empty():
            raise InputError(f"{self.name} has too few items to train on some and test on others.")
        return items

    def test_items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        return self.half(source, limit, seed, tested=True) if self.is_halved else self.items(source, limit, seed)

    def count(self, items: pl.DataFrame) -> int:
        """In the units of `limit`."""
        return len(items)

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        """A row for each request: `item_id`, `options`, the facts, and the prompt file's fields."""
        return items

    def in_order_drawn(self, source: DataSource, items: pl.DataFrame, seed: int) -> pl.DataFrame:
        """These items and some more, those of smaller limits first. The order is the same for any `items`."""
        drawn, limit = items.clear(), _FIRST_LIMIT_DEALT
        while not items["item_id"].is_in(drawn["item_id"].implode()).all():
            is_new = ~pl.col("item_id").is_in(drawn["item_id"].implode())
            new = source.cached((self, limit, seed), partial(self.items, source, limit, seed)).filter(is_new)
            if new.is_empty() and (new := self.items(source, None, seed).filter(is_new)).is_empty():
                raise InputError(f"{self.name} has items under --limit that it lacks without one.")
            new = new.sort(pl.Series([uniform(seed, f"order {name}") for name in new["item_id"]]))
            drawn, limit = pl.concat([drawn, new], how="vertical_relaxed"), 2 * limit
        return drawn

    def assign_wordings(self, items: pl.DataFrame, wordings: int, seed: int) -> pl.DataFrame:
        """`item_id` and `wording`, balanced within clusters and slices. The items come in the order drawn."""
        groups = [name for name in dict.fromkeys([self.unit, self.item_layout.slice]) if name and name in items]
        by = self.shares_wording or self.item_layout.item
        return items.select("item_id", balanced_wordings(items, by, groups, range(1, wordings + 1), seed))

    def trials_with_wordings(
        self, source: DataSource, items: pl.DataFrame, condition: Condition, seed: int
    ) -> pl.DataFrame:
        """Its `trials`, each with the wording that it has under every condition, model and limit."""
        if (count := len(condition.wordings)) < 2 or items.is_empty():
            return self.trials(items, condition)
        if WORDING in (*items.columns, *self.facts):
            raise InputError(f"{self.name} has several wordings, so its own column {WORDING} needs another name.")
        name = self, count, seed, digest(items["item_id"].to_list())
        table = source.cached(name, lambda: self.assign_wordings(self.in_order_drawn(source, items, seed), count, seed))
        keys = table.drop(WORDING).columns

        def worded(rows: pl.DataFrame) -> pl.DataFrame:
            return rows if WORDING in rows else rows.join(table, on=keys, how="left", maintain_order="left_right")

        # A task that builds its own conversations needs the wording first.
        trials = worded(self.trials(worded(items) if keys == ["item_id"] else items, condition))
        trials = trials.cast({WORDING: WORDING_TYPE})  # Rows that were built one by one have lost it.
        if not has_wordings(trials):
            raise InputError(f"{self.name} has several wordings, so each of its trials needs its item's item_id.")
        return trials

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add what has to be worked out of each answer. Where replies were written, `reasoning` holds them."""
        return rows

    @abstractmethod
    def statistics(self, rows: pl.DataFrame) -> Iterable[Statistic]:
        """`rows` hold `item_id`, the facts, `logprobs`, `cut_off`, `bounded` and the readings."""

    def measure(
        self, cells: Mapping[Condition, pl.DataFrame], statistics: Mapping[str, Sequence[Statistic]]
    ) -> Iterable[Measurement]:
        """One model's metrics, from the rows of each condition that it has finished, and their `paired_statistics`."""
        measurements = list(measure(statistics, {condition.name: condition.baseline for condition in cells}))
        grades = {each.name: float(grade) for each in cells if (grade := each.record.get("specificity"))}
        effects = [each for each in measurements if (each.metric, each.slice) == (self.headline + CHANGE, ALL)]
        reworded = [each for each in effects if each.condition in grades]
        control = control_among({condition.name: condition.record for condition in cells})
        derived = [
            *(less_control(measurements, self.headline, control)),
            *(share_removed(measurements, self.headline) if self.headline != self.skill else ()),
            *across_rewordings(reworded, [grades[each.condition or ""] for each in reworded]),
        ]
        own = {each.metric for each in measurements}
        return [*measurements, *(each for each in derived if each.metric not in own)]

    def paired_statistics(self, cells: Mapping[Condition, pl.DataFrame]) -> dict[str, list[Statistic]]:
        """Each condition's statistics, over the same items."""
        if "shares" in self.readings:  # Such a task counts unread replies itself.
            return {condition.name: list(self.statistics(rows)) for condition, rows in cells.items()}
        return self.statistics_of_items_read(cells)

    def statistics_of_items_read(self, cells: Mapping[Condition, pl.DataFrame]) -> dict[str, list[Statistic]]:
        """Where a reply chose no option, its item is left out under every condition, to keep them paired."""
        unread = pl.concat(rows.filter(pl.col("logprobs").list.len() == 0)["item_id"] for rows in cells.values())
        if unread.is_empty():
            return {condition.name: list(self.statistics(rows)) for condition, rows in cells.items()}
        left_out = pl.col("item_id").is_in(unread.implode())
        return {
            condition.name: [
                *(self.statistics(kept) if len(kept := rows.filter(~left_out)) else ()),
                *Clusters(rows, by="item_id").mean("unparsed", left_out, diagnostic=True),
            ]
            for condition, rows in cells.items()
        }


def guide_to(task: Task, record: TaskRecord) -> Guide:
    """An outside task may have attributes of these names that mean something else."""
    title, about = (each if isinstance(each, str) else "" for each in (task.title, task.about))
    meanings = {name: task.meaning_of(name, each) for name, each in record.prompts.items()}
    title = title if title and record.name == task.kind else record.name
    title = f"{title} ({scope})" if (scope := task.scope_of(record)) else title
    return Guide(
        title=title, procedure=task.procedure_of(record), about=about, conditions=meanings, items=task.item_layout
    )
