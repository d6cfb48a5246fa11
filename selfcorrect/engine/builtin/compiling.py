"""Compiles a model's layers."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from selfcorrect.common.errors import describe
from selfcorrect.engine.shared.switches import COMPILE, Switches
from selfcorrect.models.weights.shards import layer_list


def compile_layers(model: Any, switches: Switches) -> None:
    """Run the layers compiled while that switch is on. Attention is left out, so new shapes cause no recompiling."""
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    # A worker meets many sizes. Past this many variants of a layer, by default 8, torch quietly stops compiling.
    torch._dynamo.config.recompile_limit = 128

    def switched(plain: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(plain, dynamic=True)

        def forward(hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            # A single token would cause another compilation.
            if switches.is_on(COMPILE) and hidden.shape[1] > 1:
                try:
                    with warnings.catch_warnings(action="ignore"):
                        return compiled(hidden, *arguments, **options)
                except torch._dynamo.exc.TorchDynamoException as error:
                    # A layer only ever overwrites its part of the cache, so it can be run again.
                    switches.turn_off(COMPILE, f"it failed ({describe(error, 160)})")
            return plain(hidden, *arguments, **options)

        return forward

    for layer in layer_list(model):
        if next(layer.parameters(), None) is not None:
            layer.forward = switched(layer.forward)
