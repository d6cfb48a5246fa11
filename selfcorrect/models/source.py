"""What the runtime needs in order to place and load a model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from selfcorrect.requests import Backend

if TYPE_CHECKING:
    from selfcorrect.engine.shards import Shard
    from selfcorrect.models.hub import HubFiles

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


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

    def largest_shard(self, shards: int) -> float:
        if shards == 1:
            return self.parameters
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


class Source(Protocol):
    """Sent to workers, so it is small and can be pickled."""

    @property
    def footprint(self) -> Footprint: ...

    @property
    def downloads(self) -> tuple["HubFiles", ...]: ...

    @property
    def identity(self) -> object:
        """Hashes of all that determines its answers."""

    def load(self, dtype: str, device: Device) -> Backend: ...
