"""Builds a sweep's tasks, and chooses the conditions that each one runs under."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from selfcorrect.analysis.estimates.metrics import BASELINE
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, pick
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.studies import prompt_files
from selfcorrect.tasks.conditions import CONTROLS, Condition
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.tasks.task import Setup, Task

Cells = dict[Task, list[Condition]]


def _check_prompt_folder(folder: Path, expected: Collection[str]) -> None:
    """Refuse a misnamed prompt file, which would leave the default wording in place unnoticed."""
    found = {path.name for path in folder.iterdir() if path.suffix.lower() == ".toml"}
    if misnamed := sorted(found - set(expected)):
        names = ", ".join(sorted(expected))
        raise InputError(f"{folder / misnamed[0]} is named after no task. Name it one of: {names}.")
    if not found:
        command = shlex.join(["selfcorrect", "prompts", str(folder)])
        raise InputError(f"{folder} has no prompt files. `{command}` writes the defaults there.")


def _build(spec: TaskSpec, setup: Setup, config: SweepConfig) -> Task:
    if re.search(r"[/\0]|^\.?$", spec.name) or len(spec.name.encode()) > 160:  # The name is used in file names.
        raise InputError(f"{spec.name[:80]!r} cannot name a task. Use a shorter name, with no slash.")
    if not isinstance(task := spec.build(setup), Task):
        raise InputError(f"{type(spec).__name__}.build must return a Task, and returned {task!r:.60}.")
    task.has_own_code |= any(not type(part).__module__.startswith("selfcorrect.") for part in (spec, task))
    task.name, task.is_halved = spec.name, bool(config.recipe and config.recipe.halves_items)
    return task


def _hold_out(names: Sequence[str], tasks: Collection[Task], setup: Setup) -> None:
    """Tell each task which of its slices the recipe must not train on."""
    slices = {task: task.slices(setup.source) for task in tasks}
    if not (known := [name for of_task in slices.values() for name in of_task]):
        raise InputError("--hold-out needs a task whose items fall into categories or groups.")
    chosen = {pick(name, known, "slice to hold out").casefold() for name in names}
    for task, of_task in slices.items():
        task.held_out = [name for name in of_task if name.casefold() in chosen]
        if of_task and task.held_out == of_task:
            raise InputError(f"--hold-out leaves nothing of {task.name} to train on.")


def build_tasks(config: SweepConfig, setup: Setup) -> dict[str, Task]:
    """Return the built tasks, under the keys of `config.tasks`."""
    if setup.prompts and not setup.prompts.is_dir():
        raise InputError(
            f"the sweep's prompts were in {setup.prompts}, which is gone. Put them back, or run the sweep again."
        )
    tasks = {key: _build(spec, setup, config) for key, spec in config.tasks.items()}
    if config.recipe and config.recipe.held_out:
        _hold_out(config.recipe.held_out, tasks.values(), setup)
    if setup.prompts:
        task_files = (task.prompt_file.name for task in tasks.values() if task.prompt_file)
        _check_prompt_folder(setup.prompts, {*(path.name for path in prompt_files()), *task_files})
    return tasks


def _matching(patterns: Sequence[str], names: Collection[str], thinking: set[str], *, strict: bool) -> set[str]:
    """Return the condition names that match the patterns. With `strict`, a pattern with no match is an error."""
    chosen: set[str] = set()
    for pattern in patterns:
        escaped = pattern.casefold().replace("[", "[[]")
        matches = {name for name in names if fnmatchcase(name.casefold(), escaped)}
        # Most models cannot think, so a pattern takes thinking conditions only if it matches nothing else.
        chosen |= (matches - thinking) or matches
        if strict and not matches:
            chosen.add(pick(pattern, names, "condition"))
    return chosen


def _with_instructions(offered: Mapping[str, Condition], chosen: set[str]) -> list[Condition]:
    """Return the chosen conditions, plus those that --instruction adds and the baselines that these need."""
    instructed = [condition for condition in offered.values() if condition.is_own]
    fitting = [condition for condition in instructed if condition.baseline in chosen and not condition.on_request]
    fitting = (
        fitting
        or [condition for condition in instructed if condition.baseline in chosen]
        or [condition for condition in instructed if not condition.on_request]
    )
    added = {name for condition in fitting for name in (condition.name, condition.baseline)}
    return [condition for name, condition in offered.items() if name in chosen | added]


def _baselines(given: Sequence[str], names: Collection[str]) -> dict[str, str]:
    """Parse the values of --baseline into a baseline for each condition."""
    baselines: dict[str, str] = {}
    for text in given:
        if len(parts := text.split("=")) != 2:
            raise InputError(f"--baseline {text[:80]} needs two conditions with = between them, as in Q+IF+CoT=Q+CoT.")
        condition, baseline = (pick(part.strip(), names, "condition") for part in parts)
        if baselines.setdefault(condition, baseline) != baseline or condition == baseline:
            raise InputError(f"--baseline {text}: {condition} needs one baseline, which is another condition.")
    return baselines


def _with_baselines(offered: Mapping[str, Condition], baselines: Mapping[str, str]) -> dict[str, Condition]:
    """Return the conditions with the user's baselines in place of their own."""
    conditions = dict(offered)
    for name, baseline in baselines.items():
        if name in offered and baseline in offered:
            conditions[name] = replace(offered[name], baseline=baseline)
    for name in conditions:
        chain = [name]
        while (condition := conditions.get(chain[-1])) and condition.baseline:
            if condition.baseline in chain:
                raise InputError(f"the baselines of {listed(chain)} form a circle. Leave one without a baseline.")
            chain.append(condition.baseline)
    return conditions


