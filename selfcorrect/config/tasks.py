"""Finds a sweep's tasks by their names, and hands each option to the tasks or recipe that own it."""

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
    """A task that a sweep lists as it is, since it has no options."""

    name: str
    task: "Task"

    def build(self, setup: "Setup") -> "Task":
        return self.task


def _listed(sweep: SweepDefinition) -> list[str | TaskSpec]:
    listed: list[str | TaskSpec] = []
    for each in sweep.tasks:
        if isinstance(each, str):
            listed.append(each)
        elif isinstance(each, type) or not isinstance(getattr(each, "name", None), str):
            raise InputError(f"{each!r:.80} is no task. List a task's name, a file, or an object that has a name.")
        else:
            listed.append(each if isinstance(each, TaskSpec) else _Built(each.name, each))
    return listed


def choose_tasks(sweep: SweepDefinition, asked: Sequence[str]) -> dict[str, TaskSpec]:
    """By the name or path that finds each again. The sweep's own objects take the place of ours of the same name."""
    from selfcorrect.studies.own.files import is_task_file, spec_of_file

    listed, own = _listed(sweep), dict[str, TaskSpec]()
    for spec in (each for each in listed if isinstance(each, TaskSpec)):
        if own.setdefault(spec.name, spec) != spec:
            raise InputError(f"two tasks are named {spec.name}. Give each its own name.")
    known = {name: spec for name, spec in TASKS.items() if name not in map(str.casefold, own)} | own
    names = [each if isinstance(each, str) else each.name for each in listed]
    tasks = {}
    for name in asked or names:
        if name not in own and is_task_file(name):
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
    """For each option of a task or recipe, all that take it: the sweep's own first, and then ours."""
    own: list[object] = (
        [*_listed(sweep), sweep.training, *(p.training for p in sweep.presets.values())] if sweep else []
    )
    general = {each.flag: name for group in GROUPS for name, each in group.options().items()}
    owners: dict[str, list[tuple[Owner, Option]]] = {}
    for owner in (each for each in (*own, *TASKS.values(), *RECIPES) if isinstance(each, Owner)):
        for name, each in owner.options().items():
            if name in (*general.values(), "served", "dry_run", "file") or each.flag in general:
                raise InputError(f"{type(owner).__name__} has an option {name}, and so has every sweep. Rename it.")
            owners.setdefault(name, []).append((owner, each))
    return owners


def describe_owners(owners: Iterable[Owner]) -> str:
    parts = []
    kinds = {each.name: "task" if isinstance(each, TaskSpec) else "training recipe" for each in owners}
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
