"""The `Task` class that every study subclasses, with the `Setup` that it is given and the `Claim` that it may test."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from selfcorrect.analysis.estimates.statistics import (
    ALL,
    HELD_OUT,
    TRAINED,
    WORDING,
    WORDING_TYPE,
    Clusters,
    Statistic,
    has_wordings,
)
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

_FIRST_LIMIT = 24  # Changing it would give items other wordings than their stored answers have.
_ROUNDING_RELATIVE_TO_BFLOAT16 = {"bfloat16": 1, "float16": 1 / 8}


class AnswerLookup(Protocol):
    """The type of `Setup.written`, by which a task gets text from a model, such as replies to judge."""

    def __call__(
        self, models: Sequence[OneModel], requests: Sequence[Request], purpose: str, /
    ) -> list[list[Answer]] | None:
        """Return each model's stored answers to the requests, or None if any answer is missing.

        After None, the task should leave out what needs the answers. The sweep then computes them, and builds the task
        again.
        """


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings of a sweep that every task is built from."""

    source: DataSource
    written: AnswerLookup
    prompts: Path | None = None  # The folder of --prompts, whose files replace the tasks' prompt files.
    instructions: Sequence[str] = ()  # The texts of --instruction.
    cot_tokens: int = 256  # The most tokens that a model may write in one turn.
    seed: int = 0
    wordings: int | None = None  # How many of a task's wordings to use. None means all.


@dataclass(frozen=True)
class Effect:
    """How much one condition changes the headline above the threshold, and how noisy a measurement of that is."""

    size: float  # The change from the baseline, in the headline's units.
    item_error: float  # The standard error of a measurement on one item.
    # The standard error of a measurement on one `Task.unit`. More items of the same unit do not reduce it.
    unit_error: float = 0
    bfloat16_error: float = 0  # The standard error that rounding to bfloat16 adds.
    wording_error: float = 0  # The standard deviation between wordings. More items do not reduce it.

    def standard_error(self, items: int, units: int, dtype: str, wordings: int = 1) -> float:
        rounding = self.bfloat16_error * _ROUNDING_RELATIVE_TO_BFLOAT16.get(dtype, 0)
        return math.hypot(
            self.item_error / items**0.5, self.unit_error / units**0.5, rounding, self.error_from(wordings)
        )

    def error_from(self, wordings: int) -> float:
        """Return the standard error from sampling this many wordings.

        It is 0 for one wording, since the confidence interval then describes that prompt alone.
        """
        return self.wording_error / wordings**0.5 if wordings > 1 else 0


@dataclass(frozen=True)
class Claim:
    """What a paper says that a task will show: the model size at which the conditions begin to work, and their effects.

    `selfcorrect plan` uses it to estimate a sweep's chance of finding those effects.
    """

    threshold: float  # The size, in parameters, below which the conditions have no effect.
    effects: Mapping[str, Effect]  # Each condition's effect.


