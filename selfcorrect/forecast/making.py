"""How long it takes to make a size, and whether there is the memory for it."""

from selfcorrect.common.formatting import short_bytes
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.runtime.placement import WEIGHT_SHARE
from selfcorrect.training.sizes import Cut, making_flops, typical_narrowing_bytes

# Of a large product's rate. The CPU's is fitted to the runs in docs/sizes.md, and the GPU's is assumed.
_CPU_SHARE, _GPU_SHARE = 0.6, 0.35
_START_SECONDS, _DISK_BYTES_PER_SECOND = 20, 5e8
_BYTES_MOVED = 12  # For each parameter: the parent is read, and its child is written, read and written again.


def making_problem(parent: int, size: int, cut: Cut, hardware: Hardware, value_bytes: int) -> str | None:
    """Why these GPUs could not cut a parent of a typical shape to this size, if they could not."""
    if not hardware.is_gpu or cut != "width":
        return None
    needed = size * value_bytes / hardware.count + typical_narrowing_bytes(parent)
    usable = WEIGHT_SHARE * min(machine.gpu_bytes for machine in hardware.machines if machine.gpus)
    if needed <= usable:
        return None
    return f"making it needs about {short_bytes(needed)} on each GPU, where it may take {short_bytes(usable)}"


def making_seconds(parent: int, size: int, tokens: int, cut: Cut, hardware: Hardware, rates: DeviceRates) -> float:
    """On one GPU, or all of one machine's cores, for a parent of a typical shape."""
    flops, float32_flops = making_flops(parent, size, tokens, cut, on_gpu=hardware.is_gpu)
    flops += float32_flops * rates.flops / rates.float32_flops
    rate = rates.flops * (_GPU_SHARE if hardware.is_gpu else _CPU_SHARE * hardware.machines[0].cpus)
    return flops / rate + _START_SECONDS * rates.host_slowness + parent * _BYTES_MOVED / _DISK_BYTES_PER_SECOND
