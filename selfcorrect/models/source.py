"""The contract that every engine meets: what it can do with a model, what it needs, and what identifies it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from selfcorrect.requests import Backend

if TYPE_CHECKING:
    from selfcorrect.engine.shards import Shard
    from selfcorrect.models.checkpoint import Checkpoint
    from selfcorrect.models.hub import HubFiles

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
EngineName = Literal["builtin", "vllm", "server", "scripted"]
ENGINE_LABELS = {"builtin": "the built-in engine", "vllm": "vLLM", "server": "a server", "scripted": "a script"}


@dataclass(frozen=True)
class Patience:
    """For how long a hub or a server may stay silent while models are looked up, and who is told of a wait."""

    seconds: float = 600
    notify: Callable[[str], None] = lambda text: print(text, file=sys.stderr)


PATIENT = Patience()


@dataclass(frozen=True)
class Footprint:
    """Parameter counts. A shard holds some layers, and at most the embeddings or the head beside them."""

    parameters: int
    outside_layers: int
    max_shards: int  # The number of layers, or 1 for a model that cannot be split.
    cache_values_per_token: int = 0  # Keys and values, summed over all layers.
    quantised_bytes: int | None = None  # What the weights take in any dtype, if they are quantised.
    # Given where each shard holds a part of every layer: the numbers of parts that can be made. One worker then drives
    # all of the shards, on one node.
    tensor_splits: tuple[int, ...] = ()

    def weight_bytes(self, value_bytes: int, shards: int = 1) -> float:
        """Of the largest shard."""
        each = self.quantised_bytes / self.parameters if self.quantised_bytes else value_bytes
        return self.largest_shard(shards) * each

    def largest_shard(self, shards: int) -> float:
        if shards == 1 or self.tensor_splits:
            return self.parameters / shards
        per_layer = (self.parameters - self.outside_layers) / self.max_shards
        return per_layer * -(-self.max_shards // shards) + self.outside_layers


@dataclass(frozen=True)
class Device:
    """What one worker has been given. `shard` is None unless the model is split."""

    threads: int
    memory_bytes: int
    compiles: bool = False
    shard: "Shard | None" = None
    # The weights last read, which the next adapter may share.
    kept: dict[object, list[object]] = field(default_factory=dict)
    cuda: bool = False  # It was given a GPU, and must not run without one.
    count: int = 1  # How many such devices it drives.


class Source(Protocol):
    """A model on the engine that runs it. It is sent to workers, so it is small and can be pickled."""

    @property
    def engine(self) -> EngineName: ...

    @property
    def scores(self) -> bool:
        """Whether it gives the probabilities of options. Every engine reasons and writes."""

    @property
    def rechecks(self) -> bool:
        """Whether it can score an answer again in float32."""

    def why_no_thinking(self) -> str | None: ...

    @property
    def checkpoint(self) -> "Checkpoint | None":
        """Its files, if we render its tokens. They are checked against every request before any is run."""

    @property
    def server(self) -> str | None:
        """Its address, if it runs elsewhere, in a dtype of its own."""

    @property
    def footprint(self) -> Footprint: ...

    @property
    def downloads(self) -> tuple["HubFiles", ...]: ...

    @property
    def identity(self) -> object:
        """All that determines its answers, beside the dtype and the `corrections`."""

    @property
    def corrections(self) -> Sequence[str]:
        """Names for what an earlier release got wrong of it. They are in its fingerprint, so they stay as they are."""

    @property
    def notes(self) -> Sequence[str]:
        """Sentences, which do not name it, that a reader of its results must see."""

    @property
    def flags(self) -> Sequence[str]:
        """For each row of its metrics."""

    def load(self, dtype: str, device: Device) -> Backend: ...
