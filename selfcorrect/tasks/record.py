"""What a sweep's manifest records of a task, so that the report needs none of the task's code."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl
from pydantic import BaseModel

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.metrics import BASELINE, CHANGE, DIAGNOSTICS, LESS_CONTROL, LOG_ODDS, level_of
from selfcorrect.analysis.estimates.ranges import SHARE, UNBOUNDED, Bounds, of_difference, with_possible_intervals
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL, Aim
from selfcorrect.common.formatting import spoken
from selfcorrect.tasks.conditions import WordingRecord
from selfcorrect.tasks.views import ByCondition, Table, TextTable, View

_DIFFERENCES = CHANGE, LESS_CONTROL, VS_BASE, VS_CONTROL
_REWORDING_METRICS = [f"wording_{end}" for end in ("mean_effect", "spread", "spread_from_sampling", "spread_net")]


class ItemLayout(BaseModel, frozen=True):
    """The roles of the columns in a task's samples, by which the report shows and pairs single items."""

    item: str = "item_id"
    # The columns that tell one item's requests apart, in the same way under every condition. Without any, the requests
    # are paired in their order.
    trial: Sequence[str] = ()
    sides: Sequence[str] = ()  # The `trial` columns in which the two sides of a counterfactual pair differ.
    # Each column that holds an option's position, with a word for that option, such as "correct".
    marks: Mapping[str, str] = {}
    texts: Sequence[str] = ()  # The columns with the texts that the options' letters stand for.
    slice: str | None = None  # The column that names each item's slice.


class Guide(BaseModel, frozen=True):
    """The descriptions of a task that the report shows."""

    title: str
    about: str = ""  # A sentence on what the headline measures.
    procedure: str = ""  # A sentence on how an item becomes requests.
    conditions: Mapping[str, str] = {}  # A sentence on each condition.
    items: ItemLayout = ItemLayout()


def meaning_of(name: str, record: Mapping[str, str | None]) -> str:
    """Return a sentence that describes a prompt file's condition, from its record."""
    instruction = (record.get("instruction") or "").replace("{{", "{").replace("}}", "}")
    kinds = {"irrelevant": "a placebo", "reversed": "the opposite request"}
    adds = f"{kinds.get(record.get('control') or '', 'an instruction')}: “{instruction}”"
    if others := record.get("other_instructions"):
        adds += f" Other wordings have one of {len(others.splitlines())} other such sentences."
    question = f"The question with {adds}" if instruction else "The bare question."
    if record.get("opener") or record.get("thinks"):
        return f"{question} The model {'thinks' if record.get('thinks') else 'reasons aloud'} before it answers."
    return question if instruction or name == BASELINE else ""


def guide_from_prompts(title: str, prompts: Mapping[str, Mapping[str, str | None]]) -> Guide:
    """Describe a task whose code is not available, from its conditions' prompts alone."""
    return Guide(title=title, conditions={name: meaning_of(name, record) for name, record in prompts.items()})


