"""Prints a forecast in the terminal."""

from collections.abc import Callable, Iterator
from itertools import groupby

from rich.console import Console

from selfcorrect.analysis.verdicts.made_sizes import EXPERIMENT_NOTICE
from selfcorrect.common.formatting import counted, duration, printable, short_bytes, short_count
from selfcorrect.driver.terminal import table
from selfcorrect.engine.resolve import ENGINE_LABELS
from selfcorrect.forecast.advice import Alternative
from selfcorrect.forecast.chances import DRAWS, OUTCOMES
from selfcorrect.forecast.plan import Forecast

CommandOf = Callable[[Alternative], str | None]


def _time(hours: float) -> str:
    return duration(hours * 3600)


def _print_cost(console: Console, forecast: Forecast) -> None:
    numbers = "size", "models", "requests", "time", "to download"
    sizes = table(f"What {forecast.sweep} has yet to compute", "family", *numbers, right=numbers)
    for each in forecast.sizes:
        size = f"{short_count(each.size)} (stated)" if each.is_stated else short_count(each.size)
        download = short_bytes(each.download_bytes) if each.download_bytes else "nothing"
        counts = str(len(each.models)), f"{each.requests:,}"
        sizes.add_row(printable(each.family or ""), size, *counts, _time(each.hours), download)
    console.print(sizes, soft_wrap=False)
    billed = "" if forecast.gpu_hours is None else f", or {forecast.gpu_hours:,.2f} GPU hours,"
    console.print(
        f"About {_time(forecast.hours)} on {forecast.hardware}{billed} for "
        f"{counted(forecast.requests, 'request')} in {forecast.dtype}, with {ENGINE_LABELS[forecast.engine]}."
    )
    if forecast.left_out:
        console.print(f"That leaves out {'; '.join(forecast.left_out)}.")
    peak = short_bytes(forecast.peak_disk_bytes)
    least = short_bytes(forecast.least_disk_bytes)
    disk = peak if least == peak else f"{peak}, or {least} with --disk-budget 0"
    console.print(
        f"Weights to download: {short_bytes(forecast.download_bytes) if forecast.download_bytes else 'none'}. "
        f"Peak disk: {disk}."
    )


def _print_chances(console: Console, forecast: Forecast) -> None:
    numbers = "items", "paper's effect", "detectable", *OUTCOMES
    curves = table("Chances, if the paper is right", "task", "condition", *numbers, right=numbers)
    for each in forecast.curves:
        effects = f"{each.claimed_effect:+.2f}", f"{each.smallest_effect:.2g}"
        chances = (f"{each.chances[outcome]:.0%}" for outcome in OUTCOMES)
        curves.add_row(each.task, each.condition, f"{each.items:,}", *effects, *chances)
    console.print("", curves, soft_wrap=False)
    console.print(
        f"A bracket is two measured sizes with the threshold between them. Chances are from {DRAWS} simulated curves."
    )


def _print_arms(console: Console, forecast: Forecast) -> None:
    seeds = sorted({each.seeds for each in forecast.arms})
    numbers = "items", *(counted(count, "seed") for count in seeds)
    widths = table("How wide the 95% interval on an arm against its control would be", "task", *numbers, right=numbers)
    for (task, items), arms in groupby(forecast.arms, lambda each: (each.task, each.items)):
        cells = (f"as asked: {arm.width:.2f}" if arm.as_asked else f"{arm.width:.2f}" for arm in arms)
        widths.add_row(task, f"{items:,}", *cells)
    console.print("", widths, soft_wrap=False)
    console.print(
        "--limit sets the items, and --seeds the seeds. The variance of each is taken from runs on small models."
    )


def _summary(alternative: Alternative, *, has_chances: bool) -> str:
    text = f"{alternative.change}: {_time(alternative.hours)}"
    if has_chances:
        text += f", bracket {alternative.bracket:.0%}, sharp {alternative.sharp:.0%}"
    return f"{text}."


def _change_lines(forecast: Forecast, command_of: CommandOf) -> Iterator[str]:
    has_chances = bool(forecast.curves)
    if forecast.changes:
        yield "\nChanges, each on its own" + (", with the mean chance over those curves:" if has_chances else ":")
        for alternative in (forecast.as_asked, *forecast.changes):
            yield f"  {_summary(alternative, has_chances=has_chances)}"
            if alternative.options:
                yield f"    {command_of(alternative)}"
        if any(change.options is None for change in forecast.changes):
            yield (
                "The chances with a further published model hold only if there is one. If not, `selfcorrect probe "
                f"--make` can cut a size from a larger model, but they do not hold for that. {EXPERIMENT_NOTICE}"
            )
    elif has_chances:
        yield "\nNo change of sizes, steps or items that fits this hardware clearly raises these chances."
    if chosen := forecast.within_budget:
        yield f"\nWithin the budget, {_summary(chosen, has_chances=has_chances)}"
        yield command_of(chosen) or ""


def print_forecast(console: Console, forecast: Forecast, command_of: CommandOf) -> None:
    _print_cost(console, forecast)
    if forecast.curves:
        _print_chances(console, forecast)
    if forecast.arms:
        _print_arms(console, forecast)
    lines = list(forecast.obstacles)
    if forecast.notes:
        lines += ["", *forecast.notes]
    console.print(printable("\n".join([*lines, *_change_lines(forecast, command_of)])))
