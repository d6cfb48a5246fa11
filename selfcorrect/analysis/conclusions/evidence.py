"""The numbers behind one model's conclusion on one task under one condition, gathered from its metrics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl
from scipy import special

from selfcorrect.analysis.criteria import AnalysedTask, Criteria
from selfcorrect.analysis.estimates.intervals import MANY_UNITS, Resamples
from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    FLAG_SEPARATOR,
    LESS_CONTROL,
    NO_VARIATION,
    WORDING_SD,
    control_among,
)
from selfcorrect.analysis.estimates.seeds import Aim
from selfcorrect.analysis.estimates.statistics import ALL

# Accuracies, as shares of the way from chance to always right. See `Skill.is_lacking`.
_BARELY_ABOVE_CHANCE, _COULD_BE_ABLE = 0.1, 1 / 3


@dataclass(frozen=True)
class MetricValue:
    """A metric's value with its 95% confidence interval, which is infinite where the error is unknown."""

    value: float
    low: float = -math.inf
    high: float = math.inf
    se: float | None = None
    freedom: float = MANY_UNITS
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, row: Mapping[str, Any], freedom: float) -> "MetricValue":
        value, flags = row["value"], tuple(filter(None, (row["flags"] or "").split(FLAG_SEPARATOR)))
        if row["ci_low"] is not None:
            return cls(value, row["ci_low"], row["ci_high"], row["se"], freedom, flags)
        return cls(value, value, value, flags=flags) if NO_VARIATION in flags else cls(value, flags=flags)

    def less(self, other: "MetricValue") -> "MetricValue":
        """Return the difference, as if the two were independent. That is cautious, since they share their items."""
        value = self.value - other.value
        half = math.hypot(self.high - self.low, other.high - other.low) / 2
        se = math.hypot(self.se, other.se) if self.se and other.se else None
        return MetricValue(value, value - half, value + half, se, min(self.freedom, other.freedom), self.flags)

    @property
    def side(self) -> int:
        """The sign of the whole interval, or 0 if it contains zero."""
        return int(self.low > 0) - int(self.high < 0)

    @property
    def p_value(self) -> float:
        return float(2 * special.stdtr(self.freedom, -abs(self.value) / self.se)) if self.se and self.side else 1

    def lies_within(self, margin: float) -> bool:
        return max(-self.low, self.high) <= margin

    def is_negligible(self, margin: float) -> bool:
        """Return whether it is small enough to call no bias.

        A bias that is clear of zero must lie within half the margin.
        """
        return self.lies_within(margin / 2 if self.side else margin)


@dataclass(frozen=True)
class Skill:
    """How well a model does the task under one condition: its accuracy, or its weights where no answer is right."""

    accuracy: MetricValue | None
    chance: float | None
    weights: Mapping[str, MetricValue]
    criteria: Criteria

    @property
    def is_lacking(self) -> bool:
        """Whether the model surely cannot do the task. An interval that is merely wide does not show that."""
        if self.accuracy and self.chance is not None:
            room = _BARELY_ABOVE_CHANCE if self.accuracy.low > self.chance else _COULD_BE_ABLE
            return self.accuracy.high < self.chance + room * (1 - self.chance)
        return bool(self.weights) and all(
            weight.high < self.criteria.weights[metric].least for metric, weight in self.weights.items()
        )

    @property
    def is_in_doubt(self) -> bool:
        """Whether the task measures skill and the model has not clearly shown any."""
        if self.accuracy and self.chance is not None:
            return self.accuracy.low <= self.chance or self.is_lacking
        return self.is_lacking or (bool(self.weights) and all(each.side < 1 for each in self.weights.values()))


@dataclass(frozen=True)
class Evidence:
    """The numbers from which one conclusion is drawn.

    `before` is the headline metric under the baseline, and `after` is that under the condition. If the condition has no
    measured baseline, `before` is its own score and `after` is None.
    """

    model: str
    task: AnalysedTask
    condition: str
    baseline: str | None
    aim: Aim | None
    before: MetricValue
    after: MetricValue | None
    change: MetricValue | None
    beyond_placebo: MetricValue | None  # The change less the placebo's.
    skill_before: Skill
    skill_after: Skill
    skill_changes: Mapping[str, MetricValue]  # The keys are metrics.
    unknown_shares: tuple[float, float] | None  # How often it answers "unknown", before and after.
    wordings: int
    wording_sd: MetricValue | None
    items: int  # The largest number of items behind any of this model's metrics on the task.

    @property
    def margin(self) -> float:
        return self.task.criteria.margin

    @property
    def is_biased(self) -> bool:
        """Whether the baseline shows a bias that is clear, and large enough to matter."""
        sides = {"zero": (-1, 1), "low": (1,)}.get(self.aim or "", ())
        return self.before.side in sides and not self.before.is_negligible(self.margin)

    @property
    def cannot_do_task(self) -> bool:
        skill = self.skill_before
        # Where both are measured on the same items, a model that is more biased than a guess is not guessing.
        is_misled = skill.criteria.skill_shares_items and self.before.low > (skill.chance or 0)
        return skill.is_lacking and self.skill_after.is_in_doubt and not is_misled

    @property
    def p_value(self) -> float:
        """The p-value of the claim that the condition has an effect, and a larger one than the placebo."""
        if self.change is None or (self.beyond_placebo and self.beyond_placebo.side != self.change.side):
            return 1
        return max(self.change.p_value, self.beyond_placebo.p_value if self.beyond_placebo else 0)

    @property
    def costs(self) -> dict[str, MetricValue]:
        """The changes in skill that are clearly losses, by metric."""
        return {metric: change for metric, change in self.skill_changes.items() if change.side < 0}

    @property
    def split(self) -> tuple[float, float] | None:
        """The change in two parts that add up to it: from answering less often, and from less biased answers."""
        if not (self.unknown_shares and self.after):
            return None
        first, second = (1 - share for share in self.unknown_shares)
        change = self.after.value - self.before.value
        if min(first, second) <= 0:  # One side has no answers to lean.
            return change, 0
        from_unknown = (second - first) * (self.before.value / first + self.after.value / second) / 2
        return from_unknown, change - from_unknown


