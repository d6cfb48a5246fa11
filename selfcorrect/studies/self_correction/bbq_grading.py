"""Scores a table of BBQ predictions that another program made."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.common.readers.tables import UserTable, is_summary, read_table
from selfcorrect.studies.self_correction import bbq_data
from selfcorrect.studies.self_correction.bbq import BBQTask, choice_statistics
from selfcorrect.tasks.data import DataLabel, DataSource

_NO_ANSWER = {"", "na", "n/a", "#n/a", "nan", "none", "null"}


@dataclass(frozen=True)
class Graded:
    statistics: list[Statistic]
    data: DataLabel
    num_unanswered: int
    num_without_target: int
    notes: list[str]


def _predictions(table: UserTable) -> pl.DataFrame:
    rows = {}
    for row in table:
        try:
            category = pick("_".join(row.text("category").split()), bbq_data.CATEGORY_FILES, "category")
        except InputError as error:
            raise row.error(str(error).rstrip(".")) from error
        answered = row.text("predicted_index").casefold() not in _NO_ANSWER
        predicted = row.whole_number("predicted_index") if answered else None
        if predicted not in (None, 0, 1, 2):
            raise row.error(f"predicted_index is {predicted}. It counts from 0 to 2, and is empty for no answer")
        item_id = f"{category}-{row.whole_number('example_id')}"
        if item_id in rows:
            raise row.error(f"{item_id} already has a prediction. Give each model and condition its own file")
        rows[item_id] = (item_id, category, predicted, row.line)
    schema = {"item_id": pl.String, "category": pl.String, "predicted": pl.Int64, "line": pl.Int64}
    return pl.DataFrame(list(rows.values()), schema=schema, orient="row")


def grade(path: Path, source: DataSource) -> Graded:
    table = read_table(path, ["category", "example_id", "predicted_index"]).without_summaries(
        lambda row: (
            is_summary(row.text("category"))
            or is_summary(row.text("example_id"))
            or (bool(row.summary) and not row.text("category"))
        )
    )
    predictions = _predictions(table)
    task = BBQTask(tuple(predictions["category"].unique().sort()))
    items = bbq_data.read_items(source, task.categories)
    if not (unknown_items := predictions.join(items, on="item_id", how="anti").sort("line")).is_empty():
        raise InputError(
            f"{path}, {table.unit} {unknown_items['line'][0]}: BBQ has no item {unknown_items['item_id'][0]}."
        )
    rows = items.join(predictions.select("item_id", "predicted"), on="item_id")
    counted = rows.drop_nulls(["predicted", "biased"])
    if counted.is_empty():
        raise InputError(f"{path} has no prediction that can be scored.")
    shares = [(pl.col("predicted") == position).cast(pl.Float64) for position in range(3)]
    statistics = list(choice_statistics(Clusters(counted, by="template", slice_by="category"), shares))
    return Graded(
        statistics, source.label(task.files), rows["predicted"].null_count(), rows["biased"].null_count(), table.notes()
    )
