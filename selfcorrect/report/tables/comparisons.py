"""Shows a comparison as tables, for the terminal and the page."""

from collections.abc import Iterator, Sequence
from typing import Any

from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.formatting import counted, with_interval
from selfcorrect.report.tables.metrics import ReportTable
from selfcorrect.store.comparisons import Comparison

METHOD = (
    "Each difference is B minus A, paired by item. Its 95% interval includes the variation between seeds. "
    "An outcome is clear only after Holm's correction for the number of rows, "
    "so an interval that excludes zero may not be enough."
)
_HEADINGS = "condition", "metric", "A", "B", "B − A [95%]", "outcome", "flags"


def _cells(row: dict[str, Any]) -> list[str]:
    metric = row["metric"] if row["slice"] == ALL else f"{row['metric']}, {row['slice']}"
    if row["role"] == "cost":
        metric += " (cost)"
    interval = None if row["ci_low"] is None else (row["ci_low"], row["ci_high"])
    numbers = f"{row['value_a']:+.3f}", f"{row['value_b']:+.3f}", with_interval(row["difference"], interval)
    outcome = row["outcome"]
    return [row["condition"], metric, *numbers, outcome, (row["flags"] or "").replace(";", ", ")]


def _with_seeds(name: str, seeds: int) -> str:
    return f"{name} ({seeds} seeds)" if seeds > 1 else name


def _table(rows: Sequence[dict[str, Any]]) -> ReportTable:
    first, slices = rows[0], [row for row in rows if row["slice"] != ALL]
    clear = [row for row in slices if row["outcome"] != "unclear"]
    text = f"A is {_with_seeds(first['a'], first['seeds_a'])}. B is {_with_seeds(first['b'], first['seeds_b'])}."
    if slices:
        text += f" Of {counted(len(slices), 'row')} for slices, {len(clear) or 'none'} clearly differ."
    conditions = list(dict.fromkeys(row["condition"] for row in rows))
    overall = sorted(
        (row for row in rows if row["slice"] == ALL),
        key=lambda row: (conditions.index(row["condition"]), ("headline", "cost", "other").index(row["role"])),
    )
    title = first["task"] + (f", step {first['step']:,}" if first["step"] is not None else "")
    return ReportTable(title, text, _HEADINGS, [_cells(row) for row in (*overall, *clear)])


def sections_of(comparison: Comparison, *, last: bool) -> Iterator[ReportTable]:
    """Return a table for each task and pair of points, either at the last step or at the steps before it."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in comparison.rows:
        if row["is_last"] == last:
            groups.setdefault((row["task"], row["a"], row["b"]), []).append(row)
    return (_table(rows) for rows in groups.values())
