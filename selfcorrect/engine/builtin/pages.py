"""The cache of keys and values: pages that sequences take as they grow, and one copy of the prefix that all share."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from selfcorrect.engine.builtin.tree import Indices

PAGE = 32  # Tokens.
# Page 0 is never given to a sequence. Padding points at it.
SPARE_PAGES = 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of cached keys. On a CPU, scores come out in float32 only if the keys are float32."""
    return torch.float32 if device.type == "cpu" else dtype


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros, since a masked NaN would still spread. On a CPU they take no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)


class Pool:
    """The memory of the cache. It is kept between batches, which avoids new page faults."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, number: int, key_THD: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [pages, H, PAGE, D].

        A shard allocates only the layers that it uses.
        """
        if number not in self._layers:
            (_, heads, size), device, dtype = key_THD.shape, key_THD.device, key_THD.dtype
            values = _zeros((self.capacity, heads, PAGE, size), dtype, device)
            # On a CPU each page of keys is stored transposed, so that its scores are a weighted sum of its rows.
            turned = _zeros((self.capacity, heads, size, PAGE), cache_dtype(device, dtype), device)
            self._layers[number] = turned.mT if key_THD.is_cpu else turned.view(values.shape), values
        return self._layers[number]

    def move(self, sources: Indices, targets: Indices) -> None:
        indices = None
        for cached in chain.from_iterable(self._layers.values()):
            if indices is None:
                indices = torch.as_tensor(np.stack([sources, targets]), device=cached.device)
            cached[indices[1]] = cached[indices[0]]

    def clean(self) -> None:
        """Remove NaNs that a broken sequence left behind, before its pages are reused."""
        for cached in chain.from_iterable(self._layers.values()):
            cached.nan_to_num_(0, 0, 0)


class PageTable:
    """Maps each slot to its pages. The `shared` tokens that begin every sequence are stored once, after page 0.

    The pages in use are always the first `used`, so a step reads one unbroken run of memory and little else.
    """

    def __init__(self, pool: Pool, slots: int, shared: int, longest: int) -> None:
        self.pool, self.shared = pool, shared
        self.used = SPARE_PAGES + pages_for(shared)
        self.pages = np.zeros((slots, pages_for(longest - shared)), dtype=np.int64)
        self.lengths = np.zeros(slots, dtype=np.int64)  # These include the shared tokens. An empty slot has 0.

    def _own_pages(self, lengths: Indices) -> Indices:
        return -(-np.maximum(0, lengths - self.shared) // PAGE)

    def can_grow(self, slots: Indices, lengths: Indices) -> bool:
        added = self._own_pages(lengths) - self._own_pages(self.lengths[slots])
        return self.used + int(added.sum()) <= self.pool.capacity

    def grow(self, slots: Indices, lengths: Indices) -> None:
        columns = np.arange(self.pages.shape[1])
        before, after = self._own_pages(self.lengths[slots]), self._own_pages(lengths)
        rows, added = np.nonzero((before[:, None] <= columns) & (columns < after[:, None]))
        self.pages[slots[rows], added] = self.used + np.arange(len(rows))
        self.used += len(rows)
        self.lengths[slots] = lengths

    def release(self, slots: Indices) -> None:
        """Free these slots, and move the highest pages down into the gaps."""
        freed = self.pages[slots][self.pages[slots] > 0]
        self.pages[slots], self.lengths[slots] = 0, 0
        self.used -= len(freed)
        if (strays := self.pages >= self.used).any():
            gaps = freed[freed < self.used]
            self.pool.move(self.pages[strays], gaps)
            self.pages[strays] = gaps

    def places(self, slots: Indices, positions: Indices) -> Indices:
        """Return the page and the offset of each position in each slot, stacked. The arguments broadcast together."""
        own = positions - self.shared
        pages = self.pages[slots, np.clip(own // PAGE, 0, self.pages.shape[1] - 1)]
        pages = np.where(own < 0, SPARE_PAGES + positions // PAGE, pages)
        return np.stack(np.broadcast_arrays(pages, np.where(own < 0, positions, own) % PAGE))

    @property
    def num_tokens(self) -> int:
        return self.shared + int(np.maximum(0, self.lengths - self.shared).sum())
