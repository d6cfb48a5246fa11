"""Expands tasks and conditions into the requests that a model must answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from selfcorrect.analysis.estimates.statistics import WORDING, has_wordings
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.requests import Request
from selfcorrect.runtime.jobs import effort
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Cell:
    """One task under one condition, at one turn of the conversation.

    `trials` has a row for each request, with its `key`, its `item_id`, the task's facts and any `wording`. `earlier`
    holds the cells of the turns before.
    """

    task: Task
    condition: Condition
    trials: pl.DataFrame
    requests: Sequence[Request]
    earlier: tuple["Cell", ...] = ()

    @classmethod
    def of(
        cls, task: Task, condition: Condition, trials: pl.DataFrame, requests: list[Request], *earlier: "Cell"
    ) -> "Cell":
        if len(requests) != len(trials):
            raise InputError(f"{task.name}: {condition.name} gives {len(requests)} requests for {len(trials)} trials.")
        if lacking := [name for name in ("item_id", *task.facts) if name not in trials.columns]:
            raise InputError(f"{task.name}: its trials have no column {lacking[0]}.")
        keys = pl.Series("key", [request.key for request in requests], pl.String)
        kept = dict.fromkeys(["item_id", *task.facts, *([WORDING] if has_wordings(trials) else [])])
        return cls(task, condition, trials.select(keys, *kept), requests, earlier)

    @cached_property
    def version(self) -> str:
        """A hash of the trials, which changes whenever the cell asks something else."""
        return digest(self.trials.write_ndjson())

    @property
    def is_last_turn(self) -> bool:
        return len(self.earlier) + 1 == self.condition.turns

    @cached_property
    def is_parsed(self) -> bool:
        """Whether its answers are read from written replies, rather than from the probabilities of options."""
        return any(not request.options for request in self.requests)

    def rows(self, answers: pl.DataFrame) -> pl.DataFrame | None:
        """Return the trials joined with their answers, or None if any answer is missing."""
        rows = self.trials.join(answers, on="key", maintain_order="left")
        return self.task.read(rows) if len(rows) == len(self.trials) else None

    def advanced(self, answers: pl.DataFrame) -> "Cell":
        """Return this cell at the first turn that lacks answers, or at the last turn if none does."""
        if self.is_last_turn or (rows := self.rows(answers)) is None:
            return self
        following = self.condition.follow_up_on(len(self.earlier), rows, self.requests)
        return Cell.of(self.task, self.condition, *following, *self.earlier, self).advanced(answers)

    def name_of(self, key: str) -> str:
        return f"{self.task.name} item {self.trials.filter(key=key)['item_id'][0]} under {self.condition.name}"


def columns_for(cells: Iterable[Cell]) -> list[str]:
    """Return the columns of the answers that these cells need. Reasoning is long, so it is read only if used."""
    columns = ["logprobs", "cut_off", "bounded"]
    if any(cell.is_parsed or cell.condition.turns > 1 for cell in cells):
        columns.append("reasoning")
    return columns


@dataclass(frozen=True)
class RequestPlan:
    """The distinct requests of some cells, in the order in which they run. `keys` has the key of each."""

    cells: list[Cell]
    requests: list[Request]
    keys: list[str]
    num_items: dict[Task, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls, cells: list[Cell], others: Iterable[Request] = (), num_items: dict[Task, int] | None = None
    ) -> "RequestPlan":
        by_key = {request.key: request for request in others}
        for turn in (turn for cell in cells for turn in (*cell.earlier, cell)):
            by_key.update(zip(turn.trials["key"].to_list(), turn.requests, strict=True))
        # Sorted by text, requests that share a prefix share a batch. Reasoning goes first, so that the
        # quick requests are left to even out the replicas at the end.
        keys = sorted(by_key, key=lambda key: (by_key[key].reasoning is None, by_key[key].messages))
        return cls(cells, [by_key[key] for key in keys], keys, num_items or {})

    @cached_property
    def efforts(self) -> NDArray[np.float64]:
        return np.array([effort(request) for request in self.requests])

    @cached_property
    def numbered(self) -> pl.DataFrame:
        return pl.DataFrame({"key": self.keys}, schema={"key": pl.String}).with_row_index("number")

    def name_of(self, number: int) -> str:
        key = self.keys[number]
        return next((cell.name_of(key) for cell in self.cells if key in cell.trials["key"]), "a request for a reply")


def _same_prompts(cells: Sequence[Cell]) -> Iterator[tuple[Cell, Cell]]:
    for first, second in combinations([cell for cell in cells if cell.is_last_turn and cell.requests], 2):
        if first.task is second.task and first.trials["key"].equals(second.trials["key"]):
            yield first, second


def make_plan(
    grid: Mapping[Task, Sequence[Condition]], source: DataSource, *, limit: int | None, cot_tokens: int, seed: int
) -> RequestPlan:
    """Return the requests for the first turn of every task under each of its conditions."""
    cells, num_items = [], {}
    for task, conditions in grid.items():
        items = task.test_items(source, limit, seed)
        num_items[task] = task.count(items)
        for condition in conditions:
            trials = task.trials_with_wordings(source, items, condition, seed)
            cells.append(Cell.of(task, condition, trials, list(condition.requests(trials, cot_tokens, seed))))
    for first, second in _same_prompts(cells):
        raise InputError(
            f"in {first.task.name}, {first.condition.name} and {second.condition.name} give the same prompts, "
            "so their contrast would be zero by construction. Change or remove one."
        )
    return RequestPlan.of(cells, num_items=num_items)
