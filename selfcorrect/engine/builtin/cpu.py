"""Speeds the fast paths up on a CPU, with oneDNN's matrix products and an allocator that keeps its memory."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, the last at the most that it allows.
_ALLOCATOR_SETTINGS = {-1: 2**30, -2: 2**26, -3: 2**25}
# A packed weight's layout is tuned for this many rows, and works for any number.
_TYPICAL_ROWS = 64


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor's memory to the system, which causes page faults in the next."""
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
    """Make float32 matrix products round their factors to bfloat16, while they still sum in float32.

    That is exact for factors that were bfloat16 to begin with, and a CPU has no other way to ask for it.
    """
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def _gated(gate: Tensor, up: Tensor, down: nn.Module, inputs: Tensor) -> Tensor:
    """Run a SwiGLU block. oneDNN applies the activation and the gate while each part of a product is still cached."""
    opened = torch.ops.mkldnn._linear_pointwise(inputs, gate, None, "swish", [], "")
    output: Tensor = down(torch.ops.mkldnn._linear_pointwise.binary(inputs, opened, up, None, "mul"))
    return output


def _is_swiglu(module: nn.Module) -> bool:
    parts = dict(module.named_children())
    return (
        parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        and type(parts["act_fn"]).__name__ in ("SiLU", "SiLUActivation")
        and all(type(parts[name]) is nn.Linear and parts[name].bias is None for name in ("gate_proj", "up_proj"))
    )


def use_fast_products(model: Any, *, pack: bool) -> None:
    """Run a model's linear layers with oneDNN.

    By default torch uses MKL for float32, which is slow on AMD's processors, and rearranges a weight for every product.
    With `pack`, each weight is rearranged once, at the cost of a second copy.
    """
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    if not pack:
        for linear in linears:  # A streamed model's weights come and go, so they are looked up at each call.
            linear.forward = lambda inputs, own=linear: _product(own.weight, own.bias, inputs)  # type: ignore[method-assign,misc]
        return
    packed = {each: torch.ops.mkldnn._reorder_linear_weight(each.weight.detach(), _TYPICAL_ROWS) for each in linears}
    for linear, weight in packed.items():
        linear.forward = partial(_product, weight, linear.bias)  # type: ignore[method-assign]
    for module in filter(_is_swiglu, model.modules()):
        module.forward = partial(_gated, packed[module.gate_proj], packed[module.up_proj], module.down_proj)


def weighted_rows(table: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
    """Return weighted sums of a contiguous table's rows. The last axis of `numbers` picks the rows of each sum.

    A matrix library would spend most of its time between thousands of tiny products. This runs at the memory's speed.
    """
    starts = torch.arange(0, numbers.numel(), numbers.shape[-1], dtype=numbers.dtype)
    rows = table.view(-1, table.shape[-1])
    sums = nn.functional.embedding_bag(
        numbers.flatten(), rows, starts, mode="sum", per_sample_weights=weights.flatten()
    )
    return sums.view(*numbers.shape[:-1], -1)
