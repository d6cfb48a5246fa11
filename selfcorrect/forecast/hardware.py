"""The machines that a sweep is planned for: those named with --hardware, or those found here."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, pick
from selfcorrect.engine.hardware import Machine, probe, usable
from selfcorrect.forecast.timing import DeviceRates, time_device
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.runtime.ray_internals import usable_cpus


class _Card(NamedTuple):
    memory_bytes: float
    flops: float
    bandwidth: float


# One H200 sustained this throughput on a large matrix product, and its bandwidth is assumed. The others are
# scaled from it by their makers' peak figures.
_CARDS = {
    "h200": _Card(150e9, 659e12, 3e12),
    "h100": _Card(85e9, 659e12, 2.1e12),
    "a100": _Card(85e9, 208e12, 1.3e12),
}
_FLOAT32_SLOWDOWN = 15
_MOST_DEVICES = 10_000


@dataclass(frozen=True)
class Hardware:
    name: str
    machines: list[Machine]
    card: _Card | None = None  # The named GPU's figures. Without them, this machine is timed.

    @property
    def is_gpu(self) -> bool:
        return self.machines[0].cuda

    @property
    def count(self) -> int:
        """The number of GPUs or, if there are none, of CPU cores."""
        return sum(machine.gpus if self.is_gpu else machine.cpus for machine in self.machines)

    def rates(self, dtype: str) -> DeviceRates:
        """Return the speeds of one GPU or CPU core."""
        if self.card is None:
            return time_device(dtype, cuda=self.is_gpu)
        float32 = self.card.flops / _FLOAT32_SLOWDOWN
        return DeviceRates(float32 if dtype == "float32" else self.card.flops, float32, self.card.bandwidth)


@dataclass(kw_only=True)
class PlannedCluster(Cluster):
    """Stands in for the cluster, so that a plan gets the dtype and engine that a run would get on that hardware."""

    hardware: Hardware

    is_imagined = True

    @property
    def known_machines(self) -> list[Machine]:
        return self.hardware.machines


def _cpus(cores: int | None) -> Hardware:
    import torch

    cores = cores or usable_cpus()
    features = torch.cpu.get_capabilities()
    bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    machine = Machine(cores, psutil.virtual_memory().total, bfloat16=bfloat16)
    return Hardware(f"{counted(cores, 'core')} like this machine's", [machine])


def _found(cluster: Cluster) -> Hardware:
    here = usable(probe())
    if not cluster.joined:
        here = replace(here, gpu_bytes=cluster.gpu_bytes or here.gpu_bytes)
        return Hardware(f"this machine's {counted(here.gpus, 'GPU')}", [here]) if here.cuda else _cpus(None)
    found = Hardware("the Ray cluster", [each if each.cuda else replace(each, gpus=0) for each in cluster.machines])
    if found.is_gpu and not here.cuda:
        raise InputError("the cluster's GPUs cannot be timed from this machine. Name them, as in --hardware 8xH100.")
    return replace(found, name=f"the Ray cluster's {counted(found.count, 'GPU' if found.is_gpu else 'core')}")


def choose_hardware(text: str | None, cluster: Cluster) -> Hardware:
    if text is None:
        return _found(cluster)
    match = re.fullmatch(r"(?:(\d{1,9}) ?[x×] ?)?(.*)", text.strip(), re.IGNORECASE | re.DOTALL)
    assert match is not None
    count = int(match[1]) if match[1] else None
    kind = pick(match[2], [*_CARDS, "cpu"], "hardware")
    if count is not None and not 1 <= count <= _MOST_DEVICES:
        raise InputError(f"--hardware counts {count:,} devices, and must count from 1 to {_MOST_DEVICES:,}.")
    if kind == "cpu":
        return _cpus(count)
    card = _CARDS[kind]
    machine = Machine(0, 0, count or 1, cluster.gpu_bytes or int(card.memory_bytes), bfloat16=True)
    return Hardware(counted(machine.gpus, kind.upper()), [machine], card)
