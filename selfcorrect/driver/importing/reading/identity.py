"""Decides which logs are of one model, which are of one condition, and which record the same run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import polars as pl

from selfcorrect.analysis.estimates.metrics import BASELINE
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.driver.importing.reading.records import Cells, LoggedResult
from selfcorrect.driver.importing.reading.settings import (
    Rank,
    Setting,
    Settings,
    differing,
    hashes,
    is_named,
    words_for,
)

PROMPTS = "prompts"  # The name by which --ignore knows the logged prompts.
K = TypeVar("K", bound=Hashable)


def _grouped(logs: Iterable[LoggedResult], key: Callable[[LoggedResult], K]) -> dict[K, list[LoggedResult]]:
    groups = defaultdict(list)
    for log in logs:
        groups[key(log)].append(log)
    return groups


def _model_settings(logs: Sequence[LoggedResult]) -> dict[LoggedResult, Settings]:
    """Return the settings that identify each log's model, for logs with one model name.

    A log that did not record a fact takes it from the others, if they agree.
    """
    settings = {}
    for alike in _grouped(logs, lambda log: hashes(log.recorded.model)).values():
        seen = defaultdict(set)
        for log in alike:
            for key, each in log.recorded.observed.items():
                seen[key].add(each)
        agreed = {key: min(values) for key, values in seen.items() if len(values) == 1}
        for log in alike:
            given = {key: each._replace(rank=Rank.FIRST) for key, each in log.recorded.model.items()}
            settings[log] = agreed | log.recorded.observed | given
    return settings


def _as_models(logs: Sequence[LoggedResult], notes: list[str]) -> Iterator[LoggedResult]:
    """Separate the models that share a name. The one that is set up like most other models keeps the plain name."""
    by_name = _grouped(logs, lambda log: log.model)
    settings = {log: each for own in by_name.values() for log, each in _model_settings(own).items()}
    for name, own in by_name.items():
        groups = list(_grouped(own, lambda log: hashes(settings[log])).values())
        if len(groups) == 1:
            yield from own
            continue
        variants = [settings[group[0]] for group in groups]
        words, keys = words_for(variants), differing(variants)
        others = [log for log in logs if log.model != name]
        votes = [
            len({log.model for log in others if settings[log].get(keys[0]) == each.get(keys[0])}) for each in variants
        ]
        if all(words) and votes.count(max(votes)) == 1:
            words[votes.index(max(votes))] = ()
        named = [
            [replace(log, variant=", ".join(each)) for log in group] for group, each in zip(groups, words, strict=True)
        ]
        notes.append(
            f"The logs of {name} differ in {listed(keys)}, so they are kept apart as the models "
            f"{listed([f'{group[0].name} as in {group[0].path.name}' for group in named])}."
        )
        yield from (log for group in named for log in group)


def _asks_otherwise(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    """Return whether two logs gave a shared item different prompts, or use the same ids for different items."""
    shared = one.join(other, on="content", how="semi")
    if shared.is_empty():
        return not one.join(other, on="item_id", how="semi").is_empty()
    shared = one.drop_nulls("asked").join(other.drop_nulls("asked"), on="content", how="semi")
    return shared.join(other, on=["content", "asked"], how="semi")["content"].n_unique() < shared["content"].n_unique()


def _by_prompts(logs: Sequence[LoggedResult]) -> Iterator[LoggedResult]:
    """Separate logs with the same settings by their prompts.

    All but those with the shortest get a setting that says so.
    """
    groups: list[tuple[pl.DataFrame, list[LoggedResult]]] = []
    for log in sorted(logs, key=lambda log: -len(log.answers.scores)):
        if (prompts := log.answers.prompts) is None:
            yield log
        elif group := next((members for first, members in groups if not _asks_otherwise(first, prompts)), None):
            group.append(log)
        else:
            groups.append((prompts, [log]))
    groups.sort(key=lambda group: group[0].select(pl.mean("length")).item() or 0)
    for number, (_, members) in enumerate(groups, 1):
        own = {PROMPTS: Setting(str(number), f"{PROMPTS}-{number}", Rank.ALWAYS)} if number > 1 else {}
        for log in members:
            yield replace(log, recorded=replace(log.recorded, condition=log.recorded.condition | own))


def _differences(one: LoggedResult, other: LoggedResult) -> list[str]:
    keys = differing([one.recorded.run, other.recorded.run])
    if one.answers.items_hash and other.answers.items_hash:
        ones, others = (log.answers.scores.sort("item_id") for log in (one, other))
        if one.answers.items_hash != other.answers.items_hash or not ones.equals(others):
            keys.append("their samples")
    return keys


def _is_trial_of(log: LoggedResult, larger: LoggedResult) -> bool:
    """Return whether a log has fewer items than another and, as far as samples show, no score that the other lacks."""
    ones, others = log.answers.scores, larger.answers.scores
    if log.items >= larger.items or ones.is_empty() or others.is_empty():
        return log.items < larger.items
    return ones.schema == others.schema and ones.join(others, ones.columns, "anti", nulls_equal=True).is_empty()


def _runs(logs: Sequence[LoggedResult], notes: list[str]) -> list[LoggedResult]:
    """Return the distinct runs among one model's logs under one condition, the largest and then the latest first."""
    runs: list[LoggedResult] = []
    for log in sorted(logs, key=lambda log: (log.items, bool(log.answers.items_hash), log.time), reverse=True):
        if runs and _is_trial_of(log, runs[0]):
            notes.append(
                f"{log.path.name} is left out, with its {log.items:,} items, as {runs[0].path.name} has the same model "
                f"and settings and {runs[0].items:,} items."
            )
        elif same := next((each for each in runs if not _differences(each, log)), None):
            notes.append(f"{log.path.name} is left out, as {same.path.name} has the same model, settings and results.")
        else:
            if runs:
                notes.append(
                    f"{log.path.name} differs from {runs[0].path.name} in {listed(_differences(runs[0], log))}. It "
                    f"is kept as another run of {log.name}, under a condition that ends in {_other_run(len(runs))}."
                )
            runs.append(log)
    return runs


