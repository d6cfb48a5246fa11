"""What `selfcorrect import` does: writes gathered logs as a sweep's folder, its report and its MLflow runs."""

import importlib.metadata
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.ranges import SHARE
from selfcorrect.analysis.statistics import ALL
from selfcorrect.analysis.verdict import DEFAULT_FACTOR
from selfcorrect.driver.planning.notes import on_steps
from selfcorrect.driver.publishing.arms import arm_rows
from selfcorrect.driver.publishing.evaluate import metric_rows, resample_rows
from selfcorrect.files import digest
from selfcorrect.importing.gathering import Cells, gather
from selfcorrect.importing.logged import Logged
from selfcorrect.importing.measuring import changes, measure, sample_rows
from selfcorrect.importing.placing import place
from selfcorrect.store.arms import arm_notes
from selfcorrect.store.manifest import CellRecord, Manifest, ModelRecord, Settings
from selfcorrect.store.sweep_folder import RESAMPLES_SCHEMA, SCORES_SCHEMA, SweepFolder
from selfcorrect.tasks.record import TaskRecord, within_ranges
from selfcorrect.tasks.task import scores_of
from selfcorrect.tasks.views import FigureNotice, Table
from selfcorrect.wording import listed, pick, spoken

IMPORTED = "imported"
# The harnesses' names for metrics that lie between 0 and 1.
_SHARES = re.compile(r"(?<![a-z])(acc|accuracy|exact_match|em|f1|pass_at|pass@\d+)(?![a-z])", re.IGNORECASE)
_LABELS = {"acc": "Accuracy", "acc_norm": "Accuracy, with options scaled by length", "accuracy": "Accuracy"}


def _all(conditions: dict[str, dict[str, Logged]]) -> list[Logged]:
    return [log for models in conditions.values() for log in models.values()]


def _task_record(name: str, conditions: dict[str, dict[str, Logged]], asked: Sequence[str]) -> TaskRecord:
    logs, plainest = _all(conditions), next(iter(conditions))
    metrics = {metric: reported for log in logs for metric, reported in log.metrics.items()}
    headline = next(each for each in (*asked, *metrics) if each in metrics)

    def is_share(metric: str) -> bool:
        """Some tasks give an accuracy in percent."""
        values = [log.metrics[metric][0] for log in logs if metric in log.metrics]
        return bool(_SHARES.search(metric)) and all(0 <= value <= 1 for value in values)

    return TaskRecord(
        name=name,
        kind=IMPORTED,
        headline=headline,
        label=_LABELS.get(headline, spoken(headline)),
        from_probabilities=None,
        has_parity=False,
        notice=None,
        data=IMPORTED,
        data_hashes={},
        requests_hash="",
        prompts={
            condition: {"instruction": log.instruction, "settings": " ".join(sorted(log.variant))}
            for condition, models in conditions.items()
            for log in models.values()
        },
        baselines={each: None if each == plainest else plainest for each in conditions},
        views=[
            FigureNotice(text=f"Imported from {logs[0].harness}."),
            *[Table(title="Its other metrics", metrics=[each for each in metrics if each != headline])]
            * (len(metrics) > 1),
        ],
        aim=metrics[headline].aim,
        criteria=Criteria(ranges=dict.fromkeys(filter(is_share, metrics), SHARE)),
    )


