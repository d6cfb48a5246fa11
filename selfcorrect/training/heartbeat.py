"""Ends a training process that has stopped making progress, so that Ray starts it again from its last state."""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_TIMEOUT_SECONDS: ContextVar[float | None] = ContextVar("timeout_seconds", default=None)


def beat() -> None:
    """Restart the timer. It runs without the GIL, so it also fires in a hung kernel, and prints the stack."""
    if seconds := _TIMEOUT_SECONDS.get():
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)


def pause() -> None:
    """Stop the timer until the next beat, since writing a large model may take any time."""
    if _TIMEOUT_SECONDS.get():
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """End this process if, after the first beat, more than `seconds` pass without another."""
    token = _TIMEOUT_SECONDS.set(seconds)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        _TIMEOUT_SECONDS.reset(token)
