"""Checks the options of a command or of `Sweep.run`, and sorts them into typed groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum_of
from selfcorrect.common.formatting import pick
from selfcorrect.common.values import plain
from selfcorrect.config.options import (
    GROUPS,
    GridOptions,
    MachineOptions,
    MakingOptions,
    OutputOptions,
    ProbeOptions,
    VerdictOptions,
)
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.tasks import owners_of_options

# An empty list means "none" for these options. For the others it would silently bring back the default.
_MAY_BE_EMPTY = ("instructions", "baselines")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The user's options after validation, before a preset or a stored sweep fills in the rest."""

    grid: GridOptions
    output: OutputOptions
    verdicts: VerdictOptions
    probing: ProbeOptions
    making: MakingOptions
    machine: MachineOptions
    study: Mapping[str, Any]  # The options that tasks and recipes declare, by name. Their owners check them.
    sweep_file: Path | None  # It is None if the sweep is run from Python.
    sweep_file_checksum: str | None  # Taken early, since the file may be edited while libraries load and Ray starts.


def _refuse_empty_lists(given: Mapping[str, Any]) -> None:
    """Refuse an empty list, such as the result of a glob that matched nothing."""
    allowed = set(_MAY_BE_EMPTY)
    if given.get("models") or given.get("runs"):
        allowed |= {"models", "runs"}
    for name, value in given.items():
        if isinstance(value, list | range) and not value and name not in allowed:
            raise InputError(f"{name} is empty. Give at least one, or leave it out for the default.")


def _by_field_name(keywords: Mapping[str, Any], sweep: SweepDefinition) -> dict[str, Any]:
    """Return the options that the caller set, as plain values. A keyword may be a field's name or its flag's."""
    declared = [option for group in GROUPS for option in group.options().values()]
    declared += [owners[0][1] for owners in owners_of_options(sweep).values()]
    field_names = {option.flag.lstrip("-").replace("-", "_"): option.name for option in declared}
    field_names |= {option.name: option.name for option in declared}
    if "dry_run" in keywords:
        raise InputError("a dry run has no results. Call dry_run() in place of run().")
    given = {field_names[pick(keyword, field_names, "option")]: plain(value) for keyword, value in keywords.items()}
    _refuse_empty_lists(given)
    if isinstance(given.get("at_step"), int | float):
        given["at_step"] = str(given["at_step"])
    return {name: value for name, value in given.items() if value is not None and value not in ((), [])}


def parse_options(sweep: SweepDefinition, keywords: Mapping[str, Any], sweep_file: Path | None = None) -> RunOptions:
    """Return the user's keywords as typed options, or raise an `InputError` that names a wrong one."""
    given = _by_field_name(keywords, sweep)
    study_options = owners_of_options(sweep)
    return RunOptions(
        grid=GridOptions().with_options(given),
        output=OutputOptions().with_options(given),
        verdicts=VerdictOptions().with_options(given),
        probing=ProbeOptions().with_options(given),
        making=MakingOptions().with_options(given),
        machine=MachineOptions().with_options(given),
        study={name: value for name, value in given.items() if name in study_options},
        sweep_file=sweep_file,
        sweep_file_checksum=checksum_of(sweep_file) if sweep_file else None,
    )
