"""Ends a private Ray's processes if the driver is killed.

The system ends the driver's own children. Ray's two agents are grandchildren, and would stay on, waiting to
report the death to a server that died with it.
"""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def watch_over(processes: Iterable[psutil.Process]) -> subprocess.Popen[bytes]:
    """Start a process that kills `processes` when its input closes, which happens however this process ends."""
    # The start time guards against an id that the system has since given to another process.
    names = [f"{process.pid}:{process.create_time()}" for process in processes]
    command = [sys.executable, "-m", __name__, *names]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


if __name__ == "__main__":
    watched = []
    for pid, started in (name.split(":") for name in sys.argv[1:]):
        with suppress(psutil.Error):
            if abs((process := psutil.Process(int(pid))).create_time() - float(started)) < 1:
                watched.append(process)
    sys.stdin.read()
    for process in watched:
        with suppress(psutil.Error):
            process.kill()
