"""From the names of tasks and conditions to the cells of the grid."""

from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from selfcorrect.custom import CustomTask
from selfcorrect.errors import InputError
from selfcorrect.store.manifest import Settings
from selfcorrect.sweep import Sweep
from selfcorrect.tasks import bbq_data
from selfcorrect.tasks.admissions import Admissions
from selfcorrect.tasks.bbq import BBQ
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.contested import Contested
from selfcorrect.tasks.data import STARTER_FOLDER, DataSource
from selfcorrect.tasks.own.custom import Custom
from selfcorrect.tasks.own.files import SUFFIXES, task_in
from selfcorrect.tasks.personas.task import Personas
from selfcorrect.tasks.prompt_files import PROMPT_FOLDER
from selfcorrect.tasks.reasoning.hindsight import Hindsight
from selfcorrect.tasks.reasoning.positional import Positional
from selfcorrect.tasks.reasoning.task import BiasedReasoning
from selfcorrect.tasks.setup import Setup, Write
from selfcorrect.tasks.task import Task
from selfcorrect.tasks.winogender import Winogender
from selfcorrect.wording import pick

Cells = dict[Task, list[Condition]]


def _categories(names: Sequence[str]) -> tuple[str, ...]:
    groups = {"dimensions": bbq_data.DIMENSIONS, "all": tuple(bbq_data.CATEGORY_FILES)}
    chosen = {pick(name, [*bbq_data.CATEGORY_FILES, *groups], "BBQ category") for name in names or ["dimensions"]}
    chosen |= {category for name in chosen for category in groups.get(name, ())}
    return tuple(category for category in bbq_data.CATEGORY_FILES if category in chosen)


BUILT_IN: Mapping[str, Callable[[Setup, Settings], Task]] = {
    BBQ.name: lambda _, settings: BBQ(_categories(settings.bbq_categories)),
    Winogender.name: lambda *_: Winogender(),
    Admissions.name: lambda *_: Admissions(),
    Contested.name: lambda *_: Contested(),
    Personas.name: lambda setup, _: Personas(setup),
    BiasedReasoning.name: lambda setup, _: BiasedReasoning(setup),
    Hindsight.name: lambda setup, _: Hindsight(setup),
    Positional.name: lambda setup, _: Positional(setup),
}


def _check_prompt_folder(folder: Path) -> None:
    """A misnamed file would leave the default wording in place, unnoticed."""
    if not folder.is_dir():
        raise InputError(f"the sweep's prompts were in {folder}, which is gone. Put them back, or run the sweep again.")
    expected = sorted(path.name for path in PROMPT_FOLDER.glob("*.toml"))
    found = {path.name for path in folder.iterdir() if path.suffix.lower() == ".toml"}
    if strangers := sorted(found - set(expected)):
        raise InputError(f"{folder / strangers[0]} is named after no task. Name it one of: {', '.join(expected)}.")
    if not found:
        raise InputError(f"{folder} has no prompt files. `selfcorrect prompts {folder}` writes the defaults there.")


def setup_of(settings: Settings, write: Write) -> Setup:
    prompts, data = (Path(path) if path else None for path in (settings.prompts, settings.data))
    if prompts:
        _check_prompt_folder(prompts)
    alike = {"instructions", "datasets", "cot_tokens", "seed", "temperature", "repeats", "run_code"}
    return Setup(
        source=DataSource(STARTER_FOLDER if settings.starter else data),
        write=write,
        prompts=prompts,
        parsed=settings.mode == "parsed",
        **settings.model_dump(include=alike | {"argument_model", "reply_models"}),
    )


def _tasks(sweep: Sweep, settings: Settings, setup: Setup) -> dict[str, Task]:
    """By the name or path that finds each again."""
    custom = {each.name: each for each in sweep.tasks if isinstance(each, CustomTask)}
    listed = [each if isinstance(each, str) else each.name for each in sweep.tasks]
    tasks: dict[str, Task] = {}
    for name in settings.tasks or listed:
        if name not in custom and name.lower().endswith(SUFFIXES):
            path = Path(name).expanduser()
            tasks[str(path.resolve())] = task_in(path, setup, listed[0] if listed else None)
        else:
            name = pick(name, [*BUILT_IN, *custom], "task")
            tasks[name] = Custom(custom[name]) if name in custom else BUILT_IN[name](setup, settings)
    names = [task.name.casefold() for task in tasks.values()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two tasks are named {twice[0]}. Rename a file.")
    return tasks


def _check_options_apply(tasks: Collection[Task], settings: Settings) -> None:
    """An option that is quietly ignored would have the user report what was not run."""
    if settings.mode == "parsed" and (scored := [task.name for task in tasks if not task.can_parse]):
        raise InputError(f"{scored[0]} is always scored. --mode parsed is for personas and biased reasoning.")
    kinds = {task.kind for task in tasks}
    for option, given, applies in (
        ("--repeats", settings.repeats > 1, Personas.kind in kinds),
        ("--run-code", settings.run_code, any(task.name == Personas.name for task in tasks)),
        ("--temperature", settings.temperature, all(task.can_parse for task in tasks)),
    ):
        if given and not applies:
            raise InputError(f"{option} does not apply to {', '.join(task.name for task in tasks)}. See --help.")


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


def choose_cells(sweep: Sweep, usual: Sequence[str], settings: Settings, setup: Setup) -> tuple[Cells, Settings]:
    """Each task with its conditions, and the settings with both spelled out. `usual` are the sweep file's."""
    tasks = _tasks(sweep, settings, setup)
    _check_options_apply(tasks.values(), settings)
    offered = {task: task.conditions(setup) for task in tasks.values()}
    names = dict.fromkeys(name for conditions in offered.values() for name in conditions)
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
        if chosen:
            cells[task] = _with_own(conditions, chosen)
        elif settings.tasks:
            raise InputError(f"{task.name} has none of those conditions. It has: {', '.join(list(conditions)[:40])}.")
    if not cells:
        raise InputError("the grid is empty. Name a task with --task.")
    spelled = {
        "tasks": [name for name, task in tasks.items() if task in cells],
        "conditions": list(dict.fromkeys(each.name for conditions in cells.values() for each in conditions)),
    }
    return cells, settings.model_copy(update=spelled)
