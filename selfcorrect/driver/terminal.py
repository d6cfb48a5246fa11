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

from selfcorrect.wording import duration

_LOG_SECONDS = 15
_LOG_WIDTH = 200
_ENOUGH_REQUESTS, _ENOUGH_SHARE = 2000, 0.1


def make_console() -> Console:
    """Markup is off, so that names and models' text stay text."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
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
class Tally:
    """How far a run is. Work is requests weighted by their effort and the size of their model."""

    requests: int
    work: float
    models: int
    requests_done: int = 0
    work_done: float = 0
    models_done: int = 0
    # The first sign of life from a loaded model, and the latest answer. Start-up says nothing about the pace.
    _started_at: float | None = None
    _answered_at: float = 0

    def advance(self, requests: int, work: float) -> None:
        self.requests_done += requests
        self.work_done += work
        self._started_at = self._started_at or time.monotonic()
        if requests:
            self._answered_at = time.monotonic()

    def __str__(self) -> str:
        counts = f"{self.requests_done:,}/{self.requests:,} requests, {self.models_done}/{self.models} models"
        if self._started_at is None:
            return f"{counts}, starting"
        # Reasoning ends in bursts. Between them, and until a few are in, time passes with no work to show for it.
        if self.requests_done < min(_ENOUGH_REQUESTS, _ENOUGH_SHARE * self.requests) or not self.work_done:
            return counts
        pace = (self._answered_at - self._started_at) / self.work_done
        return f"{counts}, about {duration(max(0, self.work - self.work_done) * pace)} left"


@contextmanager
def progress(console: Console, tally: Tally) -> Iterator[Callable[[], None]]:
    """Gives a function that shows the tally: as a bar in a terminal, and elsewhere as a line now and then."""
    if console.is_terminal:
        with Progress(BarColumn(), TextColumn("{task.description}"), console=console, transient=True) as bar:
            task = bar.add_task(str(tally), total=tally.work)
            yield lambda: bar.update(task, completed=tally.work_done, description=str(tally))
        return
    shown_at = -float("inf")

    def log() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _LOG_SECONDS:
            shown_at = time.monotonic()
            console.print(f"{tally.work_done / tally.work:4.0%}  {tally}")

    yield log
