"""Measures the sides of a comparison of imported logs again, on only the items that both have scores for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE, means_of, on_shared_items, scored_rows
from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.formatting import counted, listed
from selfcorrect.report.comparisons.sides import Key, StoredSweep
from selfcorrect.tasks.record import TaskRecord

Seed = tuple[StoredSweep, str]  # A sweep, and the name of a model in it.


class Shared(NamedTuple):
    """The estimates of one row on the shared items."""

    estimates: list[Estimate]  # One for each seed, or none if the seeds have no item in common.
    items: int


def _rows(seed: Seed, task: str, condition: str, metric: str) -> pl.DataFrame | None:
    sweep, model = seed
    cells = (
        each for each in sweep.manifest.cells if (each.model, each.task, each.condition) == (model, task, condition)
    )
    cell = next(cells, None)
    samples = sweep.folder.samples(cell, sweep.manifest) if cell else None
    if samples is None or SCORE + metric not in samples.collect_schema():
        return None
    rows = scored_rows(samples.select(*ABOUT_AN_ITEM, SCORE + metric).collect(), metric)
    return rows if len(rows) else None


def _shared(seeds: Sequence[Seed], task: TaskRecord, key: Key, notes: list[str]) -> Mapping[str, Shared] | None:
    """Return the estimates by slice, or None if the stored ones are already paired or a seed has no item scores."""
    _, condition, metric, _ = key
    conditions = [condition, task.baselines.get(condition) or ""] if metric.endswith(CHANGE) else [condition]
    found = [_rows(seed, task.name, each, metric.removesuffix(CHANGE)) for each in conditions for seed in seeds]
    sides = [rows for rows in found if rows is not None]
    if len(sides) < len(found):
        return None
    shared = on_shared_items(sides)
    lost = [
        side.join(kept, on=["item_id", "wording_name"], how="anti", nulls_equal=True)
        for side, kept in zip(sides, shared, strict=True)
    ]
    left_out = pl.concat(lost)["item_id"].unique(maintain_order=True)
    if left_out.is_empty() and len({sweep.folder for sweep, _ in seeds}) == 1:
        return None
    if len(left_out) and metric == task.headline:
        items = counted(shared[0]["item_id"].n_unique(), "item")
        notes.append(
            f"{task.name} under {condition} is compared on the {items} that both sides have scores for. A side lacks "
            f"scores for {counted(len(left_out), 'item')}: {listed(left_out.to_list())}."
        )
    means = [means_of(rows, metric) for rows in shared]
    by_slice = {}
    for part in (name for name in means[0] if all(name in each for each in means)):
        estimates = [each[part].estimate for each in means]
        if len(conditions) > 1:
            estimates = [new.change_from(old) for new, old in zip(estimates, estimates[len(seeds) :], strict=False)]
        by_slice[part] = Shared(estimates, means[0][part].statistic.n)
    return by_slice


def on_shared(seeds: Sequence[Seed], keys: Sequence[Key], notes: list[str]) -> Iterator[tuple[Key, Shared]]:
    """Yield new estimates for each key whose stored estimates rest on different items."""
    if not all(sweep.manifest.imported for sweep, _ in seeds):
        return
    for key in (each for each in keys if each[3] == ALL):
        if (task := seeds[0][0].task(key[0])) and (by_slice := _shared(seeds, task, key, notes)) is not None:
            yield from ((each, by_slice.get(each[3], Shared([], 0))) for each in keys if each[:3] == key[:3])
