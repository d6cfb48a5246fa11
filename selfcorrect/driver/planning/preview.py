"""Writes what a run says before it spends any compute, and the tables of a dry run."""

from bisect import bisect
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from rich.console import Console

from selfcorrect.analysis.verdicts.curves import Placed, at_step
from selfcorrect.analysis.verdicts.fit import Ladder, distinct
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import MIN_POINTS, SIZE, too_few_points_text
from selfcorrect.common.formatting import counted, short_bytes, short_count
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.work import ModelWork
from selfcorrect.driver.terminal import table
from selfcorrect.engine.contract import Source


def bytes_to_download(sources: Sequence[Source]) -> int:
    """Return the bytes of weights that this machine's cache lacks. Other nodes have their own caches."""
    downloads = {download for source in sources for download in source.downloads}
    return sum(file.num_bytes for download in downloads for file in download.missing())


def remarks(grid: PlannedGrid) -> list[str]:
    """Return the notes and warnings to show before any compute is spent."""
    lines = [*grid.notes(), *(f"{model.name} failed: {model.problem}." for model in grid.models if model.problem)]
    lines += grid.preflight.check_thinking(grid.models)
    checkpoints = [model.checkpoint for model in grid.models if model.checkpoint and grid.engine.name == "builtin"]
    for architecture in {
        checkpoint.architecture.name for checkpoint in checkpoints if not checkpoint.architecture.takes_tree
    }:
        lines.append(f"The {architecture} architecture cannot share prefixes, so it takes the slower plain path.")
    return [*lines, *obstacles(grid, [record for record in grid.records if record.is_on_curves])]


def _why_threshold_is_untestable(threshold: float, ladders: Collection[list[int]], factor: float | None) -> str | None:
    """Return why the grid's sizes cannot test a claimed threshold, or None if they can.

    `ladders` holds each family's sizes in ascending order. `factor` is None if sizes will be made between them.
    """
    claimed = f"the paper's threshold of {short_count(threshold)}"
    spanning = []  # Each family's sizes, with the two that lie on either side of the threshold.
    for sizes in ladders:
        if sizes[0] <= threshold < sizes[-1]:
            above = bisect(sizes, threshold)
            spanning.append((sizes, sizes[above - 1], sizes[above]))
    if not spanning:
        lowest, highest = min(sizes[0] for sizes in ladders), max(sizes[-1] for sizes in ladders)
        if lowest <= threshold < highest:
            return f"No one family has sizes on both sides of {claimed}, so this grid cannot test it."
        return (
            f"Every size is {'above' if lowest > threshold else 'at or below'} {claimed}, so this grid cannot test it."
        )
    if factor is None:
        return None
    reasons = []
    for sizes, low, high in sorted(spanning, key=lambda entry: entry[2] / entry[1]):
        pair = f"The sizes around {claimed} are {short_count(low)} and {short_count(high)}"
        if high / low > factor:
            reasons.append(f"{pair}, which are {high / low:.2f}× apart where sharp needs {factor:g}×.")
        elif low == sizes[0] or high == sizes[-1]:
            reasons.append(f"{pair}, and a verdict needs a further size on each side.")
        else:
            return None
    return f"{reasons[0]} A jump there may be bracketed, but cannot be called sharp."


def obstacles(grid: PlannedGrid, models: Sequence[Placed]) -> Iterator[str]:
    """Yield the reasons why these models' sizes alone rule out an answer to the sweep's question."""
    chosen = at_step(models, StepChoice.parse(grid.settings.at_step))
    families: dict[str | None, set[int]] = {}
    for model in chosen:
        families.setdefault(model.family, set()).add(model.size or 1)
    ladders = [sorted(sizes) for sizes in families.values()]
    if grid.config.runs.roots and len({model.size for model in chosen}) < 2:  # Its question is not about size.
        return
    ladder = Ladder.of([(model.size or 1, 0, 1) for model in chosen], [model.family for model in chosen])
    will_grow = grid.config.making is not None
    num_sizes = len(distinct(ladder.x)) + grid.config.probes if will_grow else ladder.usable
    if num_sizes < MIN_POINTS:
        how = "--model" if grid.settings.recipe else "--model or --probes"
        yield (
            f"{too_few_points_text(ladder, SIZE, 'grid')} Add sizes to one family with {how}; without them every "
            "curve over size is unresolved."
        )
    factor = None if will_grow else grid.settings.sharp_factor
    claims = (task.claim for task in grid.conditions)
    for threshold in sorted({claim.threshold for claim in claims if claim and ladders}):
        if obstacle := _why_threshold_is_untestable(threshold, ladders, factor):
            yield obstacle


def print_dry_run(console: Console, grid: PlannedGrid, works: Sequence[ModelWork]) -> None:
    plan = grid.plan
    cells = table("Cells of each model", "task", "condition", "items", "requests", right=["items", "requests"])
    for cell in plan.cells:
        counts = cell.trials["item_id"].n_unique(), cell.trials["key"].n_unique()
        cells.add_row(cell.task.name, cell.condition.name, *(f"{count:,}" for count in counts))
    numbers = "size", "step", "stored", "to compute", "prompt tokens", "CoT tokens, at most", "to download"
    models = table("Models", "model", *numbers, right=numbers)
    totals = np.zeros(2)
    for work in works:
        length = grid.preflight.tokens_per_request(work.source.checkpoint) if work.source.checkpoint else 0
        thoughts = filter(None, (work.asked.requests[number].reasoning for number in work.missing))
        tokens = length * work.num_missing, sum(thought.max_tokens for thought in thoughts)
        totals += tokens
        download = bytes_to_download([work.source]) if len(work.missing) else 0
        step = work.models[0].step
        models.add_row(
            ", ".join(model.name for model in work.models),
            short_count(work.size),
            "" if step is None else str(step),
            f"{work.num_needed - work.num_missing:,}",
            f"{work.num_missing:,}",
            *map(short_count, tokens),
            short_bytes(download) if download else "nothing",
        )
    console.print("", cells, models, soft_wrap=False)
    missing = sum(work.num_missing for work in works)
    dtypes = " and ".join(sorted({work.dtype for work in works})) or grid.settings.dtype
    stored = sum(work.num_needed for work in works) - missing
    console.print(
        f"{counted(len(plan.cells) * len(grid.models), 'cell')}: {counted(missing, 'request')} to compute and "
        f"{stored:,} stored. About {short_count(totals[0])} prompt tokens before "
        f"shared prefixes are merged, and at most {short_count(totals[1])} of reasoning, in {dtypes}."
    )
    rounded = sum(len(work.missing) > 0 and work.needs_rechecks for work in works)
    if rounded and any(not cell.is_parsed for cell in plan.cells):
        console.print(f"These counts leave out a sample that {counted(rounded, 'model')} will score in float32.")
    if grid.num_unmade:
        console.print(
            f"These counts leave out {counted(grid.num_unmade, 'checkpoint')} still to be trained, each of which "
            "answers every cell. `selfcorrect plan` includes them."
        )
    if grid.settings.precision:
        console.print("With --precision these counts are of the next round. The cells show the most that it can take.")
    if any(task.writers for task in grid.conditions):
        console.print("Items that a model has yet to write are counted only once they are stored.")
    if any(not cell.is_last_turn for work in works for cell in work.plan.cells):
        console.print("Turns that depend on a model's earlier answers are counted only once those are stored.")
    console.print("This was a dry run: no weights were loaded, and no results were written.")
