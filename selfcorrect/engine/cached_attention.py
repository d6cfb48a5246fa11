"""Attention that writes and reads the paged cache.

Axis suffixes, beside those of `attention`: P pages, M a sequence's own pages, G query heads that share a key head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfcorrect.engine.attention import Layer, Reach, TreeAttention, exact_product
from selfcorrect.engine.cpu import small_products
from selfcorrect.engine.pages import PAGE, SPARE_PAGES, PageTable, pages_for
from selfcorrect.engine.tree import Indices, TokenTree


class PrefillAttention(TreeAttention):
    """Also copies each of the tree's sequences into the pages of its slot."""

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
    """Joined trees that begin at `starts`, each continuing what its own slot holds up to its root."""

    def __init__(
        self, tree: TokenTree, device: torch.device, starts: Sequence[int], table: PageTable, slots: Indices
    ) -> None:
        super().__init__(tree, device, starts)
        roots = tree.depths[list(starts)]
        positions = np.arange(roots.max())
        # Past its root, a slot gives its first token again, which no query sees.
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
    """One new token for each sequence, which takes the last place of its slot.

    Each query goes to its pages, and not the pages to the query, so the cache is read once and never copied.
    The shared prefix meets all queries in one product.
    """

    def __init__(self, table: PageTable, slots: Indices, device: torch.device) -> None:
        lengths, shared, shared_pages, used = table.lengths[slots], table.shared, pages_for(table.shared), table.used
        positions_B = torch.as_tensor(lengths - 1, device=device)
        pages_BM = torch.as_tensor(table.pages[slots, : pages_for(int(lengths.max()) - shared)], device=device)
        self.positions_T, self._pool, self._pages_BM, self._used = positions_B, table.pool, pages_BM, used
        self._shared_pages = slice(SPARE_PAGES, SPARE_PAGES + shared_pages)
        rows, width = pages_BM.shape
        own_B = positions_B - shared
        self._write_pages_B, self._write_offsets_B = pages_BM.gather(1, own_B[:, None] // PAGE)[:, 0], own_B % PAGE
        # Where each page stands in `pages_BM`. What the others give goes to an extra row, and is dropped.
        places_P = torch.zeros(used, dtype=torch.int64, device=device)
        places_P.scatter_(0, pages_BM.flatten(), torch.arange(1, rows * width + 1, device=device))
        places_P[:SPARE_PAGES] = 0
        is_owned_P, places_P = places_P > 0, (places_P - 1).clamp(min=0)
        self._owners_P, self._columns_P = places_P // width, places_P % width
        self._targets_P = torch.where(is_owned_P, self._owners_P, rows)
        in_shared = torch.arange(shared_pages * PAGE, device=device)
        self._key_positions_K = torch.cat([shared + torch.arange(width * PAGE, device=device), in_shared])
        exists_K = torch.cat([torch.ones(width * PAGE, dtype=torch.bool, device=device), in_shared < shared])
        self._visible_BK = exists_K & (self._key_positions_K <= positions_B[:, None])
        self._hidden: dict[Reach, Tensor] = {}
        self._routes: dict[int, tuple[Tensor, Tensor]] = {}

    def _hidden_by(self, reach: Reach) -> Tensor:
        if reach not in self._hidden:
            visible = reach.limit(self._visible_BK, self.positions_T[:, None], self._key_positions_K)
            self._hidden[reach] = ~visible[:, None, None]
        return self._hidden[reach]

    def _route(self, heads: int) -> tuple[Tensor, Tensor]:
        """For a page's worth of scores: from the order of the pool to that of the sequences, and back."""
        if heads not in self._routes:
            heads_H, width = torch.arange(heads, device=self._pages_BM.device), len(self._key_positions_K) // PAGE
            there = self._pages_BM[:, None] * heads + heads_H[:, None]
            back = (self._owners_P[:, None] * heads + heads_H) * width + self._columns_P[:, None]
            self._routes[heads] = there.flatten(), back.flatten()
        return self._routes[heads]

    def __call__(self, layer: Layer, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor) -> Tensor:
        (rows, heads, size), key_heads = query_THD.shape, key_THD.shape[1]
        cached = self._pool.of_layer(layer.number, key_THD)
        keys, values = (half[: self._used] for half in cached)
        keys[self._write_pages_B, :, self._write_offsets_B] = key_THD.to(keys.dtype)
        values[self._write_pages_B, :, self._write_offsets_B] = value_THD.to(keys.dtype)
        shared_keys_HKD, shared_values_HKD = (half[self._shared_pages].transpose(0, 1).flatten(1, 2) for half in cached)
        there, back = self._route(heads)
        page_product = small_products if keys.device.type == "cpu" else exact_product

        query_BHGD = query_THD.to(keys.dtype).reshape(rows, key_heads, -1, size)
        group = query_BHGD.shape[2]
        own = page_product(query_BHGD.index_select(0, self._owners_P), keys.mT)
        own = own.view(-1, PAGE).index_select(0, there).view(rows, key_heads, group, -1)
        shared = exact_product(query_BHGD.transpose(0, 1).flatten(1, 2), shared_keys_HKD.mT)
        scores = torch.cat([own, shared.unflatten(1, (rows, group)).transpose(0, 1)], dim=-1).mul_(layer.scale)
        weights = layer.weights(scores, self._hidden_by(layer.reach)).to(values.dtype)

        by_page = weights.reshape(-1, PAGE).index_select(0, back).view(self._used, key_heads, group, PAGE)
        output = torch.zeros(rows + 1, key_heads, group, size, device=keys.device)
        output.index_add_(0, self._targets_P, page_product(by_page, values))
        shared = exact_product(weights[..., own.shape[-1] :].transpose(0, 1).flatten(1, 2), shared_values_HKD)
        output = output[:rows].add_(shared.unflatten(1, (rows, group)).transpose(0, 1))
        return output.reshape(rows, heads, size).to(query_THD.dtype)
