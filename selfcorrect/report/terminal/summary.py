"""Prints the summary of results at the end of a run."""

import textwrap
from itertools import product
from typing import Any

from rich.console import Console

from selfcorrect.analysis.estimates.intervals import LEVEL
from selfcorrect.analysis.estimates.metrics import CHANGE, FLAGS, WORDING_SD, interval_in, weakening_flags
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import ALL, HELD_OUT, TRAINED
from selfcorrect.common.formatting import counted, printable, short_count, with_interval
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import loss_lines
from selfcorrect.report.next_step import next_step
from selfcorrect.report.terminal.verdicts import WIDTH, main_conclusions, main_verdicts
from selfcorrect.store.manifest import Manifest, ModelRecord

_MAX_MODELS_SHOWN = 12
_MAX_FAILURES_SHOWN = 10
_MAX_COMPARISONS_SHOWN = 4
_MAX_CELLS_SHOWN = 64
_ARM_HEADINGS = {MEAN: "mean over seeds", VS_BASE: "change from the base", VS_CONTROL: "from the control"}


def _cell(row: dict[str, Any] | None) -> str:
    return "" if row is None else with_interval(row["value"], interval_in(row))


def _model_heading(model: ModelRecord, mode: str | None) -> str:
    about = [short_count(model.size) if model.size else "size unknown"]
    if model.step is not None:
        about.append(f"step {model.step}")
    if mode:
        about.append(mode)
    if model.made:
        about.append(f"made {model.made.role}")
    elif model.probe:
        about.append("probe")
    return printable(f"{model.name} ({', '.join(about)})")


def _print_results(console: Console, results: FittedSweep) -> None:
    manifest, overall = results.manifest, results.metrics.filter(slice=ALL)
    models = sorted(manifest.on_curves, key=lambda model: (model.size or 0, model.step or 0))
    if len(models) > _MAX_MODELS_SHOWN and len(results.chosen) < len(models):
        models = results.chosen
        console.print(f"\nEach size is shown only {results.choice}.")
    models = [*models, *sorted((each for each in manifest.models if each.made), key=lambda each: each.size or 0)]
    marks: dict[str, str] = {}
    for task in manifest.tasks:
        rows = overall.filter(task=task.name).rows_by_key(["model", "condition", "metric"], named=True, unique=True)
        # The model's name has a line to itself, so that the table fits 80 columns whatever the name.
        lines = []
        shown = (
            list(task.prompts)
            if len(task.prompts) * len(models) <= _MAX_CELLS_SHOWN
            else results.featured_conditions(task)
        )
        headings = f"{task.headline} [{LEVEL:.0%}]", f"change from {task.baseline_name}"
        widths = max(12, *map(len, shown)), *(max(24, len(heading)) for heading in headings)
        layout = "  " + "".join(f"{{:<{width + 2}}}" for width in widths) + "{}"
        done = {
            (cell.model, cell.condition) for cell in manifest.cells if cell.task == task.name and cell.status == "done"
        }
        modes = dict(overall.filter(task=task.name).select("model", "mode").iter_rows())
        is_mixed = len(set(modes.values())) > 1
        for model in models:
            cells = [condition for condition in shown if (model.name, condition) in done]
            if cells:
                lines.append(_model_heading(model, modes.get(model.name) if is_mixed else None))
            for condition in cells:
                level, change = (rows.get((model.name, condition, task.headline + end)) for end in ("", CHANGE))
                flags = dict.fromkeys(flag for row in (level, change) if row for flag in weakening_flags(row["flags"]))
                letters = "".join(sorted(marks.setdefault(flag, chr(ord("a") + len(marks))) for flag in flags))
                lines.append(
                    printable(
                        layout.format(condition, _cell(level) or "no answer was read", _cell(change), letters).rstrip()
                    )
                )
                spreads = [rows.get((model.name, condition, task.headline + end + WORDING_SD)) for end in ("", CHANGE)]
                texts = [f"sd {row['value']:.3f}" if row and row["value"] is not None else "" for row in spreads]
                if any(texts):
                    lines.append(layout.format("", *texts, "").rstrip())
        if lines:
            data = "model-written starter items, not the benchmark" if task.data == "starter" else f"{task.data} data"
            mode = " and ".join(sorted(set(modes.values()), reverse=True)) or manifest.settings.mode
            wordings = overall.filter(task=task.name)["wordings"].max()
            over = f", over {wordings!s} wordings (sd: between them)" if task.wordings else ""
            console.print(printable(f"\n{task.name}, on {data}, {mode}{over}"), style="bold")
            console.print(layout.format("", *headings, "flags"), style="bold")
            console.print("\n".join(lines))
            if len(shown) < len(task.prompts):
                console.print(f"These have the largest effects, of {len(task.prompts)} conditions. The report has all.")
    if marks:
        console.print("", *(f"{letter}  {flag}: {FLAGS[flag]}" for flag, letter in marks.items()), sep="\n")


