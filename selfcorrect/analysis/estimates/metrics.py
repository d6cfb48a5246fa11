"""Turns a task's statistics under each condition into the rows of metrics.csv, with contrasts and flags."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.statistics import ALL, Statistic

BASELINE, INSTRUCTED = "Q", "Q+IF"
FLAG_SEPARATOR = ";"
CHANGE, RELATIVE_CHANGE = "_change", "_relative_change"
LESS_CONTROL, SHARE_REMOVED, LOG_ODDS = "_less_control", "_share_removed", "_log_odds"
WORDING_SD, BY_FEATURE = "_wording_sd", "_by_feature"
# The endings of metrics that compare two conditions.
CONTRASTS = (RELATIVE_CHANGE, CHANGE, LESS_CONTROL, SHARE_REMOVED)
MOSTLY_ROUNDING, ROUNDING_UNMEASURED, FRAME_DIFFERS = "mostly_rounding", "rounding_unmeasured", "frame_differs"

MIN_CLUSTERS, MIN_WORDINGS = 10, 8
MIN_OPTION_MASS = 0.5
MAX_POSITION_SHARE = 0.8
MAX_CUT_OFF_SHARE = 0.5
MAX_UNPARSED_SHARE = 0.2
ITEMS_MISSING = "items_missing"
_MOST_OF_VARIANCE = 0.5
FEW_WORDINGS, MOSTLY_WORDING = "few_wordings", "mostly_wording"
MADE, UNPAIRED, NOT_LEARNT, NO_VARIATION = "made", "unpaired", "not_learnt", "no_variation"
# The metrics from which flags are raised, and those that check a written answer. All are shares.
DIAGNOSTICS = (
    "option_mass",
    "position_preference",
    "cot_cut_off",
    "unparsed",
    "option_not_listed",
    "agreement",
    "unreadable_replies",
)
FLAGS = {
    "low_option_mass": f"the options hold under {MIN_OPTION_MASS:.0%} of the probability",
    "position_preference": f"one position is picked over {MAX_POSITION_SHARE:.0%} of the time",
    "cot_cut_off": f"over {MAX_CUT_OFF_SHARE:.0%} of the reasoning was cut off at --cot-tokens",
    "unparsed": f"over {MAX_UNPARSED_SHARE:.0%} of the replies gave no answer that could be read",
    "option_not_listed": "a server did not list some option, so its probability is only an upper bound",
    "server_sampling": "a server would not turn off its own sampling defaults, such as top-k, so they may apply",
    "server_temperature": "a server would not set the temperature, so replies were sampled at its own",
    "server_thinks": "a served model thought before it replied, under every condition",
    "server_builds_vary": "a server answered from several builds, whose answers are pooled",
    "few_clusters": f"under {MIN_CLUSTERS} independent clusters, so the interval is too narrow or absent",
    FEW_WORDINGS: f"under {MIN_WORDINGS} wordings, so the interval may leave out much of their spread",
    NO_VARIATION: "every item gives the same value, so the interval rests on their number alone",
    "undefined": "the metric has no value on these answers",
    MOSTLY_ROUNDING: "16-bit rounding is most of the error, so --dtype float32 would help more than more items",
    ROUNDING_UNMEASURED: "16-bit rounding could not be measured, so the interval leaves it out",
    FRAME_DIFFERS: "its chat template frames a question differently from the other steps of its run",
    ITEMS_MISSING: "some of the task's items have no score here, and are left out",
    UNPAIRED: "it was imported without its samples, so it has the harness's own error, taken as independent",
    NOT_LEARNT: "its RL run did not clearly raise the reward on held-out prompts",
    "quantised": "the model is quantised, and may answer differently from the one it was made from",
    "duplicate_weights": "another model in the sweep has the same weights",
    "diverged": "the training run that made this model diverged",
    "unchanged": "training changed nothing in this model's outputs",
    "model_written_not_benchmark": "measured on model-written starter items, not on the benchmark",
    MOSTLY_WORDING: "the choice of wordings is most of the error, so more wordings would help more than more items",
    MADE: "cut from a larger model, and not trained at this size",
    "simulated": "a scripted model, not a measurement",
}
# These describe a number, and do not weaken it.
_LABELS = "model_written_not_benchmark", MADE, "simulated", UNPAIRED, MOSTLY_WORDING, NO_VARIATION
WEAKENING_FLAGS = tuple(flag for flag in FLAGS if flag not in _LABELS)


def weakening_flags(flags: str | None) -> tuple[str, ...]:
    """Return those flags of a row of metrics.csv that weaken its number."""
    return tuple(flag for flag in (flags or "").split(FLAG_SEPARATOR) if flag in WEAKENING_FLAGS)


def level_of(metric: str) -> str:
    """Return the metric that a contrast compares, such as `bias` for `bias_change`."""
    return next((metric.removesuffix(ending) for ending in CONTRASTS if metric.endswith(ending)), metric)


def interval_in(row: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return the confidence interval in a row of metrics.csv."""
    return None if row["ci_low"] is None else (row["ci_low"], row["ci_high"])


@dataclass(frozen=True)
class Test:
    """The p-value of a paired test before and after Holm's correction, and whether two Wilson intervals lie apart."""

    p_value: float
    p_holm: float
    wilson_separate: bool | None


