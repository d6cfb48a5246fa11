"""Joins the Ray that is running or that RAY_ADDRESS names, or else starts a private one, and lists its machines."""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psutil

from selfcorrect.common.errors import ClusterError, InputError, describe
from selfcorrect.common.formatting import counted
from selfcorrect.engine.hardware import ON_PURPOSE, Machine, probe, usable, usual_dtype, wide_dtype
from selfcorrect.runtime import ray_internals
from selfcorrect.runtime.local import private_environment
from selfcorrect.runtime.placement import Devices
from selfcorrect.runtime.watchdog import watch_over

GROWTH_SECONDS = 1800
_OBJECT_STORE_BYTES = 512 * 2**20
_SERVICES = ("raylet", "gcs_server")  # Ray does not start these again, and cannot work without them.
T = TypeVar("T")
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


def _is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _services_among(processes: set[psutil.Process]) -> list[psutil.Process]:
    services = []
    for process in processes:
        with suppress(psutil.Error):
            if process.name() in _SERVICES:
                services.append(process)
    return services


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def permanent_working_folder() -> Path:
    """Return the current folder or, if that is Ray's temporary copy of a --working-dir, the head node's folder."""
    here = Path.cwd()
    if "working_dir_files" not in here.parts:
        return here
    for parent in psutil.Process().parents():
        if parent.name() == "raylet":
            return Path(parent.cwd())
    raise InputError("this job runs in a temporary copy that Ray will delete. Give --out an absolute path.")