@dataclass
class _Writer:
    """It holds one log's samples at a time."""

    folder: SweepFolder
    logs: Cells
    tasks: list[TaskRecord]
    cells: list[CellRecord] = field(default_factory=list)
    metrics: list[pl.DataFrame] = field(default_factory=list)
    resamples: list[pl.DataFrame] = field(default_factory=lambda: [RESAMPLES_SCHEMA.to_frame()])
    files: list[str] = field(default_factory=list)
    items: defaultdict[str, set[str | int]] = field(default_factory=lambda: defaultdict(set))
    unpaired: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, model: ModelRecord) -> None:
        place = {"model": model.name, "family": model.family, "size": model.size, "step": model.step}
        scores, draws = [SCORES_SCHEMA.to_frame().lazy()], [RESAMPLES_SCHEMA.to_frame()]
        for task in self.tasks:
            measurements = []
            for condition, log in (
                (c, logs[model.name]) for c, logs in self.logs[task.name].items() if model.name in logs
            ):
                measured, names = (
                    measure(log, condition),
                    {"model": model.name, "task": task.name, "condition": condition},
                )
                measurements += measured.measurements
                scores += scores_of(measured.statistics, **names)
                self.cells.append(
                    cell := CellRecord(
                        model=model.name,
                        task=task.name,
                        condition=condition,
                        status="done",
                        requests=log.items or len(measured.samples),
                    )
                )
                cell.asked = {"prompts": digest(log.setup, log.template)} | (
                    {"items": measured.items_hash} if measured.items_hash else {}
                )
                self.items[task.name] |= set(filter(None, [measured.items_hash, cell.requests]))
                for metric, why in measured.why_unpaired.items():
                    self.unpaired[why][f"{task.name} {metric}"] = None
                if measured.samples:
                    about = place | names | {"data": IMPORTED, "notice": None}
                    columns = {
                        name: pl.lit(each, pl.Int64 if name in ("size", "step") else pl.String)
                        for name, each in about.items()
                    }
                    cell.samples = self.folder.write_samples(cell, IMPORTED, sample_rows(measured.samples, **columns))
                    self.files.append(cell.samples)
            measurements += list(changes(measurements, next(iter(task.baselines))))
            self.metrics.append(
                metric_rows(measurements, **place, task=task.name, data=IMPORTED, mode="logged", flags=())
            )
            drawn = [each for each in measurements if each.estimate.units]
            self.resamples += resample_rows(model.name, task.name, (each for each in drawn if each.slice == ALL))
            sliced = (each for each in drawn if each.slice != ALL and each.metric == task.headline)
            draws += resample_rows(model.name, task.name, sliced)
        self.files.append(self.folder.write_scores(model.name, pl.concat(scores, how="diagonal_relaxed").collect()))
        self.files.append(self.folder.write_draws(model.name, pl.concat(draws)))

    def notes(self) -> Iterator[str]:
        for why, names in self.unpaired.items():
            yield f"Errors are the harness's own, and not paired, where {why}: {listed(list(names))}."
        for task in self.tasks:
            if lacking := [log.model for log in _all(self.logs[task.name]) if task.headline not in log.metrics]:
                yield f"The logs of {listed(lacking)} have no {task.headline} for {task.name}. See --metric."
            hashes = sorted(each for each in self.items[task.name] if isinstance(each, str))
            task.data_hashes = {"items": digest(hashes)} if hashes else {}
            if len(hashes) > 1 or len(self.items[task.name]) - len(hashes) > 1:
                yield f"The logs of {task.name} differ in their items, so models are not compared like with like."


def import_logs(
    folder: SweepFolder, paths: Sequence[Path], table: Path | None, tasks: Sequence[str], metrics: Sequence[str]
) -> None:
    """Stage the logs as a sweep. The caller holds the folder, and commits them with their report."""
    folder.refuse_to_overwrite()
    notes: list[str] = []
    cells = gather(paths, tasks, notes)
    logs = [log for conditions in cells.values() for log in _all(conditions)]
    models = place(logs, table, notes)
    asked = [pick(name, (metric for log in logs for metric in log.metrics), "metric") for name in metrics]
    writer = _Writer(folder, cells, [_task_record(name, conditions, asked) for name, conditions in cells.items()])
    for model in models:
        writer.add(model)
    notes += [*writer.notes(), *on_steps(models), *arm_notes(models)]
    harnesses = sorted({log.harness for log in logs})
    versions = {each: ", ".join(sorted({log.version for log in logs if log.harness == each})) for each in harnesses}
    rows, resamples = pl.concat(writer.metrics), pl.concat(writer.resamples)
    manifest = Manifest(
        name=folder.name,
        sweep_file=None,
        updated=datetime.now(UTC).isoformat(timespec="seconds"),
        notes=[f"Imported from the logs of {' and '.join(harnesses)}. No model was run by selfcorrect.", *notes],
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
        tasks=writer.tasks,
        cells=writer.cells,
        evaluations={model.name: digest(rows.filter(model=model.name).write_csv()) for model in models},
        checksums={name: folder.checksum(name) for name in writer.files},
        imported=harnesses,
    )
    rows = pl.concat([rows, *arm_rows(manifest, rows, resamples, {}, None)])
    folder.write(manifest, within_ranges(rows, manifest.tasks), resamples)
