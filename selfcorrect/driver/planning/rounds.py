"""Works out what a model must answer next: further turns of a conversation, and with --precision further items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import polars as pl

from selfcorrect.analysis.estimates import precision
from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.driver.planning.rechecks import Rechecks
from selfcorrect.driver.planning.request_plan import Cell, RequestPlan, columns_for
from selfcorrect.store.answers import AnswerStore
from selfcorrect.tasks.task import Task


def _has_enough_items(cells: Sequence[Cell], answers: pl.DataFrame, target: float) -> bool | None:
    """Return whether the headline's intervals are within `target`, or None if answers are missing."""
    task, estimates, items = cells[0].task, {}, 1
    finished = {cell.condition: rows for cell in cells if (rows := cell.rows(answers)) is not None}
    if len(finished) < len(cells):
        return None
    for name, statistics in task.paired_statistics(finished).items():
        if (headline := next((s for s in statistics if (s.metric, s.slice) == (task.headline, ALL)), None)) is None:
            return False
        estimates[name], items = Estimate.of(headline), headline.n
    bases = {cell.condition.name: estimates.get(cell.condition.baseline or "") for cell in cells}
    changes = [estimates[name].change_from(base) for name, base in bases.items() if base]
    return precision.has_enough_items([*estimates.values(), *changes], items, target)


@dataclass
class Rounds:
    """Gives a model its requests round by round, depending on its stored answers.

    All conditions of a task get the same items, so that their contrasts are paired. The round at which a model stops
    depends only on its answers, so a rerun stops at the same one.
    """

    plan: RequestPlan
    store: AnswerStore
    precision: float | None = None
    cells_at: Callable[[Task, int], list[Cell]] | None = None
    rechecks: Rechecks | None = None
    _passed: dict[tuple[str, Task], int] = field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        """Whether all requests are known from the start, so that one round is enough."""
        return self.precision is None and all(cell.is_last_turn for cell in self.plan.cells)

    def _cells(self, fingerprint: str, task: Task, answers: pl.DataFrame) -> list[Cell]:
        """Return the task's cells in the first round that is unfinished or precise enough."""
        if self.precision and self.cells_at:
            for limit in precision.limits(self.plan.num_items[task]):
                if limit > self._passed.get((fingerprint, task), 0):
                    cells = [cell.advanced(answers) for cell in self.cells_at(task, limit)]
                    if _has_enough_items(cells, answers, self.precision) is not False:
                        return cells
                    self._passed[fingerprint, task] = limit
        return [cell.advanced(answers) for cell in self.plan.cells if cell.task is task]

    def rechecks_for(self, fingerprint: str, cells: Sequence[Cell]) -> RequestPlan:
        """Return the float32 rechecks, which are a 16-bit model's last round."""
        return RequestPlan.of(
            [], self.rechecks.requests(self.store, fingerprint, cells).values() if self.rechecks else ()
        )

    def plan_for(self, fingerprint: str) -> RequestPlan:
        """Return the requests of the round that the model with this fingerprint has reached."""
        if self.is_single:
            return self.plan
        answers = self.store.read(fingerprint, columns_for(self.plan.cells))
        return RequestPlan.of(
            [cell for task in self.plan.num_items for cell in self._cells(fingerprint, task, answers)]
        )