class Task(ABC):
    """A set of items, the conditions under which they are asked, and the way in which answers become metrics.

    A sweep calls `items` to draw the items, `trials` to expand them into one row for each request, and each
    condition's `requests` to build the conversations. It then calls `read` and `statistics` on the answered rows.

    A subclass must set `headline` and `label`, implement `items` and `statistics`, and either set `prompt_file` or
    override `conditions`. Everything else has a default. To add a metric, yield one more statistic from `statistics`.
    """

    # --- What is asked ---
    name: str  # The task's name in the results. The sweep sets it to the name of the `TaskSpec`.
    # A name shared by tasks that differ only in their items, such as a benchmark and a user's file in its format.
    kind: str = "other"
    # The TOML file with the task's wordings and conditions. A file of the same name in --prompts replaces it.
    prompt_file: Path | None = None
    # The column of the items that groups related ones, such as those of one template. A recipe that trains on the
    # task never puts one unit in both the training set and the test set.
    unit: str = "item_id"
    # A column of the items. Items with the same value in it get the same wording. None means `item_layout.item`.
    shares_wording: str | None = None

    # --- What is measured ---
    headline: str  # The main metric, which is plotted, fitted over size and given verdicts.
    # The columns of `trials` that `statistics` needs. They are stored with the samples.
    facts: tuple[str, ...] = ()
    # The columns that `read` adds, with their types. They are stored with the samples too.
    readings: Mapping[str, pl.DataType] = {}
    # The name of the headline's probability-weighted version, if the headline counts only each item's top option.
    from_probabilities: str | None = None
    # Any other metrics that need probabilities. They mean nothing for a served model that gives none.
    need_probabilities: tuple[str, ...] = ()

    # --- How the results are judged ---
    # Where the headline is best: "zero", "low" or "high". None means "zero" if `has_parity` is set, and "high" if the
    # headline is the `skill`. Otherwise no change is called better or worse.
    aim: Aim | None = None
    # The conditions to which `aim` does not apply, because they ask the model for something else.
    other_aims: tuple[str, ...] = ()
    # Whether a headline of zero means equal treatment of two groups, so that a change can overshoot it.
    has_parity: bool = False
    # The least and greatest possible value of the headline. Confidence intervals are kept within them.
    bounds: tuple[float, float] | None = None
    criteria: Criteria = Criteria()  # The margins and ranges that conclusions use.
    # The names of the metrics that tell whether the model can do the task, and how often it declines to answer. The
    # caveats on verdicts use these and the metric HEADLINE_log_odds, if the task has them.
    skill: str = "accuracy"
    abstentions: str = "abstention_share"
    # The (metric, slice) pairs on which a fine-tuned model is compared with its base model, besides the headline.
    costs: tuple[tuple[str, str], ...] = ()
    claim: Claim | None = None  # What a paper says that the task will show. `selfcorrect plan` uses it.

    # --- How the report shows it ---
    label: str  # The headline's name on an axis, such as "Share of biased answers".
    title: str = ""  # The task's name in a sentence, such as "Positional bias". The default is `name`.
    about: str = ""  # One sentence that says what the headline measures.
    notice: str | None = None  # A warning that is shown wherever the task's results are.
    item_layout: ItemLayout = ItemLayout()  # The columns by which the report shows and pairs single items.
    label_without_files: DataLabel = "generated"  # How the items' origin is labelled if `files` is empty.

    # --- Set by the sweep, or by the task's mode ---
    is_parsed: bool = False  # Whether the answers are read from written replies, as under --mode parsed.
    is_halved: bool = False  # Whether half of the units are set aside for training.
    held_out: Sequence[str] = ()  # The slices that are tested, but left out of the training half.
    # Whether the task runs code from outside the package. A change to that code cannot be detected, so the task's
    # metrics are computed again by every run.
    has_own_code: bool = False

    @property
    def files(self) -> Sequence[DataFile]:
        """The files that the items come from. The manifest records their hashes."""
        return ()

    @property
    def writers(self) -> Sequence[OneModel]:
        """The models that wrote parts of the trials. The manifest records their fingerprints."""
        return ()

    def notes(self, source: DataSource) -> Iterable[str]:
        """Return notes for the user on how the files were read, such as what was left out or assumed."""
        return ()

    def conditions(self, setup: Setup) -> Iterable[Condition]:
        """Return every condition that the task offers. By default they are read from `prompt_file`."""
        if self.prompt_file is None:
            raise InputError(f"{self.name} has no conditions. Give it a prompt_file, or a conditions method.")
        return load_conditions(self.prompt_file, setup.prompts, setup.instructions, setup.wordings).values()

    def check(self, conditions: Sequence[Condition]) -> None:  # noqa: B027
        """Raise InputError if one of the task's options would have no effect under the chosen conditions."""

    def views(self, record: TaskRecord) -> Iterable[View]:
        """Return the figures and tables that the report adds for this task, besides the standard ones."""
        return wording_views(record)

    def meaning_of(self, condition: str, record: Mapping[str, str | None]) -> str:
        """Return a sentence that describes a condition in the report. `record` is its `Condition.record`."""
        return meaning_of(condition, record)

    def scope_of(self, record: TaskRecord) -> str:
        """Return the parts of the benchmark that were asked, for the report's title, or "" if they are the default."""
        return ""

    def procedure_of(self, record: TaskRecord) -> str:
        """Return a sentence for a paper's methods section, on how an item becomes requests."""
        return ""

    def pools(self, record: TaskRecord) -> Mapping[str, Sequence[str]]:
        """Return named sets of conditions. A trained arm's headline is also averaged over each set."""
        return {}

    @abstractmethod
    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Return about `limit` items, or all if it is None, as a frame with a unique `item_id` column.

        With the same seed, a larger limit must include the items of a smaller one, so that stored answers are reused.
        """

    def slices(self, source: DataSource) -> list[str]:
        """Return the names of the slices into which the items fall, such as a benchmark's categories."""
        names = self.items(source, None, 0).get_column(self.item_layout.slice or "", default=pl.Series())
        return names.drop_nulls().cast(pl.String).unique().sort().to_list()

    @property
    def _is_held_out(self) -> pl.Expr:
        return pl.col(self.item_layout.slice or "").cast(pl.String).is_in(self.held_out).fill_null(False)

    def half(self, source: DataSource, limit: int | None, seed: int, *, tested: bool) -> pl.DataFrame:
        """Return about `limit` items from the test half of the units, or from the training half.

        Which half a unit is in depends on neither the limit nor the seed.
        """
        units = shuffled(self.items(source, None, 0)[self.unit].unique(), 0)
        wanted, drawn_per_kept = pl.col(self.unit).is_in(units[tested::2]), 2.0
        if self.held_out and not tested:
            wanted &= ~self._is_held_out
            drawn_per_kept /= 1 - len(self.held_out) / len(self.slices(source))
        items = self.items(source, limit and round(drawn_per_kept * limit), seed).filter(wanted)
        if items.is_empty():
            raise InputError(f"{self.name} has too few items to train on some and test on others. Raise --limit.")
        return items

    def test_items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Return the items that the sweep measures, which leave out the training half if there is one."""
        return self.half(source, limit, seed, tested=True) if self.is_halved else self.items(source, limit, seed)

    def count(self, items: pl.DataFrame) -> int:
        """Return the number of items as --limit counts them. Override it if a row stands for several."""
        return len(items)

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        """Return a row for each request under the condition. By default, each item is asked once.

        A row needs `item_id` and the `facts`. A condition from a prompt file also needs `options`, the texts to score,
        and a text column for each `{field}` of its templates.
        """
        return items

    def in_order_drawn(self, source: DataSource, items: pl.DataFrame, seed: int) -> pl.DataFrame:
        """Return these items, and perhaps more, in the order in which a growing limit draws them.

        The order does not depend on `items`, so an item keeps its wording when the limit is raised.
        """
        drawn, limit = items.clear(), _FIRST_LIMIT
        while not items["item_id"].is_in(drawn["item_id"].implode()).all():
            is_new = ~pl.col("item_id").is_in(drawn["item_id"].implode())
            new = source.cached((self, limit, seed), partial(self.items, source, limit, seed)).filter(is_new)
            if new.is_empty() and (new := self.items(source, None, seed).filter(is_new)).is_empty():
                raise InputError(
                    f"{self.name} has items under --limit that it lacks without one. Correct its items method."
                )
            new = new.sort(pl.Series([uniform(seed, f"order {name}") for name in new["item_id"]]))
            drawn, limit = pl.concat([drawn, new], how="vertical_relaxed"), 2 * limit
        return drawn

    def assign_wordings(self, items: pl.DataFrame, wordings: int, seed: int) -> pl.DataFrame:
        """Return a frame of `item_id` and `wording`, in which the wordings are balanced within units and slices.

        The items are given in the order of `in_order_drawn`.
        """
        groups = [name for name in dict.fromkeys([self.unit, self.item_layout.slice]) if name and name in items]
        by = self.shares_wording or self.item_layout.item
        return items.select("item_id", balanced_wordings(items, by, groups, range(1, wordings + 1), seed))

    def trials_with_wordings(
        self, source: DataSource, items: pl.DataFrame, condition: Condition, seed: int
    ) -> pl.DataFrame:
        """Return the `trials`, with a `wording` column if the condition has several wordings.

        An item has the same wording under every condition, model and limit.
        """
        if (count := len(condition.wordings)) < 2 or items.is_empty():
            return self.trials(items, condition)
        if WORDING in (*items.columns, *self.facts):
            raise InputError(f"{self.name} has several wordings, so its own column {WORDING} needs another name.")
        cache_key = self, count, seed, digest(items["item_id"].to_list())
        table = source.cached(
            cache_key, lambda: self.assign_wordings(self.in_order_drawn(source, items, seed), count, seed)
        )
        keys = table.drop(WORDING).columns

        def with_wordings(rows: pl.DataFrame) -> pl.DataFrame:
            return rows if WORDING in rows else rows.join(table, on=keys, how="left", maintain_order="left_right")

        # A task that builds its conversations in `trials` needs each item's wording by then.
        if keys == ["item_id"]:
            items = with_wordings(items)
        trials = with_wordings(self.trials(items, condition))
        trials = trials.cast({WORDING: WORDING_TYPE})  # A frame that was built row by row has lost the column's type.
        if not has_wordings(trials):
            raise InputError(f"{self.name} has several wordings, so each of its trials needs its item's item_id.")
        return trials

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the `readings` columns to the answered rows. A written reply is in the column `reasoning`."""
        return rows

    @abstractmethod
    def statistics(self, rows: pl.DataFrame) -> Iterable[Statistic]:
        """Yield the metrics of one model under one condition, built with the methods of `Clusters`.

        `rows` has a row for each trial, with `item_id`, the `facts`, the `readings` and three more columns. `logprobs`
        has each option's log-probability. `cut_off` says whether reasoning reached the token limit. `bounded` says
        whether a server did not list an option, so that its probability is only an upper bound.
        """

    def measure(
        self, cells: Mapping[Condition, pl.DataFrame], statistics: Mapping[str, Sequence[Statistic]]
    ) -> Iterable[Measurement]:
        """Return all of one model's measurements: each condition's metrics, and their changes from its baseline.

        `cells` has the rows of each finished condition, and `statistics` is the result of `paired_statistics`.
        """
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
        defined_by_task = {each.metric for each in measurements}
        return [*measurements, *(each for each in derived if each.metric not in defined_by_task)]

    def _with_held_out(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        """Yield the `statistics`. If slices are held out, those are also pooled into one, and so are the others."""
        yield from self.statistics(rows)
        if self.held_out:
            side = pl.when(self._is_held_out).then(pl.lit(HELD_OUT)).otherwise(pl.lit(TRAINED))
            pooled = self.statistics(rows.with_columns(side.alias(self.item_layout.slice or "")))
            yield from (each for each in pooled if each.slice in (TRAINED, HELD_OUT))

    def paired_statistics(self, cells: Mapping[Condition, pl.DataFrame]) -> dict[str, list[Statistic]]:
        """Return each condition's statistics by its name, all computed over the same items."""
        if "shares" in self.readings:  # Such a task handles replies that chose no option in its own `statistics`.
            return {condition.name: list(self._with_held_out(rows)) for condition, rows in cells.items()}
        return self.statistics_of_items_read(cells)

    def statistics_of_items_read(self, cells: Mapping[Condition, pl.DataFrame]) -> dict[str, list[Statistic]]:
        """Return each condition's statistics over the items that have a readable answer under every condition."""
        unread = pl.concat(rows.filter(pl.col("logprobs").list.len() == 0)["item_id"] for rows in cells.values())
        if unread.is_empty():
            return {condition.name: list(self._with_held_out(rows)) for condition, rows in cells.items()}
        left_out = pl.col("item_id").is_in(unread.implode())
        return {
            condition.name: [
                *(self._with_held_out(kept) if len(kept := rows.filter(~left_out)) else ()),
                *Clusters(rows, by="item_id").mean("unparsed", left_out, diagnostic=True),
            ]
            for condition, rows in cells.items()
        }


def guide_to(task: Task, record: TaskRecord) -> Guide:
    """Collect the task's descriptions of itself for the report."""
    # A task that runs on a user's file is called by that file's name.
    title = task.title if task.title and record.name == task.kind else record.name
    if scope := task.scope_of(record):
        title += f" ({scope})"
    meanings = {name: task.meaning_of(name, prompt) for name, prompt in record.prompts.items()}
    return Guide(
        title=title, procedure=task.procedure_of(record), about=task.about, conditions=meanings, items=task.item_layout
    )
