"""The interface between the scheduler and a cluster. Ray implements it, and so does the tests' simulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from selfcorrect.common.requests import Outcome, Request, Status
from selfcorrect.engine.contract import Source


class Gpu(NamedTuple):
    node_id: str
    address: str
    name: str  # Its name in CUDA_VISIBLE_DEVICES on that node.

    def __str__(self) -> str:
        return f"GPU {self.name} of {self.address}"


class Replica(Protocol):
    """Workers that together hold one model at a time. Calls return at once, and run in order."""

    def load(self, source: Source) -> None: ...

    def submit(self, requests: Sequence[Request], halvings: int) -> None: ...

    def prefetch(self, source: Source) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Progress:
    """The replica's oldest call is still running. If it is a batch, these outcomes are new."""

    replica: Replica
    outcomes: Sequence[Outcome] = ()
    status: Status = Status()  # noqa: RUF009


@dataclass(frozen=True)
class Done:
    """The replica's oldest call has ended: its reservation, a load or a batch."""

    replica: Replica
    gpus: tuple[Gpu, ...] = ()  # The GPUs that a reservation got, by rank.


@dataclass(frozen=True)
class Fault:
    """The replica's oldest call has failed. Unless it `survived`, its later calls are lost too."""

    replica: Replica
    reason: str
    survived: bool = False
    out_of_memory: bool = False
    permanent: bool = False
    exchange: bool = False  # Whether the shards could not reach one another, with no other failure.
    outside_device: bool = False  # Whether a download failed, or the node's main memory ran out.
    rank: int | None = None  # The shard that caused it, if that is known.


Event = Progress | Done | Fault


class Fleet(Protocol):
    def now(self) -> float: ...

    def num_devices(self) -> int: ...

    def reserve(self, shards: int) -> Replica: ...

    def reserve_on(self, node_id: str) -> Replica:
        """Reserve one GPU of this node. The replica has a fault if the node leaves."""
        ...

    def release_files(self, source: Source) -> None:
        """Allow a model's downloads to be removed, since no worker will load it again."""

    def events(self) -> Sequence[Event]:
        """Wait briefly, and return what has happened."""
        ...
