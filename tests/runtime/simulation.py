"""A fleet in simulated time, which the real scheduler drives."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from selfcorrect.common.requests import Reasoning, Refusal, Request
from selfcorrect.models.footprint import Footprint
from selfcorrect.runtime.fleet import Done, Fault, Gpu, Progress
from selfcorrect.runtime.jobs import Job, effort
from selfcorrect.runtime.scheduler import Scheduler
from selfcorrect.runtime.scheduler_state import Answered, Finished, Limits, Notice

SCORED, REASONED = Request((), "", ()), Request((), "", (), Reasoning("", "", 256, 0))
# Assumed, not measured: an 8B model scores 800 prompts a second on one GPU, and cost follows size.
GPU_SECONDS_PER_PARAMETER = 1 / 800 / 8e9
START_SECONDS, READ_BYTES_PER_SECOND, DOWNLOAD_BYTES_PER_SECOND = 20, 1e9, 1e9
REPORT_SECONDS = 60
POISON = Request((), "fails on any device", ())
GPUS_PER_NODE = 8
# The ways in which a GPU can be bad.
DEFECTS = ["fails to load", "dies loading", "fails batches", "dies in batches", "hangs", "unreachable"]


@dataclass(eq=False)
class FakeSource:
    footprint: Footprint
    damaged: bool = False


def job_of(name, parameters, shards, requests):
    return Job(name, FakeSource(Footprint(parameters, 0, 96)), shards, requests, np.arange(len(requests)))


class SimulatedReplica:
    def __init__(self, fleet, shards, node_id=None):
        self.fleet, self.shards, self.node_id, self.gpus, self.closed = fleet, shards, node_id, (), False
        self.free_at, self.source, self.downloaded_at = fleet.time, None, {}

    def _after(self, seconds, event, busy=0):
        self.free_at = max(self.free_at, self.fleet.time) + seconds
        heapq.heappush(self.fleet.queue, (self.free_at, next(self.fleet.order), event, busy))

    def _work(self, seconds, last_event, *, busy):
        while seconds > REPORT_SECONDS:
            self._after(REPORT_SECONDS, Progress(self), busy * REPORT_SECONDS * self.shards)
            seconds -= REPORT_SECONDS
        self._after(seconds, last_event, busy * seconds * self.shards)

    def _rank_that(self, *defects):
        return next((rank for rank, gpu in enumerate(self.gpus) if self.fleet.defect_of(gpu) in defects), None)

    def _fails(self, raising, dying, everywhere):
        if (rank := self._rank_that(dying)) is not None:
            self._after(5, Fault(self, "a worker died", rank=rank))
        elif (rank := self._rank_that(raising)) is not None or everywhere:
            self._after(5, Fault(self, "it raised", survived=self.shards == 1, rank=rank or 0))
        else:
            return False
        return True

    def prefetch(self, source):
        seconds = 2 * source.footprint.parameters / DOWNLOAD_BYTES_PER_SECOND
        self.downloaded_at.setdefault(source, self.fleet.time + seconds)
        self.fleet.fetched_at.setdefault(source, self.fleet.time)

    def load(self, source):
        if self._fails("fails to load", "dies loading", source.damaged):
            self.fleet.failed_loads += 1
            return
        self.prefetch(source)
        seconds = max(self.downloaded_at[source] - self.fleet.time, START_SECONDS * (self.source is None))
        self._work(seconds + 2 * source.footprint.parameters / self.shards / READ_BYTES_PER_SECOND, Done(self), busy=0)
        self.source = source
        self.fleet.loads += 1
        self.fleet.loaded.append((self.fleet.time, source))

    def submit(self, requests, halvings):
        fleet = self.fleet
        fleet.batch_sizes.add(len(requests))
        if self._rank_that("hangs") is not None:
            return
        if self.shards > 1 and self._rank_that("unreachable") is not None:
            self._after(5, Fault(self, "connection reset", exchange=True))
            return
        if self._fails("fails batches", "dies in batches", POISON in requests):
            return
        if fleet.random.random() < fleet.fault_rate:
            self._after(1, Progress(self, [(index, None) for index in range(len(requests) // 2)]))
            self._after(1, Fault(self, "a worker died"))
            return
        seconds = sum(map(effort, requests)) * self.source.footprint.parameters * GPU_SECONDS_PER_PARAMETER
        self._work(seconds / self.shards, Progress(self, [(index, None) for index in range(len(requests))]), busy=1)
        self._after(0, Done(self))

    def close(self):
        self.closed = True
        self.fleet.replicas.remove(self)


@dataclass
class SimulatedFleet:
    """It has `devices` in all, but only `at_first` of them until `grows_at`."""

    devices: int
    fault_rate: float = 0
    seed: int = 0
    grows_at: float = 0
    at_first: int = 0
    defects: dict = field(default_factory=dict)  # By the GPU's number.
    breaks_at: float = 0
    replicas: deque = field(default_factory=deque)

    def __post_init__(self):
        self.time = self.busy_seconds = self.loads = self.failed_loads = 0
        self.notices, self.refused, self.batch_sizes = [], [], set()
        self.loaded, self.fetched_at = [], {}
        self.gpus = [Gpu(*[f"node-{n // GPUS_PER_NODE}"] * 2, str(n % GPUS_PER_NODE)) for n in range(self.devices)]
        self.queue, self.order, self.random = [], itertools.count(), random.Random(self.seed)

    def defect_of(self, gpu):
        return self.defects.get(self.gpus.index(gpu)) if self.defects and self.time >= self.breaks_at else None

    @property
    def set_aside(self):
        return {n for n, gpu in enumerate(self.gpus) if any(f"{gpu} is set aside" in text for text in self.notices)}

    def now(self):
        return self.time

    def num_devices(self):
        return self.devices

    def reserve(self, shards):
        self.replicas.append(SimulatedReplica(self, shards))
        return self.replicas[-1]

    def reserve_on(self, node_id):
        self.replicas.append(SimulatedReplica(self, 1, node_id))
        return self.replicas[-1]

    def release_files(self, source):
        assert not any(each.source is source and each.free_at > self.time for each in self.replicas)

    def events(self):
        assert self.time < 10**6, "the sweep does not end"
        for replica in [replica for replica in self.replicas if not replica.gpus]:
            taken = {gpu for other in self.replicas for gpu in other.gpus}
            present = self.gpus if self.time >= self.grows_at else self.gpus[: self.at_first]
            free = [gpu for gpu in present if gpu not in taken and replica.node_id in (None, gpu.node_id)]
            if replica.shards <= len(free):
                replica.gpus = tuple(free[: replica.shards])
                replica._after(0, Done(replica, replica.gpus))
        events = []
        # As with Ray, the wait ends at the first event, and the driver takes a moment to answer.
        self.time = max(self.time, min(self.queue[0][0] if self.queue else np.inf, self.time + 30)) + 0.02
        while self.queue and self.queue[0][0] <= self.time:
            *_, event, busy = heapq.heappop(self.queue)
            if not event.replica.closed:
                events.append(event)
                self.busy_seconds += busy
        return events

    def serve(self, jobs, batch_size=4096):
        """Returns how often each job's requests were answered, and each job's problem."""
        problems = {}
        answered = {job.name: np.zeros(len(job.requests), dtype=np.int8) for job in jobs}
        for reports in Scheduler(self, jobs, Limits(batch_size, 600, 1800)).run():
            for report in reports:
                if isinstance(report, Answered):
                    answered[report.job.name][[number for number, _ in report.outcomes]] += 1
                    self.refused += [(report.job.name, n) for n, each in report.outcomes if isinstance(each, Refusal)]
                elif isinstance(report, Notice):
                    self.notices.append(report.text)
                elif isinstance(report, Finished):
                    problems[report.job.name] = report.problem
        return answered, problems

    @property
    def busy_share(self):
        return self.busy_seconds / (self.devices * self.time)
