"""A run's options as the words of a command that repeats it from any folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selfcorrect.common.files import studies_folder
from selfcorrect.common.options import Option
from selfcorrect.config.options import GROUPS, MachineOptions, OutputOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.tasks import owners_of_options
from selfcorrect.models.spec import ServedModel
from selfcorrect.store.mlflow.viewing import without_password
from selfcorrect.studies import TASKS


def _lasting(option: Option, value: str | Path) -> str:
    """Options of these kinds may name a file or a folder."""
    may_be_path = option.kind is Path or any(word in (option.metavar or "") for word in ("FILE", "MODEL", "ID"))
    file, colon, function = str(value).partition(":") if option.name == "maker" else (str(value), "", "")
    path = Path(file).expanduser()
    return f"{path.resolve()}{colon}{function}" if may_be_path and file not in TASKS and path.exists() else str(value)


def _words(option: Option, value: Any) -> list[str] | None:
    if isinstance(value, bool):
        return [option.flag] if value else [f"--no-{option.flag.removeprefix('--')}"] * (option.default is not False)
    if isinstance(value, int | float | str | Path):
        return [option.flag, _lasting(option, value) if isinstance(value, str | Path) else str(value)]
    if option.name == "models" and isinstance(value, ServedModel):
        is_plain = value == ServedModel(value.id, url=value.url, size=value.size)
        return ["--served", without_password(value.url), value.id, f"{value.size:.0f}"] if is_plain else None
    return None


def arguments_of(sweep: SweepDefinition, file: Path | None, options: Mapping[str, Any]) -> list[str] | None:
    """None where it was run from Python, with what only that code has."""
    if file is None:
        return None
    groups = (group for group in GROUPS if group not in (OutputOptions, MachineOptions))
    declared = {name: each for group in groups for name, each in group.options().items()}
    declared |= {name: owners[0][1] for name, owners in owners_of_options(sweep).items()}
    arguments = [file.stem if file.resolve().parent == studies_folder() else str(file.resolve())]
    for name, option in declared.items():
        given = options.get(name)
        for value in () if given is None else given if isinstance(given, list | tuple | range) else [given]:
            if (words := _words(option, value)) is None:
                return None
            arguments += words
    return arguments
