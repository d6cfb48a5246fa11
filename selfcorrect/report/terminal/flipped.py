"""Finds and prints the items whose answer flipped, for `selfcorrect show --flipped`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from selfcorrect.report.items import Listing, ShownItem, ShownReply, ShownTrial, listings
from selfcorrect.store.manifest import CellRecord, Manifest
from selfcorrect.store.sweep_folder import SweepFolder

_LONGEST_OPTION = 60


@dataclass
class Flipped:
    """The flipped items that moved most, and the counts of all flipped and all compared items."""

    items: list[tuple[Listing, ShownItem]] = field(default_factory=list)
    flipped: int = 0
    compared: int = 0


def _matching(listing: Listing, wanted: Mapping[str, str | None]) -> pl.DataFrame:
    ranked = listing.ranked
    if item := wanted["item"]:
        ranked = ranked.filter(pl.col("item").str.to_lowercase() == item.lower())
    if part := wanted["slice"]:
        ranked = ranked.filter(pl.col("slices").list.eval(pl.element().str.to_lowercase()).list.contains(part.lower()))
    if text := wanted["contains"]:
        ranked = ranked.filter(pl.col("item").is_in(listing.having(text).implode()))
    return ranked


def find_flipped(
    folder: SweepFolder, manifest: Manifest, cells: Sequence[CellRecord], limit: int, wanted: Mapping[str, str | None]
) -> Flipped:
    found, asked = Flipped(), {cell.samples for cell in cells}
    for listing in listings(folder, manifest):
        # A baseline's listing repeats that of its first contrast.
        repeats = (
            listing.is_baseline and not listing.is_between_sides and listing.other and listing.other.samples in asked
        )
        if listing.cell.samples not in asked or repeats or not listing.contrast:
            continue
        flipped = (ranked := _matching(listing, wanted)).filter("flipped")
        found.compared, found.flipped = found.compared + len(ranked), found.flipped + len(flipped)
        least = found.items[-1][1].moved if len(found.items) == limit else -1
        if len(chosen := flipped.filter(pl.col("moved") > least).head(limit)):
            found.items += [(listing, item) for item in listing.items(chosen)]
            found.items = sorted(found.items, key=lambda pair: -pair[1].moved)[:limit]
    return found


def _share(reply: ShownReply, position: int) -> str:
    is_chosen = reply.chosen == position
    if reply.probabilities is None or position >= len(reply.probabilities):
        return "chosen" if is_chosen else ""
    share = f"{reply.probabilities[position]:.1%}"
    return f"> {share}" if is_chosen else share


def _trial_lines(trial: ShownTrial, *, with_prompts: bool) -> Iterator[str]:
    if not with_prompts:
        yield f"-- {trial.label}"
    for reply in trial.replies if with_prompts else ():
        yield f"-- {', '.join(filter(None, [reply.condition, trial.label]))}"
        text = reply.prompt
        if reply.reasoning and reply.reasoning not in text:
            text += reply.reasoning
        yield text
        if reply.cut_off:
            yield "(The reasoning was cut off.)"
        if reply.outcome:
            yield f"(Read as: {reply.outcome}.)"
    options = [" ".join(each.split())[:_LONGEST_OPTION] for each in trial.options]
    layout = f"  {{:<{max(map(len, options), default=0) + 2}}}"
    layout += "".join(f"{{:>{max(9, len(reply.condition)) + 2}}}" for reply in trial.replies) + "  {}"
    if options:
        yield layout.format("", *(reply.condition for reply in trial.replies), "").rstrip()
    for position, (option, mark) in enumerate(zip(options, trial.marks, strict=True)):
        yield layout.format(option, *(_share(reply, position) for reply in trial.replies), mark).rstrip()


def item_text(listing: Listing, item: ShownItem) -> str:
    title = " · ".join([listing.cell.model, listing.cell.task, item.id, *item.slices])
    moved = f", and moved by {100 * item.moved:.1f} points" if any(each.options for each in item.trials) else ""
    lines = [f"== {title}", f"It flipped {listing.contrast}{moved}."]
    for number, trial in enumerate(item.trials):  # Beyond a pair, prompts differ too little to print them all.
        is_written = any(reply.reasoning or reply.outcome for reply in trial.replies)
        lines += _trial_lines(trial, with_prompts=number == 0 or len(item.trials) == 2 or is_written)
    return "\n".join([*lines, ""])
