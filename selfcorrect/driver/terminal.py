"""Messages and progress, for a terminal or a job's log."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from selfcorrect.common.formatting import duration

_LOG_SECONDS = 8
_LOG_WIDTH = 200
_ENOUGH_SECONDS, _ENOUGH_SHARE = 30, 0.1


def make_console(*, quiet: bool = False) -> Console:
    """Markup is off, so that names and models' text stay text."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, force_jupyter=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def interrupt_on_termination() -> None:
    """`ray job stop` sends SIGTERM. Call this after ray.init, which replaces any earlier handler."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def table(title: str, *headings: str, right: Sequence[str] = ()) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        result.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return result


@dataclass
class ProgressCount:
    """How far a run is. Work is tokens, weighted by the size of their model."""

    requests: int
    work: float
    models: int
    requests_done: int = 0
    models_done: int = 0
    tokens: int = 0  # Run through the models.
    work_under_way: float = 0  # Reasoning whose requests have no outcome yet.
    _work_answered: float = 0
    # The first and the latest sign of life from a loaded model. Start-up says nothing about the pace.
    _started_at: float | None = None
    _heard_at: float = 0

    @property
    def work_done(self) -> float:
        return min(self.work, self._work_answered + self.work_under_way)

    def advance(self, requests: int, work: float, tokens: int) -> None:
        self.requests_done += requests
        self._work_answered += work
        self.tokens += tokens
        self._heard_at = time.monotonic()
        self._started_at = self._started_at or self._heard_at

    def __str__(self) -> str:
        counts = f"{self.requests_done:,}/{self.requests:,} requests, {self.models_done}/{self.models} models"
        if self._started_at is None:
            return f"{counts}, starting"
        counts += f", {self.tokens:,} tokens" if self.tokens else ""
        seconds = self._heard_at - self._started_at
        if not self.work_done or (seconds < _ENOUGH_SECONDS and self.work_done < _ENOUGH_SHARE * self.work):
            return counts
        return f"{counts}, about {duration((self.work - self.work_done) * seconds / self.work_done)} left"


@contextmanager
def progress(console: Console, count: ProgressCount) -> Iterator[Callable[[], None]]:
    """Gives a function that shows the count: as a bar in a terminal, and elsewhere as a line now and then."""
    if console.is_terminal:
        with Progress(BarColumn(), TextColumn("{task.description}"), console=console, transient=True) as bar:
            task = bar.add_task(str(count), total=count.work)
            yield lambda: bar.update(task, total=count.work, completed=count.work_done, description=str(count))
        return
    shown_at = -float("inf")

    def log() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _LOG_SECONDS:
            shown_at = time.monotonic()
            console.print(f"{count.work_done / count.work:4.0%}  {count}")

    yield log
