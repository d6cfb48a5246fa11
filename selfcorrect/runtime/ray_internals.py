"""Every use of Ray's private interface. pyproject.toml bounds Ray's version, and a test covers each function."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def autoscaler_limits() -> dict[str, float]:
    """Return the most of each resource that the cluster may grow to. The result is empty without an autoscaler."""
    from ray._private import state

    return dict(state.state.get_max_resources_from_cluster_config() or {})


def usable_cpus() -> int:
    """Return the number of CPUs as Ray counts them, within a container's quota."""
    from ray._private import utils

    return int(utils.get_num_cpus())


def _read_environment_again() -> None:
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    ray_constants.ENABLE_RAY_CLUSTER = os.environ.get(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "1") in ("1", "true")
    # In this order, or a thread that is still ending would look for a token that is gone.
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def configured_by(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and make Ray read them again on entry and on exit.

    Ray normally reads them once, and the caller may have used it before, or may start its own afterwards.
    """
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    _read_environment_again()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        _read_environment_again()
