"""Limits torch's threads to the cores that this process really gets.

Between two operations, torch's threads busy-wait for one another. If another program wants the same cores, each spins
while the one that it waits for is not running, and all become ten times slower.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

_WINDOW_SECONDS = 0.6  # Longer than the bursts of Ray's own processes.
_CROWDED = 0.5  # The mean number of threads waiting for a core, above which fewer are used.
# Only trying shows whether the cores are free again. Each failed try doubles the wait for the next.
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 16.0


def seconds_without_a_core() -> float:
    """Return the total time that this process's threads have waited for a core. It is always 0 outside Linux."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


@dataclass
class Threads:
    """Uses `most` threads unless another program needs the cores. Call `adjust` often, from the model's thread."""

    most: int
    clock: Callable[[], float] = time.monotonic
    waited: Callable[[], float] = seconds_without_a_core
    _last: tuple[float, float] | None = None
    _wait: float = _FIRST_WAIT_SECONDS
    _retry_at: float = 0

    def adjust(self, *_: object) -> None:
        now = self.clock()
        if self.most == 1 or (self._last and now - self._last[0] < _WINDOW_SECONDS):
            return
        before, self._last = self._last, (now, self.waited())
        if before is None:
            return
        crowding, count = (self._last[1] - before[1]) / (now - before[0]), torch.get_num_threads()
        if crowding > _CROWDED and count > 1:
            torch.set_num_threads(max(1, count - max(1, round(crowding))))
            self._retry_at, self._wait = now + self._wait, min(_LONGEST_WAIT_SECONDS, 2 * self._wait)
        elif count < self.most and now >= self._retry_at:
            torch.set_num_threads(self.most)
        elif count == self.most:
            self._wait = max(_FIRST_WAIT_SECONDS, self._wait * 0.9)

    def restore(self) -> None:
        if torch.get_num_threads() != self.most:
            torch.set_num_threads(self.most)
        self._last = None
