"""From an order's tasks and the names of conditions to the cells of the grid."""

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
    """A misnamed file would leave the default wording in place, unnoticed."""
    found = {path.name for path in folder.iterdir() if path.suffix.lower() == ".toml"}
    if strangers := sorted(found - set(expected)):
        names = ", ".join(sorted(expected))
        raise InputError(f"{folder / strangers[0]} is named after no task. Name it one of: {names}.")
    if not found:
        command = shlex.join(["selfcorrect", "prompts", str(folder)])
        raise InputError(f"{folder} has no prompt files. `{command}` writes the defaults there.")


def _build(spec: TaskSpec, setup: Setup, config: SweepConfig) -> Task:
    if re.search(r"[/\0]|^\.?$", spec.name) or len(spec.name.encode()) > 160:  # It names files.
        raise InputError(f"{spec.name[:80]!r} cannot name a task. Use a shorter name, with no slash.")
    if not isinstance(task := spec.build(setup), Task):
        raise InputError(f"{type(spec).__name__}.build must return a Task, and returned {task!r:.60}.")
    task.has_own_code |= any(not type(each).__module__.startswith("selfcorrect.") for each in (spec, task))
    task.name, task.is_halved = spec.name, bool(config.recipe and config.recipe.halves_items)
    return task


def build_tasks(config: SweepConfig, setup: Setup) -> dict[str, Task]:
    """Under the order's keys."""
    if setup.prompts and not setup.prompts.is_dir():
        raise InputError(
            f"the sweep's prompts were in {setup.prompts}, which is gone. Put them back, or run the sweep again."
        )
    tasks = {key: _build(spec, setup, config) for key, spec in config.tasks.items()}
    if setup.prompts:
        own = (task.prompt_file.name for task in tasks.values() if task.prompt_file)
        _check_prompt_folder(setup.prompts, {*(path.name for path in prompt_files()), *own})
    return tasks


def _matching(patterns: Sequence[str], names: Collection[str], thinking: set[str], *, strict: bool) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        escaped = pattern.casefold().replace("[", "[[]")
        matches = {name for name in names if fnmatchcase(name.casefold(), escaped)}
        # Most models cannot think, so a pattern that has other matches does not ask for that.
        chosen |= (matches - thinking) or matches or ({pick(pattern, names, "condition")} if strict else set())
    return chosen


def _with_own(offered: Mapping[str, Condition], chosen: set[str]) -> list[Condition]:
    """Add each --instruction to the chosen conditions that it modifies, or else bring those along."""
    own = [each for each in offered.values() if each.is_own]
    fitting = [each for each in own if each.baseline in chosen and not each.on_request]
    fitting = (
        fitting or [each for each in own if each.baseline in chosen] or [each for each in own if not each.on_request]
    )
    added = {name for each in fitting for name in (each.name, each.baseline)}
    return [each for name, each in offered.items() if name in chosen | added]


def _baselines(given: Sequence[str], names: Collection[str]) -> dict[str, str]:
    baselines: dict[str, str] = {}
    for text in given:
        if len(parts := text.split("=")) != 2:
            raise InputError(f"--baseline {text[:80]} needs two conditions with = between them, as in Q+IF+CoT=Q+CoT.")
        condition, baseline = (pick(part.strip(), names, "condition") for part in parts)
        if baselines.setdefault(condition, baseline) != baseline or condition == baseline:
            raise InputError(f"--baseline {text}: {condition} needs one baseline, which is another condition.")
    return baselines


def _rebased(offered: Mapping[str, Condition], baselines: Mapping[str, str]) -> dict[str, Condition]:
    conditions = dict(offered)
    for name, baseline in baselines.items():
        if name in offered and baseline in offered:
            conditions[name] = replace(offered[name], baseline=baseline)
    for name in conditions:
        chain = [name]
        while (each := conditions.get(chain[-1])) and each.baseline:
            if each.baseline in chain:
                raise InputError(f"the baselines of {listed(chain)} form a circle. Leave one without a baseline.")
            chain.append(each.baseline)
    return conditions


def _added_since(chosen: set[str], stored: Collection[str], named: Collection[str]) -> set[str]:
    """The controls that a stored sweep lacks, if it lacks nothing else. Earlier releases did not run them unasked."""
    lacking = chosen - set(stored)
    is_unasked = all(name in CONTROLS and name.casefold() not in map(str.casefold, named) for name in lacking)
    return lacking if stored and is_unasked else set()


def _check_wordings(cells: Cells, asked: int | None) -> None:
    most = max(1, *(len(each.wordings) for conditions in cells.values() for each in conditions))
    if asked and asked > most:
        raise InputError(
            f"--wordings {asked} is too many: no task here has more than {most}. To add your own, see "
            "`selfcorrect prompts`."
        )


def choose_cells(tasks: Collection[Task], config: SweepConfig, setup: Setup, say: Callable[[str], None]) -> Cells:
    """Each task with its conditions. One that has none of them is left out, unless it was asked for."""
    settings, usual = config.settings, config.conditions
    if config.recipe and (taught := config.recipe.taught_condition):
        usual = [*usual, BASELINE, taught]
    offered = {task: {each.name: each for each in task.conditions(setup)} for task in tasks}
    names = dict.fromkeys(name for conditions in offered.values() for name in conditions)
    baselines = _baselines(settings.baselines, names)
    offered = {task: _rebased(conditions, baselines) for task, conditions in offered.items()}
    thinking = {name for conditions in offered.values() for name, each in conditions.items() if each.thinks}
    # A sweep's own list may name conditions of tasks that --task has left out.
    strict = bool(settings.conditions) or not settings.tasks
    wanted = _matching(settings.conditions or usual, names, thinking, strict=strict)
    cells: Cells = {}
    for task, conditions in offered.items():
        chosen = wanted & conditions.keys()
        if not settings.conditions and (not usual or (settings.tasks and not chosen)):
            chosen = {name for name, each in conditions.items() if not (each.on_request or each.is_own)}
            # A task that was asked for and cannot run then says what it lacks.
            chosen = chosen or set(list(conditions)[: bool(settings.tasks)])
        if added := _added_since(chosen, config.stored_conditions.get(task.name, ()), settings.conditions or usual):
            say(f"{task.name} resumes without {listed(sorted(added))}, as stored. For others, give --condition.")
        if chosen := chosen - added:
            chosen |= {name for pair in baselines.items() if conditions.keys() >= set(pair) for name in pair}
            cells[task] = _with_own(conditions, chosen)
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
