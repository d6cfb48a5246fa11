"""Seeded orders in which every prefix is a stratified sample, so that each limit contains the smaller ones."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import polars as pl

T = TypeVar("T")


def uniform(seed: int, name: object) -> float:
    """A number in [0, 1) that depends only on the seed and the name, not on what else is drawn."""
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
    """`limit` of the items, in the order that they had."""
    order: list[str] = stratified(items.select(stratum, "item_id").iter_rows(), seed)
    return items.filter(pl.col("item_id").is_in(order[:limit]))
