"""Runs a model one layer at a time, so that it need not fit on the device."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfcorrect.models.weights.loading import read_model
from selfcorrect.models.weights.shards import Shard
from selfcorrect.models.weights.tensors import open_weights

_DTYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float16, torch.uint8: torch.bfloat16}
_TOKENS_AT_ONCE = 1024


def _from_layers_on(name: str) -> str:
    """Return the part of a weight's name that is the same in a multimodal checkpoint and in its text model."""
    return name.rpartition("layers.")[2]


def read_as_stored(folder: Path, shard: Shard) -> Any:
    """Load a model into main memory in its files' own dtypes, so that no weight is rounded."""
    stored = open_weights(folder)
    counts: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        counts[_DTYPES.get(tensor.dtype, torch.float32)] += math.prod(tensor.shape)
    usual = counts.most_common(1)[0][0] if counts else torch.float32
    model = read_model(folder, usual, shard, torch.device("cpu"))
    if usual != torch.float32:
        # Some checkpoints keep a few small weights in float32.
        named = dict(model.named_parameters())
        own = {_from_layers_on(name): weight for name, weight in named.items()}
        for name, tensor in stored.items():
            is_text = name.startswith(("model.l", "language_model."))
            weight = named.get(name, own.get(_from_layers_on(name)) if is_text else None)
            if tensor.dtype == torch.float32 and weight is not None:
                weight.data = tensor.read().view_as(weight)
        for module in model.modules():
            if hasattr(module, "scalar_embed_scale"):  # transformers has just rounded Gemma's embedding scale.
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
    return model


def _bring_when_called(unit: nn.Module, owners: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    def bring(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for owner, name, weight in stored:
            setattr(owner, name, nn.Parameter(weight.to(device).to(dtype), requires_grad=False))
        # Llama 4 has moved its tokens to the device that the embeddings were on before this hook.
        return tuple(each.to(device) if isinstance(each, torch.Tensor) else each for each in inputs)

    def put_back(*_: Any) -> None:
        for owner, name, weight in stored:
            setattr(owner, name, weight)

    stored = [(owner, *each) for owner in owners for each in owner.named_parameters(recurse=False)]
    unit.register_forward_pre_hook(bring, prepend=True)
    unit.register_forward_hook(put_back, always_call=True)


def _in_parts(forward: Callable[..., Any], hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Run a feed-forward block on a few tokens at a time. A mixture of experts may also return its router's scores."""
    if hidden.ndim != 3 or hidden.shape[1] <= _TOKENS_AT_ONCE or arguments or options:
        return forward(hidden, *arguments, **options)
    outputs = [forward(part.contiguous()) for part in hidden.split(_TOKENS_AT_ONCE, dim=1)]
    if isinstance(outputs[0], torch.Tensor):
        return torch.cat(outputs, dim=1)
    return tuple(torch.cat(parts, dim=1 if parts[0].ndim == 3 else 0) for parts in zip(*outputs, strict=True))


def stream(module: nn.Module, device: torch.device, dtype: torch.dtype, *, is_model: bool = True) -> None:
    """Add hooks that keep each layer, and each module outside the layers, on the device only while it runs."""
    if is_model:
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(device))
    if isinstance(module, nn.ModuleList):
        for layer in module:
            if isinstance(feed_forward := getattr(layer, "mlp", None), nn.Module):
                feed_forward.forward = partial(_in_parts, feed_forward.forward)
            _bring_when_called(layer, list(layer.modules()), device, dtype)
    elif any(isinstance(each, nn.ModuleList) for each in module.modules()):
        _bring_when_called(module, [module], device, dtype)
        for child in module.children():
            stream(child, device, dtype, is_model=False)
    else:
        _bring_when_called(module, list(module.modules()), device, dtype)
