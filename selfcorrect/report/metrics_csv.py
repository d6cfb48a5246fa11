"""Reads a metrics.csv without its sweep, as selfcorrect wrote it or as a spreadsheet saved it again."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from selfcorrect.analysis.estimates.metrics import CHANGE, MADE
from selfcorrect.analysis.estimates.seeds import SEED_SPREAD, VS_BASE
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.readers.tables import Row, read_table
from selfcorrect.store.tables import METRICS_SCHEMA
from selfcorrect.store.upgrade import built_in_task, setup_without_data
from selfcorrect.tasks.record import TaskRecord, guide_from_prompts

COLUMNS = ("model", "size", "task", "condition", "metric", "value", "se")


class TableModel(NamedTuple):
    name: str
    family: str | None
    size: int | None
    step: int | None


@dataclass(frozen=True)
class MetricTable:
    metrics: pl.DataFrame
    models: list[TableModel]
    notes: list[str]

    def baselines(self, task: str) -> dict[str, str | None]:
        rows = self.metrics.filter(task=task).drop_nulls("condition")
        changes = rows.filter(pl.col("metric").str.ends_with(CHANGE)).drop_nulls("baseline")
        return dict.fromkeys(rows["condition"]) | dict(changes.select("condition", "baseline").iter_rows())


def _cell(row: Row, column: str) -> Any:
    if not (text := row.text(column)):
        return None
    if METRICS_SCHEMA[column] == pl.String:
        return re.sub(r"^'(?=[=+\-@'\t\r])", "", text)  # Undo the escaping of spreadsheet formulas.
    number = row.count(column) if METRICS_SCHEMA[column] == pl.Int64 else row.number(column)
    if abs(number) > 1e15 or (number < 0 and column in ("size", "step", "se", "n")):
        raise row.error(f"{column} {text[:40]!r} is out of range")
    return number


def read_metrics(path: Path) -> MetricTable:
    table = read_table(path, COLUMNS, [name for name in METRICS_SCHEMA if name not in COLUMNS])
    used = [*COLUMNS, "family", "step", "slice", "ci_low", "ci_high", "n", "baseline", "data", "flags"]
    rows: dict[tuple[object, ...], dict[str, Any]] = {}
    models: dict[str, TableModel] = {}
    for row in table.without_summaries(lambda row: bool(row.summary) and not row.text("metric")):
        if row.text("slice") not in ("", ALL) or not row.text("condition"):
            continue
        cells: dict[str, Any] = {column: _cell(row, column) for column in used} | {"slice": ALL}
        if empty := [column for column in ("model", "task", "metric") if cells[column] is None]:
            raise row.error(f"{empty[0]} is empty")
        if cells["ci_low"] is None or cells["ci_high"] is None:
            cells |= {"ci_low": None, "ci_high": None}
        model = TableModel(cells["model"], cells["family"] or "the models", cells["size"], cells["step"])
        if models.setdefault(model.name, model) != model:
            raise row.error(f"{model.name} had another family, size or step before")
        key = tuple(cells[column] for column in ("model", "task", "condition", "metric", "baseline"))
        cells["family"] = model.family
        if rows.setdefault(key, cells) != cells:
            raise row.error(f"{model.name} has another {cells['metric']} under {cells['condition']} before")
    metrics = pl.DataFrame(list(rows.values()), schema=METRICS_SCHEMA)
    # An arm's seeds are compared with their base, and would be false points on its curves.
    arms = set(metrics.filter(pl.col("metric").str.contains(f"(?:{VS_BASE}|{SEED_SPREAD})$"))["family"])
    made = set(metrics.filter(pl.col("flags").str.split(";").list.contains(MADE))["model"])
    notes = ["Made sizes are left out, since a table cannot check them. Give the sweep's name."] if made else []
    on_curves = [each for each in models.values() if each.family not in arms and each.name not in made]
    return MetricTable(metrics, on_curves, table.notes(*notes))


def record_for(name: str, baselines: dict[str, str | None], data: str) -> TaskRecord:
    """Describe a task of which only a table is known. It has a headline only if a built-in task has its name."""
    unknown = {"headline": "", "label": "", "from_probabilities": None, "has_parity": False, "notice": None}
    record = TaskRecord.model_validate(
        unknown
        | {"name": name, "kind": name, "data": data, "data_hashes": {}, "requests_hash": ""}
        | {"baselines": baselines, "prompts": {each: {} for each in baselines}}
    )
    record.guide = guide_from_prompts(name, record.prompts)
    if (task := built_in_task(name)) is None:
        return record
    offered = {each.name: dict(each.record) for each in task.conditions(setup_without_data())}
    known = {each: getattr(task, each) for each in (*unknown, "skill", "abstentions", "aim", "bounds", "criteria")}
    prompts = {each: offered.get(each, {}) for each in baselines}
    return record.model_copy(update=known | {"prompts": prompts, "guide": guide_from_prompts(name, prompts)})