@dataclass
class Cluster:
    """A Ray cluster. It is joined or started only when something first needs it."""

    say: Callable[[str], None]
    gpu_bytes: int | None = None
    min_cpus: int = 1
    joined: bool = field(
        default_factory=lambda: _is_running() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    )
    _undo: ExitStack = field(default_factory=ExitStack)
    _services: list[psutil.Process] = field(default_factory=list)  # The essential processes of a private Ray.

    is_imagined = False  # Whether the machines are only described, for a plan, and do not exist.

    @cached_property
    def _this_machine(self) -> Machine:
        return usable(probe())

    @cached_property
    def _ray(self) -> Any:
        if _is_running():  # This Ray is the caller's, so it is never shut down.
            return sys.modules["ray"]
        if not self.joined:
            return self._start_private()
        import ray

        try:
            ray.init(**_QUIET)
        except Exception as error:
            raise InputError(
                f"cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']} ({describe(error, 200)}). "
                "Check its address and token, or unset RAY_ADDRESS to run on this machine."
            ) from error
        self._undo.callback(ray.shutdown)
        return ray

    def _start_private(self) -> Any:
        home, earlier_children = os.environ.get("HOME", ""), set(psutil.Process().children(recursive=True))
        gpus, settings = self._this_machine.gpus, private_environment() | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._undo.enter_context(ray_internals.configured_by(settings))
        import ray

        try:
            ray.init(
                # With None, Ray might use the address that a dead head node left behind.
                address="local",
                include_dashboard=False,
                num_gpus=gpus,
                # Shards may share cores here, so that any split can be tried on any machine.
                num_cpus=max(self.min_cpus, ray_internals.usable_cpus()),
                object_store_memory=_OBJECT_STORE_BYTES,
                **_QUIET,
            )
        finally:
            os.environ["HOME"] = home
        processes = set(psutil.Process().children(recursive=True)) - earlier_children
        watchdog, self._services = watch_over(processes), _services_among(processes)
        self._undo.callback(self._services.clear)
        self._undo.callback(watchdog.communicate)
        self._undo.callback(ray.shutdown)
        return ray

    def close(self) -> None:
        self._undo.close()

    def is_reachable(self) -> bool:
        """Return False if a private Ray has lost one of its processes, after which calls to it may block."""
        return all(map(_is_alive, self._services))

    def check_alive(self) -> None:
        """Raise if a private Ray has died. Unlike a cluster, it will never get another node."""
        if self._services and not (self.is_reachable() and any(node["Alive"] for node in self._ray.nodes())):
            raise ClusterError(
                "the Ray that this run started has died, as it may when the machine runs out of memory. "
                "What was computed is stored, and the same command continues."
            )

    def _nodes_with(self, resource: str) -> list[dict[str, Any]]:
        self.check_alive()
        return [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1]

    def _autoscaler_limit(self, resource: str) -> int:
        return int(ray_internals.autoscaler_limits().get(resource, 0)) if self.joined and self._ray else 0

    @cached_property
    def _resource(self) -> str:
        """The Ray resource that models run on: GPU if the cluster has or can add any.

        This waits until a node has it.
        """
        resource = "GPU" if self._nodes_with("GPU") or self._autoscaler_limit("GPU") else "CPU"
        if not self._nodes_with(resource):
            if not self._autoscaler_limit(resource):
                raise InputError("the Ray cluster has no CPUs or GPUs for work. Add a worker node.")
            self.say(f"Waiting up to {GROWTH_SECONDS // 60} min for the cluster to add a node with a {resource}.")
            demand = self._task(probe).options(**{f"num_{resource.lower()}s": 1}).remote()
            if not self._ray.wait([demand], timeout=GROWTH_SECONDS)[0]:
                raise InputError(f"the cluster added no node with a {resource}. Check its autoscaler and quota.")
        return resource

    def _task(self, function: Callable[..., object]) -> Any:
        # With this setting on, Ray empties CUDA_VISIBLE_DEVICES in a task without GPUs, as if the user had.
        as_started = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
        return self._ray.remote(num_cpus=0, max_calls=1, runtime_env=as_started)(function)

    def _ask(self, nodes: list[dict[str, Any]], function: Callable[..., T], *arguments: object) -> list[T]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task, places = self._task(function), (NodeAffinitySchedulingStrategy(n["NodeID"], soft=False) for n in nodes)
        return list(self._ray.get([task.options(scheduling_strategy=place).remote(*arguments) for place in places]))

    def ask_each_machine(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Run a function on each machine that will hold models, and return the results. This starts no private Ray."""
        nodes = self._nodes_with(self._resource) if self.joined else []
        return self._ask(nodes, function, *arguments) if nodes else [function(*arguments)]

    @cached_property
    def machines(self) -> list[Machine]:
        """The machines that will hold models."""
        nodes = self._nodes_with(self._resource)
        found: Sequence[Machine | str] = self._ask(nodes, probe) if self.joined else [self._this_machine]
        return [self._machine(node, probed) for node, probed in zip(nodes, found, strict=True)]

    def _machine(self, node: dict[str, Any], found: Machine | str) -> Machine:
        resources, address = node["Resources"], node["NodeManagerAddress"]
        probed = usable(found, f"the node {address}")
        gpus, gpu_bytes = int(resources.get("GPU", 0)), self.gpu_bytes or probed.gpu_bytes
        if gpus and not gpu_bytes:
            raise InputError(
                f"Ray lists GPUs on {address}, but torch finds none there. "
                "Install a CUDA build of torch on every node, and check CUDA_VISIBLE_DEVICES."
            )
        if probed.gpus and not gpus:
            raise InputError(
                f"the node {address} has {counted(probed.gpus, 'GPU')}, but Ray was started there with none. "
                f"Start it with --num-gpus {probed.gpus}. {ON_PURPOSE}"
            )
        if logical := bool(gpus and not probed.gpus):
            self.say(f"The GPUs that Ray lists on {address} are only logical, so models run on its CPUs.")
        cpus, memory = int(resources.get("CPU", 0)), int(resources["memory"] + resources.get("object_store_memory", 0))
        return replace(probed, cpus=cpus, memory_bytes=memory, gpus=gpus, gpu_bytes=gpu_bytes, logical=logical)

    @property
    def known_machines(self) -> list[Machine]:
        """The machines, without starting a private Ray to learn of them."""
        return self.machines if self.joined else [self._this_machine]

    @property
    def has_gpus(self) -> bool:
        return all(machine.cuda for machine in self.known_machines)

    def default_dtype(self) -> str:
        return usual_dtype(self.known_machines)

    def wide_dtype(self) -> str:
        return wide_dtype(self.known_machines)

    def count(self, devices: Devices, *, grown: bool = True) -> int:
        """Return how many devices the cluster has now or, with `grown`, could have after autoscaling."""
        now = sum(devices.count_in(node["Resources"][devices.resource]) for node in self._nodes_with(devices.resource))
        return max(now, devices.count_in(self._autoscaler_limit(devices.resource))) if grown else now
