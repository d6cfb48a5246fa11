"""Runs replicas as Ray actors in placement groups."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from huggingface_hub import get_token
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RaySystemError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from selfcorrect.common.errors import ExchangeError, ModelError, describe
from selfcorrect.common.requests import Request
from selfcorrect.engine.contract import Device, Source
from selfcorrect.runtime.downloader import WeightDownloader
from selfcorrect.runtime.fleet import Done, Event, Fault, Gpu, Progress
from selfcorrect.runtime.placement import Devices
from selfcorrect.runtime.worker import Worker, is_cuda_error

_WAIT_SECONDS = 0.5
_RECOUNT_SECONDS = 2.0
# A shard's peers can notice its death before Ray does.
_CAUSE_SECONDS = 10.0


@dataclass
class _Call:
    """The Ray objects that one call to a replica is waiting for."""

    refs: dict[Any, int]  # This maps each reference to its shard's rank.
    stream: Any = None
    downloads: list[Any] = field(default_factory=list)
    # A failed exchange between shards, and the time until which the other shards may report its real cause.
    broken: tuple[Fault, float] | None = None

    @property
    def waitables(self) -> list[Any]:
        return [*self.refs, *self.downloads, *([self.stream] if self.stream else [])]


def _by_rank(refs: Sequence[Any], first: int = 0) -> dict[Any, int]:
    return {ref: rank for rank, ref in enumerate(refs, first)}


def _describe_ray_error(error: RayError) -> str:
    """Describe an error that a worker met outside our code, as when it cannot unpickle its arguments."""
    if isinstance(error, RaySystemError):
        own: object = error.client_exc
        return f"a worker could not take up its work ({describe(own) if isinstance(own, Exception) else own})"
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return f"a worker could not start ({str(error).strip().splitlines()[-1]})"
    if isinstance(error, RayActorError):
        return f"a worker died ({type(error).__name__})"
    return f"a worker failed ({describe(error)})"


class RayReplica:
    def __init__(self, fleet: "RayFleet", shards: int, node_id: str | None = None) -> None:
        # With tensor parallelism all shards belong to one worker, whose engine starts a process for each.
        self._devices_each = shards if any(source.footprint.tensor_splits for source in fleet.sources) else 1
        shards //= self._devices_each
        self._fleet, self._shards, self.pinned_to = fleet, shards, node_id
        devices = fleet.devices
        self._bundle = {devices.resource: float(devices.cpus * self._devices_each)}
        labels = [{"ray.io/node-id": node_id}] * shards if node_id else None
        self._group = ray.util.placement_group([self._bundle] * shards, strategy="PACK", bundle_label_selector=labels)
        self._workers: list[Any] = []
        self._joined: list[Any] = []
        self._nodes: list[str] = []
        self._locations: list[Any] = []
        self._is_reserved = False
        self.calls = deque([_Call({self._group.ready(): 0})])

    def _start(self) -> None:
        places = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        self._nodes = [places[rank] for rank in range(self._shards)]
        devices = self._fleet.devices
        cuda = devices.gpu and not devices.logical
        device = Device(devices.cpus, devices.memory_bytes, self._fleet.compiles, cuda=cuda, count=self._devices_each)
        for rank in range(self._shards):
            worker = ray.remote(Worker).options(
                num_cpus=self._bundle.get("CPU", 0),
                num_gpus=self._bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            self._workers.append(worker.remote(device, self._fleet.timeout_seconds))

    def load(self, source: Source) -> None:
        if not self._workers:
            self._start()
        if self._shards > 1 and not self._joined:
            rendezvous = self._workers[0].open_rendezvous.remote(self._shards)
            self._joined = [each.join.remote(rendezvous, rank, self._shards) for rank, each in enumerate(self._workers)]
        downloads = self._fetch(source, ahead=False)
        # Ray holds each load back until the references among its arguments are ready.
        loads = [worker.load.remote(source, self._fleet.dtype, *self._joined, *downloads) for worker in self._workers]
        self.calls.append(_Call(_by_rank(self._joined) | _by_rank(loads), downloads=downloads))

    def _fetch(self, source: Source, *, ahead: bool) -> list[Any]:
        nodes = set(self._nodes) if source.downloads else set()
        return [self._fleet.downloader(node).fetch.remote(source.downloads, ahead) for node in nodes]

    def prefetch(self, source: Source) -> None:
        # If this fails, the load that needs the files tries again and reports it.
        self._fetch(source, ahead=True)

    def submit(self, requests: Sequence[Request], halvings: int) -> None:
        first, *others = self._workers
        shared = ray.put(requests) if others else requests
        follows = [worker.follow.remote(shared, halvings) for worker in others]
        self.calls.append(_Call(_by_rank(follows, first=1), stream=first.answer.remote(shared, halvings)))

    def close(self) -> None:
        if self._fleet.is_reachable():
            for worker in self._workers:
                ray.kill(worker)
            ray.util.remove_placement_group(self._group)
        self._fleet.replicas.remove(self)

    def _fault(self, error: RayError, rank: int | None) -> Fault:
        """Turn a shard's error into a fault. `rank` is None if a download failed."""
        cause: BaseException = error
        is_download = rank is None
        if self._devices_each > 1:  # The worker drives several GPUs, and any of them may be the cause.
            rank = None
        while isinstance(cause, RayTaskError):  # It is wrapped again by each call that waited for the failed one.
            cause = cause.cause
        if isinstance(cause, OutOfMemoryError):
            reason = "Ray stopped a worker because its node ran out of memory"
            return Fault(self, reason, out_of_memory=True, outside_device=True)
        if isinstance(cause, RayError):
            return Fault(self, _describe_ray_error(cause), outside_device=is_download, rank=rank)
        if isinstance(cause, ExchangeError):
            return Fault(self, str(cause), exchange=True)
        ours = type(cause) in (ModelError, MemoryError, RuntimeError)
        # After most of CUDA's errors, every later call in that process fails too.
        poisoned = type(cause) is RuntimeError and is_cuda_error(str(cause))
        return Fault(
            self,
            str(cause) if ours else describe(cause),
            survived=ours and self._shards == 1 and not poisoned,
            out_of_memory=isinstance(cause, MemoryError),
            permanent=isinstance(cause, ModelError),
            outside_device=is_download,
            rank=rank,
        )

    def _reservation_events(self, ready: set[Any]) -> Iterator[Event]:
        """Yield `Done` once the reservation is granted and, on GPUs, its workers have said which GPUs they got."""
        call = self.calls[0]
        call.refs = {ref: rank for ref, rank in call.refs.items() if ref not in ready}
        if call.refs:
            return
        if self._fleet.devices.gpu and not self._workers:
            self._start()
            self._locations = [worker.locate.remote() for worker in self._workers]
            call.refs = _by_rank(self._locations)
            return
        gpus: tuple[Gpu, ...] = ()
        with suppress(RayError):  # The load that follows will fail in the same way, and is counted as an attempt.
            gpus = tuple(Gpu(*location) for each in ray.get(self._locations) for location in each)
        self.calls.popleft()
        self._is_reserved = True
        yield Done(self, gpus)

    def events(self, ready: set[Any]) -> Iterator[Event]:
        if not self._is_reserved:
            yield from self._reservation_events(ready)
            return
        call, faults = self.calls[0], []
        if call.stream in ready:
            try:
                if (ref := next(call.stream, None)) is None:
                    call.stream = None
                else:
                    yield Progress(self, *ray.get(ref))
            except RayError as error:
                call.stream = None
                faults.append(self._fault(error, 0))
        # Calls fail with what they waited for, so a cause comes before its effects in this order.
        for ref in [ref for ref in [*call.downloads, *call.refs] if ref in ready]:
            try:
                ray.get(ref)
            except RayError as error:
                faults.append(self._fault(error, call.refs.get(ref)))
        call.refs = {ref: rank for ref, rank in call.refs.items() if ref not in ready}
        call.downloads = [ref for ref in call.downloads if ref not in ready]
        if fault := self._true_cause(call, faults):
            self.calls.popleft()
            yield fault
        elif call.downloads:  # The hub's client has its own time-outs, and a large model takes hours.
            yield Progress(self)
        elif not call.waitables:
            self.calls.popleft()
            yield Done(self)

    def _true_cause(self, call: _Call, faults: list[Fault]) -> Fault | None:
        """Return the fault to report, if any.

        When a shard fails, its peers' exchanges fail too, and may arrive first.
        """
        if own := [fault for fault in faults if not fault.exchange]:
            return own[0]
        if faults and not call.broken:
            call.broken = faults[0], self._fleet.now() + _CAUSE_SECONDS
        if call.broken and (not call.waitables or self._fleet.now() > call.broken[1]):
            return call.broken[0]
        return None


