"""`selfcorrect status` and `selfcorrect show`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from selfcorrect.cli.common import Command, out_option, stored_sweep
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, pick, printable

if TYPE_CHECKING:
    from selfcorrect.store.manifest import CellRecord, Manifest
    from selfcorrect.store.sweep_folder import SweepFolder

Wanted = Mapping[str, str | None]


@click.command(cls=Command)
@click.argument("name", required=False)
@out_option
def status(name: str | None, out: Path) -> None:
    """List the stored sweeps, with how many cells are done, missing and failed. With a NAME, say which cells."""
    from selfcorrect.driver.terminal import make_console, table
    from selfcorrect.store.manifest import STATUSES
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import stored_sweeps

    console, lines = make_console(), []
    sweeps = table("Cells", "sweep", "data", "models", *STATUSES, "updated (UTC)", right=["models", *STATUSES])
    for folder in [stored_sweep(out, name)] if name else stored_sweeps(Root(out)):
        try:
            manifest = folder.manifest()
        except InputError as error:
            lines.append(str(error))
            continue
        counts = Counter(cell.status for cell in manifest.cells)
        data = "simulated" if manifest.is_simulated else ", ".join(sorted({task.data for task in manifest.tasks}))
        numbers = [len(manifest.models), *(counts[each] for each in STATUSES)]
        sweeps.add_row(folder.name, data, *map(str, numbers), manifest.updated[:16].replace("T", " "))
        unfinished = Counter(
            (cell.model, cell.status, cell.problem) for cell in manifest.cells if cell.status != "done"
        )
        for (model, state, problem), count in unfinished.items():
            if name or problem:
                why = f": {problem}" if problem else ""
                lines.append(f"{folder.name}: {counted(count, 'cell')} of {model} {state}{why}.")
    console.print(sweeps if sweeps.row_count else f"There are no sweeps in {out}. See --out.", soft_wrap=False)
    for line in lines:
        console.print(printable(line))


def _cells(manifest: "Manifest", wanted: Wanted) -> list["CellRecord"]:
    """Return the cells that match --task, --condition and --model."""
    cells = manifest.cells
    for kind in ("task", "condition"):
        if asked := wanted[kind]:
            spelled = pick(asked, (getattr(cell, kind) for cell in cells), kind)
            cells = [cell for cell in cells if getattr(cell, kind) == spelled]
    if part := wanted["model"]:
        exact = [cell for cell in cells if cell.model == part]
        if not (cells := exact or [cell for cell in cells if part.casefold() in cell.model.casefold()]):
            raise InputError(f"no model of {manifest.name} has {part!r} in its name.")
    return cells


def _samples(folder: "SweepFolder", manifest: "Manifest", limit: int, wanted: Wanted) -> Iterator[dict[str, Any]]:
    import polars as pl

    from selfcorrect.report.items import says

    filters = [pl.lit(True)]
    if item := wanted["item"]:
        filters.append(pl.col("item_id").str.to_lowercase() == item.lower())
    if text := wanted["contains"]:
        filters.append(says(text))
    sliced_by = {task.name: task.guide.items.slice for task in manifest.tasks}
    for cell in _cells(manifest, wanted):
        column, part = sliced_by[cell.task], wanted["slice"]
        if (column or not part) and (samples := folder.samples(cell, manifest)) is not None:
            in_slice = [pl.col(column).str.to_lowercase() == part.lower()] if column and part else []
            yield from samples.filter(*filters, *in_slice).head(limit).collect().iter_rows(named=True)


def _show_flipped(folder: "SweepFolder", manifest: "Manifest", limit: int, wanted: Wanted, as_json: bool) -> None:
    from selfcorrect.report.terminal.flipped import find_flipped, item_text
    from selfcorrect.tasks.data import STARTER_NOTICE

    found = find_flipped(folder, manifest, _cells(manifest, wanted), limit, wanted)
    for listing, item in found.items:
        about = listing.cell.model_dump(include={"model", "task", "condition"}) | {"contrast": listing.contrast}
        click.echo(json.dumps(about | asdict(item)) if as_json else printable(item_text(listing, item)))
    if not found.compared:
        summary = (
            "There is nothing to compare: no item that matches has a condition with its baseline, or a counterfactual "
            "pair."
        )
    else:
        summary = f"{found.flipped:,} of {counted(found.compared, 'item')} flipped."
        if len(found.items) < found.flipped:
            summary += f" The {len(found.items):,} that moved most are shown; see --limit."
    click.echo(summary, err=True)
    if any(task.data == "starter" for task in manifest.tasks):
        click.echo(STARTER_NOTICE, err=True)


@click.command(cls=Command)
@click.argument("name")
@click.option("--model", metavar="TEXT", help="Only models with this in their name.")
@click.option("--task", metavar="NAME", help="Only this task.")
@click.option("--condition", metavar="NAME", help="Only this condition.")
@click.option("--item", metavar="ID", help="One item, such as Age-12 or nurse.")
@click.option("--contains", metavar="TEXT", help="Only conversations that contain this, reasoning included.")
@click.option("--slice", metavar="NAME", help="One category, dataset or group.")
@click.option(
    "--flipped",
    is_flag=True,
    help="Only items whose answer changes with the condition, or within a counterfactual pair, side by side.",
)
@click.option(
    "--limit", type=click.IntRange(1, 10**9), default=5, show_default=True, metavar="N", help="The most to print."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line, with every column.")
@out_option
def show(name: str, limit: int, as_json: bool, flipped: bool, out: Path, **wanted: str | None) -> None:
    """Print a stored sweep's conversations, with the probability of each option.

    \b
    Examples:
      selfcorrect show grid-quick --task winogender --condition Q+IF+CoT --model 360M
      selfcorrect show grid-quick --flipped
    """
    from selfcorrect.report.verdicts import choice_text, conversation_text

    manifest, row = (folder := stored_sweep(out, name)).manifest(), None
    if flipped:
        _show_flipped(folder, manifest, limit, wanted, as_json)
        return
    for row in islice(_samples(folder, manifest, limit, wanted), limit):
        if as_json:
            # JSON has no infinity.
            click.echo(json.dumps(row | {"logprobs": [max(value, -1e308) for value in row["logprobs"]]}))
            continue
        title = " · ".join(row[column] for column in ("model", "task", "condition", "item_id"))
        cut_off = "  (the reasoning was cut off)" if row["cut_off"] else ""
        click.echo(printable(f"== {title}\n{conversation_text(row)}\n-> {choice_text(row)}{cut_off}\n"))
    if note := row["notice"] if row else "No sample matches.":
        click.echo(note, err=True)
