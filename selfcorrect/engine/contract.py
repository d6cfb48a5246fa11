"""The contract that every engine meets: what it can do with a model, what it needs, and what identifies it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from selfcorrect.common.requests import Backend
from selfcorrect.models.footprint import Footprint

if TYPE_CHECKING:
    from selfcorrect.models.checkpoint import Checkpoint
    from selfcorrect.models.hub import HubFiles
    from selfcorrect.models.weights.shards import Shard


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
    def engine(self) -> str: ...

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
