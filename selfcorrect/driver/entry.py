"""What `Sweep.run` and `Sweep.dry_run` do."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum_of
from selfcorrect.common.formatting import counted, pick
from selfcorrect.common.values import plain
from selfcorrect.config.options import GROUPS, GridOptions, MachineOptions, OutputOptions
from selfcorrect.config.order import Order
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.resolve import PresetChoice, choose_preset, make_order
from selfcorrect.config.tasks import owners_of_options
from selfcorrect.driver import run as driver
from selfcorrect.driver.publishing.dependents import update_dependents
from selfcorrect.driver.session import Session
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.results import CellsFailedError, Results, read_fitted

# Without these options a sweep has none of their values. Without the others, it takes its own or its preset's.
_NONE_BY_DEFAULT = ("instructions", "baselines")


def _refuse_empty(named: Mapping[str, Any]) -> None:
    """Refuse an empty list, such as a pattern that matches nothing gives, for which other values would be run."""
    has_models = named.get("models") or named.get("runs")
    for name, value in named.items():
        is_empty = isinstance(value, list | range) and not value
        if is_empty and name not in _NONE_BY_DEFAULT and not (has_models and name in ("models", "runs")):
            raise InputError(f"{name} is empty. Give at least one, or leave it out for the default.")


def by_name(options: Mapping[str, Any], sweep: SweepDefinition) -> dict[str, Any]:
    """Return the options that the caller set, as plain values. A repeatable one also goes by its flag's singular."""
    declared = [each for group in GROUPS for each in group.options().values()]
    declared += [owners[0][1] for owners in owners_of_options(sweep).values()]
    names = {each.flag.lstrip("-").replace("-", "_"): each.name for each in declared}
    names |= {each.name: each.name for each in declared}
    if "dry_run" in options:
        raise InputError("a dry run has no results. Call dry_run() in place of run().")
    named = {names[pick(name, names, "option")]: plain(value) for name, value in options.items()}
    _refuse_empty(named)
    if isinstance(step := named.get("at_step"), int | float):
        named["at_step"] = str(step)
    return {name: value for name, value in named.items() if value is not None and value not in ((), [])}


def _announce(session: Session, sweep: SweepDefinition, choice: PresetChoice) -> None:
    about = choice.preset.about
    what = f"the preset {choice.name}{f' ({about})' if about else ''}" if choice.name else about
    session.say(f"Running {what}, because {choice.reason}.")
    if others := [name for name in sweep.presets if name != choice.name]:
        session.say(f"For another grid, give --preset ({', '.join(others)}) or --model.")


def sweep_name(output: OutputOptions, choice: PresetChoice, file: Path | None) -> str:
    usual_name = "-".join(filter(None, [file.stem if file else "sweep", choice.name]))
    return usual_name if output.name is None else output.name


@contextmanager
def _ordered(sweep: SweepDefinition, given: Mapping[str, Any], *, dry_run: bool) -> Iterator[tuple[Session, Order]]:
    """The command line adds `_file`, the sweep's file, which names the sweep and lets a probe find its code.

    It adds that file's `_checksum` too, since the file may be edited while libraries are imported and Ray starts.
    """
    given = dict(given)
    file: Path | None = given.pop("_file", None)
    checksum: str | None = given.pop("_checksum", None)
    options = by_name(given, sweep)
    output, machine = OutputOptions().with_options(options), MachineOptions().with_options(options)
    with Session(output, machine, dry_run=dry_run) as session:
        choice = choose_preset(sweep, GridOptions().with_options(options), session.cluster)
        session.open(sweep_name(output, choice, file))
        _announce(session, sweep, choice)
        order = make_order(session, sweep, choice, options, file)
        prompts = sorted(Path(order.settings.prompts).glob("*.toml")) if order.settings.prompts else []
        sources = {order.sweep_file: checksum} if order.sweep_file else {}
        yield session, replace(order, source_files=sources | {str(path): checksum_of(path) for path in prompts})


def whole(fitted: FittedSweep, refusal: str | None = None) -> Results:
    results, cells = Results(fitted), fitted.manifest.cells
    if undone := [cell for cell in cells if cell.status != "done"]:
        count, first = f"{len(undone):,} of {counted(len(cells), 'cell')}", undone[0]
        raise CellsFailedError(f"{count} have no numbers. {first.model}: {first.problem or 'unfinished'}.", results)
    if refusal:
        raise CellsFailedError(refusal, results)
    return results


def run_sweep(sweep: SweepDefinition, options: Mapping[str, Any]) -> Results:
    with _ordered(sweep, options, dry_run=False) as (session, order):
        fitted = driver.run(session, order)
        update_dependents(session.folder, read_fitted, session.say)
    return whole(fitted)


def dry_run_sweep(sweep: SweepDefinition, options: Mapping[str, Any]) -> None:
    with _ordered(sweep, options, dry_run=True) as (session, order):
        if problems := driver.dry_run(session, order):
            raise CellsFailedError(problems[0])
