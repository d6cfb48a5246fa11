"""A forecast as the terminal shows it."""

from collections.abc import Callable
from itertools import groupby

from rich.console import Console

from selfcorrect.common.formatting import counted, duration, printable, short_bytes, short_count
from selfcorrect.driver.terminal import table
from selfcorrect.engine.contract import ENGINE_LABELS
from selfcorrect.forecast.advice import Alternative
from selfcorrect.forecast.chances import DRAWS, OUTCOMES
from selfcorrect.forecast.forecast import Forecast

CommandOf = Callable[[Alternative], str | None]


def _time(hours: float) -> str:
    return duration(hours * 3600)


def _print_cost(console: Console, forecast: Forecast) -> None:
    numbers = "size", "models", "requests", "time", "to download"
    sizes = table(f"What {forecast.sweep} has yet to compute", "family", *numbers, right=numbers)
    for each in forecast.sizes:
        size = short_count(each.size) + " (stated)" * each.is_stated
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
    peak, least = short_bytes(forecast.peak_disk_bytes), short_bytes(forecast.least_disk_bytes)
    console.print(
        f"Weights to download: {short_bytes(forecast.download_bytes) if forecast.download_bytes else 'none'}. "
        f"Peak disk: {peak}{f', or {least} with --disk-budget 0' * (least != peak)}."
    )


def _print_chances(console: Console, forecast: Forecast) -> None:
    numbers = "items", "paper's effect", "smallest seen", *OUTCOMES
    curves = table("Chances, if the paper is right", "task", "condition", *numbers, right=numbers)
    for each in forecast.curves:
        effects = f"{each.claimed_effect:+.2f}", f"{each.smallest_effect:.2g}"
        chances = (f"{each.chances[outcome]:.0%}" for outcome in OUTCOMES)
        curves.add_row(each.task, each.condition, f"{each.items:,}", *effects, *chances)
    console.print("", curves, soft_wrap=False)
    console.print(
        f"A bracket is two measured sizes that hold the threshold. Chances are from {DRAWS} simulated curves."
    )


def _print_arms(console: Console, forecast: Forecast) -> None:
    seeds = sorted({each.seeds for each in forecast.arms})
    numbers = "items", *(counted(count, "seed") for count in seeds)
    widths = table("How wide the 95% interval on an arm against its control would be", "task", *numbers, right=numbers)
    for (task, items), own in groupby(forecast.arms, lambda each: (each.task, each.items)):
        widths.add_row(task, f"{items:,}", *(f"{'as asked: ' * each.as_asked}{each.width:.2f}" for each in own))
    console.print("", widths, soft_wrap=False)
    console.print("--limit sets the items, and --seeds the seeds. Their scatter is taken from runs on small models.")


def _summary(alternative: Alternative, *, has_chances: bool) -> str:
    chances = f", bracket {alternative.bracket:.0%}, sharp {alternative.sharp:.0%}" * has_chances
    return f"{alternative.change}: {_time(alternative.hours)}{chances}."


def print_forecast(console: Console, forecast: Forecast, command_of: CommandOf) -> None:
    _print_cost(console, forecast)
    if has_chances := bool(forecast.curves):
        _print_chances(console, forecast)
    if forecast.arms:
        _print_arms(console, forecast)
    lines = [*forecast.obstacles, *["", *forecast.notes] * bool(forecast.notes)]
    if forecast.changes:
        lines += ["", f"Changes, each on its own{', with the mean chance over those curves' * has_chances}:"]
        for each in (forecast.as_asked, *forecast.changes):
            lines.append(f"  {_summary(each, has_chances=has_chances)}")
            lines += [f"    {command_of(each)}"] * bool(each.options)
    elif has_chances:
        lines += ["", "No change of sizes, steps or items that fits this hardware clearly raises these chances."]
    if chosen := forecast.within_budget:
        lines += ["", f"Within the budget, {_summary(chosen, has_chances=has_chances)}", command_of(chosen) or ""]
    console.print(printable("\n".join(lines)))
