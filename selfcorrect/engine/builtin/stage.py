"""Runs one shard's part of a forward pass."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from selfcorrect.engine.builtin.head import OnlyWhereRead, reading
from selfcorrect.models.weights.architectures import has_experts, key_shape
from selfcorrect.models.weights.shards import Shard, layer_list

# cuDNN is left out: it builds a plan for each new shape, and nearly every pass has a new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _lent_keys(config: Any, boundary: int) -> dict[str, tuple[int, int]]:
    """Return, by layer type, the shapes of keys that layers before `boundary` share with later ones, as in Gemma 4."""
    if not getattr(config, "num_kv_shared_layers", 0):
        return {}
    lenders = [number for number in range(boundary) if config.kv_sharing_modes[number] == "store"]
    return {config.layer_types[number]: key_shape(config, number) for number in lenders}


class Stage:
    """One shard's layers. It sends the next shard one tensor, [rows, tokens, width]: hidden state, then shared keys."""

    def __init__(self, model: Any, shard: Shard, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.shard, self.device, self.dtype = model, shard, device, dtype
        self.config = model.config.get_text_config()
        self.cache: Any = None  # The model's own cache, from the last pass that asked for one.
        self._incoming: Tensor | None = None
        self._outgoing: Tensor | None = None
        self._last_part: OnlyWhereRead | None = None
        self._lent: dict[str, tuple[int, int]] = {}
        if shard.count > 1:
            layers = layer_list(model)
            own = shard.layers(len(layers))
            self._lent, self._lending = _lent_keys(self.config, own.start), _lent_keys(self.config, own.stop)
            if shard.rank > 0:
                layers[own[0]].register_forward_pre_hook(self._take_in, with_kwargs=True)
            if not shard.is_last:
                layers[own[-1]].register_forward_hook(self._hand_on, with_kwargs=True)

    @property
    def _widths(self) -> list[int]:
        return [self.config.hidden_size, *(2 * heads * size for heads, size in self._lent.values())]

    def empty_input(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(*shape, sum(self._widths), device=self.device, dtype=self.dtype)

    def failed_output(self, shape: tuple[int, ...]) -> Tensor:
        """Return the NaNs to send to the next shard when a pass has failed here."""
        width = self.config.hidden_size + sum(2 * heads * size for heads, size in self._lending.values())
        return torch.full((*shape, width), torch.nan, device=self.device, dtype=self.dtype)

    def _take_in(self, _: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        assert self._incoming is not None
        hidden, *lent = self._incoming.split(self._widths, dim=-1)
        for (kind, shape), states in zip(self._lent.items(), lent, strict=True):
            options["shared_kv_states"][kind] = states.unflatten(-1, (2, *shape)).permute(2, 0, 3, 1, 4).unbind()
        return (hidden.contiguous(), *inputs[1:]), options

    def _hand_on(self, _: nn.Module, _inputs: Any, options: dict[str, Any], hidden: Tensor) -> None:
        lent = [
            states.transpose(1, 2).flatten(2) for kind in self._lending for states in options["shared_kv_states"][kind]
        ]
        self._outgoing = torch.cat([hidden, *lent], dim=-1).to(self.dtype)

    def skip_unread_work(self) -> None:
        last = layer_list(self.model)[-1]
        if self.shard.is_last and hasattr(last, "mlp") and not has_experts(self.model):
            self._last_part = last.mlp = OnlyWhereRead(last.mlp)  # type: ignore[arg-type]

    def forward(
        self,
        tokens_BT: Tensor,
        incoming: Tensor | None,
        reads: Tensor | None = None,
        exact_tokens: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Run the layers, and return the tensor for the next shard.

        The last shard returns float32 logits instead, at `reads` or, if that is None, at every token.
        """
        self._incoming = incoming
        if self._last_part:
            self._last_part.positions = reads
        with sdpa_kernel(_KERNELS), reading(self.model, reads, exact_tokens) if self.shard.is_last else nullcontext():
            output = self.model(tokens_BT, **{"use_cache": False} | inputs)
        self.cache = output.get("cache")
        result = output.logits.flatten(0, 1) if self.shard.is_last else self._outgoing
        self._incoming = self._outgoing = None
        assert isinstance(result, Tensor)
        return result
