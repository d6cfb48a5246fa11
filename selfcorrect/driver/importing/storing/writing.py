"""Writes imported results to a sweep's folder: samples, scores, metrics and the manifest."""

import importlib.metadata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

import polars as pl

from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE
from selfcorrect.analysis.estimates.statistics import ALL, WORDING
from selfcorrect.analysis.estimates.wording_metrics import over_wordings
from selfcorrect.analysis.verdicts.verdict import DEFAULT_FACTOR
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import listed
from selfcorrect.driver.importing.options import ImportOptions
from selfcorrect.driver.importing.reading.records import TABLE, ImportedResults, LoggedResult, logs_in
from selfcorrect.driver.importing.reading.settings import hashes
from selfcorrect.driver.importing.storing.measuring import TaskMeasurer
from selfcorrect.driver.importing.storing.models import model_records
from selfcorrect.driver.importing.storing.replacing import refuse_to_lose_results
from selfcorrect.driver.importing.storing.tasks import IMPORTED, task_records
from selfcorrect.driver.planning.notes import on_steps
from selfcorrect.driver.publishing.arms import arm_rows
from selfcorrect.driver.publishing.evaluate import metric_rows, resample_rows
from selfcorrect.store.answers import SCHEMA
from selfcorrect.store.arms import arm_notes
from selfcorrect.store.manifest import CellRecord, Manifest, ModelRecord, Settings
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.tables import RESAMPLES_SCHEMA, SCORES_SCHEMA
from selfcorrect.tasks.record import within_ranges
from selfcorrect.tasks.scores import scores_of


def _cell_record(log: LoggedResult, condition: str) -> CellRecord:
    template = log.recorded.observed.get("chat_template")
    asked = {
        "prompts": None if log.harness == TABLE else digest(hashes(log.recorded.condition), template and template.hash),
        "logged prompts": log.answers.prompts_hash,
        "items": log.answers.items_hash,
    }
    return CellRecord(
        model=log.name,
        task=log.task,
        condition=condition,
        status="done",
        requests=log.items or len(log.answers.scores),
        asked={what: each for what, each in asked.items() if each},
        source=log.source,
    )


def _sample_rows(log: LoggedResult, scores: Sequence[str], **about: pl.Expr) -> pl.DataFrame:
    """Return a log's samples, with the columns that a measured sweep's samples begin with.

    `outcome` has all the harness's scores, as text. Every file gets all the sweep's `scores` columns, so that one glob
    reads them all.
    """
    samples = log.samples()
    texts = [
        f"{name.removeprefix(SCORE)} " + pl.lit(samples[name]).round_sig_figs(6).cast(pl.String).str.strip_suffix(".0")
        for name in samples.columns
        if name.startswith(SCORE)
    ]
    schema = {"item_id": pl.String(), **SCHEMA, **ABOUT_AN_ITEM, **dict.fromkeys(scores, pl.Float64())}
    own = [*SCHEMA, *log.answers.scores.columns]
    columns = {name: name if name in samples and name in own else pl.lit(None, kind) for name, kind in schema.items()}
    return samples.select(
        **about, **columns, outcome=pl.concat_str(texts or [pl.lit("")], separator=", ", ignore_nulls=True)
    )


