"""Names the metrics of an Inspect log, and follows what its task declared: a headline, groups and clusters."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from selfcorrect.driver.importing.logged import Reported

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog, EvalMetric, EvalScore

_MEANS, _ERRORS, _SPREADS = ("accuracy", "mean"), ("stderr", "bootstrap_stderr"), ("std", "var")


class _Entry(NamedTuple):
    """One number of a score. Inspect's `grouped` gives one for each group, and may give one for them all."""

    function: str  # Such as accuracy.
    options: dict[str, Any]
    value: float
    grouped_by: str | None = None
    group: str | None = None
    is_mean_of_groups: bool = False


class Metric(NamedTuple):
    name: str
    reported: Reported
    score: "EvalScore"
    is_mean: bool  # Whether it should be the mean of its samples' scores.
    cluster_by: str | None  # A key of the samples' metadata.
    grouped_by: str | None
    group: str | None


def _entry(metric: "EvalMetric") -> _Entry:
    params, value = metric.params, math.nan if metric.value is None else metric.value
    if "group_key" not in params or not isinstance(inner := params.get("metric"), dict):
        return _Entry(metric.name, params, value)
    is_all = params.get("all", "samples") and metric.name == params.get("all_label", "all")
    return _Entry(
        str(inner.get("name")).rpartition("/")[2],
        inner.get("params") or {},
        value,
        params["group_key"],
        None if is_all else metric.name,
        bool(is_all) and params.get("all") == "groups",
    )


def _standard_error(own: _Entry, entries: list[_Entry]) -> float | None:
    errors = [each for each in entries if each.function in _ERRORS and not each.is_mean_of_groups]
    if own.is_mean_of_groups:  # Inspect averages the groups' errors, which is not the error of their mean.
        groups = {each.group: each.value for each in errors if each.group and each.grouped_by == own.grouped_by}
        error = math.hypot(*groups.values()) / len(groups) if groups else math.nan
    else:
        alike = (each for each in errors if each.group == own.group)
        error = next((each.value for each in alike if not own.group or each.grouped_by == own.grouped_by), math.nan)
    return error if math.isfinite(error) else None


def _group_label(group: str, metric: "EvalMetric") -> str:
    """The group's value in the samples' metadata, which a `name_template` has put into a longer name."""
    before, _, after = str(metric.params.get("name_template", "")).partition("{group_name}")
    return group.removeprefix(before).removesuffix(after)


def _of_score(score: "EvalScore", prefix: str, suffix: str) -> Iterator[tuple[str, Metric]]:
    entries = {key: _entry(metric) for key, metric in score.metrics.items()}
    errors = [each for each in entries.values() if each.function in _ERRORS]
    cluster_by = next(filter(None, (each.options.get("cluster") for each in errors)), None)
    for key, each in entries.items():
        if each.function in (*_ERRORS, *_SPREADS):
            continue
        group = each.group and _group_label(each.group, score.metrics[key])
        own = [each.function, group, "over_groups" if each.is_mean_of_groups else None] if each.grouped_by else [key]
        reported = Reported(
            each.value,
            _standard_error(each, list(entries.values())) if each.function in _MEANS else None,
            "high" if each.function == "accuracy" else None,
            None if group else score.scored_samples,
        )
        name = "_".join(filter(None, [prefix, *own, suffix]))
        is_mean = each.function in _MEANS and not each.is_mean_of_groups
        yield key, Metric(name, reported, score, is_mean, cluster_by, each.grouped_by, group)


def metrics_of(log: "EvalLog") -> tuple[list[Metric], str | None]:
    """A log's metrics with its headline first, and the key of the metadata whose values are its slices.

    A group's mean is a slice of the overall mean where there is one, and otherwise a metric of its own.
    """
    from inspect_ai.log import headline_metric

    scores, headline, metrics = log.results.scores if log.results else [], headline_metric(log), list[Metric]()
    has_names, has_reducers = (
        len({each.name for each in scores}) > 1,
        len({each.reducer for each in scores} - {None}) > 1,
    )
    first = None
    for score in scores:
        prefix = score.name if has_names else ""
        if len({each.scorer for each in scores if each.name == score.name}) > 1:
            prefix = f"{score.scorer}_{score.name}"
        for key, metric in _of_score(score, prefix, (score.reducer or "") if has_reducers else ""):
            metrics.append(metric)
            if headline and headline.score is score and headline.name == key:
                first = metric
    overall = [each.score for each in metrics if each.is_mean and not each.group]
    groups = [each for each in metrics if each.is_mean and each.group and each.score in overall]
    slice_by = groups[0].grouped_by if groups and log.eval.config.log_samples is not False else None
    others = [each for each in metrics if each not in groups or each.grouped_by != slice_by]
    by_name: dict[str, Metric] = {}
    for each in filter(None, [first, *others]):
        if by_name.setdefault(each.name, each).reported.value != each.reported.value and each is not first:
            name = f"{each.name}_{len(by_name) + 1}"  # The same function with other options.
            by_name[name] = each._replace(name=name)
    return list(by_name.values()), slice_by
