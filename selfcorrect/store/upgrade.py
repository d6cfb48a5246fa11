"""Upgrades what earlier releases stored as it is loaded, so that all other code sees only today's records.

`SweepFolder` calls these functions when it reads a manifest or a table. They never change a file. Every release so far
wrote format 1 and only added to it, so each step asks what a record lacks, and not which release wrote it.
A new field with a plain default needs no step here. `tests/store/formats` has sweeps of the earlier releases.
"""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.store.manifest import CellRecord, Manifest, ModelRecord, is_rounded
from selfcorrect.studies import TASKS
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.record import TaskRecord, guide_from_prompts, within_ranges, wording_views
from selfcorrect.tasks.scores import scores_of
from selfcorrect.tasks.task import Setup, Task, guide_to

# The options that the first release gave to a user's own tasks.
_OPTIONS_OF_OWN_TASKS = "mode", "temperature", "repeats"
_ONCE_OPTIONAL = "has_own_code", "options", "views", "guide"
_NO_RECHECKS = "Its intervals leave out 16-bit rounding. Run the sweep again to add it."


def setup_without_data() -> Setup:
    return Setup(source=DataSource(), written=lambda *_: None)


def built_in_task(kind: str, mode: str = "scored") -> Task | None:
    """Build a built-in task without reading its data, or return None if the kind is one of the user's own."""
    if (spec := TASKS.get(kind)) is None:
        return None
    return spec.with_options({"mode": mode}).build(setup_without_data())


def _options_among(settings: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's options, which the first release stored among the sweep's settings."""
    if spec := TASKS.get(task["kind"]):
        names = list(TASKS.get(task["name"], spec).options())
    else:
        names = list(_OPTIONS_OF_OWN_TASKS)
    return {name: settings[name] for name in names if name in settings}


def _describe_again(record: TaskRecord, task: Task, *, has_aim: bool) -> None:
    """Fill in what conclusions and figures need to know, from the code of the built-in task."""
    record.criteria, record.other_aims = task.criteria, list(task.other_aims)
    if not has_aim:  # Stored values are better than the task's, since they may depend on its options.
        record.skill, record.abstentions = task.skill, task.abstentions
        record.aim, record.bounds = task.aim, task.bounds
    record.guide, record.views = guide_to(task, record), list(task.views(record))


def _upgraded_task(stored: Mapping[str, Any], manifest: Mapping[str, Any]) -> TaskRecord:
    # Earlier releases wrote null for what they did not know.
    fields = {name: value for name, value in stored.items() if value is not None or name not in _ONCE_OPTIONAL}
    if "options" not in fields and not manifest.get("imported"):
        fields["options"] = _options_among(manifest["settings"], stored)
    fields.setdefault("has_own_code", stored["kind"] == "custom")
    record = TaskRecord.model_validate(fields)
    if "guide" not in fields:
        record.guide = guide_from_prompts(record.name, record.prompts)
    if "criteria" in fields:
        return record
    if not record.has_own_code and (task := built_in_task(record.kind)):
        _describe_again(record, task, has_aim="aim" in fields)
    elif "views" not in fields:
        record.views = list(wording_views(record))
    return record


def _add_dtype(model: ModelRecord, sweep_dtype: str) -> None:
    """Fill in a checkpoint's dtype. The first release used the sweep's, and did not measure its rounding error."""
    if model.has_dtype and model.dtype is None:
        model.dtype = sweep_dtype
        if is_rounded(model, sweep_dtype):
            model.notes.append(_NO_RECHECKS)


def upgraded_manifest(stored: Mapping[str, Any]) -> Manifest:
    """Return the manifest that a manifest.json of any release describes."""
    tasks = [_upgraded_task(task, stored) for task in stored["tasks"]]
    manifest = Manifest.model_validate({**stored, "tasks": tasks})
    settings = manifest.settings
    for model, fields in zip(manifest.models, stored["models"], strict=True):
        _add_dtype(model, settings.dtype)
        # The first release recorded no flags, and identified and sampled a served model differently.
        if model.engine == "server" and "flags" not in fields:
            model.is_outdated = True
    if settings.recipe and not settings.training_dtype:
        settings.training_dtype = "bfloat16" if settings.dtype == "bfloat16" else "float32"
    if manifest.arguments is not None and "--wordings" not in manifest.arguments:
        manifest.arguments += ["--wordings", str(settings.wordings)]  # Today's default is all wordings.
    if manifest.imported and "source_files" not in stored:
        manifest.conditions_may_hold_secrets = any("=" in name for name in settings.conditions)
    return manifest


def matches_without_checksum(parquet: bytes, manifest: Manifest, *, is_main_table: bool) -> bool:
    """Return whether a file belongs to a manifest of the first release, which recorded no checksums.

    That release stamped its two main tables with a version. Any other file only has to be readable.
    """
    version = pl.read_parquet_metadata(parquet).get("version")
    return not is_main_table or version == digest(manifest.evaluations)


def upgraded_table(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Add the columns that the table's release did not have. They are empty, but it used one wording."""
    defaults = {"wordings": 1}
    missing = {name: pl.lit(defaults.get(name), dtype) for name, dtype in schema.items() if name not in table}
    return table.with_columns(**missing)


def upgraded_intervals(metrics: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    """Repair the intervals that earlier releases stored with no width, or beyond their metric's range."""
    return within_ranges(metrics, manifest.tasks)


def scores_from_samples(manifest: Manifest, samples: Callable[[CellRecord], pl.LazyFrame | None]) -> list[pl.LazyFrame]:
    """Compute the scores per item, which the first release did not store."""
    frames: list[pl.LazyFrame] = []
    for record in manifest.tasks:
        task = built_in_task(record.kind, manifest.settings.mode)
        for cell in (each for each in manifest.cells if each.task == record.name):
            if (stored := samples(cell)) is None:
                continue
            if task is None:
                raise InputError(
                    f"{manifest.name} was stored without scores per item. Run it again, which adds them and loads "
                    "no model."
                )
            rows = stored.collect()
            if not task.readings:  # This follows `Task.paired_statistics`, but for this condition alone.
                rows = rows.filter((pl.col("logprobs").list.len() > 0).all().over("item_id"))
            if len(rows):
                frames += scores_of(task.statistics(rows), model=cell.model, task=cell.task, condition=cell.condition)
    return frames
