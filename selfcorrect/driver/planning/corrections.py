"""Says which of a stored sweep's numbers an earlier release got wrong, as they are computed again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.driver.planning.plan import Cell
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.contents import is_weights
from selfcorrect.models.spec import Model
from selfcorrect.store.manifest import Manifest, ModelRecord, Settings
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.record import TaskRecord

_SHAPE_THE_ITEMS = {"limit", "seed", "cot_tokens", "mode"}


def _weights(model: ModelRecord) -> set[str]:
    return {each[name] for each in model.file_hashes for name in each if is_weights(name)}


def _faults(before: ModelRecord, now: ModelRecord) -> list[str]:
    if not (_weights(before) & _weights(now) or (before.server and before.server == now.server)):
        return []
    new = [each for each in now.corrections or () if each not in (before.corrections or ())]
    faults = new if before.fingerprint != now.fingerprint else []
    if before.corrections is None and not before.server:
        faults += [what for what in ("size", "step") if getattr(before, what) not in (None, getattr(now, what))]
    return faults


def _was_misread(folder: SweepFolder, stored: Manifest, task: TaskRecord, cells: Sequence[Cell]) -> bool:
    """Whether the same files, in the same words, now give other items."""
    before = next((each for each in stored.tasks if each.name == task.name), None)
    if before is None or task.data != "own" or before.data_hashes != task.data_hashes:
        return False
    is_worded_alike = before.prompts == task.prompts and before.written_by == task.written_by
    if is_worded_alike and before.requests_hash != task.requests_hash:
        return True
    planned = {cell.condition.name: cell.trials for cell in cells if cell.task.name == task.name}
    for cell in stored.cells:
        with suppress(InputError):
            is_planned = cell.task == task.name and cell.condition in planned
            if is_planned and (rows := folder.samples(cell, stored)) is not None:
                trials, samples = planned[cell.condition], rows.collect()
                facts = [name for name in trials.columns if name in samples.columns and trials[name].count()]
                samples = samples.select(facts).join(trials, on="key", how="semi")
                return len(samples.join(trials, on=facts, how="anti", nulls_equal=True)) > 0
    return False


def notes(
    folder: SweepFolder,
    settings: Settings,
    models: Sequence[ModelRecord],
    tasks: Sequence[TaskRecord],
    cells: Sequence[Cell],
) -> Iterator[str]:
    """Those of earlier runs too, since the numbers may have been published."""
    try:
        stored = folder.manifest()
    except InputError:
        return
    yield from stored.corrected
    by_name, mended = {model.name: model for model in stored.models}, dict[str, list[str]]()
    for model in models:
        if model.name in by_name and (faults := _faults(by_name[model.name], model)):
            mended.setdefault(", ".join(faults), []).append(model.name)
    for what, names in mended.items():
        yield f"The numbers of {listed(names)} replace those of an earlier release, which got this wrong: {what}."
    shaping = _SHAPE_THE_ITEMS | (settings.model_extra or {}).keys()
    is_alike = stored.settings.model_dump(include=shaping) == settings.model_dump(include=shaping)
    for task, before in ((task, each) for task in tasks for each in stored.tasks if each.name == task.name):
        silent = before.prompts.keys() - {*before.conditions_with("opener"), *before.conditions_with("thinks")}
        if before.has_own_code is None and before.kind == "custom":
            for name in silent & {*task.conditions_with("opener"), *task.conditions_with("thinks")}:
                yield f"The numbers of {task.name} under {name} replace an earlier release's, which did not reason."
    if is_alike and any(model.corrections is None for model in stored.models):
        for task in tasks:
            if _was_misread(folder, stored, task, cells):
                yield f"The numbers of {task.name} replace those of an earlier release, which misread its file."


def _now_corrected(records: Sequence[ModelRecord]) -> ModelRecord | None:
    """Return a model that needs a correction which its record lacks. Of those alike but for weights, one is read."""
    kinds = {
        str([{name: each[name] for name in each if not is_weights(name)} for each in record.file_hashes]): record
        for record in records
        if record.locations and record.corrections is not None
    }
    for record in kinds.values():
        with suppress(InputError):  # Its folder may be gone, which does not stop a probe.
            checkpoint = resolve([Model(record.locations[-1])])[0].checkpoint
            is_same = checkpoint is not None and checkpoint.identity == record.file_hashes
            if checkpoint and is_same and set(checkpoint.corrections) - set(record.corrections or ()):
                return record
    return None


def check_before_probing(stored: Manifest) -> None:
    """A probe measures no other model again, so it would stand beside numbers that are known to be wrong."""
    corrected = _now_corrected(stored.models)
    for record in stored.models:
        is_wrong = record is corrected or (record.corrections is None and record.engine == "server")
        if record.corrections is None and record.locations:
            with suppress(InputError):  # Its folder may be gone, which does not stop a probe.
                (model,) = resolve([Model(record.name)])
                is_wrong = bool(model.source and model.source.corrections) and (
                    model.fingerprint(record.dtype or stored.settings.dtype) != record.fingerprint
                )
        if is_wrong:
            raise InputError(
                f"an earlier release measured {record.name} wrongly, so a probe would not be comparable. "
                "Run the sweep again first."
            )
