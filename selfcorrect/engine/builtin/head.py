"""Runs the output head, and the last layer's feed-forward part, only where a probability is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class OnlyWhereRead(nn.Module):
    """Wraps the last layer's feed-forward part, whose output for one token no other token ever sees."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.positions: Tensor | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor
        if self.positions is None:
            output = self.inner(hidden)
        else:
            output = torch.zeros_like(hidden)
            output[:, self.positions] = self.inner(hidden[:, self.positions])
        return output


@contextmanager
def reading(model: Any, positions: Tensor | None, exact_tokens: Tensor | None) -> Iterator[None]:
    """Make the model's logits [1, len(positions), vocabulary], in float32.

    `positions` count through the flattened batch, and None is all. The logits of `exact_tokens` are formed in float32,
    since bfloat16 cannot tell 20.0 from 20.05. Hooks do this, rather than a call to the head, so that
    whatever the model does to its logits afterwards (scaling, capping) still happens.
    """
    head = model.get_output_embeddings()

    def select(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return (inputs[0] if positions is None else inputs[0].flatten(0, 1)[positions][None]).to(head.weight.dtype)

    def sharpen(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        if exact_tokens is None or logits.element_size() >= 4:
            return logits.float()
        logits = logits.float()
        bias = None if head.bias is None else head.bias[exact_tokens].float()
        weight = head.weight[exact_tokens].float()
        logits[..., exact_tokens] = nn.functional.linear(inputs[0].float(), weight, bias)
        return logits

    # This must run before the hook that takes a streamed head off the device.
    with head.register_forward_pre_hook(select), head.register_forward_hook(sharpen, prepend=True):
        yield
