"""Looks up a sweep's tasks by name, and finds the tasks and recipes that own each option."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import pick
from selfcorrect.common.options import Option
from selfcorrect.config.options import GROUPS
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.studies import RECIPES, TASKS
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task

Owner = TaskSpec | Recipe


@dataclass(frozen=True)
class _Built(TaskSpec):
    """Wraps a `Task` that a sweep lists directly, which has no options."""

    name: str
    task: "Task"

    def build(self, setup: "Setup") -> "Task":
        return self.task


def _listed(sweep: SweepDefinition) -> list[str | TaskSpec]:
    listed: list[str | TaskSpec] = []
    for task in sweep.tasks:
        if isinstance(task, str):
            listed.append(task)
        elif isinstance(task, type) or not isinstance(getattr(task, "name", None), str):
            raise InputError(f"{task!r:.80} is not a task. List a task's name, a file, or an object that has a name.")
        else:
            listed.append(task if isinstance(task, TaskSpec) else _Built(task.name, task))
    return listed


def choose_tasks(sweep: SweepDefinition, asked: Sequence[str]) -> dict[str, TaskSpec]:
    """Return the tasks that were asked for, or else the sweep's, under their names or their files' paths.

    A task object that the sweep lists replaces the built-in task of the same name.
    """
    from selfcorrect.studies.own.files import is_task_file, spec_of_file

    listed, objects = _listed(sweep), dict[str, TaskSpec]()
    for spec in (task for task in listed if isinstance(task, TaskSpec)):
        if objects.setdefault(spec.name, spec) != spec:
            raise InputError(f"two tasks are named {spec.name}. Give each its own name.")
    known = {name: spec for name, spec in TASKS.items() if name not in map(str.casefold, objects)} | objects
    names = [task if isinstance(task, str) else task.name for task in listed]
    tasks = {}
    for name in asked or names:
        if name not in objects and is_task_file(name):
            path = Path(name).expanduser()
            tasks[str(path.resolve())] = spec_of_file(path, known.get(names[0]) if names else None)
        else:
            name = pick(name, known, "task")
            tasks[name] = known[name]
    names = [spec.name.casefold() for spec in tasks.values()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tasks are named {twice[0]}. Rename a file.")
    return tasks


def owners_of_options(sweep: SweepDefinition | None) -> dict[str, list[tuple[Owner, Option]]]:
    """Return the tasks and recipes that declare each option: the sweep's own first, then the built-in ones."""
    of_sweep: list[object] = (
        [*_listed(sweep), sweep.training, *(p.training for p in sweep.presets.values())] if sweep else []
    )
    general = {option.flag: name for group in GROUPS for name, option in group.options().items()}
    owners: dict[str, list[tuple[Owner, Option]]] = {}
    for owner in (each for each in (*of_sweep, *TASKS.values(), *RECIPES) if isinstance(each, Owner)):
        for name, option in owner.options().items():
            if name in (*general.values(), "served", "dry_run", "file") or option.flag in general:
                raise InputError(f"{type(owner).__name__} has an option {name}, and so has every sweep. Rename it.")
            owners.setdefault(name, []).append((owner, option))
    return owners


def describe_owners(owners: Iterable[Owner]) -> str:
    """Return a phrase such as "the tasks a and b, and the training recipe c"."""
    parts = []
    kinds = {owner.name: "task" if isinstance(owner, TaskSpec) else "training recipe" for owner in owners}
    for kind in dict.fromkeys(kinds.values()):
        *others, last = (name for name in kinds if kinds[name] == kind)
        parts.append(f"the {kind}s {', '.join(others)} and {last}" if others else f"the {kind} {last}")
    return ", and ".join(parts)


def refuse_unused_options(given: Mapping[str, Any], sweep: SweepDefinition, chosen: Sequence[Owner]) -> None:
    """Raise an error for an option that no chosen task or recipe takes, unless it has its default value.

    If it were ignored, the user would report a setting that was never run.
    """
    owners = owners_of_options(sweep)
    for name, value in given.items():
        declared = owners[name][0][1]
        if all(name not in owner.options() for owner in chosen) and declared.checked(value) != declared.default:
            raise InputError(
                f"{declared.flag} does not apply to {', '.join(owner.name for owner in chosen)}. "
                f"It is an option of {describe_owners(owner for owner, _ in owners[name])}."
            )
