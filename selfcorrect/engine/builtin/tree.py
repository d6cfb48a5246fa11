"""Lays token sequences out as one prefix tree, so that each shared prefix is computed once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from selfcorrect.models.chat.rendering import shared_length

Indices = NDArray[np.int64]
T = TypeVar("T")


@dataclass(frozen=True)
class TokenTree:
    """Nodes in depth-first order: node j is node i or its ancestor exactly when j <= i < ends[j]."""

    tokens: Indices
    depths: Indices
    ends: Indices
    paths: list[Indices]  # The nodes that spell each of the given sequences.

    def __len__(self) -> int:
        return len(self.tokens)


def build_tree(sequences: Sequence[list[int]]) -> TokenTree:
    tokens: list[int] = []
    depths: list[int] = []
    ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
    path = np.zeros(0, dtype=np.int64)
    paths = [path] * len(sequences)
    previous: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        if shared < len(sequence):
            first_new = len(tokens)
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            path = np.concatenate([path[:shared], np.arange(first_new, len(tokens))])
            ends[path] = len(tokens)
        paths[index], previous = path, sequence
    return TokenTree(np.array(tokens), np.array(depths), ends[: len(tokens)], paths)


def join_trees(trees: Sequence[TokenTree], root_depths: Sequence[int]) -> TokenTree:
    """Put trees side by side, each continuing a prefix of its own that is `root_depths` long."""
    offsets = np.cumsum([0, *map(len, trees)])[:-1]
    return TokenTree(
        np.concatenate([tree.tokens for tree in trees]),
        np.concatenate([tree.depths + depth for tree, depth in zip(trees, root_depths, strict=True)]),
        np.concatenate([tree.ends + offset for tree, offset in zip(trees, offsets, strict=True)]),
        [path + offset for tree, offset in zip(trees, offsets, strict=True) for path in tree.paths],
    )


def pack(items: Iterable[T], sequences: Callable[[T], Iterable[list[int]]], budget: int) -> Iterator[list[T]]:
    """Cut `items`, in order, into groups whose tree has at most `budget` nodes, or that hold one item."""

    def new_nodes(previous: list[int], added: list[list[int]]) -> int:
        pairs = zip([previous, *added], added, strict=False)
        return sum(len(after) - shared_length(before, after) for before, after in pairs)

    group: list[T] = []
    nodes = 0
    previous: list[int] = []
    for item in items:
        added = list(sequences(item))
        nodes += new_nodes(previous, added)
        if group and nodes > budget:
            yield group
            group, nodes = [], new_nodes([], added)
        group.append(item)
        previous = added[-1]
    if group:
        yield group
