"""Times this machine for a second or two, so that its forecast uses its own speed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_TRIALS = 40
_LONGEST_SECONDS = 0.3
_LOOP = 100_000
# The loop's time on the machine where Python's overheads were measured.
_LOOP_SECONDS = 0.0034
# The rows and width of the timed matrix product, which is like one pass through a mid-sized layer.
_CPU_PRODUCT, _GPU_PRODUCT = (512, 1536), (8192, 8192)
_COPIED_BYTES = 2**28  # More than a processor's caches hold.


@dataclass(frozen=True)
class DeviceRates:
    """The speeds of one GPU or CPU core."""

    flops: float  # The throughput of a large matrix product in the run's dtype, in FLOP/s.
    float32_flops: float
    bandwidth: float  # Memory bandwidth, in bytes a second.
    host_slowness: float = 1  # How many times slower Python runs here than where its overheads were measured.


def _fastest(work: Callable[[], object], clock: Callable[[], float]) -> float:
    """Return the seconds of the fastest trial, which is the least disturbed by warming up and by other programs."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _TRIALS and sum(seconds) < _LONGEST_SECONDS):
        start = clock()
        work()
        seconds.append(clock() - start)
    return max(min(seconds), 1e-6)


def time_device(dtype: str, *, cuda: bool) -> DeviceRates:
    """Time one GPU or CPU core. A core is timed by its thread's CPU time, so other programs do not count."""
    import torch

    from selfcorrect.engine.builtin.cpu import has_fast_products, use_fast_products

    device = torch.device("cuda" if cuda else "cpu")

    def clock() -> float:
        if not cuda:
            return time.thread_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def flops(name: str) -> float:
        rows, width = _GPU_PRODUCT if cuda else _CPU_PRODUCT
        kind = getattr(torch, name)
        layer = torch.nn.Linear(width, width, bias=False, device=device, dtype=kind)
        if has_fast_products(device, kind):
            use_fast_products(layer, pack=True)
        inputs = torch.ones(rows, width, device=device, dtype=kind)
        return 2 * rows * width**2 / _fastest(lambda: layer(inputs), clock)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            source, target = (torch.ones(_COPIED_BYTES // 4, device=device) for _ in range(2))
            bandwidth = 2 * _COPIED_BYTES / _fastest(lambda: target.copy_(source), clock)
            loop = _fastest(lambda: sum(number * number for number in range(_LOOP)), time.thread_time)
            return DeviceRates(flops(dtype), flops("float32"), bandwidth, loop / _LOOP_SECONDS)
    finally:
        torch.set_num_threads(threads)
