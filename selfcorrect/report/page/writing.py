"""Writes conclusions.json, verdicts.json, the figures and report.html into a sweep's folder."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from importlib import resources
from typing import Any

import jinja2

from selfcorrect.analysis.estimates.metrics import FLAGS, WEAKENING_FLAGS, weakening_flags
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.common.files import source_digest
from selfcorrect.common.formatting import counted, short_count, spoken
from selfcorrect.report import summary, verdicts
from selfcorrect.report.conclusions import conclusion_records, grid_of, lead_of
from selfcorrect.report.figures.files import OVERVIEW, TRAINING, draw_figures
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.items import listings
from selfcorrect.report.made_sizes import losses
from selfcorrect.report.next_step import next_step
from selfcorrect.report.page.item_data import packed_items
from selfcorrect.report.tables.comparisons import METHOD, sections_of
from selfcorrect.report.tables.metrics import ReportTable, arm_sections, sections
from selfcorrect.report.tables.wordings import wording_sections
from selfcorrect.store.comparisons import write_comparisons
from selfcorrect.store.manifest import Usage
from selfcorrect.store.sweep_folder import ReportRecord
from selfcorrect.tasks.data import STARTER_NOTICE
from selfcorrect.tasks.record import TaskRecord

_MOST_BYTES, _MOST_ITEM_BYTES = 14_900_000, 5_000_000
_ITEMS_GO_HERE = "<!--items-->"


def _asset(name: str) -> str:
    return resources.files("selfcorrect.report.page").joinpath(name).read_text("utf-8")


def _chart_library() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def _policy_hash(script: str) -> str:
    """Return a script's hash for the page's content security policy, which lets no other script run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _diagnostics(results: FittedSweep) -> Iterator[dict[str, Any]]:
    """Yield a row for each task and condition, with each diagnostic's range over the models and the counts of flags."""
    headlines = {task.name: task.headline for task in results.manifest.tasks}
    overall = results.metrics.filter(slice=ALL).drop_nulls("condition")
    for (task, condition), rows in overall.group_by("task", "condition", maintain_order=True):
        ranges = []
        for metric in ("option_mass", "position_preference", "cot_cut_off", "unparsed"):
            values = rows.filter(metric=metric)["value"].drop_nulls().sort()
            ranges.append(" to ".join(dict.fromkeys(f"{value:.0%}" for value in [*values[:1], *values[-1:]])))
        headline = rows.filter(metric=headlines[str(task)])
        flags = Counter(flag for each in headline["flags"] for flag in weakening_flags(each))
        yield {"task": task, "condition": condition, "ranges": ranges, "flags": flags, "models": len(headline)}


def _sections(results: FittedSweep, task: TaskRecord) -> list[ReportTable]:
    over_wordings = wording_sections(task, results.metrics.filter(task=task.name))
    return [*arm_sections(results, task), *sections(results, task), *over_wordings]


def _render(results: FittedSweep, version: str) -> dict[str, bytes]:
    """Return the page and the figures' files, by their paths within the sweep's folder."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("selfcorrect.report.page", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        verdict_texts=verdicts, counted=counted, short_count=short_count, spoken=spoken, Counter=Counter
    )
    manifest, findings = results.manifest, results.fits.findings
    figures, unwritable = draw_figures(results)
    scripts = [_chart_library(), _asset("page.js")]
    page = environment.get_template("report.html.jinja").render(
        style=_asset("page.css"),
        scripts=scripts,
        allowed=" ".join(map(_policy_hash, scripts)),
        measured=summary.measured(manifest),
        summaries=summary.task_summaries(results),
        grid=grid_of(results),
        conclusions=results.conclusions,
        too_few_sizes=summary.too_few_sizes(results),
        next_step=next_step(results),
        conditions=summary.conditions(manifest),
        warnings=[STARTER_NOTICE, *manifest.corrected],
        has_written=results.has_written,
        show_command=results.folder.command("show", anywhere=True),
        # An arm's point stands for its seeds, and a click on it opens the first one's items.
        first_seeds={
            point.name: point.seeds[0].name
            for line in [results.arm_points, *results.arm_lines.values()]
            for point in line
        },
        version=version,
        manifest=manifest,
        fits=results.fits,
        by_size=[each for each in findings if each.curve.line.axis is SIZE],
        by_step=[each for each in findings if each.curve.line.axis is STEP],
        losses=sorted({each._replace(method="") for each in losses(manifest)}, key=lambda each: (each.size, each.name)),
        comparisons=[
            (each, list(sections_of(each, last=True)), list(sections_of(each, last=False)))
            for each in results.comparisons
        ],
        comparing=METHOD,
        figures=figures,
        overview=figures[OVERVIEW],
        training_figures=figures[TRAINING],
        unwritable=unwritable,
        sections={task.name: _sections(results, task) for task in manifest.tasks},
        diagnostics=list(_diagnostics(results)),
        flags={flag: FLAGS[flag] for flag in WEAKENING_FLAGS},
        unfinished=Counter((cell.model, cell.status, cell.problem) for cell in manifest.cells if cell.status != "done"),
    )
    room = min(_MOST_ITEM_BYTES, _MOST_BYTES - len(page.encode()))
    page = page.replace(_ITEMS_GO_HERE, packed_items(listings(results.folder, manifest), room))
    files = {name: content for drawn in figures.values() for figure in drawn for name, content in figure.files.items()}
    return {results.folder.report_path.name: page.encode()} | files


def write_report(results: FittedSweep, *, force: bool = False) -> None:
    """Write the report, and commit it together with any tables that are staged in its folder.

    Drawing takes seconds, so an intact report that would come out the same is left as it is.
    """
    folder, stored = results.folder, results.folder.report_record
    ignored = {"updated", "evaluations", "checksums", "csv_checksum", "source_files"}
    ignored |= {each.name for each in fields(Usage)}
    tables = results.metrics.write_csv(), results.arms.write_csv()
    about = results.manifest.model_dump(exclude=ignored), [each.model_dump() for each in results.comparisons]
    version, checksums = source_digest(about, tables, str(results.choice), results.factor), stored.checksums
    lead = [sentence for task in results.manifest.tasks for sentence in lead_of(results, task).sentences]
    if force or stored.version != version or not all(folder.is_intact(name, checksums) for name in checksums):
        files = {
            folder.verdicts_path.name: json.dumps(results.records(), indent=1).encode(),
            folder.conclusions_path.name: json.dumps(conclusion_records(results), indent=1).encode(),
            **_render(results, version),
        }
        folder.write_report_files(files)
        write_comparisons(folder, results.comparisons)
        names = [*files, folder.comparisons_path.name] if results.comparisons else files
        checksums = {name: folder.checksum(name) for name in sorted(names)}
    record = ReportRecord(
        version=version, at_step=results.asked_step, sharp_factor=results.asked_factor, lead=lead, checksums=checksums
    )
    if record != stored:
        folder.write_report_record(record)
    folder.transaction.commit()