def _other_run(number: int) -> str:
    return "other-run" if number == 1 else f"other-run-{number}"


def _as_conditions(logs: Sequence[LoggedResult], notes: list[str]) -> dict[str, dict[str, LoggedResult]]:
    """Group one task's logs by condition and model, with the plainest condition first."""
    groups = list(_grouped(logs, lambda log: hashes(log.recorded.condition)).values())
    # A default that one log spells out is still the default.
    variants = [
        {key: min(log.recorded.condition[key] for log in group) for key in group[0].recorded.condition}
        for group in groups
    ]
    named = sorted(
        zip(words_for(variants), groups, strict=True), key=lambda pair: (len(pair[0]), -len(pair[1]), pair[0])
    )
    conditions: dict[str, dict[str, LoggedResult]] = {}
    if len(named) > 1:
        names = [f"{'+'.join([BASELINE, *words])} as in {group[0].path.name}" for words, group in named]
        notes.append(
            f"the logs differ in {listed(differing(variants))}, and are kept apart as {', '.join(names)}. If a "
            "difference does not matter, name it with --ignore."
        )
    for words, group in named:
        for name, own in _grouped(group, lambda log: log.name).items():
            for number, log in enumerate(_runs(own, notes)):
                parts = [BASELINE, *words, _other_run(number)] if number else [BASELINE, *words]
                conditions.setdefault("+".join(parts), {})[name] = log
    return conditions


def sort_logs(logs: Sequence[LoggedResult], ignored: Sequence[str], notes: list[str]) -> Cells:
    """Group logs by task, condition and model. Settings that are `ignored` separate neither conditions nor models."""
    keys = {PROMPTS, *(key for log in logs for part in log.recorded.parts for key in part)}
    if unknown := [name for name in ignored if not any(is_named(key, [name]) for key in keys)]:
        raise InputError(f"--ignore names {listed(unknown)}, which is no setting that tells these logs apart.")
    if ignored:
        notes.append(f"Logs that differ only in {', '.join(ignored)} are taken to be alike, as --ignore asks.")
    logs = list(_as_models([replace(log, recorded=log.recorded.without(ignored)) for log in logs], notes))
    if not is_named(PROMPTS, ignored):
        alike = _grouped(logs, lambda log: (log.task, hashes(log.recorded.condition)))
        logs = [log for group in alike.values() for log in _by_prompts(group)]
    cells, tasks_by_note = Cells(), defaultdict(list)
    for task, own in _grouped(logs, lambda log: log.task).items():
        remarks: list[str] = []
        cells[task] = _as_conditions(own, remarks)
        for remark in dict.fromkeys(remarks):
            tasks_by_note[remark].append(task)
    notes += (f"For {listed(tasks)}, {remark}" for remark, tasks in tasks_by_note.items())
    return cells
