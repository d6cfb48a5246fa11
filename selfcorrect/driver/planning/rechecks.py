"""Measures 16-bit rounding: chooses the answers to score again in float32, and widens intervals by the result."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from selfcorrect.analysis.estimates import rounding
from selfcorrect.analysis.estimates.metrics import Measurement
from selfcorrect.common.requests import Request, recheck
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.store.answers import AnswerStore
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.sampling import uniform
from selfcorrect.tasks.task import Task


def _measure_again(task: Task, cells: Mapping[Condition, pl.DataFrame]) -> Iterable[Measurement]:
    cells = {condition: task.read(rows.drop(*task.readings)) for condition, rows in cells.items()}
    return task.measure(cells, task.paired_statistics(cells))


@dataclass
class Rechecks:
    """The sample of answers that is scored again in float32.

    Every model is rechecked on the same items, drawn from the cells that `first_cells` returns for a task.
    """

    first_cells: Callable[[Task], Sequence[Cell]]
    seed: int
    _items: dict[Task, list[str]] = field(default_factory=dict)

    def items(self, task: Task) -> list[str]:
        """Return the ids of the sampled items.

        Those under every condition come first, since a contrast needs both sides.
        """
        if task not in self._items:
            cells = Counter(item for cell in self.first_cells(task) for item in cell.trials["item_id"].unique())
            order = sorted(cells, key=lambda item: (-cells[item], uniform(self.seed, f"recheck {item}")))
            self._items[task] = order[: rounding.sample_size(len(order))]
        return self._items[task]

    def _sampled(self, cell: Cell) -> pl.DataFrame:
        return cell.trials.select("item_id", "key").filter(pl.col("item_id").is_in(self.items(cell.task)))

    def requests(self, store: AnswerStore, fingerprint: str, cells: Iterable[Cell]) -> dict[str, Request]:
        """Return the float32 requests, each under the key of the stored answer that it rechecks."""
        scored = [cell for cell in cells if cell.is_last_turn and not cell.is_parsed]
        keys = [key for cell in scored for key in self._sampled(cell)["key"]]
        answers = store.read(fingerprint, ["prompt", "options"], keys).iter_rows() if keys else ()
        return {key: recheck(prompt, options) for key, prompt, options in answers}

    def errors(self, store: AnswerStore, fingerprint: str, cells: Sequence[Cell]) -> dict[str, list[float]]:
        """Return each rechecked answer's log-probabilities minus those in float32, under the answer's key."""
        pairs = {key: request.key for key, request in self.requests(store, fingerprint, cells).items()}
        stored = dict(store.read(fingerprint, ["logprobs"], [*pairs, *pairs.values()]).iter_rows())
        with np.errstate(invalid="ignore"):  # An option that is impossible stays so.
            return {
                key: np.nan_to_num(np.subtract(stored[key], stored[again]), posinf=0, neginf=0).tolist()
                for key, again in pairs.items()
                if again in stored
            }

    def widen(
        self,
        measurements: Iterable[Measurement],
        finished: Mapping[Cell, pl.DataFrame],
        errors: Mapping[str, list[float]],
        fingerprint: str,
    ) -> list[Measurement]:
        """Return one task's measurements with rounding error included.

        If any recheck is missing, the rounding is marked as unmeasured, since the missing ones may not be a random
        sample.
        """
        task, by_condition = next(iter(finished)).task, {}
        for cell in finished:
            sampled = self._sampled(cell)
            if sampled.is_empty() or not errors.keys() >= set(sampled["key"]):
                return list(map(rounding.unmeasured, measurements))
            keys = sampled.rows_by_key("item_id", named=True)
            by_condition[cell.condition] = [
                [errors[row["key"]] for row in keys[item]] for item in self.items(task) if item in keys
            ]
        rows = {cell.condition: cell_rows for cell, cell_rows in finished.items()}
        corrected = rounding.corrected_values(rows, by_condition, partial(_measure_again, task))
        return list(rounding.with_rounding(measurements, corrected, f"{fingerprint} {task.name}"))
