"""Decides which replica serves which model. It touches neither Ray nor a tensor."""

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from selfcorrect.common.formatting import counted, duration
from selfcorrect.common.requests import Answer, Refusal, Status
from selfcorrect.runtime.fleet import Done, Fault, Fleet, Gpu, Progress, Replica
from selfcorrect.runtime.health import Health
from selfcorrect.runtime.jobs import MAX_ATTEMPTS, Batch, Job
from selfcorrect.runtime.quarantine import Quarantine

# One batch runs while the next waits in the worker's queue, so no worker waits for the driver.
_QUEUED_BATCHES = 2
_MAX_GIVEN_UP = 3
_CHECK_NETWORK = (
    "Check the network between their nodes: firewalls, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO puts more in Ray's logs"
)


@dataclass(frozen=True)
class Limits:
    batch_size: int
    stall_seconds: float
    growth_seconds: float

    @property
    def load_seconds(self) -> float:
        return max(600, 6 * self.stall_seconds)


@dataclass(frozen=True)
class Answered:
    job: Job
    outcomes: list[tuple[int, Answer | Refusal]]  # By number in the job's requests.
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


class _State(Enum):
    RESERVING = auto()
    IDLE = auto()
    LOADING = auto()
    SERVING = auto()


@dataclass(eq=False)
class _Seat:
    """The scheduler's record of one replica."""

    replica: Replica
    shards: int
    heard_at: float
    state: _State = _State.RESERVING
    job: Job | None = None
    next_job: Job | None = None  # Being downloaded to this replica's nodes.
    batches: deque[Batch] = field(default_factory=deque)
    loading_since: float = 0
    gpus: tuple[Gpu, ...] = ()
    has_answered: bool = False


@dataclass
class _Pace:
    """What a job's replicas have measured so far."""

    load_seconds: float = 0
    seconds_per_request: float | None = None
    _seconds: float = 0
    _requests: float = 0

    def record(self, seconds: float, requests: int) -> None:
        self._seconds, self._requests = self._seconds + seconds, self._requests + requests
        if self._requests:
            self.seconds_per_request = self._seconds / self._requests

    def forget_older(self) -> None:
        """Requests get cheaper along a job, so old measurements should fade."""
        self._seconds, self._requests = self._seconds / 2, self._requests / 2


def _openers(jobs: Sequence[Job], devices: int) -> list[Job]:
    """Choose small jobs to run while the first large models download, if those would otherwise take every device.

    `jobs` have those with the most shards first. The chosen ones are equally long and fill the devices of whole large
    replicas, so they end together and leave no gap that only another small job could fill.
    """
    small, free = [job for job in jobs if job.shards == 1], devices
    for job in jobs:
        if 1 < job.shards <= free:
            free -= job.shards
    if free or not small:
        return []
    lengths = {job: (job.source.footprint.parameters, job.num_waiting) for job in small}
    shortest = min(lengths.values())
    alike = [job for job in small if lengths[job] == shortest][:devices]
    return alike[len(alike) % jobs[0].shards :]


