"""Finds vLLM, runs it as a child process, and explains why it ended. This module does not import torch or vLLM."""

import json
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from selfcorrect.common.errors import ModelError, describe

OLDEST = (0, 32)
HOW_TO_GET = "Install it with `pip install vllm`, or give --vllm-python the Python that has it"
_BRIDGE = Path(__file__).with_name("bridge.py")
_DESCRIBE_SECONDS, _CLOSE_SECONDS = 600, 30
_LOG_BYTES = 2**18
_RAISED = re.compile(r"\b([A-Z]\w*(?:Error|Exception)): (.+(?:\n  Value error, .+)?)")
# What vLLM's outer processes say when an inner one has failed.
_SECOND_HAND = re.compile(r"root cause|EngineDead|background process|Worker failed with|cancelled", re.IGNORECASE)
_LACKS_MEMORY = re.compile(r"out of memory|allocate memory|less than (?:desired|requested)", re.IGNORECASE)
_LACKS_CACHE = re.compile(r"No available memory|KV cache is needed")
_KILLED_CORE = re.compile(r"Failed core proc\(s\): \{[^}]*: -(\d+)")
_REFUSALS = ("ValueError", "ValidationError", "NotImplementedError", "KeyError", "ModuleNotFoundError", "ImportError")


@dataclass(frozen=True)
class Installation:
    version: str
    device: str  # cuda or cpu. It is empty where the build has no code for the machine.
    architectures: frozenset[str]

    def why_unsupported(self, classes: Sequence[str]) -> str | None:
        """Return why this vLLM cannot run a model whose config.json names these architectures, or None if it can."""
        if self.architectures.intersection(classes):
            return None
        return f"vLLM {self.version} has no code for {classes[0] if classes else 'a model that names no architecture'}"


def _command(python: str | None, *arguments: str) -> dict[str, Any]:
    # Ray puts its own libraries on PYTHONPATH, and they would hide those of another environment.
    foreign = {"PYTHONPATH", "PYTHONHOME"} if python else set()
    environment = {name: value for name, value in os.environ.items() if name not in foreign}
    return {"args": [python or sys.executable, str(_BRIDGE), *arguments], "env": environment | {"PYTHONSAFEPATH": "1"}}


def _cause(log: str) -> tuple[str, str]:
    """Return the type and text of the error that began a failure, or else "" and the log's last line."""
    # vLLM warns, with a traceback, of each optional library that it cannot import.
    errors = "\n".join(line for line in log.splitlines() if "WARNING" not in line)
    if raised := [each for each in _RAISED.findall(errors) if not _SECOND_HAND.search("".join(each))]:
        kind, text = raised[-1]
        text = text.rpartition("Value error, ")[2].partition(" [type=")[0]  # Strip pydantic's wrapping.
        return kind, " ".join(text.split())[:220].rstrip(".")
    return "", log.strip().rpartition("\n")[2][:220]


def find_vllm(python: str | None) -> Installation | str:
    """Return the vLLM that this Python has (by default, the running one), or why it has no usable one."""
    if python is None and not find_spec("vllm"):
        return "vLLM is not installed"
    try:
        ended = subprocess.run(
            **_command(python, "describe"), capture_output=True, text=True, errors="replace", timeout=_DESCRIBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{python or sys.executable} does not start ({describe(error, 160)})"
    try:
        found = json.loads(ended.stdout.strip().rpartition("\n")[2])
        installation = Installation(found["version"], found["device"], frozenset(found["architectures"]))
    except (ValueError, TypeError, KeyError):
        return f"{python or sys.executable} cannot import vLLM ({_cause(ended.stderr)[1] or 'it says nothing'})"
    if tuple(map(int, re.findall(r"\d+", installation.version)[:2])) < OLDEST:
        return f"vLLM {installation.version} is older than {OLDEST[0]}.{OLDEST[1]}"
    return installation


def _listen(process: subprocess.Popen[str], inbox: "queue.SimpleQueue[Any]") -> None:
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            with suppress(ValueError):  # A script that starts vLLM's Python may print too.
                if isinstance(message := json.loads(line), dict):
                    inbox.put(message)
    inbox.put(None)


def _end(process: subprocess.Popen[str], listener: threading.Thread) -> None:
    assert process.stdin is not None
    with suppress(OSError):
        process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLOSE_SECONDS)
    listener.join(_CLOSE_SECONDS)


class VllmProcess:
    """A running vLLM. It ends, with its children, when it is closed or garbage-collected, or this process dies."""

    def __init__(self, python: str | None, files: Sequence[Path], settings: Mapping[str, Any]) -> None:
        """Start vLLM on a folder of links to `files`.

        In the checkpoint's own folder it would read stray weights too.
        """
        folder = Path(tempfile.mkdtemp(prefix="selfcorrect-vllm-"))
        for path in files:
            (folder / path.name).symlink_to(path.absolute())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process: subprocess.Popen[str] = subprocess.Popen(
            **_command(python, "serve", str(folder)), **pipes, text=True, errors="replace", start_new_session=True
        )
        # A thread reaps the process, since a zombie would still count as running.
        threading.Thread(target=self._process.wait, daemon=True).start()
        listener = threading.Thread(target=_listen, args=(self._process, self._inbox), daemon=True)
        listener.start()
        self.close = weakref.finalize(self, _end, self._process, listener)
        self._has_started = False
        self.send({**settings, "model": {**settings["model"], "model": str(folder)}})
        self.version: str = self.receive()["version"]
        self._has_started = True

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_news(self) -> bool:
        return not self._inbox.empty()

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` will say why.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        if (message := self._inbox.get()) is None:
            self.close()
            raise self._failure()
        return message

    def _failure(self) -> Exception:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        with tempfile.NamedTemporaryFile(prefix="selfcorrect-vllm-", suffix=".log", delete=False) as kept:
            kept.write(log := self._log.read())
        (kind, text), where = _cause(log.decode(errors="replace")), f"Its log is {kept.name} on {socket.gethostname()}"
        if _LACKS_MEMORY.search(text):
            return MemoryError(f"vLLM has too little memory. Give more --shards, or free the device. {where}. {text}")
        if _LACKS_CACHE.search(text):  # No smaller batch would help.
            advice = "Give more --shards, or fewer --cot-tokens"
            return ModelError(f"vLLM has too little memory for the cache of one conversation. {advice}. {where}")
        killed = _KILLED_CORE.search(log.decode(errors="replace"))
        if (signal := int(killed[1]) if killed else -(self._process.returncode or 0)) > 0:
            return RuntimeError(f"vLLM was ended by signal {signal}, perhaps for lack of main memory. {where}")
        if kind in _REFUSALS and not self._has_started:
            return ModelError(f"vLLM cannot load it ({text}). Try another --dtype, --engine or vLLM. {where}")
        return RuntimeError(f"vLLM failed ({f'{kind}: ' if kind else ''}{text}). {where}")
