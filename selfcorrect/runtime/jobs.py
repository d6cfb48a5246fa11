"""Cuts one model's outstanding requests into batches, and queues them again after a failure."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from selfcorrect.common.requests import Request
from selfcorrect.engine.contract import Source

MAX_ATTEMPTS = 3
_MAX_HALVINGS = 12
_MIN_BATCH = 64
_SPLIT_INTO = 8
# Writing this many tokens takes about as long as scoring one prompt.
TOKENS_PER_PROMPT = 24


def effort(request: Request) -> float:
    """Return a request's rough cost, where scoring a prompt costs 1."""
    return 1 if request.reasoning is None else 3 + request.reasoning.max_tokens / TOKENS_PER_PROMPT


@dataclass(eq=False)
class JobBatch:
    numbers: list[int]  # Indices into the job's requests.
    failures: int = 0
    halvings: int = 0
    answered: set[int] = field(default_factory=set)
    unfinished: int = 0  # The tokens written so far for the unanswered requests.

    @property
    def unanswered(self) -> list[int]:
        return [number for number in self.numbers if number not in self.answered]

    @property
    def is_last_attempt(self) -> bool:
        return len(self.unanswered) == 1 and self.failures + 1 >= MAX_ATTEMPTS


@dataclass(eq=False)
class Job:
    """The requests that one model has yet to answer.

    `numbers` are indices into `requests`, which all jobs share. They are served in order, and neighbours go into one
    batch, so requests that share a prefix should be neighbours.
    """

    name: str
    source: Source
    shards: int
    requests: Sequence[Request]
    numbers: NDArray[np.int64]
    # This gives further requests once all are answered and reported, while the model is still loaded.
    more: Callable[[], NDArray[np.int64]] | None = None
    halvings: int = 0
    load_failures: int = 0
    exchange_failures: int = 0
    num_given_up: int = 0
    is_cancelled: bool = False
    _retries: deque[JobBatch] = field(default_factory=deque)

    @property
    def num_waiting(self) -> int:
        return len(self.numbers) + sum(len(batch.numbers) for batch in self._retries)

    def take(self, largest: int, replicas: int) -> JobBatch | None:
        """Return the next batch. With several replicas, batches shrink towards the end, so that all finish together."""
        if self._retries:
            batch = self._retries.popleft()
        elif len(self.numbers):
            share = len(self.numbers) if replicas == 1 else max(_MIN_BATCH, len(self.numbers) // (4 * replicas))
            size = max(1, min(largest >> self.halvings, share))
            batch, self.numbers = JobBatch(self.numbers[:size].tolist()), self.numbers[size:]
        else:
            return None
        batch.halvings = self.halvings
        return batch

    def put_back(self, batch: JobBatch, parts: int = 1, failures: int | None = None) -> None:
        """Queue what is unanswered in a batch, ahead of new work."""
        if left := batch.unanswered:
            failures = batch.failures if failures is None else failures
            pieces = np.array_split(left, min(parts, len(left)))
            self._retries.extendleft(JobBatch(piece.tolist(), failures) for piece in reversed(pieces))

    def reset_attempts(self) -> None:
        """Reset the counts of failed attempts, since a bad device may have caused them."""
        self.load_failures = 0
        for batch in self._retries:
            batch.failures = 0

    def failed(self, batch: JobBatch, *, out_of_memory: bool) -> int | None:
        """Queue a failed batch again. If it is one request that has failed too often, return that request's number."""
        left = batch.unanswered
        if out_of_memory and len(left) > 1:
            self.halvings = min(_MAX_HALVINGS, max(self.halvings, batch.halvings + 1))
            self.put_back(batch, parts=2)
        elif len(left) > 1 and batch.failures:
            # A second failure is probably caused by one request. Splitting the batch finds out which.
            self.put_back(batch, parts=_SPLIT_INTO)
        elif batch.is_last_attempt:
            self.num_given_up += 1
            return left[0]
        else:
            self.put_back(batch, failures=batch.failures + 1)
        return None
