"""Seeded sampling of items, and the assignment of wordings to them.

Items are put in an order of which every prefix is a stratified sample, so a larger limit includes a smaller one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import polars as pl

from selfcorrect.analysis.estimates.statistics import WORDING, WORDING_TYPE

T = TypeVar("T")


def uniform(seed: int, name: object) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the seed and the name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:6]) / 2**48


def shuffled(values: Iterable[T], seed: int) -> list[T]:
    return sorted(values, key=lambda value: uniform(seed, value))


def interleave(groups: Iterable[tuple[float, Sequence[T]]]) -> list[T]:
    """Merge groups so that every prefix holds them in proportion to their sizes.

    Each group comes with an offset in [0, 1). At 0 its first member comes before any group's second.
    """
    places = [
        ((rank + offset) / len(members), member) for offset, members in groups for rank, member in enumerate(members)
    ]
    return [member for _, member in sorted(places, key=lambda place: place[0])]


def stratified(values: Iterable[tuple[str, T]], seed: int) -> list[T]:
    """Order (stratum, value) pairs so that a plain mean over any prefix estimates the mean over all."""
    strata = defaultdict(list)
    for stratum, value in values:
        strata[stratum].append(value)
    return interleave((uniform(seed, name), shuffled(members, seed)) for name, members in sorted(strata.items()))


def stratified_sample(items: pl.DataFrame, stratum: str | pl.Expr, limit: int | None, seed: int) -> pl.DataFrame:
    """Return a stratified sample of `limit` items, which keep their original order."""
    order: list[str] = stratified(items.select(stratum, "item_id").iter_rows(), seed)
    return items.filter(pl.col("item_id").is_in(order[:limit]))


def balanced_wordings(
    items: pl.DataFrame, by: str, within: Sequence[str], wordings: Sequence[int], seed: int
) -> pl.Series:
    """Return a wording for each item. Items with the same value in the column `by` get the same wording.

    Each item gets the wording that has been used least so far in its groups, which are the columns `within` in that
    order, and then overall. An item's wording therefore does not depend on the items after it.
    """
    uses = defaultdict[object, np.ndarray](lambda: np.zeros(len(wordings), np.int64))
    chosen = {}
    firsts = items.unique(by, keep="first", maintain_order=True)
    for key, *groups in firsts.select(by, *(name for name in within if name != by)).iter_rows():
        counts = [uses[group] for group in (*enumerate(groups), None)]
        least = np.arange(len(wordings))
        for count in counts:
            least = least[count[least] == count[least].min()]
        at = least[int(uniform(seed, f"wording {wordings[0]} {key}") * len(least))]
        chosen[key] = wordings[at]
        for count in counts:
            count[at] += 1
    return items[by].replace_strict(chosen, return_dtype=WORDING_TYPE).alias(WORDING)
