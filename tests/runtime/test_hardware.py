"""A made-up /dev and /sys, and a made-up CUDA, stand for machines that have a GPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from selfcorrect.common.errors import InputError
from selfcorrect.engine.hardware import Machine, probe
from selfcorrect.runtime.cluster import Cluster

CARD = {"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}
BRIDGE = CARD | {"sys/bus/pci/devices/a/class": "0x060400\n"}
DRIVEN = CARD | {"dev/nvidia3": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(files, cuda="13.0", capability=None):
        def is_available():
            if not capability:
                warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
            return bool(capability)

        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        major, minor = capability or (0, 0)
        gpu = SimpleNamespace(name="card", major=major, minor=minor, total_memory=10**10)
        monkeypatch.setattr("selfcorrect.engine.hardware._ROOT", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
        return Cluster(print, joined=False)

    return build


@pytest.mark.parametrize(
    ("files", "cuda", "capability", "advice"),
    [
        (DRIVEN, None, None, "Install a CUDA build"),
        (CARD, "13.0", None, "--gpus all"),
        (DRIVEN, "13.0", None, "too old.*Update NVIDIA's driver"),
        (DRIVEN, "13.0", (7, 0), "no code for a card"),
    ],
)
def test_gpu_that_torch_cannot_use_stops_the_run(files, cuda, capability, advice, machine):
    with pytest.raises(InputError, match=f'{advice}.*CUDA_VISIBLE_DEVICES=""'):
        machine(files, cuda, capability).default_dtype()


@pytest.mark.parametrize(("files", "hidden"), [(DRIVEN, True), (BRIDGE, False), ({}, False)])
def test_cpus_are_used_where_there_is_no_gpu_or_the_user_hides_it(files, hidden, machine, monkeypatch):
    cluster = machine(files)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe().gpus == 0
    assert cluster.default_dtype() == "float32"
    assert cluster.wide_dtype() != "float16"


@pytest.mark.parametrize(("capability", "wide"), [((7, 5), "float32"), ((9, 0), "bfloat16")])
def test_gpus_default_to_float16(capability, wide, machine):
    cluster = machine(DRIVEN, capability=capability)
    assert (cluster.default_dtype(), cluster.wide_dtype()) == ("float16", wide)


def node(gpus):
    return {"NodeManagerAddress": "node-a", "Resources": {"CPU": 4, "GPU": gpus, "memory": 10**10}}


@pytest.mark.parametrize(
    ("listed", "found", "message"),
    [
        (0, Machine(0, 0, 2, 10**10), "node-a has 2 GPUs, but Ray was started there with none"),
        (2, Machine(0, 0), "Ray lists GPUs on node-a, but torch finds none"),
        (2, "its driver is old", "node-a has an NVIDIA GPU that torch cannot use: its driver is old"),
    ],
)
def test_ray_and_torch_must_agree_on_a_node(listed, found, message):
    with pytest.raises(InputError, match=message):
        Cluster(print, joined=True)._machine(node(listed), found)


def test_logical_gpus_are_announced_and_do_not_get_float16():
    said = []
    cluster = Cluster(said.append, gpu_bytes=10**9, joined=True)
    cluster.machines = [cluster._machine(node(2), Machine(0, 0))]
    assert (cluster.default_dtype(), "run on its CPUs" in said[0]) == ("float32", True)
