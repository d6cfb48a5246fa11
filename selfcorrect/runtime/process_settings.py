"""Process-wide settings: tuning a process that is ours, and restoring one that is the caller's."""

import atexit
import gc
import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from selfcorrect.common.hub_settings import quiet_hub

_LOGGERS = ("mlflow", "alembic", "urllib3", "ray", "transformers", "pooch")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def collect_rarely() -> None:
    """Run Python's garbage collector less often, and not at exit. Use this only in a process that is ours alone.

    By default it walks the many objects that torch, transformers and MLflow import, again and again.
    """
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Restore the environment, signal handlers, log levels and random state on exit. Ray and MLflow change them."""
    from selfcorrect.runtime.local import restore_home

    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(random.setstate, random.getstate())
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) is not None:
                    undo.callback(signal.signal, number, handler)
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(logger.setLevel, logger.level)
        restore_home()
        undo.enter_context(quiet_hub())
        yield
