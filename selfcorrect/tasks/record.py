"""What a sweep's manifest keeps of a task."""

from collections.abc import Iterable
from typing import Any

import polars as pl
from pydantic import BaseModel

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.metrics import CHANGE, DIAGNOSTICS, LESS_CONTROL, LOG_ODDS, level_of
from selfcorrect.analysis.estimates.ranges import SHARE, UNBOUNDED, Bounds, of_difference, with_possible_intervals
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL, Aim
from selfcorrect.common.formatting import spoken
from selfcorrect.tasks.guide import Guide, meaning_of
from selfcorrect.tasks.views import View
from selfcorrect.tasks.wordings import WordingRecord

_DIFFERENCES = CHANGE, LESS_CONTROL, VS_BASE, VS_CONTROL


class TaskRecord(BaseModel):
    name: str
    kind: str
    headline: str
    label: str
    from_probabilities: str | None
    has_parity: bool
    notice: str | None
    data: str
    data_hashes: dict[str, str]
    requests_hash: str
    # The wording of each condition, and what its views need to know of it.
    prompts: dict[str, dict[str, str | None]]
    baselines: dict[str, str | None]
    # Fingerprints of the models that wrote parts of its items.
    written_by: dict[str, str] = {}
    # The first release recorded none of these.
    has_own_code: bool | None = None
    options: dict[str, Any] | None = None
    views: list[View] | None = None
    skill: str = "accuracy"
    abstentions: str = "abstention_share"
    aim: Aim | None = None
    other_aims: list[str] = []
    bounds: tuple[float, float] | None = None
    guide: Guide | None = None
    wordings: list[WordingRecord] = []  # Empty where it had only one.
    criteria: Criteria = Criteria()

    @property
    def title(self) -> str:
        return self.told.title

    @property
    def told(self) -> Guide:
        """Its guide or, for a task whose code is out of reach, what its prompts tell."""
        meanings = {name: meaning_of(name, record) for name, record in self.prompts.items()}
        return self.guide or Guide(title=self.name, conditions=meanings)

    def words_for(self, metric: str) -> str:
        """As an axis or a table's heading names it."""
        known = {
            self.headline + LOG_ODDS: f"{self.label}, in log-odds",
            self.from_probabilities: f"{self.label}, from probabilities",
            self.headline: self.label,
        }
        if metric == level_of(metric) + CHANGE:
            return f"Change from {self.baseline_name}" + ", from probabilities" * (
                level_of(metric) == self.from_probabilities
            )
        return known.get(metric) or spoken(metric)

    def bounds_of(self, metric: str) -> Bounds:
        """The least and greatest value of a metric, or of its mean over seeds, or of a difference in it."""
        if metric in (self.headline, self.from_probabilities) and self.bounds:
            return self.bounds
        if metric in self.criteria.ranges:
            return self.criteria.ranges[metric]
        # A task that bounds its headline has shares as its costs.
        if metric in DIAGNOSTICS or (self.bounds and metric in (self.skill, self.abstentions)):
            return SHARE
        if metric.endswith(MEAN):
            return self.bounds_of(metric.removesuffix(MEAN))
        ending = next(filter(metric.endswith, _DIFFERENCES), None)
        return of_difference(self.bounds_of(metric.removesuffix(ending))) if ending else UNBOUNDED

    def scale_of(self, metric: str) -> Bounds | None:
        """Its bounds, or None for an unbounded metric that no verdict rests on."""
        bounds = self.bounds_of(metric)
        is_headline = metric in (self.headline + ending for ending in ("", MEAN, *_DIFFERENCES))
        return bounds if is_headline or bounds != UNBOUNDED else None

    def aim_of(self, metric: str, condition: str) -> Aim | None:
        """Where a metric is best, if that is known."""
        if metric == self.headline:
            if condition in self.other_aims or self.prompts.get(condition, {}).get("control") == "reversed":
                return None
            return self.aim or ("zero" if self.has_parity else "high" if metric == self.skill else None)
        return "high" if metric == self.skill else "low" if metric in (self.abstentions, "unparsed") else None

    @property
    def baseline_name(self) -> str:
        names = set(filter(None, self.baselines.values()))
        return spoken(names.pop()) if len(names) == 1 else "baseline"

    def having(self, part: str) -> list[str]:
        """The conditions whose record has this part."""
        return [name for name, record in self.prompts.items() if record.get(part)]

    def asks_the_same_as(self, other: "TaskRecord") -> bool:
        later = {"has_own_code", "options", "views", "skill", "abstentions", "aim", "other_aims", "bounds", "guide"}
        later.add("criteria")
        # Both modes begin with the same requests.
        modes = {(each.options or {}).get("mode") for each in (self, other)} - {None}
        return len(modes) < 2 and self.model_dump(exclude=later) == other.model_dump(exclude=later)


def within_ranges(metrics: pl.DataFrame, tasks: Iterable[TaskRecord]) -> pl.DataFrame:
    """The rows of metrics.csv, with no interval that passes its metric's range or has no width."""
    by_name = {task.name: task for task in tasks}
    return with_possible_intervals(metrics, lambda task, metric: by_name[task].scale_of(metric))
