"""Decides what follows a fault or a silence: another try, other GPUs, or the end of the job."""

from selfcorrect.common.formatting import counted, duration
from selfcorrect.common.requests import Refusal
from selfcorrect.runtime.fleet import Fault, Gpu
from selfcorrect.runtime.jobs import MAX_ATTEMPTS, Job, JobBatch
from selfcorrect.runtime.scheduler_state import Answered, Notice, SchedulerState, Seat, SeatState

_MAX_GIVEN_UP = 3
_CHECK_NETWORK = (
    "Check the network between their nodes: firewalls, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO puts more in Ray's logs"
)


def _gpus_involved(seat: Seat, fault: Fault) -> tuple[Gpu, ...]:
    if fault.outside_device:
        return ()
    return seat.gpus if fault.rank is None else seat.gpus[fault.rank :][:1]


class Recovery:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._served_at = state.fleet.now()  # When any replica last held devices.

    def recover(self, seat: Seat, fault: Fault) -> None:
        """Handle a replica's fault: try the work again, move it to other GPUs, or give up the request or the job."""
        job, loading = seat.job, seat.state is SeatState.LOADING
        batch = seat.batches.popleft() if seat.batches else None
        gpus = _gpus_involved(seat, fault)
        reason = f"{fault.reason}, on {', '.join(map(str, gpus))}" if gpus else fault.reason
        moved = job is not None and self._record_against_gpus(job, batch, fault, gpus)
        if moved or not fault.survived:
            self._state.close(seat)
        elif loading:
            seat.job, seat.state = None, SeatState.IDLE
        if job is None:
            return
        if batch and (moved or fault.exchange):
            job.put_back(batch)
        if moved:
            job.reset_attempts()
        elif fault.exchange:
            job.exchange_failures += 1
            if job.exchange_failures >= MAX_ATTEMPTS:
                if not self._has_working_replica(job):
                    self._state.finish(job, f"its shards cannot reach one another ({reason}). {_CHECK_NETWORK}")
                    return
                self._state.paces[job].load_seconds = float("inf")
        elif loading:
            job.load_failures += 1
            if (fault.permanent or job.load_failures >= MAX_ATTEMPTS) and not self._is_loaded(job):
                self._state.finish(job, fault.reason if fault.permanent else reason)
                return
            if job.load_failures >= MAX_ATTEMPTS:
                # The job runs on other replicas, so it is offered no more.
                self._state.paces[job].load_seconds = float("inf")
        elif fault.permanent:
            self._state.finish(job, fault.reason)
            return
        elif batch and (culprit := job.failed(batch, out_of_memory=fault.out_of_memory)) is not None:
            self._state.health.forget(job, culprit)
            refusal = Refusal(f"it failed {MAX_ATTEMPTS} times: {reason}")
            self._state.reports.append(Answered(job, [(culprit, refusal)]))
            if job.num_given_up >= _MAX_GIVEN_UP:
                self._state.finish(job, f"{job.num_given_up} of its requests always fail, so the rest were not tried")
            return
        self._state.reports.append(Notice(f"{job.name}: {reason}. Trying again{' on other devices' if moved else ''}."))

    def _record_against_gpus(self, job: Job, batch: JobBatch | None, fault: Fault, gpus: tuple[Gpu, ...]) -> bool:
        """Record a fault against its GPUs. Return whether the job should be tried again without them."""
        numbers = batch.unanswered if batch else []
        if not gpus or fault.permanent or (fault.out_of_memory and len(numbers) > 1):
            return False
        self._state.health.record_failure(job, gpus, numbers, fault.reason)
        failures = job.exchange_failures if fault.exchange else job.load_failures
        last = batch.is_last_attempt if batch and not fault.exchange else failures + 1 >= MAX_ATTEMPTS
        return self._state.health.should_move(
            job, gpus, self._state.fleet.num_devices(), last_attempt=last, network=fault.exchange
        )

    def _has_working_replica(self, job: Job) -> bool:
        return any(seat.job is job and seat.has_answered for seat in self._state.seats.values())

    def _is_loaded(self, job: Job) -> bool:
        return any(seat.job is job and seat.state is SeatState.SERVING for seat in self._state.seats.values())

    def withhold_gpus(self) -> None:
        """Release the replicas that hold bad or suspect GPUs, and put those GPUs in quarantine."""
        withheld = self._state.health.withheld
        for seat in [seat for seat in self._state.seats.values() if withheld.intersection(seat.gpus)]:
            self._state.close(seat)
            self._state.quarantine.seek(withheld.intersection(seat.gpus))
        self._state.quarantine.keep_only(withheld)

    def check_deadlines(self) -> None:
        """Recover from replicas that have gone silent, and end the jobs that cannot get their devices."""
        now = self._state.fleet.now()
        self._recover_silent_replicas(now)
        self._finish_jobs_without_devices(now)

    def _recover_silent_replicas(self, now: float) -> None:
        limits = self._state.limits
        timeouts = {SeatState.LOADING: limits.load_seconds, SeatState.SERVING: limits.stall_seconds}
        for seat in list(self._state.seats.values()):
            if seat.state is not SeatState.RESERVING:
                self._served_at = now
            if seat in self._state.seats.values() and now - seat.heard_at > timeouts.get(seat.state, float("inf")):
                reason = f"no sign of life for {duration(now - seat.heard_at)} (see --stall-seconds)"
                # Shards that cannot connect may hang, so silence before any answer counts as a network fault.
                self.recover(seat, Fault(seat.replica, reason, exchange=seat.shards > 1 and not seat.has_answered))

    def _finish_jobs_without_devices(self, now: float) -> None:
        if lost := sorted(self._state.health.set_aside & self._state.quarantine.held.keys()):
            total, names = self._state.fleet.num_devices(), ", ".join(map(str, lost))
            for job in [job for job in self._state.jobs if total - len(lost) < job.shards <= total]:
                self._state.finish(
                    job, f"it needs {counted(job.shards, 'device')}, and too few are left without {names}"
                )
        if self._state.jobs and now - self._served_at > self._state.limits.growth_seconds:
            shards, self._served_at = self._state.jobs[0].shards, now
            if self._state.health.stop_avoiding():
                return
            for job in [job for job in self._state.jobs if job.shards == shards]:
                wait = duration(self._state.limits.growth_seconds)
                self._state.finish(
                    job, f"the cluster did not free or add {counted(shards, 'device')} for it within {wait}"
                )