class TaskRecord(BaseModel):
    """A task as it was run. A field with the name of an attribute of `Task` means the same as there."""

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
    # Each condition's `Condition.record`, by its name.
    prompts: dict[str, dict[str, str | None]]
    baselines: dict[str, str | None]
    # Fingerprints of the models that wrote parts of its items.
    written_by: dict[str, str] = {}
    has_own_code: bool = False
    options: dict[str, Any] = {}
    views: list[View] = []
    skill: str = "accuracy"
    abstentions: str = "abstention_share"
    aim: Aim | None = None
    other_aims: list[str] = []
    bounds: tuple[float, float] | None = None
    guide: Guide = Guide(title="")
    wordings: list[WordingRecord] = []  # Empty where it had only one.
    criteria: Criteria = Criteria()

    @property
    def title(self) -> str:
        return self.guide.title or self.name

    def label_of(self, metric: str) -> str:
        """Return a metric's name for an axis or a table's heading."""
        known = {
            self.headline + LOG_ODDS: f"{self.label}, in log-odds",
            self.from_probabilities: f"{self.label}, from probabilities",
            self.headline: self.label,
        }
        if metric == level_of(metric) + CHANGE:
            change = f"Change from {self.baseline_name}"
            return f"{change}, from probabilities" if level_of(metric) == self.from_probabilities else change
        return known.get(metric) or spoken(metric)

    def bounds_of(self, metric: str) -> Bounds:
        """Return the least and greatest value of a metric, of its mean over seeds, or of a difference in it."""
        if metric in (self.headline, self.from_probabilities) and self.bounds:
            return self.bounds
        if metric in self.criteria.ranges:
            return self.criteria.ranges[metric]
        # If a task bounds its headline, its skill and abstentions are taken to be shares.
        if metric in DIAGNOSTICS or (self.bounds and metric in (self.skill, self.abstentions)):
            return SHARE
        if metric.endswith(MEAN):
            return self.bounds_of(metric.removesuffix(MEAN))
        ending = next(filter(metric.endswith, _DIFFERENCES), None)
        return of_difference(self.bounds_of(metric.removesuffix(ending))) if ending else UNBOUNDED

    def scale_of(self, metric: str) -> Bounds | None:
        """Return a metric's bounds, or None if it is unbounded and no verdict rests on it."""
        bounds = self.bounds_of(metric)
        is_headline = metric in (self.headline + ending for ending in ("", MEAN, *_DIFFERENCES))
        return bounds if is_headline or bounds != UNBOUNDED else None

    def aim_of(self, metric: str, condition: str) -> Aim | None:
        """Return where a metric is best under a condition, or None if that is not known."""
        if metric == self.headline:
            if condition in self.other_aims or self.prompts.get(condition, {}).get("control") == "reversed":
                return None
            if self.aim:
                return self.aim
            if self.has_parity:
                return "zero"
            return "high" if metric == self.skill else None
        if metric == self.skill:
            return "high"
        return "low" if metric in (self.abstentions, "unparsed") else None

    @property
    def baseline_name(self) -> str:
        names = set(filter(None, self.baselines.values()))
        return spoken(names.pop()) if len(names) == 1 else "baseline"

    def conditions_with(self, part: str) -> list[str]:
        """Return the names of the conditions whose record has this part, such as "opener"."""
        return [name for name, record in self.prompts.items() if record.get(part)]

    def asks_the_same_as(self, other: "TaskRecord") -> bool:
        later = {"has_own_code", "options", "views", "skill", "abstentions", "aim", "other_aims", "bounds", "guide"}
        later.add("criteria")
        # The scored and parsed modes have the same first requests, so `requests_hash` does not tell them apart.
        modes = {each.options.get("mode") for each in (self, other)} - {None}
        return len(modes) < 2 and self.model_dump(exclude=later) == other.model_dump(exclude=later)


def within_ranges(metrics: pl.DataFrame, tasks: Iterable[TaskRecord]) -> pl.DataFrame:
    """Correct the confidence intervals in metrics.csv that leave their metric's range or have no width."""
    by_name = {task.name: task for task in tasks}
    return with_possible_intervals(metrics, lambda task, metric: by_name[task].scale_of(metric))


def wording_views(task: TaskRecord) -> Iterator[View]:
    """Yield the figure and tables that compare rewordings of an instruction, if the task ran any."""
    if not (graded := task.conditions_with("specificity")):
        return
    yield ByCondition(name="wording", panels={task.headline + CHANGE: f"{task.label}: change from Q"})
    yield Table(
        title="Wording",
        text="The spread is the standard deviation of the rewordings' effects, beside what the choice of items alone "
        "would give. The slope is the effect's change for each grade of specificity.",
        metrics=[*_REWORDING_METRICS, "specificity_slope"],
        by=(),
        rewordings=graded,
    )
    records = [(name, task.prompts[name]) for name in task.conditions_with("instruction")]
    yield TextTable(
        title="The instructions",
        text="A model wrote and graded these. If the reversed one has no effect, the model cannot be steered.",
        headings=["condition", "specificity or control", "instruction"],
        rows=[
            [name, each.get("specificity") or each.get("control") or "", each["instruction"] or ""]
            for name, each in records
        ],
    )
