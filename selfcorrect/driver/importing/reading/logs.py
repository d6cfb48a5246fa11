"""Finds the logs under some paths, reads them, and checks each reported number against the log's samples."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import listed, pick
from selfcorrect.driver.importing.reading.formats import format_of, harness_names, has_log_suffix
from selfcorrect.driver.importing.reading.identity import sort_logs
from selfcorrect.driver.importing.reading.records import (
    Answers,
    ImportedResults,
    LoggedResult,
    UnreadableLog,
    check_task_count,
    frame_of,
    safe_task_name,
)
from selfcorrect.driver.importing.reading.settings import hashes

MAX_LOGS = 5000
_TOLERANCE = 1e-6


def _files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file == path or (has_log_suffix(file) and file.is_file()):
                files.setdefault(file.resolve(), file)
    if len(files) > MAX_LOGS:
        raise InputError(f"these paths have more than the limit of {MAX_LOGS:,} logs. Give fewer.")
    return list(files.values())


def _read(path: Path, named: Sequence[str], *, is_given: bool) -> list[LoggedResult]:
    """Read one log. A file that was only found in a folder, and does not look like a log, gives no results."""
    try:
        log_format = format_of(path)
    except OSError as error:
        raise UnreadableLog(f"it cannot be read ({error.strerror})") from error
    if log_format:
        return log_format.read(path, named)
    has_date_in_name = re.search(r"\d{4}-\d\d-\d\dT", path.name)
    if is_given or has_date_in_name:
        raise UnreadableLog(f"it is damaged, or is not a log of {harness_names()}")
    return []


def _with_finite_metrics(logs: Sequence[LoggedResult], notes: list[str]) -> Iterator[LoggedResult]:
    undefined = []
    for log in logs:
        finite = {name: each for name, each in log.metrics.items() if math.isfinite(each.value)}
        lacking = [name for name in log.metrics if name not in finite] if log.metrics else ["every metric"]
        if lacking:
            undefined.append(f"{' and '.join(lacking)} of {log.task} in {log.path.name}")
        if finite:
            yield replace(log, metrics=finite)
    if undefined:
        notes.append(f"Left out, as the harness gives no number: {listed(undefined)}.")


def _logs(paths: Sequence[Path], tasks: Sequence[str], notes: list[str]) -> list[LoggedResult]:
    logs, unread = [], defaultdict(list)
    for path in _files(paths):
        try:
            logs += _read(path, [each.casefold() for each in tasks], is_given=path in paths)
        except UnreadableLog as error:
            unread[str(error)].append(path.name)
    notes += (f"Left out: {listed(names)}, as {why}." for why, names in unread.items())
    logs = list(_with_finite_metrics(logs, notes))
    if not logs:
        raise InputError(
            " ".join([f"there are no results of {harness_names()} in {listed(list(map(str, paths)))}.", *notes])
        )
    wanted = {pick(name, (log.task for log in logs), "task") for name in tasks}
    return [log for log in logs if log.task in wanted or not wanted]


def _named(logs: Sequence[LoggedResult]) -> Iterator[LoggedResult]:
    """Give each task a safe, distinct name, and each log its source hash.

    Two harnesses' tasks of one name stay apart.
    """
    names, taken = {}, set()
    for task, harness in dict.fromkeys((log.task, log.harness) for log in logs):
        name = safe_task_name(task)
        while name.casefold() in taken:
            name += f"-{harness.lower()}"
        names[task, harness] = name
        taken.add(name.casefold())
    for log in logs:
        source = digest(log.harness, log.model, log.task, *map(hashes, log.recorded.parts[:3]))
        yield replace(log, task=names[log.task, log.harness], source=source)


def _why_unpaired(log: LoggedResult, metric: str, samples: pl.DataFrame) -> str | None:
    """Return why a metric cannot be resampled by item, or None if it is the mean of its samples' scores.

    BLEU, F1 and perplexity are not such means.
    """
    reported = log.metrics[metric]
    if samples.is_empty():
        return "no samples were logged"
    if len(samples) < (reported.n or log.items):
        return "some samples are missing"
    scores = samples[SCORE + metric].drop_nulls() if SCORE + metric in samples else pl.Series()
    if len(scores) and math.isclose(scores.sum() / len(scores), reported.value, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
        return None
    return "it is not the mean of its samples' scores"


def _with_answers(log: LoggedResult) -> LoggedResult:
    try:
        samples = log.samples()
    except UnreadableLog as error:
        answers = replace(log.answers, why_unpaired=dict.fromkeys(log.metrics, str(error)))
        return replace(log, answers=answers, samples=lambda: frame_of([]))
    unpaired = {metric: why for metric in log.metrics if (why := _why_unpaired(log, metric, samples))}
    scores = samples.select(*ABOUT_AN_ITEM, *(SCORE + metric for metric in log.metrics if metric not in unpaired))
    if samples.is_empty():
        return replace(log, answers=Answers(scores=scores, why_unpaired=unpaired))
    asked = pl.col("asked")
    prompts = samples.select(
        "item_id",
        pl.col("content").hash(),
        pl.when(asked.is_not_null()).then(asked.hash()),
        length=asked.str.len_chars(),
    )
    answers = Answers(
        scores=scores,
        why_unpaired=unpaired,
        items_hash=digest(sorted(samples.select("item_id", "content").rows())),
        prompts=prompts,
        unscored_epochs=int(samples["unscored_epochs"].sum()),
        prompts_hash=None if samples["asked"].has_nulls() else digest(sorted(samples["asked"])),
    )
    return replace(log, answers=answers)


def read_logs(paths: Sequence[Path], tasks: Sequence[str], ignored: Sequence[str], notes: list[str]) -> ImportedResults:
    """Read all the logs under `paths`, and sort them by task, condition and model."""
    logs = list(_named(_logs(paths, tasks, notes)))
    check_task_count(len({log.task for log in logs}))
    logs = list(map(_with_answers, logs))
    return ImportedResults(sort_logs(logs, ignored, notes), logs)
