"""Estimates which models --make-probes would make, how long each would take, and whether it would fit in memory."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from selfcorrect.common.formatting import short_bytes
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.runtime.placement import WEIGHT_SHARE
from selfcorrect.training.sizes import Cut, default_tokens, design_check, making_flops, typical_narrowing_bytes

# The share of a large matrix product's throughput that making reaches. The CPU's is fitted to the runs in
# docs/training.md, and the GPU's is assumed.
_CPU_SHARE, _GPU_SHARE = 0.6, 0.35
_START_SECONDS = 20
_DISK_BYTES_PER_SECOND = 5e8
# The bytes of disk traffic for each parameter: the parent is read, and its child is written, read and written again.
_BYTES_MOVED = 12


class ModelToMake(NamedTuple):
    """A model that has yet to be cut from a parent. Its costs assume a parent of a typical shape."""

    parent_size: int
    size: int
    cut: Cut
    tokens: int
    purpose: str = ""  # Its part in the anchor check, which is empty for a size that is wanted for the curve.

    def memory_problem(self, hardware: Hardware, value_bytes: int) -> str | None:
        """Say why these GPUs could not make it, or return None if they could."""
        if not hardware.is_gpu or self.cut != "width":
            return None
        needed = self.size * value_bytes / hardware.count + typical_narrowing_bytes(self.parent_size)
        usable = WEIGHT_SHARE * min(machine.gpu_bytes for machine in hardware.machines if machine.gpus)
        if needed <= usable:
            return None
        return f"making it needs about {short_bytes(needed)} on each GPU, and only {short_bytes(usable)} can be used"

    def seconds(self, hardware: Hardware, rates: DeviceRates) -> float:
        """Estimate the time to make it on one GPU, or on all the cores of one machine."""
        flops, float32_flops = making_flops(self.parent_size, self.size, self.tokens, self.cut, on_gpu=hardware.is_gpu)
        share = _GPU_SHARE if hardware.is_gpu else _CPU_SHARE * hardware.machines[0].cpus
        computing = (flops / rates.flops + float32_flops / rates.float32_flops) / share
        copying = self.parent_size * _BYTES_MOVED / _DISK_BYTES_PER_SECOND
        return computing + copying + _START_SECONDS * rates.host_slowness


def likely_sizes(sizes: Sequence[int], count: int, threshold: float | None) -> list[int]:
    """Guess the sizes that a run would make.

    They are spread evenly across one gap between neighbouring real sizes: that with the threshold, or else the widest.
    """
    gaps = list(pairwise(sizes))
    if not gaps:
        return []
    with_threshold = [(low, high) for low, high in gaps if threshold and low <= threshold < high]
    narrowest_first = sorted(gaps, key=lambda gap: gap[1] / gap[0])
    low, high = with_threshold[0] if with_threshold else narrowest_first[-1]
    return [round(low * (high / low) ** (number / (count + 1))) for number in range(1, count + 1)]


def models_to_make(sizes: Sequence[int], wanted: Sequence[int], cut: Cut, tokens: int | None) -> Iterator[ModelToMake]:
    """Yield the wanted sizes and the models that would check them. `sizes` are the family's real ones, in order."""
    for position in dict.fromkeys(bisect(sizes, size) for size in wanted):
        smaller, parent = sizes[position - 1], sizes[position]
        in_gap = [size for size in wanted if bisect(sizes, size) == position]
        healing = tokens or default_tokens(parent)
        for size in in_gap:
            yield ModelToMake(parent, size, cut, healing)
        check = design_check(sizes, smaller, parent, cut)
        yield ModelToMake(check.below.cut_from, check.below.matches, cut, healing, "to check from below")
        if check.above:
            yield ModelToMake(check.above.cut_from, check.above.matches, cut, healing, "to check from above")
        else:
            for size in in_gap:
                yield ModelToMake(parent, size, check.twin_cut, healing, "another way")