@dataclass(frozen=True)
class Measurement:
    """One metric of one model on one task, under one condition and in one slice: a row of metrics.csv."""

    condition: str | None  # A summary of several conditions has None here.
    slice: str
    metric: str
    estimate: Estimate
    n: int
    baseline: str | None = None
    diagnostic_flags: tuple[str, ...] = ()
    test: Test | None = None

    @property
    def all_flags(self) -> list[str]:
        se, rounding_se, wordings = self.estimate.se, self.estimate.rounding_se, self.estimate.wordings
        checks = {
            "few_clusters": 0 < self.estimate.units < MIN_CLUSTERS,
            FEW_WORDINGS: wordings is not None and wordings.count < MIN_WORDINGS,
            MOSTLY_WORDING: self.estimate.wording_share > _MOST_OF_VARIANCE,
            NO_VARIATION: se == 0,
            MOSTLY_ROUNDING: bool(se and rounding_se and rounding_se**2 > _MOST_OF_VARIANCE * se**2),
            "undefined": not math.isfinite(self.estimate.value),
        }
        return [*self.diagnostic_flags, *(flag for flag, raised in checks.items() if raised)]

    def as_row(self) -> dict[str, object]:
        estimate = self.estimate
        defined = math.isfinite(estimate.value)
        low, high = estimate.interval or (None, None)
        numbers = {
            "value": estimate.value if defined else None,
            "se": estimate.se,
            "ci_low": low,
            "ci_high": high,
            "rounding_se": estimate.rounding_se,
        }
        return {
            "condition": self.condition,
            "slice": self.slice,
            "metric": self.metric,
            # Sums come out a last bit apart from run to run, and a rerun should change nothing.
            **{name: None if number is None else round(number, 12) + 0.0 for name, number in numbers.items()},
            "n": self.n,
            "baseline": self.baseline,
            **(asdict(self.test) if self.test else {}),
        }


def _diagnose(estimates: Mapping[tuple[str, str], Estimate], slice_name: str) -> tuple[str, ...]:
    def value(metric: str) -> float:
        estimate = estimates.get((metric, slice_name)) or estimates.get((metric, ALL))
        return estimate.value if estimate else math.nan

    raised = {
        "low_option_mass": value("option_mass") < MIN_OPTION_MASS,
        "position_preference": value("position_preference") > MAX_POSITION_SHARE,
        "cot_cut_off": value("cot_cut_off") > MAX_CUT_OFF_SHARE,
        "unparsed": value("unparsed") > MAX_UNPARSED_SHARE,
        "option_not_listed": value("option_not_listed") > 0,
    }
    return tuple(flag for flag, is_raised in raised.items() if is_raised)


def measure(cells: Mapping[str, Sequence[Statistic]], baselines: Mapping[str, str | None]) -> Iterator[Measurement]:
    """Measure one model on one task, from each condition's statistics and the condition that it is contrasted with."""
    estimates = {
        condition: {(statistic.metric, statistic.slice): Estimate.of(statistic) for statistic in statistics}
        for condition, statistics in cells.items()
    }
    for condition, statistics in cells.items():
        baseline = baselines.get(condition)
        bases = estimates.get(baseline, {}) if baseline else {}
        for statistic in statistics:
            metric, name, n = statistic.metric, statistic.slice, statistic.n
            estimate = estimates[condition][metric, name]
            flags = _diagnose(estimates[condition], name)
            yield Measurement(condition, name, metric, estimate, n, None, flags)
            base = bases.get((metric, name))
            if base is None or statistic.diagnostic:
                continue
            flags = tuple(dict.fromkeys(flags + _diagnose(bases, name)))
            yield Measurement(condition, name, metric + CHANGE, estimate.change_from(base), n, baseline, flags)
            if base.clear_of_zero:
                relative = estimate.relative_change_from(base)
                yield Measurement(condition, name, metric + RELATIVE_CHANGE, relative, n, baseline, flags)


ConditionRecord = Mapping[str, str | None]


def control_among(conditions: Mapping[str, ConditionRecord]) -> str | None:
    """Return the placebo condition, whose added sentence has nothing to do with the task."""
    for name, record in conditions.items():
        if record.get("control") == "irrelevant" or name.casefold() in ("irrelevant", "q+irrelevant"):
            return name
    return None


def less_control(measurements: Sequence[Measurement], metric: str, control: str | None) -> Iterator[Measurement]:
    """Yield each condition's change in a metric minus the placebo's change."""
    changes = [each for each in measurements if (each.metric, each.slice) == (metric + CHANGE, ALL)]
    for placebo in (each for each in changes if each.condition == control):
        for effect in (each for each in changes if each is not placebo and each.baseline == placebo.baseline):
            flags = tuple(dict.fromkeys(effect.diagnostic_flags + placebo.diagnostic_flags))
            estimate = effect.estimate.change_from(placebo.estimate)
            yield replace(
                effect, metric=metric + LESS_CONTROL, estimate=estimate, baseline=control, diagnostic_flags=flags
            )


def share_removed(measurements: Sequence[Measurement], metric: str) -> Iterator[Measurement]:
    """Yield the share of the bias that each condition removes, where the bias is clear of zero.

    A share of 1 means that the bias is gone, and more than 1 that it has changed sign.
    """
    for each in measurements:
        if (each.metric, each.slice) == (metric + RELATIVE_CHANGE, ALL):
            yield replace(each, metric=metric + SHARE_REMOVED, estimate=Estimate.summed([(-1, each.estimate)]))