@dataclass
class RayFleet:
    devices: Devices
    count_devices: Callable[[], int]
    dtype: str
    timeout_seconds: float
    sweep: str  # The sweep's name, under which its downloads are recorded.
    disk_budget_bytes: float | None
    sources: Sequence[Source]
    compiles: bool
    is_reachable: Callable[[], bool]
    replicas: list[RayReplica] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._downloaders: dict[str, Any] = {}
        # Adapters share their base, which must stay until the last of them is done.
        self._users = Counter(download for source in self.sources for download in source.downloads)
        self._counted_at, self._count = self.now(), self.count_devices()
        self._nodes_checked_at = self.now()

    def now(self) -> float:
        return time.monotonic()

    def num_devices(self) -> int:
        if self.now() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at, self._count = self.now(), self.count_devices()
        return self._count

    def reserve(self, shards: int) -> RayReplica:
        self.replicas.append(RayReplica(self, shards))
        return self.replicas[-1]

    def reserve_on(self, node_id: str) -> RayReplica:
        self.replicas.append(RayReplica(self, 1, node_id))
        return self.replicas[-1]

    def _stranded(self) -> list[Event]:
        """Return a fault for each idle reservation whose node has left, since it has no call that would fail."""
        pinned = [replica for replica in self.replicas if replica.pinned_to]
        if not pinned or self.now() - self._nodes_checked_at < _RECOUNT_SECONDS:
            return []
        self._nodes_checked_at = self.now()
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        return [Fault(replica, "its node has left") for replica in pinned if replica.pinned_to not in alive]

    def downloader(self, node: str) -> Any:
        if node not in self._downloaders:
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            downloader = ray.remote(WeightDownloader).options(
                num_cpus=0, max_concurrency=32, max_restarts=3, scheduling_strategy=place
            )
            # As an argument, the token stays out of the job's environment, which Ray logs and shows.
            self._downloaders[node] = downloader.remote(self.sweep, self.disk_budget_bytes, get_token())
        return self._downloaders[node]

    def release_files(self, source: Source) -> None:
        self._users.subtract(source.downloads)
        if unused := [download for download in source.downloads if not self._users[download]]:
            for downloader in self._downloaders.values():
                downloader.release.remote(unused)

    def events(self) -> list[Event]:
        busy = [replica for replica in self.replicas if replica.calls]
        waitables = [waitable for replica in busy for waitable in replica.calls[0].waitables]
        if not waitables:
            time.sleep(_WAIT_SECONDS / 10)
            return self._stranded()
        ray.wait(waitables, timeout=_WAIT_SECONDS)
        ready = set(ray.wait(waitables, num_returns=len(waitables), timeout=0)[0])
        return [event for replica in busy for event in replica.events(ready)] + self._stranded()

    def close(self) -> None:
        """End the sweep's actors, since the cluster may be the caller's and outlive the sweep."""
        with suppress(RayError):
            for replica in list(self.replicas):
                replica.close()
            for downloader in self._downloaders.values() if self.is_reachable() else ():
                ray.kill(downloader)

    def finish(self) -> None:
        for ref in [downloader.hand_over.remote() for downloader in self._downloaders.values()]:
            with suppress(RayError):  # Its node has left.
                ray.get(ref, timeout=60)
