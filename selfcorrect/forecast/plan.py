"""What `selfcorrect plan` does."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcorrect.common.timeouts import Timeouts
from selfcorrect.config.options import GridOptions, MachineOptions, OutputOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.resolve import choose_preset, make_order
from selfcorrect.driver.entry import by_name, sweep_name
from selfcorrect.driver.session import Session
from selfcorrect.forecast.forecast import Forecast, forecast
from selfcorrect.forecast.hardware import PlannedCluster, choose_hardware


def plan_sweep(
    sweep: SweepDefinition, file: Path, given: Mapping[str, Any], named: str | None, budget: float | None
) -> Forecast:
    options = by_name(given, sweep)
    output, machine = OutputOptions().with_options(options), MachineOptions().with_options(options)
    # What a run would say on its way goes into the forecast's notes. Only a wait for the hub is told at once.
    with Session(replace(output, quiet=True), machine, dry_run=True) as session:
        session.timeouts = Timeouts(machine.stall_seconds)
        hardware = choose_hardware(named, session.cluster)
        choice = choose_preset(sweep, GridOptions().with_options(options), session.cluster)
        session.cluster = PlannedCluster(session.say, hardware=hardware)
        session.open(sweep_name(output, choice, file))
        listed = [model for preset in sweep.presets.values() for model in (*preset.models, *preset.candidates)]
        return forecast(session, make_order(session, sweep, choice, options, file), hardware, budget, listed)
