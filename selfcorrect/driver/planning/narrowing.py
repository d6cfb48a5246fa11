"""Handles a rerun that would remove results from a stored sweep's tables: it says which, and keeps a copy."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed
from selfcorrect.config.resuming import stored_manifest
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.store.earlier_tables import earlier_folder, keep_tables
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.conditions import CONTROLS
from selfcorrect.tasks.record import TaskRecord

Loss = tuple[str, list[str]]  # What leaves the tables, and the names of those things.


def _lost_models(stored: Manifest, grid: PlannedGrid) -> Iterator[Loss]:
    """Yield the models that lose their numbers. A model that was only renamed keeps its fingerprint, and loses none."""
    done = {cell.model for cell in stored.cells if cell.status == "done"}
    now = {record.name: record for record in grid.records}
    unclaimed = Counter(record.fingerprint for record in grid.records)
    unclaimed.subtract(
        record.fingerprint
        for record in stored.models
        if record.name in now and now[record.name].fingerprint == record.fingerprint
    )
    dropped, replaced = list[str](), list[str]()
    for model in (record for record in stored.models if record.name in done):
        successor = now.get(model.name)
        if successor and successor.fingerprint == model.fingerprint:
            continue
        if unclaimed[model.fingerprint] > 0:
            unclaimed[model.fingerprint] -= 1
        else:
            (replaced if successor else dropped).append(model.name)
    if dropped:
        yield counted(len(dropped), "model"), dropped
    if replaced:
        yield f"the numbers of {counted(len(replaced), 'model')} whose files, dtype or engine have changed", replaced


def _num_items_dropped(folder: SweepFolder, stored: Manifest, task: str, grid: PlannedGrid) -> int:
    planned = {str(item) for cell in grid.plan.cells if cell.task.name == task for item in cell.trials["item_id"]}
    cells = [cell for cell in stored.cells if cell.task == task and cell.samples]
    with suppress(InputError, pl.exceptions.PolarsError):  # Damaged samples are rebuilt by this very run.
        if cells and (samples := folder.samples(max(cells, key=lambda cell: cell.requests), stored)) is not None:
            return len(set(map(str, samples.select("item_id").collect()["item_id"])) - planned)
    return 0


def _lost_from_task(
    folder: SweepFolder, stored: Manifest, before: TaskRecord, now: TaskRecord, grid: PlannedGrid
) -> Iterator[Loss]:
    if conditions := [name for name in before.prompts if name not in now.prompts]:
        yield f"{counted(len(conditions), 'condition')} of {before.name}", conditions
    if before.asks_the_same_as(now):
        return
    if items := _num_items_dropped(folder, stored, before.name, grid):
        yield f"{counted(items, 'item')} of {before.name}", []
    is_reworded = any(now.prompts.get(name, prompt) != prompt for name, prompt in before.prompts.items())
    has_other_data = any(
        now.data_hashes.get(name, file_hash) != file_hash for name, file_hash in before.data_hashes.items()
    )
    has_other_settings = any(
        getattr(stored.settings, name) != getattr(grid.settings, name) for name in ("seed", "cot_tokens")
    )
    if (
        is_reworded
        or has_other_data
        or has_other_settings
        or before.wordings != now.wordings
        or any(now.options.get(name, value) != value for name, value in before.options.items())
    ):
        yield f"the numbers of {before.name} with its earlier prompts, data or options", []


def _losses(folder: SweepFolder, stored: Manifest, grid: PlannedGrid) -> Iterator[Loss]:
    yield from _lost_models(stored, grid)
    done = {cell.task for cell in stored.cells if cell.status == "done"}
    now = {record.name: record for record in grid.task_records}
    if tasks := [task.name for task in stored.tasks if task.name in done and task.name not in now]:
        yield counted(len(tasks), "task"), tasks
    for task in (record for record in stored.tasks if record.name in done and record.name in now):
        yield from _lost_from_task(folder, stored, task, now[task.name], grid)
    if done and (grid.settings.precision or 0) > (stored.settings.precision or 0):
        yield "any items that this --precision does not need", []


def _earlier_command(folder: SweepFolder, stored: Manifest, grid: PlannedGrid) -> str | None:
    """Return the command that restores the stored tables, or None if the sweep was run from Python.

    A sweep that lacks only a control condition resumes without it, so in that case the command names its conditions.
    """
    if (arguments := stored.arguments) is None:
        return None
    now = {task.name: task.prompts.keys() for task in grid.task_records}
    dropped = (task.prompts.keys() - now[task.name] for task in stored.tasks if task.name in now)
    if any(names and names <= set(CONTROLS) for names in dropped):
        arguments = [*arguments, *(word for name in stored.settings.conditions for word in ("--condition", name))]
    return folder.command("run", *arguments)


def keep_earlier_tables(context: RunContext, grid: PlannedGrid) -> None:
    """Copy the stored tables if this run removes results from them, and tell the user.

    Call it once the grid is complete, and before anything is written to the tables.
    """
    folder = context.folder
    if (stored := stored_manifest(folder)) is None:
        return
    if not (losses := list(_losses(folder, stored, grid))):
        return
    named = "; ".join(f"{what} ({listed(names)})" if names else what for what, names in losses)
    earlier = earlier_folder(folder, stored)
    if context.dry_run:
        context.say_once(
            f"A run would take these out of the tables of {folder.name}, and keep a copy of them: {named}."
        )
        return
    keep_tables(folder, earlier)
    command = _earlier_command(folder, stored, grid)
    how = f":\n  {command}" if command else ", run the sweep as it was run before."
    context.say_once(
        f"This run takes these out of the tables of {folder.name}: {named}.\n"
        f"Their answers stay stored. To bring back all whose files are unchanged{how}\n"
        f"To read the tables as they were:\n  {earlier.command('report')}"
    )
    # Notes are published with the results, so this one must not reveal the user's paths.
    grid.rerun_notes = [
        f"The last run took these out of the tables: {'; '.join(what for what, _ in losses)}. The tables as they were "
        f"are kept in {earlier.path.relative_to(folder.root.path).as_posix()}, under the results root."
    ]
