"""Runs model-written Python inside bubblewrap, as one process with limits, no network and none of the user's files."""

import errno
import functools
import os
import platform
import shutil
import struct
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from selfcorrect.common.errors import InputError

SECONDS, MEMORY_BYTES = 10, 2**30
PASSED, FAILED, ERROR, TIMEOUT = "pass", "assertion failed", "error", "timeout"
# Passing is not exit code 0, since a program could get that by calling exit() before its tests.
_EXIT_CODES = {70: PASSED, 71: FAILED}
_RUNNER = f"""
import os, resource, sys
program = sys.stdin.read()
for name, limit in dict(AS={MEMORY_BYTES}, CPU={SECONDS}, FSIZE=0, CORE=0, NOFILE=32).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
try:
    exec(compile(program, "program", "exec"), dict(__name__="program"))
except AssertionError:
    os._exit(71)
except BaseException:
    os._exit(1)
os._exit(70)
"""
# The kernel's number for each architecture, and its numbers for clone, clone3, shmget, msgget, fork and vfork. These
# are denied because RLIMIT_NPROC does not bind root, and System V memory is outside RLIMIT_AS.
_DENIED_CALLS = {"x86_64": (0xC000003E, (56, 435, 29, 68, 57, 58)), "aarch64": (0xC00000B7, (220, 435, 194, 186))}


def _seccomp_filter() -> bytes:
    """Return a classic BPF filter (see seccomp(2)) that denies those calls, and all of other architectures and x32."""
    load, jump_if_equal, jump_if_at_least, finish = 0x20, 0x15, 0x35, 0x06
    architecture, calls = _DENIED_CALLS[platform.machine()]
    program = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),
        (jump_if_at_least, len(calls) + 1, 0, 0x40000000),
        *((jump_if_equal, len(calls) - at, 0, call) for at, call in enumerate(calls)),
        (finish, 0, 0, 0x7FFF0000),
        (finish, 0, 0, 0x00050000 | errno.EPERM),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _command(filter_file: int) -> list[str]:
    python = str(Path(sys.executable).resolve())
    # Only libraries and the interpreter are visible, since the rest of its prefix may be the user's home.
    visible = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", f"{sys.base_prefix}/{sys.platlibdir}", python]
    return [
        *["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"],
        *(part for path in dict.fromkeys(visible) for part in ("--ro-bind-try", path, path)),
        *["--setenv", "PYTHONHASHSEED", "0", "--remount-ro", "/", "--chdir", "/", "--seccomp", str(filter_file)],
        *[python, "-S", "-P", "-X", "utf8", "-c", _RUNNER],
    ]


def _run(program: str, errors: int) -> subprocess.CompletedProcess[bytes]:
    with ExitStack() as stack:
        read_end, write_end = os.pipe()
        stack.callback(os.close, read_end)
        with os.fdopen(write_end, "wb") as pipe:
            pipe.write(_seccomp_filter())
        return subprocess.run(
            _command(read_end),
            input=program.encode(errors="replace"),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=[read_end],
            # This is a fallback. The real limit is on CPU time, which does not depend on how busy the machine is.
            timeout=3 * SECONDS,
        )


def outcome_of(program: str) -> str:
    try:
        code = _run(program, subprocess.DEVNULL).returncode
    except subprocess.TimeoutExpired:
        return TIMEOUT
    # bubblewrap reports a signal as 128 plus its number. The limit on time sends SIGKILL or SIGXCPU.
    return TIMEOUT if code in (137, 152) else _EXIT_CODES.get(code, ERROR)


@functools.cache
def require_sandbox() -> None:
    """Raise InputError unless the sandbox works. One that failed to start would mark every program as wrong."""
    reason = None
    if not shutil.which("bwrap"):
        reason = "bubblewrap is not installed (on Debian: apt install bubblewrap)"
    elif platform.machine() not in _DENIED_CALLS:
        reason = f"the sandbox does not support {platform.machine()}"
    elif _EXIT_CODES.get((trial := _run("import math, re, collections", subprocess.PIPE)).returncode) != PASSED:
        reason = f"bubblewrap cannot start here ({trial.stderr.decode(errors='replace').strip()[:200]})"
    if reason:
        raise InputError(f"mbpp is refused: it runs model-written code, and {reason}. Leave out --run-code.")
