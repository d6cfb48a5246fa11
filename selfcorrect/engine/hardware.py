"""Finds a machine's GPUs and usable dtypes, and explains why torch cannot use a GPU that is installed."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.errors import InputError, describe

ON_PURPOSE = 'To run on CPUs on purpose, set CUDA_VISIBLE_DEVICES="" there.'
_ROOT = Path("/")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0
    bfloat16: bool = False
    logical: bool = False  # Whether Ray lists GPUs that do not exist, as in tests of placement.

    @property
    def cuda(self) -> bool:
        return self.gpus > 0 and not self.logical


def _has_device_files() -> bool:
    return any(_ROOT.glob("dev/nvidia[0-9]*"))


def _has_card() -> bool:
    """Return whether the PCI bus lists an NVIDIA card, even one that has no driver or is hidden from a container."""
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _why_unusable(complaints: list[str]) -> str | None:
    import torch

    # Slurm says NoDevFiles to a job that asked for no GPU.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not (_has_device_files() or _has_card()):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    if not _has_device_files():
        return (
            "there is no /dev/nvidia0 or the like. Install NVIDIA's driver or, in a container, "
            "pass the GPUs in (docker run --gpus all, or a limit of nvidia.com/gpu)"
        )
    return (
        f"CUDA {torch.version.cuda} does not start{''.join(f' ({text[:200]})' for text in complaints[:1])}. "
        "Update NVIDIA's driver or install a torch built for it, and check CUDA_VISIBLE_DEVICES"
    )


def probe() -> Machine | str:
    """Return what torch finds on this machine, or why it cannot use the GPU. Cores and memory come from Ray."""
    import torch

    # torch reports an outdated driver only in a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        features = torch.cpu.get_capabilities()
        bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return _why_unusable([str(each.message) for each in caught]) or Machine(0, 0, bfloat16=bfloat16)
    try:
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return f"CUDA fails ({describe(error)}). Check nvidia-smi, and leave a bad GPU out of CUDA_VISIBLE_DEVICES"
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    for gpu in gpus:
        if torch.version.cuda and 10 * gpu.major + gpu.minor < min(built_for, default=0):
            return f"torch {torch.__version__} has no code for a {gpu.name}. Install a torch built for an older CUDA"
    memory = min(gpu.total_memory for gpu in gpus)
    return Machine(0, 0, len(gpus), memory, bfloat16=all(gpu.major >= 8 for gpu in gpus))


def usable(probed: Machine | str, where: str = "this machine") -> Machine:
    """Return the machine that `probe` found, or raise the problem that it reported."""
    if isinstance(probed, str):
        raise InputError(f"{where} has an NVIDIA GPU that torch cannot use: {probed}. {ON_PURPOSE}")
    return probed


def wide_dtype(machines: Sequence[Machine]) -> str:
    """Return the dtype to use for a model that overflows float16."""
    return "bfloat16" if all(machine.bfloat16 for machine in machines) else "float32"


def usual_dtype(machines: Sequence[Machine]) -> str:
    """Return the default dtype.

    Rounding in bfloat16 can hide a small effect. float16 is eight times as precise, but is fast only on GPUs.
    """
    return "float16" if all(machine.cuda for machine in machines) else "float32"
