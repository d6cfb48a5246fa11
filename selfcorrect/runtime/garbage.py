"""Keeps Python's garbage collector off the many objects that torch, transformers and MLflow import."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def collect_rarely() -> None:
    """For a process that is ours alone. By default they are walked again and again, and several times more at exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
