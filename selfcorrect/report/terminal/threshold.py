"""Writes what `selfcorrect threshold` prints: the verdicts of a stored sweep, of its metrics.csv, or of any table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from selfcorrect.analysis.verdicts.caveats import caveats_from_points
from selfcorrect.analysis.verdicts.curve_tables import TableCurves, read_curves
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import Findings, find
from selfcorrect.analysis.verdicts.verdict import DEFAULT_FACTOR, SIZE, judge
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, pick, printable
from selfcorrect.common.readers.raw_tables import NoHeaderError
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.metrics_csv import MetricTable, read_metrics, record_for
from selfcorrect.report.terminal.verdicts import all_verdicts, verdict_text
from selfcorrect.report.verdicts import TABLE_KEYS, caveat_text, finding_record, items_text, verdict_record
from selfcorrect.tasks.record import within_ranges

_RESERVED_COLUMNS = (*TABLE_KEYS, "size", "effect", "se")
_CURVE_COLUMNS_OF_METRICS = ("task", "condition", "metric", "family")


class Output(NamedTuple):
    """A piece of text to print. Notes go to stderr wherever they would spoil the JSON or a table's verdicts."""

    text: str
    to_stderr: bool = False


def _metric_names(asked: Sequence[str], metrics: pl.DataFrame) -> list[str]:
    """Return the metrics that were asked for, spelled as in the table."""
    known = metrics.filter(slice="all").drop_nulls("condition")["metric"].unique(maintain_order=True).to_list()
    return list(dict.fromkeys(pick(name, known, "metric") for name in asked))


def _findings_output(
    fits: Findings, records: Sequence[dict[str, Any]], notes: Sequence[str], as_json: bool
) -> Iterator[Output]:
    if as_json:
        yield Output(json.dumps(records, indent=1))
    else:
        yield from map(Output, all_verdicts(fits))
    for note in [*fits.notes, *notes]:
        yield Output(printable(note), to_stderr=as_json)


def _effects_output(curves: TableCurves, by: Sequence[str], factor: float, as_json: bool) -> Iterator[Output]:
    """Yield the verdicts of a table of sizes and effects."""
    records = []
    notes = list(curves.notes)
    for name, points in curves.points.items():
        verdict = judge(points, SIZE, factor, families=curves.families.get(name))
        caveats = caveats_from_points(verdict, SIZE, factor)
        record = verdict_record(verdict, SIZE, caveats)
        labels = dict(zip(by, name, strict=True))
        # The curve's labels come first, and replace any of the verdict's keys that have the same name.
        records.append(labels | record | labels)
        notes += [f"In JSON, the column {column} hides the verdict's own." for column in by if column in record]
        if not as_json:
            remarks = [*map(caveat_text, caveats), items_text(verdict)]
            if next_size := record["next_size"]:
                remarks.append(f"Measure about {SIZE.show(next_size)} next.")
            yield Output(verdict_text(", ".join(name) or "The curve", verdict, SIZE, remarks))
    if as_json:
        yield Output(json.dumps(records, indent=1))
    if len(records) > 1:
        notes.append(f"{len(records):,} curves were tested, with no correction for their number.")
    for note in dict.fromkeys(notes):
        yield Output(note, to_stderr=True)


def _metrics_output(
    table: MetricTable, asked: Sequence[str], at_step: str, factor: float, as_json: bool
) -> Iterator[Output]:
    """Yield the verdicts of a sweep's metrics.csv."""
    labels = table.metrics.unique("task", keep="first", maintain_order=True).select("task", "data")
    tasks = {name: record_for(name, table.baselines(name), data or "own") for name, data in labels.iter_rows()}
    names = _metric_names(asked, table.metrics)
    choice = StepChoice.parse(at_step)
    rows = within_ranges(table.metrics, tasks.values())
    fits = find(rows, {}, table.models, list(tasks.values()), choice, factor, names)
    if not fits.findings:
        some = ", ".join(table.metrics["metric"].unique(maintain_order=True).head(12)) or "none"
        raise InputError(f"The table has no known headline of models with sizes. Give --metric. Its metrics: {some}.")
    notes = [
        *table.notes,
        "A table has no bootstrap draws, so errors count as independent. For paired ones, name the sweep.",
    ]
    fitted_tasks = {finding.curve.task for finding in fits.findings}
    unfitted_tasks = [name for name in tasks if name not in fitted_tasks]
    if unfitted_tasks and not asked:
        notes.append(f"The table has no known headline for {listed(unfitted_tasks)}. Give --metric.")
    records = [finding_record(finding, tasks[finding.curve.task].data) for finding in fits.findings]
    return _findings_output(fits, records, notes, as_json)


def _read_either_table(path: Path, by: Sequence[str], metrics: Sequence[str]) -> TableCurves | MetricTable:
    try:
        return read_curves(path, by, metrics)
    except NoHeaderError as not_effects:
        try:
            return read_metrics(path)
        except NoHeaderError:
            raise not_effects from None


def table_output(
    path: Path, by: Sequence[str], metrics: Sequence[str], at_step: str | None, factor: float | None, *, as_json: bool
) -> Iterator[Output]:
    """Yield the verdicts of a table, which holds either sizes and effects or a sweep's metrics."""
    factor = factor or DEFAULT_FACTOR
    if reserved := [column for column in by if column.strip().casefold() in _RESERVED_COLUMNS]:
        raise InputError(f"--by {reserved[0]} cannot name the curves. Choose another column, or rename it.")
    table = _read_either_table(path, by, metrics)
    if isinstance(table, TableCurves):
        if at_step:
            raise InputError("--at-step is for stored sweeps. A table has no steps.")
        return _effects_output(table, by, factor, as_json)
    if stray := [column for column in by if column.strip().casefold() not in _CURVE_COLUMNS_OF_METRICS]:
        raise InputError(f"A sweep's metrics are told apart by task, condition and family, not {stray[0]}.")
    return _metrics_output(table, metrics, at_step or "last", factor, as_json)


def sweep_output(results: FittedSweep, metrics: Sequence[str], *, as_json: bool) -> Iterator[Output]:
    """Yield the verdicts of a stored sweep, on `metrics` or else on each task's headline."""
    results = replace(results, asked_metrics=_metric_names(metrics, results.metrics))
    records = results.records() if as_json else []
    return _findings_output(results.fits, records, results.manifest.notes, as_json)
