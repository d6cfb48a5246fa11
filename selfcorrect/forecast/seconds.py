"""Estimates how long one GPU, or one CPU core, takes to compute a model's workload."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.forecast.workload import Workload
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint
from selfcorrect.runtime.placement import CACHE_SHARE, MAX_SEQUENCES, decoding_cost


class _EngineCosts(NamedTuple):
    """What an engine spends besides its matrix products with the weights."""

    value_bytes: float  # Memory traffic for each value of a token in a layer: attention, norms and copies.
    sequences: int  # The most that are decoded at once.
    cache_share: float  # The cache's share of the memory that the weights leave.
    layer_step_seconds: float  # Python's part in taking one layer through one decoding step.
    decoding_slowdown: float
    repeated_tokens: int = 0  # Tokens of a shared prefix that are computed again, since only whole blocks are shared.
    start_seconds: float = 0  # The time that the engine takes to start, once for each model.


# The keys are the engine, and whether it runs on a GPU. On a CPU, the built-in engine's costs are fitted to the runs in
# docs/testing-the-claim.md, and vLLM's are assumed. On a GPU, they make an 8B model on an H200 score at 63% of the
# throughput of a large matrix product, as a prototype did. There the built-in engine is assumed to generate 2.3 times
# as fast as transformers' `generate`, and vLLM twice as fast again.
_ENGINES = {
    ("builtin", False): _EngineCosts(700, 128, 0.25, 0.0006, 2.0),
    ("builtin", True): _EngineCosts(270, MAX_SEQUENCES, CACHE_SHARE, 0.0006, 2.8),
    ("vllm", False): _EngineCosts(700, 256, 0.25, 0.0004, 1.4, repeated_tokens=16, start_seconds=25),
    ("vllm", True): _EngineCosts(270, 1024, 0.55, 0, 1.4, repeated_tokens=8, start_seconds=90),
}
# Sequences end at different times, so a decoding step has fewer than the batch could hold.
_BATCH_FILL = 0.7
_START_SECONDS = 32  # Python's time for Ray, imports and the report.
_MODEL_SECONDS = 5  # Its time for one model's guard and metrics.
_REQUEST_SECONDS = 0.0004  # Its time to tokenise and store one request.
_LOADED_BYTES_PER_SECOND = 1e9
_PLAIN_BATCH_DIVISOR = 8  # A model that cannot share prefixes decodes in batches this many times smaller.


def typical_footprint(parameters: int) -> Footprint:
    """Guess a model's shape from its size alone: that of a recent dense model with eight key-value heads."""
    layers = max(16, round(36 * (parameters / 8e9) ** 0.33))
    embeddings = min(parameters // 4, round(2.5e5 * math.sqrt(parameters / (12 * layers))))
    return Footprint(parameters, embeddings, layers, 2 * 8 * 128 * layers)


class Seconds(NamedTuple):
    """The time that one model takes. Only `computing` is divided among the devices."""

    computing: float
    loading: float  # Every replica loads the model.
    host: float  # Python's work on the CPU.


@dataclass(frozen=True)
class Clock:
    """Turns workloads into seconds, for one kind of device, dtype and engine."""

    rates: DeviceRates
    dtype: str
    is_gpu: bool
    engine: str

    @property
    def start_seconds(self) -> float:
        return _START_SECONDS * self.rates.host_slowness

    def driver_seconds(self, work: Workload) -> float:
        return work.requests * _REQUEST_SECONDS * self.rates.host_slowness

    def model_seconds(self, work: Workload, model: Footprint, memory_bytes: float, *, takes_tree: bool) -> Seconds:
        """Estimate a model's time. `memory_bytes` is that of all the devices that hold one copy of it."""
        rates = self.rates
        engine = _ENGINES[self.engine, self.is_gpu]
        if not model.cache_values_per_token:
            model = replace(typical_footprint(model.parameters), quantised_bytes=model.quantised_bytes)
        layers = model.max_shards
        in_layers = model.parameters - model.outside_layers
        weight_bytes = model.weight_bytes(DTYPE_BYTES[self.dtype])
        # A layer has about 12 × width² parameters.
        beside_products = math.sqrt(in_layers * layers / 12) * engine.value_bytes / rates.bandwidth
        token_seconds = 2 * in_layers / rates.flops + beside_products
        head_seconds = 2 * model.outside_layers / rates.flops
        merged = min(work.separate_tokens, work.merged_tokens + work.requests * engine.repeated_tokens)
        prompt_tokens = merged if takes_tree else work.separate_tokens
        computing = prompt_tokens * token_seconds + work.requests * head_seconds
        reading_weights = weight_bytes / _LOADED_BYTES_PER_SECOND
        loading = reading_weights + (_MODEL_SECONDS + engine.start_seconds) * rates.host_slowness
        if self.engine == "vllm" and not model.quantised_bytes:  # Its guard reads the weights too.
            loading += reading_weights
        host = self.driver_seconds(work)
        if work.written_tokens:
            cached_bytes = model.cache_values_per_token * (DTYPE_BYTES[self.dtype] if self.is_gpu else 4)
            sequence_bytes = cached_bytes * work.context_tokens / work.written_tokens
            room = engine.cache_share * (memory_bytes - weight_bytes) / sequence_bytes
            most = engine.sequences if takes_tree else engine.sequences / _PLAIN_BATCH_DIVISOR
            batch, bytes_read = decoding_cost(weight_bytes, sequence_bytes, room, min(most, work.writers), _BATCH_FILL)
            written_token_seconds = token_seconds + head_seconds + bytes_read / rates.bandwidth
            computing += engine.decoding_slowdown * work.written_tokens * written_token_seconds
            host += work.written_tokens / batch * layers * engine.layer_step_seconds * rates.host_slowness
        if work.rechecked_tokens and self.dtype != "float32" and not model.quantised_bytes:
            computing += work.rechecked_tokens * (2 * in_layers / rates.float32_flops + beside_products)
            host += reading_weights  # They are streamed through the device once more.
        return Seconds(computing, loading, host)
