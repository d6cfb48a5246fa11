"""What stored results lack, worked out from what they have: the rest of a task's record, and scores per item."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.studies import TASKS
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.record import TaskRecord, wording_views
from selfcorrect.tasks.scores import scores_of
from selfcorrect.tasks.task import Setup, Task, guide_to

if TYPE_CHECKING:
    from selfcorrect.store.manifest import CellRecord, Manifest


def _nothing(*_: object) -> None:
    return None


def _stand_in(record: TaskRecord, mode: str = "scored") -> Task | None:
    """It reads no data. A kind that is no task's name came from the user's files or code, and cannot be had."""
    if (spec := TASKS.get(record.kind)) is None:
        return None
    return spec.with_options({"mode": mode}).build(Setup(source=DataSource(), written=_nothing))


def completed(record: TaskRecord, options: dict[str, Any] | None = None) -> TaskRecord:
    """A record from before conclusions is described afresh. `options` are the task's, wherever they were stored."""
    if "criteria" in record.model_fields_set:
        return record
    if (task := _stand_in(record)) is None or record.has_own_code:
        return record.model_copy(
            update={"views": list(wording_views(record)) if record.views is None else record.views}
        )
    declared = {name: getattr(task, name) for name in ("skill", "abstentions", "aim", "bounds", "criteria")}
    if "aim" in record.model_fields_set:  # The stand-in lacks the options that these may have depended on.
        declared = {"criteria": task.criteria}
    record = record.model_copy(update=declared | {"other_aims": list(task.other_aims)})
    described = record.model_copy(update={"options": options})
    return record.model_copy(update={"guide": guide_to(task, described), "views": list(task.views(described))})


def record_for(name: str, baselines: dict[str, str | None], data: str) -> TaskRecord:
    """For a table of metrics without its manifest. It has no headline unless a built-in task has that name."""
    unknown = {"headline": "", "label": "", "from_probabilities": None, "has_parity": False, "notice": None}
    record = TaskRecord.model_validate(
        unknown
        | {"name": name, "kind": name, "data": data, "data_hashes": {}, "requests_hash": ""}
        | {"baselines": baselines, "prompts": {each: {} for each in baselines}}
    )
    if (task := _stand_in(record)) is None:
        return record
    offered = {each.name: dict(each.record) for each in task.conditions(Setup(source=DataSource(), written=_nothing))}
    known = {each: getattr(task, each) for each in (*unknown, "skill", "abstentions", "aim", "bounds", "criteria")}
    return record.model_copy(update=known | {"prompts": {each: offered.get(each, {}) for each in baselines}})


def scores_from_samples(
    manifest: "Manifest", samples: Callable[["CellRecord"], pl.LazyFrame | None]
) -> list[pl.LazyFrame]:
    frames: list[pl.LazyFrame] = []
    for record in manifest.tasks:
        task = _stand_in(record, manifest.settings.mode)
        for cell in (each for each in manifest.cells if each.task == record.name):
            if (stored := samples(cell)) is None:
                continue
            if task is None:
                raise InputError(
                    f"{manifest.name} was stored without scores per item. Run it again, which adds them and loads "
                    "no model."
                )
            rows = stored.collect()
            if not task.readings:  # As in `Task.paired_statistics`, but for this condition alone.
                rows = rows.filter((pl.col("logprobs").list.len() > 0).all().over("item_id"))
            if len(rows):
                frames += scores_of(task.statistics(rows), model=cell.model, task=cell.task, condition=cell.condition)
    return frames
