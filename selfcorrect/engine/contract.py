"""The contract that every engine meets.

An engine has a `Source`, which describes a model before it is loaded. `Source.load` returns a `Backend`, which answers
requests and is defined in `common/requests.py`.
"""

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
    """The hardware that one worker has been given. `shard` is None unless the model is split."""

    threads: int
    memory_bytes: int
    compiles: bool = False
    shard: "Shard | None" = None
    # The weights that were loaded last, which the next adapter on the same base model can reuse.
    kept: dict[object, list[object]] = field(default_factory=dict)
    cuda: bool = False  # Whether the worker was given a GPU, and so must not run without one.
    count: int = 1  # The number of such devices that the worker drives.


class Source(Protocol):
    """A model together with the engine that runs it. It is sent to workers, so it is small and can be pickled."""

    @property
    def engine(self) -> str:
        """The engine's name, as the results record it."""

    @property
    def scores(self) -> bool:
        """Whether the engine gives the probabilities of options. Every engine can write text."""

    @property
    def rechecks(self) -> bool:
        """Whether the engine can score an answer again in float32."""

    def why_no_thinking(self) -> str | None:
        """Return why the model's thinking mode cannot be used, or None if it can."""

    @property
    def checkpoint(self) -> "Checkpoint | None":
        """The model's files, if we tokenise its prompts. Every request is checked against them before any runs."""

    @property
    def server(self) -> str | None:
        """The server's address, if the model runs on one. The sweep's dtype then does not apply."""

    @property
    def footprint(self) -> Footprint:
        """The model's size, from which the runtime decides how many devices it needs."""

    @property
    def downloads(self) -> tuple["HubFiles", ...]:
        """The hub files that a node must have before it loads the model."""

    @property
    def identity(self) -> tuple[object, ...]:
        """One or more JSON values that determine the model's answers. With the dtype, they form its fingerprint."""

    @property
    def notes(self) -> Sequence[str]:
        """Sentences to show beside the model's results. They call the model "it"."""

    @property
    def flags(self) -> Sequence[str]:
        """The flags to put on every row of the model's metrics."""

    def load(self, dtype: str, device: Device) -> Backend:
        """Load the model on a worker, and return the object that answers requests."""
