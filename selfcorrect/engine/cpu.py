"""What makes the fast paths fast on a CPU: oneDNN's matrix products, and an allocator that keeps its memory."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, the last at the most that it allows.
_ALLOCATOR_SETTINGS = {-1: 2**30, -2: 2**26, -3: 2**25}
# The number of rows that a packed weight's layout is chosen for. It serves any.
_TYPICAL_ROWS = 64


def keep_freed_memory() -> None:
    """Left alone, glibc hands each large tensor back to the system, and the next one has to fault its pages in."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _ALLOCATOR_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)


@cache
def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    return any(map(features.get, {torch.float32: ["avx2"], torch.bfloat16: ["avx512_bf16"]}.get(dtype, [])))


def is_fast_bfloat16(values: Tensor) -> bool:
    return values.dtype == torch.bfloat16 and has_fast_products(values.device, values.dtype)


@contextmanager
def bfloat16_factors() -> Iterator[None]:
    """Products of float32 matrices take their factors as bfloat16, and still sum and give float32.

    For factors that were bfloat16 to begin with, that is exact, and a CPU has no other way to ask for it.
    """
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _product(linear: nn.Linear, packed: Tensor | None, inputs: Tensor) -> Tensor:
    weight = linear.weight if packed is None else packed
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, linear.bias, "none", [], "")
    return output


def use_fast_products(model: Any, *, pack: bool) -> None:
    """torch gives float32 to MKL, which is slow on AMD's processors, and lays a weight out anew for every product.

    To `pack` is to do that once, at the price of a second copy of the weights.
    """
    for module in model.modules():
        if type(module) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), _TYPICAL_ROWS) if pack else None
            module.forward = partial(_product, module, packed)  # type: ignore[method-assign]


@lru_cache(maxsize=4)
def _row_numbers(matrices: int, rows: int, inner: int) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(matrices * inner, dtype=torch.int32).view(matrices, 1, inner).expand(-1, rows, -1)
    return numbers.flatten(), torch.arange(0, numbers.numel(), inner, dtype=torch.int32)


def small_products(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second`, for thousands of tiny float32 matrices of which the second are contiguous.

    A matrix library spends most of its time between them. As weighted sums of rows they run at the memory's speed.
    """
    *stack, rows, inner = first.shape
    numbers, starts = _row_numbers(math.prod(stack), rows, inner)
    table = second.view(-1, second.shape[-1])
    sums = nn.functional.embedding_bag(numbers, table, starts, mode="sum", per_sample_weights=first.flatten())
    return sums.view(*stack, rows, -1)
