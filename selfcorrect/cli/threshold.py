"""`selfcorrect threshold` and `selfcorrect report`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.cli.options import takes
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, pick, printable
from selfcorrect.config.options import VerdictOptions

if TYPE_CHECKING:
    import polars as pl

    from selfcorrect.analysis.verdicts.curve_tables import TypedCurves
    from selfcorrect.analysis.verdicts.sweep_verdicts import Findings
    from selfcorrect.report.metrics_csv import MetricTable


def _print_effect_verdicts(curves: "TypedCurves", by: Sequence[str], factor: float, as_json: bool) -> None:
    from selfcorrect.analysis.verdicts.caveats import caveats_from_points
    from selfcorrect.analysis.verdicts.verdict import SIZE, judge
    from selfcorrect.report.terminal.verdicts import verdict_text
    from selfcorrect.report.verdicts import caveat_text, items_text, verdict_record

    records, notes = [], dict.fromkeys(curves.notes)
    for name, points in curves.points.items():
        verdict = judge(points, SIZE, factor, families=curves.families.get(name))
        record = verdict_record(verdict, SIZE, caveats := caveats_from_points(verdict, SIZE, factor))
        names = dict(zip(by, name, strict=True))
        records.append(names | record | names)
        notes |= {f"In JSON, the column {each} hides the verdict's own.": None for each in by if each in record}
        if not as_json:
            advice = [f"Measure about {SIZE.show(size)} next."] if (size := record["next_size"]) else []
            extra = [*map(caveat_text, caveats), items_text(verdict), *advice]
            click.echo(verdict_text(", ".join(name) or "The curve", verdict, SIZE, extra))
    if as_json:
        click.echo(json.dumps(records, indent=1))
    if len(records) > 1:
        notes[f"{len(records):,} curves were tested, with no correction for their number."] = None
    for note in notes:
        click.echo(note, err=True)


def _metric_names(asked: Sequence[str], metrics: "pl.DataFrame") -> list[str]:
    """Return the metrics that were asked for, spelled as in the table."""
    known = metrics.filter(slice="all").drop_nulls("condition")["metric"].unique(maintain_order=True).to_list()
    return list(dict.fromkeys(pick(name, known, "metric") for name in asked))


def _print(fits: "Findings", records: Sequence[dict[str, Any]], notes: Sequence[str], as_json: bool) -> None:
    from selfcorrect.report.terminal.verdicts import all_verdicts

    for text in [json.dumps(records, indent=1)] if as_json else all_verdicts(fits):
        click.echo(text)
    for note in [*fits.notes, *notes]:
        click.echo(printable(note), err=as_json)


def _print_metric_verdicts(
    table: "MetricTable", asked: Sequence[str], at_step: str, factor: float, as_json: bool
) -> None:
    from selfcorrect.analysis.verdicts.steps import StepChoice
    from selfcorrect.analysis.verdicts.sweep_verdicts import find
    from selfcorrect.report.metrics_csv import record_for
    from selfcorrect.report.verdicts import finding_record
    from selfcorrect.tasks.record import within_ranges

    labels = table.metrics.unique("task", keep="first", maintain_order=True).select("task", "data")
    tasks = {name: record_for(name, table.baselines(name), data or "own") for name, data in labels.iter_rows()}
    metrics, choice = _metric_names(asked, table.metrics), StepChoice.parse(at_step)
    fits = find(
        within_ranges(table.metrics, tasks.values()), {}, table.models, list(tasks.values()), choice, factor, metrics
    )
    if not fits.findings:
        some = ", ".join(table.metrics["metric"].unique(maintain_order=True).head(12)) or "none"
        raise InputError(f"The table has no known headline of models with sizes. Give --metric. Its metrics: {some}.")
    notes = [
        *table.notes,
        "A table has no bootstrap draws, so errors count as independent. For paired ones, name the sweep.",
    ]
    if not asked and (left := [name for name in tasks if all(each.curve.task != name for each in fits.findings)]):
        notes.append(f"The table has no known headline for {listed(left)}. Give --metric.")
    _print(fits, [finding_record(each, tasks[each.curve.task].data) for each in fits.findings], notes, as_json)


def _print_table_verdicts(
    path: Path, by: Sequence[str], metrics: Sequence[str], at_step: str | None, factor: float, as_json: bool
) -> None:
    """Print the verdicts of a table, which holds either sizes and effects or a sweep's metrics."""
    from selfcorrect.analysis.verdicts.curve_tables import read_curves
    from selfcorrect.common.readers.raw_tables import NoHeaderError
    from selfcorrect.report.metrics_csv import read_metrics
    from selfcorrect.report.verdicts import TABLE_KEYS

    if taken := [column for column in by if column.strip().casefold() in (*TABLE_KEYS, "size", "effect", "se")]:
        raise InputError(f"--by {taken[0]} cannot name the curves. Choose another column, or rename it.")
    try:
        curves = read_curves(path, by, metrics)
    except NoHeaderError as not_effects:
        try:
            table = read_metrics(path)
        except NoHeaderError:
            raise not_effects from None
        if stray := [each for each in by if each.strip().casefold() not in ("task", "condition", "metric", "family")]:
            raise InputError(
                f"A sweep's metrics are told apart by task, condition and family, not {stray[0]}."
            ) from None
        _print_metric_verdicts(table, metrics, at_step or "last", factor, as_json)
        return
    if at_step:
        raise InputError("--at-step is for stored sweeps. A table has no steps.")
    _print_effect_verdicts(curves, by, factor, as_json)


