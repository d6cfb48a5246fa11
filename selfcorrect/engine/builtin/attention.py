"""Attention over token trees.

The model sees one flat row of tokens. The object passed to it as `attention=` decides who attends to
whom, and owns the cache, so transformers' masks and caches play no part.

Axis suffixes: T tokens in the row, B blocks or sequences, H heads, Q queries, K keys, D head size.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from selfcorrect.engine.builtin.cpu import bfloat16_factors, is_fast_bfloat16
from selfcorrect.engine.builtin.tree import Indices, TokenTree

IMPLEMENTATION = "selfcorrect"
_BLOCK_QUERIES_ON_CPU, _BLOCK_QUERIES_ON_GPU = 32, 64
# A CPU's fused kernel for bfloat16 is slower than three plain steps, over as many blocks as stay in its cache.
_CACHED_VALUES = 2**21


class Reach(NamedTuple):
    """How far back a layer attends: `window` tokens, or to the start of its `chunk`."""

    window: int | None
    chunk: int | None

    def limit(self, visible: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        if self.window is not None:
            visible = visible & (query_positions - key_positions < self.window)
        if self.chunk is not None:
            visible = visible & (query_positions // self.chunk == key_positions // self.chunk)
        return visible


class Layer(NamedTuple):
    """One layer's attention settings."""

    number: int
    scale: float
    reach: Reach
    softcap: float | None
    sinks_H: Tensor | None  # Attention sinks: scores that take a share of each head's attention, and have no value.

    def weights(self, scores_BHQK: Tensor, mask: Tensor) -> Tensor:
        """Turn scaled scores into attention weights. Query heads that share a key head vary fastest within Q."""
        if self.softcap is not None:
            scores_BHQK = torch.tanh(scores_BHQK / self.softcap) * self.softcap
        scores_BHQK = scores_BHQK.add_(mask)
        if self.sinks_H is None:
            return scores_BHQK.softmax(-1)
        blocks, heads, queries, _ = scores_BHQK.shape
        sinks = self.sinks_H.float().view(heads, -1)
        sinks = sinks.repeat(blocks, 1, queries // sinks.shape[1])
        return torch.cat([scores_BHQK, sinks[..., None]], dim=-1).softmax(-1)[..., :-1]


class Attention(Protocol):
    positions_T: Tensor

    def __call__(self, layer: Layer, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor) -> Tensor: ...


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    attention: Attention,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    own = vars(module)
    if own.get("heats_by_position"):
        heat = torch.log1p(((attention.positions_T + 1) // module.floor_scale).float()) * module.attn_scale + 1
        query = (query * heat[:, None, None]).to(query.dtype)
    reach = Reach(kwargs.get("sliding_window"), own.get("attention_chunk"))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module.layer_idx, scale, reach, kwargs.get("softcap"), kwargs.get("s_aux"))
    with bfloat16_factors() if is_fast_bfloat16(query) else nullcontext():
        return attention(layer, query, key, value)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)


def take_over_attention(model: Any) -> None:
    """Make a model call the `attention=` object of each forward pass."""
    model.set_attn_implementation(IMPLEMENTATION)
    # Llama 4 applies its chunks through the mask, and scales queries by their index in the row instead of their
    # position.
    for module in model.modules():
        if hasattr(module, "attn_temperature_tuning"):
            module.heats_by_position = module.attn_temperature_tuning and not module.use_rope
            module.attn_temperature_tuning = False
            if model.config.layer_types[module.layer_idx] == "chunked_attention":
                module.attention_chunk = model.config.attention_chunk_size


def exact_product(first: Tensor, second: Tensor) -> Tensor:
    """Multiply two stacks of matrices in float32. Scores overflow float16, and bfloat16 rounds large ones badly."""
    if first.is_cuda and first.element_size() < 4:
        product = torch.bmm(first.flatten(0, -3), second.flatten(0, -3), out_dtype=torch.float32)
        return product.view(*first.shape[:-1], -1)
    # Convert it in its own memory order. Transposing during the conversion would be many times slower.
    return first.float() @ second.mT.to(torch.float32, memory_format=torch.contiguous_format).mT


def _in_three_steps(scale: float, query_BHQD: Tensor, key_BHKD: Tensor, value_BHKD: Tensor, mask: Tensor) -> Tensor:
    scores = exact_product(query_BHQD, key_BHKD.mT)
    return torch.add(mask, scores, alpha=scale, out=scores).softmax(-1).to(value_BHKD.dtype) @ value_BHKD


def attend(layer: Layer, query_BHQD: Tensor, key_BHKD: Tensor, value_BHKD: Tensor, mask: Tensor) -> Tensor:
    """Compute attention. Query heads that share a key head arrive folded into Q, so keys are never repeated."""
    if layer.softcap is None and layer.sinks_H is None:
        if is_fast_bfloat16(query_BHQD):
            block_values = key_BHKD[0].numel() + query_BHQD.shape[1] * query_BHQD.shape[2] * key_BHKD.shape[2]
            parts = (
                each.split(max(1, _CACHED_VALUES // block_values)) for each in (query_BHQD, key_BHKD, value_BHKD, mask)
            )
            return torch.cat([_in_three_steps(layer.scale, *part) for part in zip(*parts, strict=True)])
        return torch.nn.functional.scaled_dot_product_attention(
            query_BHQD, key_BHKD, value_BHKD, attn_mask=mask, scale=layer.scale
        )
    scores = exact_product(query_BHQD, key_BHKD.mT).mul_(layer.scale)
    return layer.weights(scores, mask.float()).to(value_BHKD.dtype) @ value_BHKD


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _padded(rows: Sequence[Indices]) -> tuple[Indices, NDArray[np.bool_]]:
    """Return the rows as one array, padded with each row's first entry, and a mask of the real entries."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.repeat([[row[0]] for row in rows], real.shape[1], axis=1)
    padded[real] = np.concatenate(rows)
    return padded, real


class TreeAttention:
    """Attention in which each node of a token tree sees its ancestors.

    Nodes are cut into blocks. In depth-first order, all that a block can see outside itself is the path to its first
    node, so the cost grows with the tree's depth and not with its size.
    """

    def __init__(self, tree: TokenTree, device: torch.device, starts: Sequence[int] | None = None) -> None:
        size = _BLOCK_QUERIES_ON_CPU if device.type == "cpu" else _BLOCK_QUERIES_ON_GPU
        starts = range(0, len(tree), size) if starts is None else starts
        blocks = [np.arange(*bounds) for bounds in zip(starts, [*starts[1:], len(tree)], strict=True)]
        queries_BQ, is_query = _padded(blocks)
        keys_BK, is_key = _padded([np.flatnonzero(tree.ends[: block[-1] + 1] > block[0]) for block in blocks])
        self._queries_BQ, self._keys_BK, self._outputs_T, is_key_BK, ends, depths = (
            torch.as_tensor(array, device=device)
            for array in (queries_BQ, keys_BK, np.flatnonzero(is_query), is_key, tree.ends, tree.depths)
        )
        queries, keys = self._queries_BQ[:, :, None], self._keys_BK[:, None, :]
        self._visible_BQK = is_key_BK[:, None] & (keys <= queries) & (queries < ends[keys])
        self._query_depths_BQ, self._key_depths_BK = depths[self._queries_BQ], depths[self._keys_BK]
        self.positions_T = depths
        self._masks: dict[tuple[Reach, int], Tensor] = {}
        self._rows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def _mask(self, reach: Reach, group: int, dtype: torch.dtype) -> Tensor:
        if (reach, group) not in self._masks:
            visible = reach.limit(self._visible_BQK, self._query_depths_BQ[:, :, None], self._key_depths_BK[:, None])
            self._masks[reach, group] = additive(visible, dtype).repeat_interleave(group, dim=1)[:, None]
        return self._masks[reach, group]

    def _row_numbers(self, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices that gather queries and keys into blocks, and outputs back.

        A row is a token and key head.
        """
        if heads not in self._rows:
            heads_H, width = torch.arange(heads, device=self._keys_BK.device), self._queries_BQ.shape[1]
            queries, keys = (each[:, None] * heads + heads_H[:, None] for each in (self._queries_BQ, self._keys_BK))
            blocks_T, places_T = self._outputs_T[:, None] // width, self._outputs_T[:, None] % width
            outputs = (blocks_T * heads + heads_H) * width + places_T
            self._rows[heads] = queries.flatten(), keys.flatten(), outputs.flatten()
        return self._rows[heads]

    def _keys_and_values(self, layer: Layer, key_THD: Tensor, value_THD: Tensor) -> list[Tensor]:
        (blocks, keys), heads = self._keys_BK.shape, key_THD.shape[1]
        rows = self._row_numbers(heads)[1]
        return [each.flatten(0, 1).index_select(0, rows).view(blocks, heads, keys, -1) for each in (key_THD, value_THD)]

    def __call__(self, layer: Layer, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor) -> Tensor:
        (tokens, heads, size), key_heads = query_THD.shape, key_THD.shape[1]
        query_rows, _, output_rows = self._row_numbers(key_heads)
        query = query_THD.reshape(tokens * key_heads, -1).index_select(0, query_rows)
        query = query.view(len(self._queries_BQ), key_heads, -1, size)
        key, value = self._keys_and_values(layer, key_THD, value_THD)
        output = attend(layer, query, key, value, self._mask(layer.reach, heads // key_heads, query.dtype))
        return output.reshape(len(query_rows), -1).index_select(0, output_rows).view(tokens, heads, -1)