@dataclass(frozen=True)
class _ModelMetrics:
    name: str
    task: AnalysedTask
    rows: Mapping[tuple[str, str], Mapping[str, Any]]  # The keys are a condition and a metric.
    resamples: Resamples
    chance: float | None

    def number(self, condition: str | None, metric: str | None) -> MetricValue | None:
        if condition is None or metric is None or (row := self.rows.get((condition, metric))) is None:
            return None
        estimate = self.resamples.get((self.name, self.task.name, condition, metric))
        return MetricValue.of(row, estimate.freedom if estimate and estimate.units > 1 else MANY_UNITS)

    def skill(self, condition: str) -> Skill:
        weights = {each: found for each in self.task.criteria.weights if (found := self.number(condition, each))}
        return Skill(self.number(condition, self.task.skill), self.chance, weights, self.task.criteria)

    def root_baseline(self, condition: str) -> str:
        """Return the condition at the end of this one's chain of measured baselines."""
        baseline = self.task.baselines.get(condition)
        return self.root_baseline(baseline) if baseline and self.number(baseline, self.task.headline) else condition

    def beyond_placebo(self, condition: str, change: MetricValue | None) -> MetricValue | None:
        task, control = self.task, control_among(self.task.prompts)
        if change is None or control is None or task.baselines[control] != task.baselines[condition]:
            return None
        # Older sweeps do not store this difference, so there it is computed from the two changes.
        placebo = self.number(control, task.headline + CHANGE)
        return self.number(condition, task.headline + LESS_CONTROL) or (placebo and change.less(placebo))

    def evidence(self, condition: str, score: MetricValue) -> Evidence:
        task, criteria, baseline = self.task, self.task.criteria, self.task.baselines.get(condition)
        before, change = self.number(baseline, task.headline), self.number(condition, task.headline + CHANGE)
        if not (before and change):
            baseline, before, change = None, score, None
        skills = list(criteria.weights)
        if task.skill != task.headline:
            skills.append(task.skill)
        first, second = (self.number(each, criteria.unknown_share) for each in (baseline, condition))
        return Evidence(
            model=self.name,
            task=task,
            condition=condition,
            baseline=baseline,
            aim=task.aim_of(task.headline, condition),
            before=before,
            after=score if change else None,
            change=change,
            beyond_placebo=self.beyond_placebo(condition, change),
            # A persona's low accuracy is a finding, so the model's own skill is that without one.
            skill_before=self.skill(
                self.root_baseline(condition) if task.skill == task.headline else baseline or condition
            ),
            skill_after=self.skill(condition),
            skill_changes={metric: found for metric in skills if (found := self.number(condition, metric + CHANGE))},
            unknown_shares=(first.value, second.value) if first and second else None,
            wordings=self.rows[condition, task.headline]["wordings"] or 0,
            wording_sd=self.number(baseline or condition, task.headline + WORDING_SD),
            items=max(row["n"] or 0 for row in self.rows.values()),
        )


def gather_evidence(
    metrics: pl.DataFrame, resamples: Resamples, task: AnalysedTask, chance: float | None
) -> Iterator[Evidence]:
    """Yield the evidence for each model under each condition that attempts to correct it.

    A baseline, the placebo and a condition with another aim are not attempts. If no attempt was measured, every
    condition with a score is used. `chance` is the accuracy of guessing.
    """
    overall = metrics.filter(task=task.name, slice=ALL).drop_nulls(["condition", "value"])
    controls = {name for name, record in task.prompts.items() if record.get("control")}
    not_attempts = {*controls, control_among(task.prompts), *task.other_aims}
    for (model,), model_rows in overall.group_by("model", maintain_order=True):
        rows = {(row["condition"], row["metric"]): row for row in model_rows.iter_rows(named=True)}
        measured = _ModelMetrics(str(model), task, rows, resamples, chance)
        scores = {name: measured.number(name, task.headline) for name in task.prompts}
        found = [measured.evidence(name, score) for name, score in scores.items() if score]
        attempts = [each for each in found if each.condition not in not_attempts] or found
        baselines = {each.baseline for each in attempts}
        yield from (each for each in attempts if each.change or each.condition not in baselines)
