"""What `selfcorrect plan` does."""

from dataclasses import replace

from selfcorrect.common.timeouts import Timeouts
from selfcorrect.config.parsing import RunOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.resolve import choose_preset
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.entry import configure
from selfcorrect.forecast.forecast import Forecast, forecast
from selfcorrect.forecast.hardware import PlannedCluster, choose_hardware


def plan_sweep(sweep: SweepDefinition, options: RunOptions, named: str | None, budget: float | None) -> Forecast:
    # What a run would say on its way goes into the forecast's notes. Only a wait for the hub is told at once.
    with RunContext(replace(options.output, quiet=True), options.machine, dry_run=True) as context:
        context.timeouts = Timeouts(options.machine.stall_seconds)
        hardware = choose_hardware(named, context.cluster)
        choice = choose_preset(sweep, options.grid, context.cluster)
        context.cluster = PlannedCluster(context.say, hardware=hardware)
        config = configure(context, sweep, options, choice, announce=False)
        return forecast(context, config, hardware, budget, config.known_models)