@click.command(cls=Command)
@click.argument("name", metavar="NAME|TABLE.csv")
@click.option("--by", multiple=True, metavar="COLUMN", help="A table's column that tells its curves apart. Repeatable.")
@click.option("--metric", multiple=True, metavar="NAME", help="Fit this in place of each headline. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each curve.")
@takes(VerdictOptions)
@out_option
def threshold(
    name: str,
    by: tuple[str, ...],
    metric: tuple[str, ...],
    as_json: bool,
    at_step: str | None,
    sharp_factor: float | None,
    out: Path,
) -> None:
    """Say whether each curve is sharp, gradual, none or unresolved, with its pattern and caveats.

    Give a stored sweep, its metrics.csv, or a table from any harness with the columns size, effect and se.

    \b
    Examples:
      selfcorrect threshold grid-olmo2 --at-step 50%
      selfcorrect threshold grid-olmo2 --metric bias_score_share_removed
      selfcorrect threshold effects.csv --by task --json
    """
    from selfcorrect.analysis.verdicts.verdict import DEFAULT_FACTOR
    from selfcorrect.common.readers.tables import SUFFIXES
    from selfcorrect.report.fitted import FittedSweep

    VerdictOptions().with_options({"sharp_factor": sharp_factor})
    path = Path(name)
    if (path.exists() and not path.is_dir()) or path.suffix.lower() in SUFFIXES:
        _print_table_verdicts(path, by, metric, at_step, sharp_factor or DEFAULT_FACTOR, as_json)
        return
    if by:
        raise InputError(f"--by is for tables, and there is no file {name}.")
    results = FittedSweep.read(stored_sweep(out, name), at_step, sharp_factor)
    results = replace(results, asked_metrics=_metric_names(metric, results.metrics))
    _print(results.fits, results.records() if as_json else [], results.manifest.notes, as_json)


@click.command(cls=Command)
@click.argument("name")
@takes(VerdictOptions)
@out_option
def report(name: str, at_step: str | None, sharp_factor: float | None, out: Path) -> None:
    """Rebuild a stored sweep's report, figures, conclusions and verdicts.

    `selfcorrect log` sends them to MLflow.
    """
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.report.page.writing import write_report

    VerdictOptions().with_options({"sharp_factor": sharp_factor})
    folder = stored_sweep(out, name)
    with folder.writing():
        write_report(FittedSweep.read(folder, at_step, sharp_factor), force=True)
    click.echo(folder.report_path)
