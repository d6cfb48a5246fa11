"""Tells a bad GPU from a bad model or request, by whether the work that failed on it succeeds on another."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from selfcorrect.runtime.fleet import Gpu
from selfcorrect.runtime.jobs import MAX_ATTEMPTS, Job

# Enough for a job to get past a node whose eight GPUs are all bad.
_MAX_MOVES = 8


@dataclass(eq=False)
class _Case:
    """One job's failures on one GPU or, where no shard was seen to cause them, on one group."""

    job: Job
    gpus: frozenset[Gpu]
    suspects: set[Gpu]  # Those that have not finished a batch since.
    reason: str = ""
    failures: int = 0
    unanswered: set[int] = field(default_factory=set)
    failed_alone: set[int | None] = field(default_factory=set)  # Single requests, and None for a load.
    left_out: list[Gpu] = field(default_factory=list)  # One for each time that the job was moved to other GPUs.
    accused: Gpu | None = None  # The last of those, for as long as the job must keep away from it.
    benched: bool = False  # The accused takes no work at all until the case is decided.
    confirmed: bool = False  # The same work has succeeded elsewhere.


class Health:
    """A failure alone proves nothing against a GPU, so none is set aside for work that fails everywhere."""

    def __init__(self) -> None:
        self.set_aside: set[Gpu] = set()
        self._cases: list[_Case] = []
        self._proven: set[Gpu] = set()

    @property
    def withheld(self) -> set[Gpu]:
        """The GPUs that must get no work now."""
        return self.set_aside | {case.accused for case in self._cases if case.accused and case.benched}

    def _accusations(self) -> Counter[Gpu]:
        return Counter(case.accused for case in self._cases if case.accused)

    def _moves(self, job: Job) -> list[_Case]:
        return [case for case in self._cases if case.job is job and case.left_out and not case.confirmed]

    def is_witness(self, job: Job) -> bool:
        """Whether a GPU's case waits on how this job fares elsewhere."""
        return bool(self._moves(job))

    def allows(self, job: Job, gpus: Collection[Gpu]) -> bool:
        """An accused GPU may clear itself on other jobs, but a witness needs GPUs that are above suspicion."""
        return not self.is_witness(job) or self._accusations().keys().isdisjoint(gpus)

    def bench(self, gpus: Collection[Gpu]) -> None:
        for case in self._cases:
            case.benched |= case.accused in gpus

    def pardon(self) -> bool:
        """Let the accused work again, for want of other GPUs. Returns whether there were any."""
        anyone = bool(self._accusations())
        for case in self._cases:
            case.accused = None
        return anyone

    def charge(self, job: Job, gpus: Collection[Gpu], numbers: Sequence[int], reason: str) -> None:
        """Record that these GPUs failed on these requests, or on a load if there are none."""
        case = self._open_case(job, gpus)
        case.suspects.update(gpus)
        case.unanswered.update(numbers)
        if len(numbers) <= 1:
            case.failed_alone.add(numbers[0] if numbers else None)
        case.failures, case.reason = case.failures + 1, reason

    def _open_case(self, job: Job, gpus: Collection[Gpu]) -> _Case:
        for case in self._cases:
            if case.job is job and case.gpus == frozenset(gpus) and not case.confirmed:
                return case
        self._cases.append(_Case(job, frozenset(gpus), set(gpus)))
        return self._cases[-1]

    def moves(self, job: Job, gpus: Collection[Gpu], num_devices: int, *, last_attempt: bool, network: bool) -> bool:
        """Decide whether a job whose failure was just charged gets its attempts back, to use on other GPUs."""
        case, earlier, is_group = self._open_case(job, gpus), self._moves(job), len(gpus) > 1
        moves = sum(len(other.left_out) for other in earlier if (len(other.gpus) > 1) == is_group)
        if moves >= (len(gpus) if is_group else _MAX_MOVES) or num_devices - len(self.set_aside) <= job.shards:
            return False
        if earlier and not network and self._is_trusted(case):
            # The work is likely at fault. But this GPU may have just gone bad, so it is never the only evidence.
            elsewhere = {alone for other in earlier if other is not case for alone in other.failed_alone}
            if not last_attempt or case.failed_alone <= elsewhere:
                return False
        elif not (last_attempt or case.failures >= MAX_ATTEMPTS):
            # A batch stays, to be split, or one bad request would use up the job's moves.
            is_repeat = bool(earlier) and (network or None in case.failed_alone)
            if not (is_repeat or case.gpus & self._accusations().keys()):
                return False
        self._accuse(case, num_devices)
        return True

    def _accuse(self, case: _Case, num_devices: int) -> None:
        # In a group, one member after another is left out until the rest work.
        is_group = len(case.gpus) > 1
        overlapping = [each for each in self._cases if is_group and len(each.gpus) > 1 and each.gpus & case.gpus]
        tried = Counter(gpu for each in overlapping if each.job is case.job for gpu in each.left_out)
        suspected = Counter(gpu for each in overlapping for gpu in each.suspects)
        tried_by_any = Counter(gpu for each in overlapping for gpu in each.left_out)
        accused = min(
            case.gpus, key=lambda gpu: (tried[gpu], -suspected[gpu], tried_by_any[gpu], gpu in self._proven, gpu)
        )
        for other in overlapping:
            other.accused = None
        standing = [other for other in self._cases if other.accused]
        needed = max(other.job.shards for other in [case, *standing])
        # Every witness needs somewhere to run. The GPUs with the least against them are let off first.
        for other in sorted(standing, key=lambda other: (other.accused not in self._proven, other.failures)):
            if num_devices - len(self.set_aside | {accused} | self._accusations().keys()) < needed:
                other.accused = None
        case.left_out.append(accused)
        case.accused, case.benched = accused, False
        if is_group or self._accusations()[accused] >= MAX_ATTEMPTS:
            self.bench([accused])

    def _is_trusted(self, case: _Case) -> bool:
        doubted = {gpu for other in self._cases if other.job is not case.job for gpu in other.suspects}
        return case.gpus <= self._proven - doubted

    def answered(self, job: Job, numbers: Collection[int]) -> None:
        for case in self._cases:
            if case.job is job:
                case.unanswered.difference_update(numbers)

    def finished_batch(self, job: Job, gpus: Collection[Gpu]) -> dict[Gpu, str]:
        """Clear these GPUs. Returns others that are now set aside, each with its last failure."""
        self._proven.update(gpus)
        for case in self._cases:
            case.suspects.difference_update(gpus)
            case.confirmed |= case.job is job and not case.unanswered
            if case.confirmed or case.accused in gpus:
                case.accused = None
        self._cases = [case for case in self._cases if case.suspects or (case.left_out and not case.confirmed)]
        failures: Counter[Gpu] = Counter()
        guilty = {}
        for case in self._cases:
            if case.confirmed and len(case.suspects) == 1:
                (gpu,) = case.suspects
                failures[gpu] += case.failures
                if failures[gpu] >= MAX_ATTEMPTS and gpu not in self.set_aside:
                    guilty[gpu] = case.reason
        self.set_aside.update(guilty)
        return guilty

    def dismiss(self, job: Job, number: int | None = None) -> None:
        """The job is over, or one of its requests was given up, so what failed with it proves nothing."""
        self._cases = [
            case
            for case in self._cases
            if case.job is not job or case.confirmed or (number is not None and number not in case.unanswered)
        ]
