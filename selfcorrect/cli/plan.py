"""`selfcorrect plan`."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import click

from selfcorrect.cli.options import given, options_of
from selfcorrect.cli.run import SweepCommand, named_sweep, run_command, with_served
from selfcorrect.common.options import option
from selfcorrect.config.options import OptionGroup
from selfcorrect.config.parsing import parse_options
from selfcorrect.runtime.process_settings import borrowed_process, collect_rarely

if TYPE_CHECKING:
    from selfcorrect.forecast.advice import Alternative


@dataclass(frozen=True, kw_only=True)
class _PlanOptions(OptionGroup):
    title = "The plan"

    hardware: str | None = option(
        None, metavar="[Nx]KIND", help="The hardware: h100, h200, a100 or cpu, as in 8xH200.  [default: detected]"
    )
    budget: float | None = option(
        None, metavar="HOURS", above=0, help="Pick the best models and items for this time, and print the command."
    )
    json: bool = option(False, help="Print the plan as JSON, and nothing else.")


def _words(ctx: click.Context, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the command-line arguments for these values of the command's options."""
    for param in ctx.command.get_params(ctx):
        if isinstance(param, click.Option) and (value := options.get(param.name or "")) is not None:
            if param.is_flag:
                yield from param.opts[:1] if value else param.secondary_opts[:1]
                continue
            for one in value if param.multiple else [value]:
                yield from (param.opts[0], *map(str, one if param.nargs > 1 else [one]))


def _command(ctx: click.Context, file: str | None, options: Mapping[str, Any], changed: Mapping[str, Any]) -> str:
    """Return the `selfcorrect run` command with the user's options, and `changed` in place of some."""
    merged = given({**options, **changed, "dry_run": None})
    if "models" in changed:
        merged["served"] = [served for served in options["served"] if served[1] in changed["models"]]
        merged["models"] = [name for name in changed["models"] if all(name != served[1] for served in merged["served"])]
    if file and file.startswith("-"):
        file = f"./{file}"
    return shlex.join(["selfcorrect", "run", *filter(None, [file]), *_words(ctx, merged)])


@click.command(cls=SweepCommand, params=options_of(_PlanOptions), epilog=run_command.epilog)
@click.pass_context
def plan(ctx: click.Context, /, file: str | None, **options: Any) -> None:
    """Estimate what a run would cost and could find, and suggest better choices of models and items.

    It loads no weights.

    \b
    Examples:
      selfcorrect plan --preset small
      selfcorrect plan --preset around-22b --hardware h100
      selfcorrect plan --preset olmo2 --hardware 8xH200 --budget 1
    """
    plan_options = _PlanOptions().with_options({name: options.pop(name) for name in _PlanOptions.options()})
    collect_rarely()
    sweep, path = named_sweep(ctx, file)
    parsed = parse_options(sweep, with_served(options), path)
    with borrowed_process():
        from selfcorrect.driver.terminal import make_console
        from selfcorrect.forecast.plan import plan_sweep
        from selfcorrect.forecast.text import print_forecast

        forecast = plan_sweep(sweep, parsed, plan_options.hardware, plan_options.budget)

    def command_of(alternative: "Alternative") -> str | None:
        # The command names the preset, since --model alone would drop its limits, which the estimate assumed.
        named = options | {"preset": forecast.preset}
        return None if alternative.options is None else _command(ctx, file, named, alternative.options)

    def record(alternative: "Alternative") -> dict[str, Any]:
        return asdict(alternative) | {"command": command_of(alternative)}

    if not plan_options.json:
        print_forecast(make_console(), forecast, command_of)
        return
    alternatives = {
        "as_asked": record(forecast.as_asked),
        "changes": list(map(record, forecast.changes)),
        "within_budget": forecast.within_budget and record(forecast.within_budget),
    }
    click.echo(json.dumps(asdict(forecast) | alternatives, indent=1))
