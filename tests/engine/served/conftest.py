import threading
import time

import pytest

from selfcorrect.engine.served import connection
from tests.support.chat_server import ChatServer


@pytest.fixture
def chat():
    with ChatServer() as server:
        yield server


class Clock:
    """Sleeping takes almost no time, and moves the clock on."""

    time = staticmethod(time.time)

    def __init__(self):
        self.slept, self._lock = 0, threading.Lock()

    def monotonic(self):
        return time.monotonic() + self.slept

    def sleep(self, seconds):
        time.sleep(0.0002)
        with self._lock:
            self.slept += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(connection, "time", clock := Clock())
    return clock
