"""Decides how many tokens, sequences and cache pages fit in memory at once."""

import gc
import os
from dataclasses import dataclass
from functools import cached_property

import torch

from selfcorrect.engine.builtin.pages import PAGE, cache_dtype
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.models.weights.architectures import cache_values_per_token
from selfcorrect.models.weights.shards import Shard


@dataclass(frozen=True)
class _Limits:
    """The sizes past which a pass gets no more efficient. A lack of free memory lowers them."""

    tokens: int
    sequences: int
    plain_rows: int
    cache_share: float


_CPU, _GPU = _Limits(4096, 128, 8, 0.25), _Limits(8192, 1024, 128, 0.7)
_ACTIVATION_SHARE = 0.2
# Upper estimates of the float32 vectors in use: hidden states for each token, and logits for each sequence.
_VECTORS_PER_TOKEN, _LOGITS_PER_SEQUENCE = 32, 4
# A streamed model takes its feed-forward parts, which are the widest, a few tokens at a time.
_STREAMED_VECTORS_PER_TOKEN = 16


def free_bytes(held_bytes: int, shard: Shard, device: torch.device, memory_bytes: int | None) -> int:
    """Return the free memory of the shard with the least. Without a GPU, `memory_bytes` is this process's share."""
    if device.type == "cuda":
        # The allocator keeps the last model's blocks, which CUDA does not count as free.
        gc.collect()
        torch.cuda.empty_cache()
        return shard.smallest(int(torch.cuda.mem_get_info()[0]))
    total = memory_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return shard.smallest(max(0, total - held_bytes))


@dataclass(frozen=True)
class Budget:
    """The batch sizes for one model, which are the same on every shard. `halvings` counts out-of-memory failures."""

    stage: Stage
    free_bytes: int
    is_streamed: bool = False

    @property
    def _limits(self) -> _Limits:
        return _CPU if self.stage.device.type == "cpu" else _GPU

    def _fitting(self, most: int, floats: int, halvings: int) -> int:
        return max(1, min(most, int(self.free_bytes * _ACTIVATION_SHARE / (4 * floats))) >> halvings)

    def tokens(self, halvings: int) -> int:
        if self.is_streamed:  # Each pass reads the whole model, so it takes all the memory that a cache would have.
            token_bytes = 4 * _STREAMED_VECTORS_PER_TOKEN * self.stage.config.hidden_size
            return max(1, int(self.free_bytes * self._limits.cache_share / token_bytes) >> halvings)
        return self._fitting(self._limits.tokens, _VECTORS_PER_TOKEN * self.stage.config.hidden_size, halvings)

    def sequences(self, halvings: int) -> int:
        return self._fitting(self._limits.sequences, _LOGITS_PER_SEQUENCE * self.stage.config.vocab_size, halvings)

    def plain_rows(self, halvings: int) -> int:
        return max(1, self._limits.plain_rows >> halvings)

    @cached_property
    def _page_bytes(self) -> int:
        config, count = self.stage.config, self.stage.shard.count
        parts = [Shard(rank, count).layers(config.num_hidden_layers) for rank in range(count)]
        values = max(cache_values_per_token(config, layers) for layers in parts)
        return PAGE * values * cache_dtype(self.stage.device, self.stage.dtype).itemsize

    def pages(self, halvings: int) -> int:
        """Return the number of cache pages for each decoder. Each shard has one decoder, and holds a cache for all."""
        return int(self.free_bytes * self._limits.cache_share / (self._page_bytes * self.stage.shard.count)) >> halvings
