"""The tables of a task's metrics, and of its training arms."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    LESS_CONTROL,
    LOG_ODDS,
    SHARE_REMOVED,
    interval_in,
    weakening_flags,
)
from selfcorrect.analysis.estimates.seeds import MEAN, RELATIVE, SEED_SPREAD, SHARE_KEPT, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import MIN_POINTS, SIZE
from selfcorrect.common.formatting import with_interval
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import Table, TextTable

_WRITTEN_ANSWER_METRICS = ["agreement", "unreadable_replies", "unparsed"]


@dataclass(frozen=True)
class ReportTable:
    """A table of text, with a title and a paragraph that explains it."""

    title: str
    text: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


def _text(row: Mapping[str, Any], counts: Collection[str]) -> str:
    if row["metric"] in counts and row["value"] is not None:
        return f"{row['value']:.0f} of {row['n']}"
    tested = "" if row["p_holm"] is None else f" p={row['p_holm']:.2g}"
    return with_interval(row["value"], interval_in(row)) + tested


def table(view: Table, rows: pl.DataFrame, afterword: str = "") -> Iterator[ReportTable]:
    """Yield the table that a view declares, or nothing if it would have no rows."""
    rows = rows.filter(pl.col("metric").is_in(view.metrics))
    if view.slices != "both":
        rows = rows.filter((pl.col("slice") == ALL) == (view.slices == "all"))
    if view.conditions is not None:
        rows = rows.filter(pl.col("condition").is_in(list(view.conditions)))
    metrics, lines = [each for each in view.metrics if each in rows["metric"]], []
    for names, part in rows.group_by("model", *view.by, maintain_order=True):
        cells = {row["metric"]: _text(row, view.are_counts) for row in part.iter_rows(named=True)}
        flags = dict.fromkeys(flag for each in part["flags"] for flag in weakening_flags(each))
        lines.append([*map(str, names), *(cells.get(each, "") for each in metrics), ", ".join(flags)])
    if lines:
        yield ReportTable(view.title, f"{view.text} {afterword}".strip(), ["model", *view.by, *metrics, "flags"], lines)


def _outcome(findings: Sequence[Finding]) -> str:
    words = {each.verdict.word for each in findings}
    directions = {each.verdict.fit.change > 0 for each in findings if each.verdict.fit and each.verdict.moves}
    differ = any(caveat.code == "wording" for each in findings for caveat in each.caveats)
    if len(words - {"unresolved"}) > 1 or len(directions) > 1:
        return "depends on the wording, and so does the direction" if len(directions) > 1 else "depends on the wording"
    if "unresolved" in words:
        return "is not settled under every wording"
    return "is the same under every wording, but the effect is not" if differ else "survives rewording"


def _rewording_text(results: FittedSweep, task: TaskRecord, rewordings: Collection[str]) -> str:
    """Return sentences on whether each verdict holds under the task's reworded instructions."""
    by_line: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in results.fits.findings:
        curve = finding.curve
        is_effect = (curve.task, curve.metric, curve.line.axis) == (task.name, task.headline + CHANGE, SIZE)
        if is_effect and curve.condition in rewordings and finding.verdict.posterior:
            by_line[str(curve.line)].append(finding)
    sentences = []
    for line, findings in by_line.items():
        words = ", ".join(f"{n} {word}" for word, n in Counter(each.verdict.word for each in findings).most_common())
        sentences.append(f"For {line} the verdict {_outcome(findings)}: {words}.")
    return (
        " ".join(sentences)
        or f"Whether a verdict survives rewording cannot be said with under {MIN_POINTS} usable sizes."
    )


def sections(results: FittedSweep, task: TaskRecord) -> Iterator[ReportTable]:
    """Yield the tables that the task declares, and then those that every task gets."""
    rows = results.metrics.filter(task=task.name)
    for view in task.views:
        if isinstance(view, Table):
            yield from table(view, rows, _rewording_text(results, task, view.rewordings) if view.rewordings else "")
        elif isinstance(view, TextTable):
            yield ReportTable(view.title, view.text, view.headings, view.rows)
    text = (
        "Agreement is the share of readable replies that name the likeliest option. An item with an unreadable reply "
        "is left out under every condition, and unparsed is the share left out."
    )
    if "unreadable_replies" in rows["metric"]:
        yield from table(Table(title="Written answers", text=text, metrics=_WRITTEN_ANSWER_METRICS), rows)
    text = "Each condition's headline, and its paired change from its baseline."
    metrics = [task.headline + ending for ending in ("", CHANGE, LESS_CONTROL, SHARE_REMOVED, LOG_ODDS)]
    yield from table(Table(title="The numbers", text=text, metrics=metrics), rows)


def arm_sections(results: FittedSweep, task: TaskRecord) -> Iterator[ReportTable]:
    rows = results.arms.filter(task=task.name)
    text = (
        "Means over seeds, with intervals over items and seeds. The share kept is the gain over the control, as a "
        "share of the instruction's effect on the base model. Shares are given only where their base is clear of zero."
    )
    means = rows.filter(pl.col("metric").str.ends_with(MEAN)).select("metric", "slice").unique(maintain_order=True)
    for mean, part in means.iter_rows():
        metric = mean.removesuffix(MEAN)
        endings = MEAN, VS_BASE, RELATIVE, VS_CONTROL, SHARE_KEPT, SEED_SPREAD
        title = f"Arms: {metric}{'' if part == ALL else f' on {part}'}"
        for section in table(
            Table(title=title, metrics=[metric + each for each in endings], slices="both"), rows.filter(slice=part)
        ):
            headings = [each.removeprefix(f"{metric}_").replace("_", " ") for each in section.headings]
            yield ReportTable(title, text, headings, section.rows)
