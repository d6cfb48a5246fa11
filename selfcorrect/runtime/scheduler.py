"""Decides which replica serves which model, and feeds it batches. It uses neither Ray nor torch."""

from collections import Counter
from collections.abc import Generator, Sequence

from selfcorrect.runtime.fleet import Done, Fault, Fleet, Progress
from selfcorrect.runtime.jobs import Job
from selfcorrect.runtime.recovery import Recovery
from selfcorrect.runtime.scheduler_state import Answered, Limits, Notice, Report, SchedulerState, Seat, SeatState

# One batch runs while the next waits in the worker's queue, so no worker waits for the driver.
_QUEUED_BATCHES = 2


def _choose_early_jobs(jobs: Sequence[Job], devices: int) -> list[Job]:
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
    """Gives every model one replica, those with the most shards first. Spare devices then help the slowest job.

    At the start only, a few small jobs may go first, while the large models download.
    """

    def __init__(self, fleet: Fleet, jobs: Sequence[Job], limits: Limits) -> None:
        ordered = sorted(jobs, key=lambda job: -job.shards)
        self._early_jobs = _choose_early_jobs(ordered, fleet.num_devices())
        ordered.sort(key=lambda job: job not in self._early_jobs)
        self._state = SchedulerState(fleet, ordered, limits)
        self._recovery = Recovery(self._state)

    def run(self) -> Generator[list[Report], None, None]:
        """Yield reports of what has happened, at least about once a second, until every job is finished."""
        try:
            while self._state.jobs:
                self._assign()
                for event in self._state.fleet.events():
                    if seat := self._state.seats.get(event.replica):
                        self._handle(seat, event)
                    else:
                        self._state.quarantine.handle(event)
                self._recovery.withhold_gpus()
                self._recovery.check_deadlines()
                for job in [job for job in self._state.jobs if job.is_cancelled]:
                    self._state.finish(job)
                for job in self._drained():
                    if job.more:
                        yield self._take_reports()
                        job.numbers = job.more()
                for seat in self._state.seats.values():
                    self._feed(seat)
                for job in self._drained():
                    self._state.finish(job)
                yield self._take_reports()
        finally:
            for seat in list(self._state.seats.values()):
                self._state.close(seat)
            self._state.quarantine.keep_only(set())

    def unfinished(self) -> list[tuple[Job, int]]:
        """Return the tokens that each replica has written for requests that have no outcome yet."""
        return [
            (seat.job, seat.batches[0].unfinished) for seat in self._state.seats.values() if seat.job and seat.batches
        ]

    def _take_reports(self) -> list[Report]:
        reports, self._state.reports = self._state.reports, []
        return reports

    def _drained(self) -> list[Job]:
        """Return the jobs that have no request waiting or running."""
        busy = {seat.job for seat in self._state.seats.values() if seat.batches}
        return [job for job in self._state.jobs if job not in busy and not job.num_waiting]

    def _replicas(self) -> Counter[Job | None]:
        return Counter(seat.job for seat in self._state.seats.values())

    def _slowest(self, extra: Counter[Job] | None = None) -> Job | None:
        """Return the job that most needs another replica, among those that would still be running once it loaded."""
        replicas = self._replicas()
        best, longest = None, 0.0
        for job in self._state.jobs:
            pace, count = self._state.paces[job], replicas[job] + (extra[job] if extra else 0)
            if not replicas[job] or not job.num_waiting:
                continue
            if pace.seconds_per_request is None:
                seconds = float(job.num_waiting > (count + 1) * _QUEUED_BATCHES * self._state.limits.batch_size) / count
            else:
                seconds = job.num_waiting * pace.seconds_per_request / count - pace.load_seconds
            if seconds > longest:
                best, longest = job, seconds
        return best

    def _unserved(self) -> list[Job]:
        """Return the jobs that have no replica. The early jobs' devices are kept for jobs with several shards."""
        replicas = self._replicas()
        unserved = [job for job in self._state.jobs if not replicas[job]]
        if self._early_jobs and any(job.shards > 1 for job in unserved):
            return [job for job in unserved if job.shards > 1 or job in self._early_jobs]
        return unserved

    def _successors(self, seat: Seat, unserved: list[Job]) -> list[Job]:
        """Return the jobs that could get this replica's devices next."""
        if seat.job in self._early_jobs and (large := [job for job in unserved if job.shards > 1]):
            return large[: len(self._early_jobs) // large[0].shards]
        return [job for job in unserved if job.shards == seat.shards]

    def _assign(self) -> None:
        unserved = self._unserved()
        for seat in [seat for seat in self._state.seats.values() if seat.state is SeatState.IDLE]:
            self._reuse(seat, unserved)
        self._recovery.withhold_gpus()
        if not self._state.quarantine.is_searching:  # A reservation made now could get the GPU that is sought.
            self._reserve(unserved)
        # If this were done sooner, the last early jobs' replicas would have gone to other small jobs.
        self._early_jobs = [job for job in self._early_jobs if job in self._state.jobs]
        promised = {seat.next_job for seat in self._state.seats.values()}
        for seat in self._state.seats.values():
            if seat.state is SeatState.SERVING and seat.next_job not in unserved:
                seat.next_job = next((job for job in self._successors(seat, unserved) if job not in promised), None)
                if seat.next_job is not None:
                    promised.add(seat.next_job)
                    seat.replica.prefetch(seat.next_job.source)

    def _reuse(self, seat: Seat, unserved: list[Job]) -> None:
        """Give an idle replica its next job, or release it if no job fits."""
        promised = {other.next_job for other in self._state.seats.values() if other.shards == seat.shards}
        health = self._state.health
        wanting: Sequence[Job | None] = [*unserved] or [self._slowest()]
        fitting = [job for job in wanting if job and job.shards == seat.shards]
        if not fitting:
            self._state.close(seat)
            return
        if not (allowed := [job for job in fitting if health.allows(job, seat.gpus)]):
            health.withhold(seat.gpus)
            return
        job = min(allowed, key=lambda job: (not health.was_moved(job), job is not seat.next_job, job in promised))
        if unserved:
            unserved.remove(job)
        seat.job, seat.state = job, SeatState.LOADING
        seat.heard_at = seat.loading_since = self._state.fleet.now()
        seat.replica.load(job.source)

    def _reserve(self, unserved: list[Job]) -> None:
        """Keep a reservation for each replica that is wanted and has room, and drop the others."""
        waiting = [seat for seat in self._state.seats.values() if seat.state is SeatState.RESERVING]
        free = self._state.fleet.num_devices() - sum(
            seat.shards for seat in self._state.seats.values() if seat not in waiting
        )
        free -= len(self._state.quarantine.held)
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
                self._state.close(seat)
        for shards in wanted:
            replica = self._state.fleet.reserve(shards)
            self._state.seats[replica] = Seat(replica, shards, self._state.fleet.now())

    def _feed(self, seat: Seat) -> None:
        if seat.state is not SeatState.SERVING or (job := seat.job) is None:
            return
        while len(seat.batches) < _QUEUED_BATCHES:
            if (batch := job.take(self._state.limits.batch_size, self._replicas()[job])) is None:
                break
            seat.batches.append(batch)
            seat.replica.submit([job.requests[number] for number in batch.numbers], batch.halvings)
        if not seat.batches:
            seat.job, seat.state = None, SeatState.IDLE

    def _handle(self, seat: Seat, event: Progress | Done | Fault) -> None:
        now = self._state.fleet.now()
        seconds, seat.heard_at = now - seat.heard_at, now
        if isinstance(event, Fault):
            self._recovery.recover(seat, event)
        elif seat.job is None:
            if isinstance(event, Done):
                seat.state, seat.gpus = SeatState.IDLE, event.gpus
        elif seat.state is SeatState.LOADING:
            if isinstance(event, Done):
                seat.state, seat.job.load_failures = SeatState.SERVING, 0
                self._state.paces[seat.job].load_seconds = now - seat.loading_since
        elif isinstance(event, Progress):
            batch = seat.batches[0]
            outcomes = [(batch.numbers[index], outcome) for index, outcome in event.outcomes]
            batch.answered.update(number for number, _ in outcomes)
            batch.unfinished = event.status.unfinished
            if outcomes:
                seat.has_answered, seat.job.exchange_failures = True, 0
                self._state.health.answered(seat.job, [number for number, _ in outcomes])
            self._state.paces[seat.job].record(seconds, len(outcomes))
            self._state.reports.append(Answered(seat.job, outcomes, seconds * seat.shards, event.status))
            self._state.reports += [Notice(f"{seat.job.name}: {text}.") for text in event.status.notices]
        elif len(seat.batches[0].answered) < len(seat.batches[0].numbers):
            self._recovery.recover(seat, Fault(seat.replica, "the worker left requests unanswered", survived=True))
        else:
            seat.batches.popleft()
            self._state.paces[seat.job].forget_older()
            for gpu, reason in self._state.health.finished_batch(seat.job, seat.gpus).items():
                self._state.reports.append(
                    Notice(f"{gpu} is set aside: work that others can do keeps failing ({reason}).")
                )
