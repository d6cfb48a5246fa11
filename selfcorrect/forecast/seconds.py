"""How long one GPU, or one core, takes over a model's workload."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.forecast.workload import Workload
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint


class _Engine(NamedTuple):
    """What the engine spends beside its products with the weights."""

    value_bytes: float  # Memory traffic for each value of a token in a layer: attention, norms and copies.
    sequences: int  # The most that are decoded at once.
    cache_share: float  # Of the memory that the weights leave.
    layer_step_seconds: float  # Python's part in taking one layer through one decoding step.
    decoding_slowdown: float
    repeated_tokens: int = 0  # Of each prompt's shared prefix, since only whole blocks of the cache are shared.
    start_seconds: float = 0  # For each model.


# The built-in engine's on a CPU are fitted to the runs in docs/planning.md, and vLLM's are assumed. A GPU's make an 8B
# model on an H200 score at 63% of a large product's rate, as a prototype did. There the built-in engine is assumed to
# write 2.3 times as fast as transformers' `generate` did, and vLLM twice as fast again. The second key is: on a GPU.
_ENGINES = {
    ("builtin", False): _Engine(700, 128, 0.25, 0.0006, 2.0),
    ("builtin", True): _Engine(270, 1024, 0.7, 0.0006, 2.8),
    ("vllm", False): _Engine(700, 256, 0.25, 0.0004, 1.4, repeated_tokens=16, start_seconds=25),
    ("vllm", True): _Engine(270, 1024, 0.55, 0, 1.4, repeated_tokens=8, start_seconds=90),
}
# Sequences end at different times, so a step has fewer than it could.
_BATCH_FILL = 0.7
# Seconds of Python: Ray, imports and the report; a model's guard and metrics; a request's tokenising and storing.
_START_SECONDS, _MODEL_SECONDS, _REQUEST_SECONDS = 32, 5, 0.0004
_LOADED_BYTES_PER_SECOND = 1e9
_PLAIN_SEQUENCES = 8


def typical_footprint(parameters: int) -> Footprint:
    """For a model of which only the size is known: a recent dense one, with eight heads of keys."""
    layers = max(16, round(36 * (parameters / 8e9) ** 0.33))
    embeddings = min(parameters // 4, round(2.5e5 * math.sqrt(parameters / (12 * layers))))
    return Footprint(parameters, embeddings, layers, 2 * 8 * 128 * layers)


class Seconds(NamedTuple):
    """`computing` is shared out among devices, and the others are not."""

    computing: float
    loading: float  # Which every replica does.
    host: float


@dataclass(frozen=True)
class Clock:
    rates: DeviceRates
    dtype: str
    is_gpu: bool
    engine: str

    @property
    def start(self) -> float:
        return _START_SECONDS * self.rates.host_slowness

    def driving(self, work: Workload) -> float:
        return work.requests * _REQUEST_SECONDS * self.rates.host_slowness

    def of(self, work: Workload, model: Footprint, memory_bytes: float, *, takes_tree: bool) -> Seconds:
        """`memory_bytes` is that of all the devices that hold one copy of the model."""
        rates, engine = self.rates, _ENGINES[self.engine, self.is_gpu]
        if not model.cache_values_per_token:
            model = replace(typical_footprint(model.parameters), quantised_bytes=model.quantised_bytes)
        layers, inside = model.max_shards, model.parameters - model.outside_layers
        weight_bytes = model.weight_bytes(DTYPE_BYTES[self.dtype])
        # A layer has about 12 × width² parameters.
        beside_products = math.sqrt(inside * layers / 12) * engine.value_bytes / rates.bandwidth
        token, head = 2 * inside / rates.flops + beside_products, 2 * model.outside_layers / rates.flops
        merged = min(work.separate_tokens, work.merged_tokens + work.requests * engine.repeated_tokens)
        computing = (merged if takes_tree else work.separate_tokens) * token + work.requests * head
        reading_weights = weight_bytes / _LOADED_BYTES_PER_SECOND
        loading = reading_weights + (_MODEL_SECONDS + engine.start_seconds) * rates.host_slowness
        if self.engine == "vllm" and not model.quantised_bytes:  # Its guard reads the weights too.
            loading += reading_weights
        host = self.driving(work)
        if work.written_tokens:
            cached_bytes = model.cache_values_per_token * (DTYPE_BYTES[self.dtype] if self.is_gpu else 4)
            sequence_bytes = cached_bytes * work.context_tokens / work.written_tokens
            room = engine.cache_share * (memory_bytes - weight_bytes) / sequence_bytes
            most = engine.sequences if takes_tree else engine.sequences / _PLAIN_SEQUENCES
            steps = work.written_tokens / max(1, _BATCH_FILL * min(most, room, work.writers))
            reading = (steps * weight_bytes + work.context_tokens * cached_bytes) / rates.bandwidth
            computing += engine.decoding_slowdown * (work.written_tokens * (token + head) + reading)
            host += steps * layers * engine.layer_step_seconds * rates.host_slowness
        if work.rechecked_tokens and self.dtype != "float32" and not model.quantised_bytes:
            computing += work.rechecked_tokens * (2 * inside / rates.float32_flops + beside_products)
            host += reading_weights  # They are streamed through the device once more.
        return Seconds(computing, loading, host)
