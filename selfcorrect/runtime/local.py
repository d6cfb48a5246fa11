"""Settings under which a Ray on this machine listens on loopback only and contacts nothing.

Run as `python -m selfcorrect.runtime.local COMMAND...`, it gives them to that command.
"""

import os
import site
import sys
from pathlib import Path

from selfcorrect.common.files import cache_folder, write_atomically

_REAL_HOME = "SELFCORRECT_REAL_HOME"


def private_environment() -> dict[str, str]:
    """Return the environment variables for a private Ray. Set them before importing Ray, which reads some on import."""
    # Ray asks cloud metadata addresses who hosts it, even with usage statistics off, unless this file
    # is in its home folder. It gets a home of its own, since the user's is not ours to write in.
    home = cache_folder().resolve() / "ray-home"
    write_atomically(home / "ray_bootstrap_config.yaml", b"{}\n")
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {
        "HOME": str(home),
        _REAL_HOME: str(Path.home()),
        "XDG_CACHE_HOME": caches,
        "HF_HOME": os.environ.get("HF_HOME") or f"{caches}/huggingface",
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        # Despite its name this applies on Linux too. An address of 127.0.0.1 alone is rewritten.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head reports once that reporting is off. Nothing listens on this port.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


def restore_home() -> None:
    """Set HOME back to the user's. A job inherits Ray's private home, which lacks the user's credentials and files."""
    if home := os.environ.get(_REAL_HOME):
        os.environ["HOME"] = home


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | private_environment())
