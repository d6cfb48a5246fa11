"""The tables of a task's wordings: their spread, the features that move the result, and their texts."""

from collections.abc import Iterator

import polars as pl

from selfcorrect.analysis.estimates.metrics import BY_FEATURE, CHANGE, WORDING_SD, interval_in
from selfcorrect.analysis.estimates.paired_tests import ALPHA
from selfcorrect.common.formatting import with_interval
from selfcorrect.report.tables.metrics import ReportTable, table
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import Table


def _features(task: TaskRecord, rows: pl.DataFrame) -> Iterator[ReportTable]:
    subjects = {task.headline + BY_FEATURE: "the score", task.headline + CHANGE + BY_FEATURE: "its change"}
    if (tested := rows.filter(pl.col("metric").is_in(list(subjects)))).is_empty():
        return
    clear = tested.filter(pl.col("p_holm") < ALPHA)
    text = (
        f"Each feature of the wordings was tested with the others held fixed. Of {len(tested):,} differences, "
        f"{len(clear) or 'none'} passed at the {ALPHA:.0%} level, with Holm's correction among the features of one "
        "score. metrics.csv has them all."
    )
    lines = [
        [
            row["model"],
            row["condition"],
            subjects[row["metric"]],
            row["slice"],
            with_interval(row["value"], interval_in(row)),
        ]
        for row in clear.iter_rows(named=True)
    ]
    headings = ["model", "condition", "what moves", "feature", "difference"] if lines else []
    yield ReportTable("Which features move the result", text, headings, lines)


def wording_sections(task: TaskRecord, rows: pl.DataFrame) -> Iterator[ReportTable]:
    """Yield the tables for a task with several wordings. `rows` are the task's metrics."""
    if not task.wordings:
        return
    text = (
        "Each sd is the standard deviation between wordings, net of the items' noise. Most single wordings would score "
        "within two sd of the mean. It is undefined where too few items share a wording."
    )
    metrics = [task.headline + change + spread for change in ("", CHANGE) for spread in ("", WORDING_SD)]
    yield from table(Table(title="The spread between wordings", text=text, metrics=metrics), rows)
    yield from _features(task, rows)
    features = list(task.wordings[0].features)
    parts = list(dict.fromkeys(name for wording in task.wordings for name in wording.texts))
    lines = [
        [str(number), *(each.features[name] for name in features), *(each.texts.get(name, "") for name in parts)]
        for number, each in enumerate(task.wordings, 1)
    ]
    text = "" if task.data == "imported" else "An item keeps its wording under every condition and model."
    yield ReportTable("The wordings", text, ["wording", *features, *parts], lines)