@dataclass
class _Writer:
    """Measures and writes one model at a time. Only one log's texts are in memory at once."""

    folder: SweepFolder
    measurers: list[TaskMeasurer]
    cells: list[CellRecord] = field(default_factory=list)
    metrics: list[pl.DataFrame] = field(default_factory=list)
    resamples: list[pl.DataFrame] = field(default_factory=lambda: [RESAMPLES_SCHEMA.to_frame()])
    files: list[str] = field(default_factory=list)
    unpaired: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    @cached_property
    def _score_columns(self) -> list[str]:
        logs = [log for each in self.measurers for log in logs_in(each.conditions)]
        return list(dict.fromkeys(SCORE + name for log in logs for name in filter(log.has_scores, log.metrics)))

    def add(self, model: ModelRecord) -> None:
        place = {"model": model.name, "family": model.family, "size": model.size, "step": model.step}
        scores, draws = [SCORES_SCHEMA.to_frame().lazy()], [RESAMPLES_SCHEMA.to_frame()]
        for measurer in self.measurers:
            task, measured, wordings = measurer.task, measurer.measure(model.name), set()
            for condition, logs in measurer.conditions.items():
                if (log := logs.get(model.name)) is None:
                    continue
                names = {"model": model.name, "task": task.name, "condition": condition}
                scores += scores_of(measured.statistics[condition], **names)
                self.cells.append(cell := _cell_record(log, condition))
                wordings |= set(log.answers.scores[WORDING].drop_nulls().unique())
                for metric, why in log.answers.why_unpaired.items():
                    self.unpaired[why][f"{task.name} {metric}"] = None
                if len(log.answers.scores):
                    about = place | names | {"data": IMPORTED, "notice": None}
                    columns = {
                        name: pl.lit(each, pl.Int64 if name in ("size", "step") else pl.String)
                        for name, each in about.items()
                    }
                    samples = _sample_rows(log, self._score_columns, **columns)
                    cell.samples = self.folder.write_samples(cell, IMPORTED, samples)
                    self.files.append(cell.samples)
            spreads = over_wordings(measured.measurements, [task.headline], [{}] * max(wordings, default=1))
            shared = {"task": task.name, "data": IMPORTED, "mode": "logged", "wordings": len(wordings) or None}
            self.metrics.append(metric_rows([*measured.measurements, *spreads], (), **place, **shared))
            drawn = [each for each in measured.measurements if each.estimate.units]
            self.resamples += resample_rows(model.name, task.name, (each for each in drawn if each.slice == ALL))
            sliced = (each for each in drawn if each.slice != ALL and each.metric == task.headline)
            draws += resample_rows(model.name, task.name, sliced)
        self.files.append(self.folder.write_scores(model.name, pl.concat(scores, how="diagonal_relaxed").collect()))
        self.files.append(self.folder.write_draws(model.name, pl.concat(draws)))

    def notes(self) -> Iterator[str]:
        for why, names in self.unpaired.items():
            yield f"Errors are the harness's own, and not paired, where {why}: {listed(list(names))}."
        for measurer in self.measurers:
            yield from measurer.notes()


def store_results(folder: SweepFolder, results: ImportedResults, options: ImportOptions, notes: list[str]) -> None:
    """Stage what was read as a sweep, unless that would lose results which the folder already has."""
    cells, everything = results
    logs = [log for conditions in cells.values() for log in logs_in(conditions)]
    models, tasks = model_records(logs, options.table, notes), task_records(cells, options, notes)
    refuse_to_lose_results(folder, everything, options.ignore)
    writer = _Writer(
        folder, [TaskMeasurer(task, {name: cells[task.name][name] for name in task.prompts}) for task in tasks]
    )
    for model in models:
        writer.add(model)
    notes += [*writer.notes(), *on_steps(models), *arm_notes(models)]
    harnesses = sorted({log.harness for log in logs})
    versions = {each: ", ".join(sorted({log.version for log in logs if log.harness == each})) for each in harnesses}
    origin = f"the logs of {' and '.join(harnesses)}"
    if harnesses == [TABLE]:
        origin, versions = listed(list(dict.fromkeys(log.path.name for log in logs))), {}
    rows, resamples = pl.concat(writer.metrics), pl.concat(writer.resamples)
    manifest = Manifest(
        name=folder.name,
        sweep_file=None,
        updated=datetime.now(UTC).isoformat(timespec="seconds"),
        notes=[f"Imported from {origin}. No model was run by selfcorrect.", *notes],
        settings=Settings(
            **dict.fromkeys(["preset", "limit", "precision", "data", "prompts"]),
            tasks=list(cells),
            conditions=list(dict.fromkeys(condition for conditions in cells.values() for condition in conditions)),
            instructions=[],
            baselines=[],
            mode="logged",
            engine="builtin",
            starter=False,
            dtype="an unknown dtype",
            cot_tokens=0,
            seed=0,
            at_step="last",
            sharp_factor=DEFAULT_FACTOR,
        ),
        versions={"selfcorrect": importlib.metadata.version("selfcorrect"), **versions},
        computed=0,
        reused=0,
        device_seconds=0,
        models=models,
        candidates=[],
        tasks=tasks,
        cells=writer.cells,
        evaluations={model.name: digest(rows.filter(model=model.name).write_csv()) for model in models},
        checksums={name: folder.checksum(name) for name in writer.files},
        imported=harnesses,
    )
    rows = pl.concat([rows, *arm_rows(manifest, rows, resamples, {}, None)])
    folder.write(manifest, within_ranges(rows, manifest.tasks), resamples)