class Scheduler:
    """Every model gets one replica, those with the most shards first. Spare devices then help the slowest.

    Only the openers go before them, once.
    """

    def __init__(self, fleet: Fleet, jobs: Sequence[Job], limits: Limits) -> None:
        self._fleet, self._limits = fleet, limits
        self._jobs = sorted(jobs, key=lambda job: -job.shards)
        self._openers = _openers(self._jobs, fleet.num_devices())
        self._jobs.sort(key=lambda job: job not in self._openers)
        self._seats: dict[Replica, _Seat] = {}
        self._paces: defaultdict[Job, _Pace] = defaultdict(_Pace)
        self._reports: list[Report] = []
        self._served_at = fleet.now()
        self._health, self._quarantine = Health(), Quarantine(fleet)

    def run(self) -> Generator[list[Report], None, None]:
        """Yields what has happened, about once a second or more often, until every job is finished."""
        try:
            while self._jobs:
                self._assign()
                for event in self._fleet.events():
                    if seat := self._seats.get(event.replica):
                        self._handle(seat, event)
                    else:
                        self._quarantine.handle(event)
                self._withhold()
                self._watch()
                for job in [job for job in self._jobs if job.is_cancelled]:
                    self._finish(job)
                for job in self._drained():
                    if job.more:
                        yield self._take_reports()
                        job.numbers = job.more()
                for seat in self._seats.values():
                    self._feed(seat)
                for job in self._drained():
                    self._finish(job)
                yield self._take_reports()
        finally:
            for seat in list(self._seats.values()):
                self._close(seat)
            self._quarantine.keep_only(set())

    def unfinished(self) -> list[tuple[Job, int]]:
        """The tokens that each replica has written for requests that have no outcome yet."""
        return [(seat.job, seat.batches[0].unfinished) for seat in self._seats.values() if seat.job and seat.batches]

    def _take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def _drained(self) -> list[Job]:
        busy = {seat.job for seat in self._seats.values() if seat.batches}
        return [job for job in self._jobs if job not in busy and not job.num_waiting]

    def _replicas(self) -> Counter[Job | None]:
        return Counter(seat.job for seat in self._seats.values())

    def _slowest(self, extra: Counter[Job] | None = None) -> Job | None:
        """The job that most needs another replica, if one would load before that job is over."""
        replicas = self._replicas()
        best, longest = None, 0.0
        for job in self._jobs:
            pace, count = self._paces[job], replicas[job] + (extra[job] if extra else 0)
            if not replicas[job] or not job.num_waiting:
                continue
            if pace.seconds_per_request is None:
                seconds = float(job.num_waiting > (count + 1) * _QUEUED_BATCHES * self._limits.batch_size) / count
            else:
                seconds = job.num_waiting * pace.seconds_per_request / count - pace.load_seconds
            if seconds > longest:
                best, longest = job, seconds
        return best

    def _unserved(self) -> list[Job]:
        """The jobs that want their first replica. The openers' devices are kept for those with several shards."""
        replicas = self._replicas()
        unserved = [job for job in self._jobs if not replicas[job]]
        if self._openers and any(job.shards > 1 for job in unserved):
            return [job for job in unserved if job.shards > 1 or job in self._openers]
        return unserved

    def _successors(self, seat: _Seat, unserved: list[Job]) -> list[Job]:
        """The jobs that could get this seat's devices next."""
        if seat.job in self._openers and (large := [job for job in unserved if job.shards > 1]):
            return large[: len(self._openers) // large[0].shards]
        return [job for job in unserved if job.shards == seat.shards]

    def _assign(self) -> None:
        unserved = self._unserved()
        for seat in [seat for seat in self._seats.values() if seat.state is _State.IDLE]:
            self._reuse(seat, unserved)
        self._withhold()
        if not self._quarantine.is_searching:  # A reservation made now could get the GPU that is sought.
            self._reserve(unserved)
        # Any sooner, the last openers' seats would have gone to other small jobs.
        self._openers = [job for job in self._openers if job in self._jobs]
        promised = {seat.next_job for seat in self._seats.values()}
        for seat in self._seats.values():
            if seat.state is _State.SERVING and seat.next_job not in unserved:
                seat.next_job = next((job for job in self._successors(seat, unserved) if job not in promised), None)
                if seat.next_job is not None:
                    promised.add(seat.next_job)
                    seat.replica.prefetch(seat.next_job.source)

    def _withhold(self) -> None:
        withheld = self._health.withheld
        for seat in [seat for seat in self._seats.values() if withheld.intersection(seat.gpus)]:
            self._close(seat)
            self._quarantine.seek(withheld.intersection(seat.gpus))
        self._quarantine.keep_only(withheld)

    def _reuse(self, seat: _Seat, unserved: list[Job]) -> None:
        promised = {other.next_job for other in self._seats.values() if other.shards == seat.shards}
        health = self._health
        wanting: Sequence[Job | None] = [*unserved] or [self._slowest()]
        fitting = [job for job in wanting if job and job.shards == seat.shards]
        if not fitting:
            self._close(seat)
            return
        if not (allowed := [job for job in fitting if health.allows(job, seat.gpus)]):
            health.bench(seat.gpus)
            return
        job = min(allowed, key=lambda job: (not health.is_witness(job), job is not seat.next_job, job in promised))
        if unserved:
            unserved.remove(job)
        seat.job, seat.state = job, _State.LOADING
        seat.heard_at = seat.loading_since = self._fleet.now()
        seat.replica.load(job.source)

    def _reserve(self, unserved: list[Job]) -> None:
        """Keep a reservation for each replica that is wanted and has room, and drop the others."""
        waiting = [seat for seat in self._seats.values() if seat.state is _State.RESERVING]
        free = self._fleet.num_devices() - sum(seat.shards for seat in self._seats.values() if seat not in waiting)
        free -= len(self._quarantine.held)
        wanted = []
        for job in unserved:
            if job.shards <= free:
                wanted.append(job.shards)
                free -= job.shards
        extra: Counter[Job] = Counter()
        while len(wanted) >= len(unserved) and (slowest := self._slowest(extra)) and slowest.shards <= free:
            wanted.append(slowest.shards)
            free -= slowest.shards
            extra[slowest] += 1
        for seat in waiting:
            if seat.shards in wanted:
                wanted.remove(seat.shards)
            else:
                self._close(seat)
        for shards in wanted:
            replica = self._fleet.reserve(shards)
            self._seats[replica] = _Seat(replica, shards, self._fleet.now())

    def _feed(self, seat: _Seat) -> None:
        if seat.state is not _State.SERVING or (job := seat.job) is None:
            return
        while len(seat.batches) < _QUEUED_BATCHES:
            if (batch := job.take(self._limits.batch_size, self._replicas()[job])) is None:
                break
            seat.batches.append(batch)
            seat.replica.submit([job.requests[number] for number in batch.numbers], batch.halvings)
        if not seat.batches:
            seat.job, seat.state = None, _State.IDLE

    def _handle(self, seat: _Seat, event: Progress | Done | Fault) -> None:
        now = self._fleet.now()
        seconds, seat.heard_at = now - seat.heard_at, now
        if isinstance(event, Fault):
            self._recover(seat, event)
        elif seat.job is None:
            if isinstance(event, Done):
                seat.state, seat.gpus = _State.IDLE, event.gpus
        elif seat.state is _State.LOADING:
            if isinstance(event, Done):
                seat.state, seat.job.load_failures = _State.SERVING, 0
                self._paces[seat.job].load_seconds = now - seat.loading_since
        elif isinstance(event, Progress):
            batch = seat.batches[0]
            outcomes = [(batch.numbers[index], outcome) for index, outcome in event.outcomes]
            batch.answered.update(number for number, _ in outcomes)
            batch.unfinished = event.status.unfinished
            if outcomes:
                seat.has_answered, seat.job.exchange_failures = True, 0
                self._health.answered(seat.job, [number for number, _ in outcomes])
            self._paces[seat.job].record(seconds, len(outcomes))
            self._reports.append(Answered(seat.job, outcomes, seconds * seat.shards, event.status))
            self._reports += [Notice(f"{seat.job.name}: {text}.") for text in event.status.notices]
        elif len(seat.batches[0].answered) < len(seat.batches[0].numbers):
            self._recover(seat, Fault(seat.replica, "the worker left requests unanswered", survived=True))
        else:
            seat.batches.popleft()
            self._paces[seat.job].forget_older()
            for gpu, reason in self._health.finished_batch(seat.job, seat.gpus).items():
                self._reports.append(Notice(f"{gpu} is set aside: work that others can do keeps failing ({reason})."))

    def _recover(self, seat: _Seat, fault: Fault) -> None:
        job, loading = seat.job, seat.state is _State.LOADING
        batch = seat.batches.popleft() if seat.batches else None
        gpus = () if fault.outside_device else seat.gpus if fault.rank is None else seat.gpus[fault.rank :][:1]
        reason = f"{fault.reason}, on {', '.join(map(str, gpus))}" if gpus else fault.reason
        moved = job is not None and self._charge(job, batch, fault, gpus)
        if moved or not fault.survived:
            self._close(seat)
        elif loading:
            seat.job, seat.state = None, _State.IDLE
        if job is None:
            return
        if batch and (moved or fault.exchange):
            job.put_back(batch)
        if moved:
            job.forgive()
        elif fault.exchange:
            job.exchange_failures += 1
            if job.exchange_failures >= MAX_ATTEMPTS:
                if not self._has_working_replica(job):
                    self._finish(job, f"its shards cannot reach one another ({reason}). {_CHECK_NETWORK}")
                    return
                self._paces[job].load_seconds = float("inf")
        elif loading:
            job.load_failures += 1
            if (fault.permanent or job.load_failures >= MAX_ATTEMPTS) and not self._is_loaded(job):
                self._finish(job, fault.reason if fault.permanent else reason)
                return
            if job.load_failures >= MAX_ATTEMPTS:
                self._paces[job].load_seconds = float("inf")  # It runs elsewhere, so stop offering help.
        elif fault.permanent:
            self._finish(job, fault.reason)
            return
        elif batch and (culprit := job.failed(batch, out_of_memory=fault.out_of_memory)) is not None:
            self._health.dismiss(job, culprit)
            refusal = Refusal(f"it failed {MAX_ATTEMPTS} times: {reason}")
            self._reports.append(Answered(job, [(culprit, refusal)]))
            if job.num_given_up >= _MAX_GIVEN_UP:
                self._finish(job, f"{job.num_given_up} of its requests always fail, so the rest were not tried")
            return
        self._reports.append(Notice(f"{job.name}: {reason}. Trying again{' on other devices' if moved else ''}."))

    def _charge(self, job: Job, batch: Batch | None, fault: Fault, gpus: tuple[Gpu, ...]) -> bool:
        """Hold a fault against the GPUs too. Returns whether the job is to be tried without them."""
        numbers = batch.unanswered if batch else []
        if not gpus or fault.permanent or (fault.out_of_memory and len(numbers) > 1):
            return False
        self._health.charge(job, gpus, numbers, fault.reason)
        failures = job.exchange_failures if fault.exchange else job.load_failures
        last = batch.is_last_attempt if batch and not fault.exchange else failures + 1 >= MAX_ATTEMPTS
        return self._health.moves(job, gpus, self._fleet.num_devices(), last_attempt=last, network=fault.exchange)

    def _has_working_replica(self, job: Job) -> bool:
        return any(seat.job is job and seat.has_answered for seat in self._seats.values())

    def _is_loaded(self, job: Job) -> bool:
        return any(seat.job is job and seat.state is _State.SERVING for seat in self._seats.values())

    def _watch(self) -> None:
        now = self._fleet.now()
        patience = {_State.LOADING: self._limits.load_seconds, _State.SERVING: self._limits.stall_seconds}
        for seat in list(self._seats.values()):
            if seat.state is not _State.RESERVING:
                self._served_at = now
            if seat in self._seats.values() and now - seat.heard_at > patience.get(seat.state, float("inf")):
                reason = f"no sign of life for {duration(now - seat.heard_at)} (see --stall-seconds)"
                # Shards that cannot connect may wait in silence, and nothing shows yet that these can.
                self._recover(seat, Fault(seat.replica, reason, exchange=seat.shards > 1 and not seat.has_answered))
        if lost := sorted(self._health.set_aside & self._quarantine.held.keys()):
            total, names = self._fleet.num_devices(), ", ".join(map(str, lost))
            for job in [job for job in self._jobs if total - len(lost) < job.shards <= total]:
                self._finish(job, f"it needs {counted(job.shards, 'device')}, and too few are left without {names}")
        if self._jobs and now - self._served_at > self._limits.growth_seconds:
            shards, self._served_at = self._jobs[0].shards, now
            if self._health.pardon():
                return
            for job in [job for job in self._jobs if job.shards == shards]:
                wait = duration(self._limits.growth_seconds)
                self._finish(job, f"the cluster did not free or add {counted(shards, 'device')} for it within {wait}")

    def _close(self, seat: _Seat) -> None:
        del self._seats[seat.replica]
        seat.replica.close()
        while seat.batches and seat.job:
            seat.job.put_back(seat.batches.pop())

    def _finish(self, job: Job, problem: str | None = None) -> None:
        for seat in [seat for seat in self._seats.values() if seat.job is job]:
            self._close(seat)
        self._jobs.remove(job)
        self._health.dismiss(job)
        self._fleet.release_files(job.source)
        self._reports.append(Finished(job, problem))
