"""Attention that writes and reads the paged cache.

Axis suffixes, beside those of `attention`: M a sequence's pages, G query heads that share a key head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfcorrect.engine.builtin.attention import Layer, Reach, TreeAttention, additive, attend
from selfcorrect.engine.builtin.cpu import weighted_rows
from selfcorrect.engine.builtin.pages import PAGE, SPARE_PAGES, PageTable, pages_for
from selfcorrect.engine.builtin.tree import Indices, TokenTree


class PrefillAttention(TreeAttention):
    """Tree attention that also copies each sequence's keys and values into the pages of its slot."""

    def __init__(self, tree: TokenTree, device: torch.device, table: PageTable, slots: Indices) -> None:
        super().__init__(tree, device)
        parts = [tree.paths[0], *(path[table.shared :] for path in tree.paths[1:])]
        nodes = np.concatenate(parts)
        places = table.places(np.repeat(slots, list(map(len, parts))), tree.depths[nodes])
        self._pool = table.pool
        self._nodes, self._pages, self._offsets = torch.as_tensor(np.vstack([nodes, places]), device=device)

    def _keys_and_values(self, layer: Layer, key_THD: Tensor, value_THD: Tensor) -> list[Tensor]:
        for half, states in zip(self._pool.of_layer(layer.number, key_THD), (key_THD, value_THD), strict=True):
            half[self._pages, :, self._offsets] = states[self._nodes].to(half.dtype)
        return super()._keys_and_values(layer, key_THD, value_THD)


class ExtensionAttention(TreeAttention):
    """Attention over joined trees that begin at `starts`. Each tree continues the tokens cached in its slot."""

    def __init__(
        self, tree: TokenTree, device: torch.device, starts: Sequence[int], table: PageTable, slots: Indices
    ) -> None:
        super().__init__(tree, device, starts)
        roots = tree.depths[list(starts)]
        positions = np.arange(roots.max())
        # Positions past a tree's root are padded with the slot's first token, which is masked.
        places = table.places(slots[:, None], np.where(positions < roots[:, None], positions, 0))
        self._pool, (self._pages_BK, self._offsets_BK) = table.pool, torch.as_tensor(places, device=device)
        cached_BK = torch.as_tensor(positions, device=device).expand(len(starts), -1)
        matches = (cached_BK < self._query_depths_BQ[:, :1])[:, None].expand(-1, self._queries_BQ.shape[1], -1)
        self._visible_BQK = torch.cat([matches, self._visible_BQK], dim=2)
        self._key_depths_BK = torch.cat([cached_BK, self._key_depths_BK], dim=1)

    def _keys_and_values(self, layer: Layer, key_THD: Tensor, value_THD: Tensor) -> list[Tensor]:
        cached = (
            half[self._pages_BK, :, self._offsets_BK].transpose(1, 2).to(key_THD.dtype)
            for half in self._pool.of_layer(layer.number, key_THD)
        )
        new = super()._keys_and_values(layer, key_THD, value_THD)
        return [torch.cat(halves, dim=2) for halves in zip(cached, new, strict=True)]


class StepAttention:
    """Attention for one decoding step, in which each sequence adds one token at the end of its slot.

    Each sequence has a row of pages: its own, padded with the spare page, and then those of the shared prefix.
    """

    def __init__(self, table: PageTable, slots: Indices, device: torch.device) -> None:
        positions, shared = table.lengths[slots] - 1, table.shared
        own_pages = table.pages[slots, : pages_for(int(positions.max()) + 1 - shared)]
        shared_pages = np.tile(SPARE_PAGES + np.arange(pages_for(shared)), (len(slots), 1))
        in_shared = np.arange(shared_pages.shape[1] * PAGE)
        # The rest of the last shared page is empty, so it gets a position that no query sees.
        in_shared[shared:] = positions.max() + 1
        key_positions = np.concatenate([shared + np.arange(own_pages.shape[1] * PAGE), in_shared])
        arrays = positions, np.hstack([own_pages, shared_pages]), key_positions, *table.places(slots, positions)
        self.positions_T, self._pages_BM, self._key_positions_K, self._write_pages_B, self._write_offsets_B = (
            torch.as_tensor(array, device=device) for array in arrays
        )
        self._pool = table.pool
        # Most layers of a step can share these.
        self._masks: dict[Reach, Tensor] = {}
        self._rows: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}

    def _mask(self, reach: Reach, dtype: torch.dtype) -> Tensor:
        if reach not in self._masks:
            queries, keys = self.positions_T[:, None], self._key_positions_K
            self._masks[reach] = additive(reach.limit(keys <= queries, queries, keys), dtype)[:, None, None]
        return self._masks[reach]

    def _gathering(self, layer: Layer, query_BHGD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend by copying each sequence's pages together, which is fast on a GPU."""
        key, value = (each[self._pages_BM].transpose(1, 2).flatten(2, 3).to(query_BHGD) for each in (keys, values))
        return attend(layer, query_BHGD, key, value, self._mask(layer.reach, query_BHGD.dtype))

    def _row_numbers(self, heads: int, group: int, size: int) -> tuple[Tensor, Tensor]:
        """Return the cache rows to read.

        A row of keys is one of D values for a whole page. A row of values is a token.
        """
        if (heads, group, size) not in self._rows:
            parts_BHGM = self._pages_BM[:, None, None].int() * heads + torch.arange(heads).int()[:, None, None]
            parts = parts_BHGM.expand(-1, -1, group, -1)[..., None]
            of_keys, of_values = (parts * count + torch.arange(count).int() for count in (size, PAGE))
            self._rows[heads, group, size] = of_keys, of_values.flatten(-2)
        return self._rows[heads, group, size]

    def _in_place(self, layer: Layer, query_BHGD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend without copying the cache, by computing both products as weighted sums of its rows."""
        of_keys, of_values = self._row_numbers(*query_BHGD.shape[1:])
        queries = (query_BHGD.float() * layer.scale)[..., None, :].expand(of_keys.shape)
        scores_BHGK = weighted_rows(keys.mT, of_keys, queries).flatten(-2)
        weights = layer.weights(scores_BHGK, self._mask(layer.reach, torch.float32))
        return weighted_rows(values, of_values, weights.to(values.dtype))

    def __call__(self, layer: Layer, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor) -> Tensor:
        keys, values = self._pool.of_layer(layer.number, key_THD)
        keys[self._write_pages_B, :, self._write_offsets_B] = key_THD.to(keys.dtype)
        values[self._write_pages_B, :, self._write_offsets_B] = value_THD.to(values.dtype)
        way = self._in_place if keys.is_cpu else self._gathering
        return way(layer, query_THD.unflatten(1, (key_THD.shape[1], -1)), keys, values).flatten(1, 2).to(query_THD)
