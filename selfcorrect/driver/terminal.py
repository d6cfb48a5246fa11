"""Prints messages, tables and progress, to a terminal or to a job's log."""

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
    """Return a console with markup off, so that names and models' text are printed as they are."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, force_jupyter=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def interrupt_on_termination() -> None:
    """Treat SIGTERM, which `ray job stop` sends, as Ctrl-C. Call it after ray.init, which sets its own handler."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def table(title: str, *headings: str, right: Sequence[str] = ()) -> Table:
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        result.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return result


@dataclass
class ProgressCount:
    """The progress of a run. Work is counted in tokens, weighted by the size of their model."""

    requests: int
    work: float
    models: int
    requests_done: int = 0
    models_done: int = 0
    tokens: int = 0  # The tokens that the models have processed.
    work_under_way: float = 0  # Reasoning whose requests have no outcome yet.
    _work_answered: float = 0
    # The times of the first report from a loaded model, and of the latest that had work to count. The estimate leaves
    # out start-up, and the time spent so far on a batch that is not yet answered.
    _started_at: float | None = None
    _heard_at: float = 0

    @property
    def work_done(self) -> float:
        return min(self.work, self._work_answered + self.work_under_way)

    def advance(self, requests: int, work: float, tokens: int) -> None:
        self.requests_done += requests
        self._work_answered += work
        self.tokens += tokens
        self._started_at = self._started_at or time.monotonic()
        if work or self.work_under_way:
            self._heard_at = time.monotonic()

    def __str__(self) -> str:
        counts = f"{self.requests_done:,}/{self.requests:,} requests, {self.models_done}/{self.models} models"
        if self._started_at is None:
            return f"{counts}, starting"
        if self.tokens:
            counts += f", {self.tokens:,} tokens"
        seconds = self._heard_at - self._started_at
        # Reading the prompts of the first batch that reasons takes time, but counts as no work until it is answered.
        has_pace = self.requests_done > 0 and seconds >= _ENOUGH_SECONDS
        if not self.work_done or not (has_pace or self.work_done >= _ENOUGH_SHARE * self.work):
            return counts
        return f"{counts}, about {duration((self.work - self.work_done) * seconds / self.work_done)} left"


@contextmanager
def progress(console: Console, count: ProgressCount) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the count: as a bar in a terminal, and elsewhere as a line every few seconds."""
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
