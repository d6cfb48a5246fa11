"""Builds the manifest's record of an imported task: its headline, its conditions and its metrics' ranges."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.item_scores import SCORE
from selfcorrect.analysis.estimates.metrics import BASELINE
from selfcorrect.analysis.estimates.ranges import SHARE, SIGNED, UNBOUNDED, Bounds
from selfcorrect.analysis.estimates.statistics import WORDING
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import listed, pick, spoken
from selfcorrect.common.readers.raw_tables import normal_heading
from selfcorrect.driver.importing.options import ImportOptions
from selfcorrect.driver.importing.reading.records import TABLE, Cells, LoggedResult, logs_in
from selfcorrect.driver.importing.reading.settings import Rank
from selfcorrect.tasks.conditions import WordingRecord
from selfcorrect.tasks.record import Guide, ItemLayout, TaskRecord, meaning_of
from selfcorrect.tasks.views import FigureNotice, Table, View

IMPORTED = "imported"
# The harnesses' names for metrics that lie between 0 and 1.
_SHARES = re.compile(r"(?<![a-z])(acc|accuracy|exact_match|em|f1|pass_at|pass@\d+)(?![a-z])", re.IGNORECASE)
_LABELS = {"acc": "Accuracy", "acc_norm": "Accuracy, with options scaled by length", "accuracy": "Accuracy"}
Conditions = Mapping[str, Mapping[str, LoggedResult]]


def _range(metric: str, logs: Sequence[LoggedResult], *, is_bias: bool) -> Bounds:
    """Return the narrowest usual range that holds every score.

    The name alone does not tell, since some tasks give an accuracy in percent.
    """
    own = [log for log in logs if metric in log.metrics]
    if not (_SHARES.search(metric) or all(log.has_scores(metric) for log in own)):
        return UNBOUNDED
    scores = [log.answers.scores[SCORE + metric] for log in own if log.has_scores(metric)]
    values = pl.concat([pl.Series([log.metrics[metric].value for log in own], dtype=pl.Float64), *scores])
    ranges = [SIGNED] if is_bias else [SHARE, SIGNED]
    return next((each for each in ranges if values.is_between(*each).all()), UNBOUNDED)


def _baselines(conditions: Conditions, baseline: str | None) -> dict[str, str | None]:
    """Return each condition's baseline.

    One that shares no model with the baseline gets none, and so a curve of its own.
    """
    models = conditions.get(baseline or "", {}).keys()
    order = sorted(conditions, key=lambda name: name != baseline)
    return {name: baseline if name != baseline and models & conditions[name].keys() else None for name in order}


def _prompt_record(log: LoggedResult) -> dict[str, str | None]:
    words = (each.word for each in log.recorded.condition.values() if each.rank == Rank.ALWAYS and each.word)
    return {"instruction": log.instruction, "settings": " ".join(sorted(words))}


def _meaning(name: str, record: Mapping[str, str | None], harness: str) -> str:
    if harness == TABLE:
        return "It is a condition of the imported table."
    asked = meaning_of(name, record) if record["instruction"] else f"The task as {harness} ran it."
    return f"{asked} Its settings include {record['settings']}." if record["settings"] else asked


def _wordings(logs: Sequence[LoggedResult]) -> list[WordingRecord]:
    named = pl.concat(log.answers.scores.select(WORDING, "wording_name").drop_nulls().unique() for log in logs)
    return [WordingRecord(texts={"name": name}) for name in named.unique().sort(WORDING)["wording_name"]]


def _task_record(
    name: str, conditions: Conditions, biases: Sequence[str], asked: Sequence[str], baseline: str | None
) -> TaskRecord:
    logs, baselines = logs_in(conditions), _baselines(conditions, baseline)
    metrics = {metric: reported for log in logs for metric, reported in log.metrics.items()}
    headline, harness = next(each for each in (*biases, *asked, *metrics) if each in metrics), logs[0].harness
    ranges = {metric: _range(metric, logs, is_bias=metric in biases) for metric in metrics}
    prompts = {each: _prompt_record(next(iter(conditions[each].values()))) for each in baselines}
    views: list[View] = [FigureNotice(text=f"Imported from {harness}.")]
    if others := [each for each in metrics if each != headline]:
        views.append(Table(title="Its other metrics", metrics=others))
    hashes = sorted({log.answers.items_hash for log in logs if log.answers.items_hash})
    return TaskRecord(
        name=name,
        kind=IMPORTED,
        headline=headline,
        label=_LABELS.get(headline, spoken(headline[:1].upper() + headline[1:])),
        from_probabilities=None,
        has_parity=headline in biases,
        notice=None,
        data=IMPORTED,
        data_hashes={"items": digest(hashes)} if hashes else {},
        requests_hash="",
        prompts=prompts,
        baselines=baselines,
        views=views,
        # Conclusions give a cost in points of accuracy, which must then be a share.
        skill="accuracy" if ranges.get("accuracy", SHARE) == SHARE else "",
        aim="zero" if headline in biases else metrics[headline].aim,
        guide=Guide(
            title=name,
            conditions={each: _meaning(each, record, harness) for each, record in prompts.items()},
            items=ItemLayout(trial=["wording_name"], slice="slice"),
        ),
        wordings=_wordings(logs),
        criteria=Criteria(ranges={metric: bounds for metric, bounds in ranges.items() if bounds != UNBOUNDED}),
    )


def task_records(cells: Cells, options: ImportOptions, notes: list[str]) -> list[TaskRecord]:
    logs = [log for conditions in cells.values() for log in logs_in(conditions)]
    known, is_table = list(dict.fromkeys(metric for log in logs for metric in log.metrics)), logs[0].harness == TABLE
    biases, asked = (
        [pick(normal_heading(name) if is_table else name, known, "metric") for name in names]
        for names in (options.bias, options.metrics)
    )
    names = list(dict.fromkeys(name for conditions in cells.values() for name in conditions))
    baseline = BASELINE if is_table else None
    if options.baseline:
        baseline = pick(options.baseline, names, "condition")
    if baseline and baseline not in names and any(len(conditions) > 1 for conditions in cells.values()):
        raise InputError(
            f"no condition is called {BASELINE}, so it is not clear what changes are measured from. Give --baseline "
            f"with one of these: {listed(names)}."
        )
    tasks = [_task_record(name, own, biases, asked, baseline or next(iter(own))) for name, own in cells.items()]
    if aimless := [task for task in tasks if task.aim is None and any(task.baselines.values())]:
        notes.append(
            f"Nothing says which way {listed(list(dict.fromkeys(task.headline for task in aimless)))} is better. If a "
            "metric measures bias, name it with --bias to get conclusions."
        )
    return tasks