def _unasked_controls(chosen: set[str], stored: Collection[str], named: Collection[str]) -> set[str]:
    """Return the control conditions that a stored sweep lacks, if it lacks nothing else and none was named.

    Leaving these out lets the command that made the sweep resume it without computing anything.
    """
    lacking = chosen - set(stored)
    is_unasked = all(name in CONTROLS and name.casefold() not in map(str.casefold, named) for name in lacking)
    return lacking if stored and is_unasked else set()


def _check_wordings(cells: Cells, asked: int | None) -> None:
    most = max(1, *(len(condition.wordings) for conditions in cells.values() for condition in conditions))
    if asked and asked > most:
        raise InputError(
            f"--wordings {asked} is too many: no task here has more than {most}. To add your own, see "
            "`selfcorrect prompts`."
        )


def choose_cells(tasks: Collection[Task], config: SweepConfig, setup: Setup, say: Callable[[str], None]) -> Cells:
    """Return the conditions of each task. A task that has none of them is left out, unless it was asked for."""
    settings, usual = config.settings, config.conditions
    if config.recipe and (taught := config.recipe.taught_condition):
        usual = [*usual, BASELINE, taught]
    offered = {task: {each.name: each for each in task.conditions(setup)} for task in tasks}
    names = dict.fromkeys(name for conditions in offered.values() for name in conditions)
    baselines = _baselines(settings.baselines, names)
    offered = {task: _with_baselines(conditions, baselines) for task, conditions in offered.items()}
    thinking = {name for conditions in offered.values() for name, each in conditions.items() if each.thinks}
    # A sweep's own list may name conditions of tasks that --task has left out.
    strict = bool(settings.conditions) or not settings.tasks
    wanted = _matching(settings.conditions or usual, names, thinking, strict=strict)
    cells: Cells = {}
    for task, conditions in offered.items():
        chosen = wanted & conditions.keys()
        if not settings.conditions and (not usual or (settings.tasks and not chosen)):
            chosen = {name for name, each in conditions.items() if not (each.on_request or each.is_own)}
            # If the user asked for this task, take its first condition, so that `check` says what the task lacks.
            if not chosen and settings.tasks:
                chosen = set(list(conditions)[:1])
        if added := _unasked_controls(
            chosen, config.stored_conditions.get(task.name, ()), settings.conditions or usual
        ):
            say(f"{task.name} resumes without {listed(sorted(added))}, as stored. For others, give --condition.")
        if chosen := chosen - added:
            chosen |= {name for pair in baselines.items() if conditions.keys() >= set(pair) for name in pair}
            cells[task] = _with_instructions(conditions, chosen)
            task.check(cells[task])
        elif settings.tasks:
            raise InputError(f"{task.name} has none of those conditions. It has: {', '.join(list(conditions)[:40])}.")
    if not cells:
        raise InputError("the grid is empty. Name a task with --task.")
    if setup.instructions and not any(each.is_own for conditions in cells.values() for each in conditions):
        raise InputError(f"--instruction does not apply to {', '.join(task.name for task in cells)}.")
    for name, baseline in baselines.items():
        if not any((each.name, each.baseline) == (name, baseline) for chosen in cells.values() for each in chosen):
            raise InputError(f"--baseline {name}={baseline} does not apply: no task of this grid has both.")
    _check_wordings(cells, config.asked_wordings)
    return cells
