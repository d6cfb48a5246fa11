"""Refuses an import that would replace a stored sweep and lose some of its results."""

import math
from collections.abc import Collection, Iterator, Sequence

import polars as pl

from selfcorrect.analysis.estimates.item_scores import SCORE, scored_rows
from selfcorrect.analysis.estimates.metrics import WORDING_SD
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed
from selfcorrect.common.readers.raw_tables import normal_heading
from selfcorrect.driver.importing.reading.records import TABLE, LoggedResult
from selfcorrect.store.manifest import CellRecord, Manifest
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.tables import METRICS_SCHEMA


def _lost(cell: CellRecord, values: pl.DataFrame, samples: pl.DataFrame | None, log: LoggedResult) -> str | None:
    """Return what a stored cell has that a log lacks, or None. A log may add items to those whose scores are stored."""
    if samples is not None and log.answers.scores.is_empty():
        return "no samples"
    if cell.requests == log.items:
        for what, own in ("items", log.answers.items_hash), ("logged prompts", log.answers.prompts_hash):
            if cell.asked.get(what, own) != own:
                return f"other {what}"
    for metric, value in values.select("metric", "value").iter_rows():
        if metric not in log.metrics:
            return f"no {metric}"
        has_scores = samples is not None and SCORE + metric in samples and samples[SCORE + metric].count()
        if samples is not None and has_scores and log.has_scores(metric):
            old, new = scored_rows(samples, metric), scored_rows(log.answers.scores, metric)
            keys = ["item_id", "score"] if old["wording_name"].has_nulls() else ["item_id", "wording_name", "score"]
            # Several replies to one item may have the same score, so each is numbered.
            old, new = (each.with_columns(nth=pl.int_range(pl.len()).over(keys)) for each in (old, new))
            unmatched = old.join(new, on=[*keys, "nth"], how="anti", maintain_order="left")
            lost = unmatched["item_id"].unique(maintain_order=True)
            if len(lost):
                return f"another {metric} or none for {counted(len(lost), 'item')}, such as {lost[0]}"
        elif has_scores:
            return f"no scores of items for {metric}"
        elif not math.isclose(value, log.metrics[metric].value, rel_tol=1e-6, abs_tol=1e-6):
            return f"{metric} {log.metrics[metric].value:.4g} in place of {value:.4g}"
    return None


def _stored_samples(folder: SweepFolder, manifest: Manifest, cell: CellRecord) -> pl.DataFrame | None:
    if cell.samples is None or not folder.is_intact(cell.samples, manifest.checksums):
        return None
    samples = folder.samples(cell, manifest)
    return None if samples is None else samples.select(pl.exclude("prompt", "options", "reasoning")).collect()


def _differences(folder: SweepFolder, logs: Sequence[LoggedResult], ignored: Collection[str]) -> Iterator[str]:
    manifest = folder.manifest()
    try:
        metrics = folder.metrics(manifest)
    except InputError:  # Importing again is how a damaged table is mended.
        metrics = METRICS_SCHEMA.to_frame()
    is_own = ~pl.col("metric").str.ends_with(WORDING_SD) & ~pl.col("metric").is_in(list(ignored))
    levels = metrics.filter(is_own, pl.col("baseline").is_null(), slice=ALL).drop_nulls("value")
    by_cell = levels.partition_by("model", "task", "condition", as_dict=True)
    by_source: dict[str, list[LoggedResult]] = {}
    for log in logs:
        by_source.setdefault(log.source, []).append(log)
    for cell in manifest.cells:
        name = f"{cell.model} on {cell.task} under {cell.condition}"
        if cell.source:
            alike = by_source.get(cell.source, [])
        else:  # Earlier releases did not record it, and named adapters after their bases.
            alike = [log for log in logs if log.task == cell.task and cell.model in (log.model, log.base)]
        if not alike or not manifest.imported:
            is_known = any((log.name, log.task) == (cell.model, cell.task) and log.harness != TABLE for log in logs)
            yield f"{name} (this import has it only with other settings)" if is_known else name
            continue
        values = by_cell.get((cell.model, cell.task, cell.condition), levels.clear())
        samples = _stored_samples(folder, manifest, cell)
        alike = sorted(alike, key=lambda log: log.name != cell.model)
        if all(_lost(cell, values, samples, log) for log in alike):
            yield f"{name} (this import has {_lost(cell, values, samples, alike[0])})"


def refuse_to_lose_results(folder: SweepFolder, logs: Sequence[LoggedResult], ignored: Sequence[str]) -> None:
    """Raise an error if the stored sweep has results that `logs` lack. A table's `ignored` columns may be lost."""
    if not folder.manifest_path.exists():
        return
    columns = list(map(normal_heading, ignored)) if logs[0].harness == TABLE else []
    if lost := list(_differences(folder, logs, columns)):
        raise InputError(
            f"the sweep {folder.name} has results that this import lacks, and they would be lost: {listed(lost)}. "
            f"Give another --name, or import the earlier files along with these. To replace it, delete {folder.path}."
        )
