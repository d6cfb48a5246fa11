"""The records that the scheduler and its recovery share, and the reports that they give the driver."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from enum import Enum, auto

from selfcorrect.common.requests import Answer, Refusal, Status
from selfcorrect.runtime.fleet import Fleet, Gpu, Replica
from selfcorrect.runtime.health import Health
from selfcorrect.runtime.jobs import Job, JobBatch
from selfcorrect.runtime.quarantine import Quarantine


@dataclass(frozen=True)
class Limits:
    """The largest batch, how long a worker may stay silent, and how long to wait for devices."""

    batch_size: int
    stall_seconds: float
    growth_seconds: float

    @property
    def load_seconds(self) -> float:
        return max(600, 6 * self.stall_seconds)


@dataclass(frozen=True)
class Answered:
    job: Job
    outcomes: list[tuple[int, Answer | Refusal]]  # Each has its index in the job's requests.
    device_seconds: float = 0
    status: Status = Status()  # noqa: RUF009


@dataclass(frozen=True)
class Finished:
    job: Job
    problem: str | None = None


@dataclass(frozen=True)
class Notice:
    text: str


Report = Answered | Finished | Notice


class SeatState(Enum):
    RESERVING = auto()
    IDLE = auto()
    LOADING = auto()
    SERVING = auto()


@dataclass(eq=False)
class Seat:
    """The scheduler's record of one replica: its devices, its job and its queued batches."""

    replica: Replica
    shards: int
    heard_at: float
    state: SeatState = SeatState.RESERVING
    job: Job | None = None
    next_job: Job | None = None  # The job whose weights are being prefetched to this replica's nodes.
    batches: deque[JobBatch] = field(default_factory=deque)
    loading_since: float = 0
    gpus: tuple[Gpu, ...] = ()
    has_answered: bool = False


@dataclass
class Pace:
    """The loading time and the speed that a job's replicas have shown so far."""

    load_seconds: float = 0
    seconds_per_request: float | None = None
    _seconds: float = 0
    _requests: float = 0

    def record(self, seconds: float, requests: int) -> None:
        self._seconds, self._requests = self._seconds + seconds, self._requests + requests
        if self._requests:
            self.seconds_per_request = self._seconds / self._requests

    def forget_older(self) -> None:
        """Halve the weight of the measurements so far, since requests get cheaper as a job goes on."""
        self._seconds, self._requests = self._seconds / 2, self._requests / 2


class SchedulerState:
    """The unfinished jobs, the replicas that serve them, and the reports that the driver has not yet taken."""

    def __init__(self, fleet: Fleet, jobs: list[Job], limits: Limits) -> None:
        self.fleet, self.jobs, self.limits = fleet, jobs, limits
        self.seats: dict[Replica, Seat] = {}
        self.paces: defaultdict[Job, Pace] = defaultdict(Pace)
        self.reports: list[Report] = []
        self.health, self.quarantine = Health(), Quarantine(fleet)

    def close(self, seat: Seat) -> None:
        """Release a replica, and put its batches back in its job's queue."""
        del self.seats[seat.replica]
        seat.replica.close()
        while seat.batches and seat.job:
            seat.job.put_back(seat.batches.pop())

    def finish(self, job: Job, problem: str | None = None) -> None:
        """End a job, release its replicas, and report it as finished or, with a `problem`, as failed."""
        for seat in [seat for seat in self.seats.values() if seat.job is job]:
            self.close(seat)
        self.jobs.remove(job)
        self.health.forget(job)
        self.fleet.release_files(job.source)
        self.reports.append(Finished(job, problem))
