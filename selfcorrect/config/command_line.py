"""Writes a run's options as the arguments of a command that repeats the run from any folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcorrect.common.files import studies_folder
from selfcorrect.common.options import Option
from selfcorrect.config.parsing import RunOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.tasks import owners_of_options
from selfcorrect.models.spec import ServedModel
from selfcorrect.store.mlflow.viewing import without_password
from selfcorrect.studies import TASKS


def _with_absolute_path(option: Option, value: str | Path) -> str:
    """Return the value as text. If it names a file or a folder, the path is made absolute."""
    file, colon, function = str(value).partition(":") if option.name == "maker" else (str(value), "", "")
    may_be_path = option.kind is Path or any(word in (option.metavar or "") for word in ("FILE", "MODEL", "ID"))
    path = Path(file).expanduser()
    if may_be_path and file not in TASKS and path.exists():
        return f"{path.resolve()}{colon}{function}"
    return str(value)


def _words(option: Option, value: Any) -> list[str] | None:
    """Return the arguments for one value of an option, or None if a command line cannot express it."""
    if value is True:
        return [option.flag]
    if value is False:
        return [] if option.default is False else [f"--no-{option.flag.removeprefix('--')}"]
    if isinstance(value, int | float):
        return [option.flag, str(value)]
    if isinstance(value, str | Path):
        return [option.flag, _with_absolute_path(option, value)]
    if option.name == "models" and isinstance(value, ServedModel):
        is_plain = value == ServedModel(value.id, url=value.url, size=value.size)
        return ["--served", without_password(value.url), value.id, f"{value.size:.0f}"] if is_plain else None
    return None


def arguments_of(sweep: SweepDefinition, options: RunOptions, preset: str | None, dtype: str) -> list[str] | None:
    """Return the arguments of `selfcorrect run` that repeat this run, or None if only Python code can repeat it.

    The preset and the dtype are always named, since another machine might choose others. The planner adds the engine.
    """
    if (file := options.sweep_file) is None:
        return None
    grid = replace(options.grid, preset=preset, dtype=dtype, engine="auto")  # type: ignore[arg-type]
    given = [
        (option, getattr(group, name))
        for group in (grid, options.verdicts, options.probing, options.making)
        for name, option in group.options().items()
        if getattr(group, name) != option.default
    ]
    given += [
        (owners[0][1], options.study[name])
        for name, owners in owners_of_options(sweep).items()
        if name in options.study
    ]
    arguments = [file.stem if file.resolve().parent == studies_folder() else str(file.resolve())]
    for option, values in given:
        for value in values if isinstance(values, list | tuple | range) else [values]:
            if (words := _words(option, value)) is None:
                return None
            arguments += words
    return arguments