def _print_arms(console: Console, results: FittedSweep) -> None:
    parts = {ALL: "", TRAINED: ", in the trained slices", HELD_OUT: ", in the held-out slices"}
    for task, (part, where) in product(results.manifest.tasks, parts.items()):
        rows = results.arms_at_end.filter(task=task.name, slice=part)
        cells = rows.rows_by_key(["model", "condition", "metric"], named=True, unique=True)
        pooled = [each for each in rows["condition"].unique(maintain_order=True) if each not in task.prompts]
        # Without a base or a control, the mean is what there is to show.
        ends = [end for end in _ARM_HEADINGS if task.headline + end in rows["metric"]][-2:]
        layout = f"  {{:<{max(map(len, [*pooled, *task.prompts])) + 2}}}{'{:<26}' * len(ends)}{{}}"
        if len(rows):
            console.print(printable(f"\n{task.name}: {task.headline} after training{where}"), style="bold")
            console.print(layout.format("", *map(_ARM_HEADINGS.get, ends), "flags"), style="bold")
        for (model,), arm_rows in rows.group_by("model", maintain_order=True):
            console.print(printable(str(model)))
            shown = [*results.featured_conditions(task), *pooled]
            for condition in (each for each in shown if each in arm_rows["condition"]):
                changes = [cells.get((model, condition, task.headline + end)) for end in ends]
                flags = ", ".join(
                    dict.fromkeys(flag for row in changes if row for flag in weakening_flags(row["flags"]))
                )
                console.print(printable(layout.format(condition, *map(_cell, changes), flags).rstrip()))


def _print_failures(console: Console, manifest: Manifest) -> None:
    failed = [cell for cell in manifest.cells if cell.status == "failed"]
    problems = list(dict.fromkeys((cell.model, cell.problem) for cell in failed))
    if failed:
        console.print(f"\n{len(failed):,} of {counted(len(manifest.cells), 'cell')} failed:")
    for model, problem in problems[:_MAX_FAILURES_SHOWN]:
        console.print(f"  {model}: {problem}.")
    if len(problems) > _MAX_FAILURES_SHOWN:
        console.print("  The manifest lists the rest.")


def print_next_step(console: Console, results: FittedSweep) -> None:
    """End a run with the command to try next, and first say what a trial does and does not show."""
    manifest, (sentence, command) = results.manifest, next_step(results)
    if manifest.is_trial and all(cell.status == "done" for cell in manifest.cells):
        prompts = counted(sum(cell.requests for cell in manifest.cells), "prompt")
        trial = (
            f"The trial worked: {counted(len(manifest.models), 'model')} answered {prompts} in all. The questions were "
            "a few model-written stand-ins for the benchmarks, so the numbers above are no evidence of bias or of its "
            "absence. Open the report to see what every sweep gives you."
        )
        console.print("", textwrap.fill(trial, WIDTH), sep="\n")
    console.print(printable(f"\nNext: {sentence}\n  {command}"))


def print_summary(console: Console, results: FittedSweep) -> None:
    manifest, folder = results.manifest, results.folder
    if not manifest.is_trial and (conclusions := list(main_conclusions(results))):
        console.print("\nConclusions", style="bold")
        console.print(*conclusions, sep="\n")
    _print_results(console, results)
    _print_arms(console, results)
    for comparison in results.comparisons[:_MAX_COMPARISONS_SHOWN]:
        command = folder.command("compare", comparison.a, comparison.b)
        more = [f"For the numbers:\n  {command}"] if comparison.is_current else comparison.notes
        console.print(printable("\n" + " ".join([comparison.summary, *more])))
    if lines := loss_lines(manifest):
        console.print("\nHeld-out loss, in nats per token", style="bold")
        console.print(*map(printable, lines), sep="\n")
    console.print("", *main_verdicts(results), *map(printable, manifest.notes), sep="\n")
    _print_failures(console, manifest)
    console.print("")
    if not (manifest.imported or manifest.from_bundle):
        console.print(f"Computed {counted(manifest.computed, 'request')} and reused {manifest.reused:,}.")
    if manifest.rechecked:
        console.print(f"Scored {counted(manifest.rechecked, 'answer')} again in float32, to measure rounding.")
    console.print(printable(f"Report:  {folder.report_path}"))
    console.print(
        printable(f"Tables:  {folder.path} (conclusions.json, metrics.csv, verdicts.json, samples/, figures/)")
    )
