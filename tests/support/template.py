"""Real processes that skip the ten seconds of importing torch and transformers, by being forked from one that has.

    python -m tests.support.template FOLDER          is that process, and listens in FOLDER.
    python template.py FOLDER SCRIPT [ARGUMENT...]   stands in for a fork that runs the script, and ends with it.

The hub's client has read its variables by then, so a test of those needs a fresh process. Ray and MLflow have not.
"""

import gc
import importlib
import os
import runpy
import shlex
import signal
import site
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

READY = "ready to fork"
_IMPORTED = (
    "matplotlib.figure",
    "scipy.stats",
    "selfcorrect.engine.builtin.loading",
    "selfcorrect.models.inspection",
    "selfcorrect.training.trainers",
    "transformers.models.llama.modeling_llama",
    "selfcorrect.training.trainers",
)


class Fork:
    """As much of a `subprocess.Popen` as the tests use. It is killed if the process that asked for it ends."""

    def __init__(self, folder, arguments, cwd, env, log=None):
        self._keeper, self.returncode = Client(str(Path(folder, "socket"))), None
        self._keeper.send((os.getpid(), arguments, cwd, env, log))
        self.pid = self._keeper.recv()

    def wait(self, timeout=None):
        if self.returncode is None and self._keeper.poll(timeout):
            self.returncode = self._keeper.recv()
        return self.returncode

    def poll(self):
        return self.wait(0)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fork_behind(folder, pid):
    """The id of the fork for which that process stands in, if it does."""
    with suppress(FileNotFoundError):
        return int(Path(folder, str(pid)).readlink().name)


def fork_workers(runtime_env):
    """For RAY_RUNTIME_ENV_HOOK, which Ray calls on a driver's runtime environment."""
    stand_in = sys.executable, "-IS", __file__, os.environ["TEMPLATE_FOLDER"]
    return {**(runtime_env or {}), "py_executable": shlex.join(stand_in)}


def _kill_when_closed(connection, pid):
    connection.poll(None)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _keep(connection, pid, link):
    """Only a parent learns how a process ended, so each fork has one that tells."""
    try:
        if link:
            link.symlink_to(str(pid))
        connection.send(pid)
        threading.Thread(target=_kill_when_closed, args=(connection, pid), daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if link:
            link.unlink()
        connection.send(status)
    finally:
        os._exit(0)


def _become(arguments, cwd, env, log):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path[:1] = [str(cwd if is_module else Path(sys.argv[0]).parent), *env["PYTHONPATH"].split(os.pathsep)]
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def _serve(folder):
    """Returns only in a fork, with what it was asked to be."""
    gc.disable()
    for name in _IMPORTED:
        importlib.import_module(name)
    assert not sys.modules.keys() & {"ray", "mlflow"}, "they would keep this process's settings"
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = Listener(str(folder / "socket"), backlog=16)
    print(READY, flush=True)
    while True:
        with listener.accept() as connection:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                asker, *command, log = connection.recv()
                if pid := os.fork():
                    _keep(connection, pid, None if log else folder / str(asker))
                return *command, log


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(Fork(sys.argv[1], sys.argv[2:], Path.cwd(), dict(os.environ)).wait())
    _become(*_serve(Path(sys.argv[1])))
