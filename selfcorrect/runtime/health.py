"""Tells a bad GPU from a bad model or request, by whether the work that failed on it succeeds on another."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from selfcorrect.runtime.fleet import Gpu
from selfcorrect.runtime.jobs import MAX_ATTEMPTS, Job

# Enough for a job to get past a node whose eight GPUs are all bad.
_MAX_MOVES = 8


@dataclass(eq=False)
class _Failures:
    """One job's failures on one GPU, or on one group of GPUs if it is not known which shard caused them."""

    job: Job
    gpus: frozenset[Gpu]
    suspects: set[Gpu]  # The GPUs that have not finished a batch since.
    reason: str = ""
    failures: int = 0
    unanswered: set[int] = field(default_factory=set)
    # The requests that failed alone. None stands for a load.
    failed_alone: set[int | None] = field(default_factory=set)
    left_out: list[Gpu] = field(default_factory=list)  # The GPU that was avoided, each time that the job was moved.
    avoided: Gpu | None = None  # The last of those GPUs, for as long as the job must avoid it.
    is_withheld: bool = False  # Whether that GPU gets no work at all until its fault is confirmed or ruled out.
    confirmed: bool = False  # Whether the same work has since succeeded on other GPUs.


class Health:
    """Tracks failures by GPU. A GPU is set aside only when work that failed on it has succeeded on another."""

    def __init__(self) -> None:
        self.set_aside: set[Gpu] = set()
        self._records: list[_Failures] = []
        self._known_good: set[Gpu] = set()

    @property
    def withheld(self) -> set[Gpu]:
        """The GPUs that must get no work now."""
        return self.set_aside | {record.avoided for record in self._records if record.avoided and record.is_withheld}

    def _avoided_gpus(self) -> Counter[Gpu]:
        return Counter(record.avoided for record in self._records if record.avoided)

    def _moves(self, job: Job) -> list[_Failures]:
        return [record for record in self._records if record.job is job and record.left_out and not record.confirmed]

    def was_moved(self, job: Job) -> bool:
        """Return whether this job was moved off a GPU, so that its success elsewhere would show that GPU to be bad."""
        return bool(self._moves(job))

    def allows(self, job: Job, gpus: Collection[Gpu]) -> bool:
        """Return whether a job may use these GPUs.

        A moved job avoids all suspect GPUs, and other jobs may clear them.
        """
        return not self.was_moved(job) or self._avoided_gpus().keys().isdisjoint(gpus)

    def withhold(self, gpus: Collection[Gpu]) -> None:
        for record in self._records:
            record.is_withheld |= record.avoided in gpus

    def stop_avoiding(self) -> bool:
        """Let jobs use the suspect GPUs again, because there are no others. Return whether any was being avoided."""
        were_any = bool(self._avoided_gpus())
        for record in self._records:
            record.avoided = None
        return were_any

    def record_failure(self, job: Job, gpus: Collection[Gpu], numbers: Sequence[int], reason: str) -> None:
        """Record that these GPUs failed on these requests, or on a load if there are none."""
        record = self._record_for(job, gpus)
        record.suspects.update(gpus)
        record.unanswered.update(numbers)
        if len(numbers) <= 1:
            record.failed_alone.add(numbers[0] if numbers else None)
        record.failures, record.reason = record.failures + 1, reason

    def _record_for(self, job: Job, gpus: Collection[Gpu]) -> _Failures:
        for record in self._records:
            if record.job is job and record.gpus == frozenset(gpus) and not record.confirmed:
                return record
        self._records.append(_Failures(job, frozenset(gpus), set(gpus)))
        return self._records[-1]

    def should_move(
        self, job: Job, gpus: Collection[Gpu], num_devices: int, *, last_attempt: bool, network: bool
    ) -> bool:
        """Decide whether a job that has just failed moves to other GPUs, with its attempts reset."""
        record, earlier, is_group = self._record_for(job, gpus), self._moves(job), len(gpus) > 1
        moves = sum(len(other.left_out) for other in earlier if (len(other.gpus) > 1) == is_group)
        if moves >= (len(gpus) if is_group else _MAX_MOVES) or num_devices - len(self.set_aside) <= job.shards:
            return False
        if earlier and not network and self._is_trusted(record):
            # The work is probably at fault. But this GPU may have just gone bad, so the work must fail elsewhere too.
            elsewhere = {alone for other in earlier if other is not record for alone in other.failed_alone}
            if not last_attempt or record.failed_alone <= elsewhere:
                return False
        elif not (last_attempt or record.failures >= MAX_ATTEMPTS):
            # A batch stays here to be split. Otherwise one bad request would use up the job's moves.
            is_repeat = bool(earlier) and (network or None in record.failed_alone)
            if not (is_repeat or record.gpus & self._avoided_gpus().keys()):
                return False
        self._avoid_one_gpu(record, num_devices)
        return True

    def _avoid_one_gpu(self, record: _Failures, num_devices: int) -> None:
        # In a group, one member after another is left out until the rest work.
        is_group = len(record.gpus) > 1
        overlapping = [each for each in self._records if is_group and len(each.gpus) > 1 and each.gpus & record.gpus]
        tried = Counter(gpu for each in overlapping if each.job is record.job for gpu in each.left_out)
        suspected = Counter(gpu for each in overlapping for gpu in each.suspects)
        tried_by_any = Counter(gpu for each in overlapping for gpu in each.left_out)
        avoided = min(
            record.gpus, key=lambda gpu: (tried[gpu], -suspected[gpu], tried_by_any[gpu], gpu in self._known_good, gpu)
        )
        for other in overlapping:
            other.avoided = None
        standing = [other for other in self._records if other.avoided]
        needed = max(other.job.shards for other in [record, *standing])
        # Every moved job needs somewhere to run. The GPUs with the least evidence against them are released first.
        for other in sorted(standing, key=lambda other: (other.avoided not in self._known_good, other.failures)):
            if num_devices - len(self.set_aside | {avoided} | self._avoided_gpus().keys()) < needed:
                other.avoided = None
        record.left_out.append(avoided)
        record.avoided, record.is_withheld = avoided, False
        if is_group or self._avoided_gpus()[avoided] >= MAX_ATTEMPTS:
            self.withhold([avoided])

    def _is_trusted(self, record: _Failures) -> bool:
        doubted = {gpu for other in self._records if other.job is not record.job for gpu in other.suspects}
        return record.gpus <= self._known_good - doubted

    def answered(self, job: Job, numbers: Collection[int]) -> None:
        for record in self._records:
            if record.job is job:
                record.unanswered.difference_update(numbers)

    def finished_batch(self, job: Job, gpus: Collection[Gpu]) -> dict[Gpu, str]:
        """Record that these GPUs work. Return the other GPUs that are now set aside, each with its last failure."""
        self._known_good.update(gpus)
        for record in self._records:
            record.suspects.difference_update(gpus)
            record.confirmed |= record.job is job and not record.unanswered
            if record.confirmed or record.avoided in gpus:
                record.avoided = None
        self._records = [
            record for record in self._records if record.suspects or (record.left_out and not record.confirmed)
        ]
        failures: Counter[Gpu] = Counter()
        bad = {}
        for record in self._records:
            if record.confirmed and len(record.suspects) == 1:
                (gpu,) = record.suspects
                failures[gpu] += record.failures
                if failures[gpu] >= MAX_ATTEMPTS and gpu not in self.set_aside:
                    bad[gpu] = record.reason
        self.set_aside.update(bad)
        return bad

    def forget(self, job: Job, number: int | None = None) -> None:
        """Forget the failures of an ended job or an abandoned request, since they say nothing about a GPU."""
        self._records = [
            record
            for record in self._records
            if record.job is not job or record.confirmed or (number is not None and number not in record.unanswered)
        ]
