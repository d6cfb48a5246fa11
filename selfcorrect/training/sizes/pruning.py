"""Prunes the layers and MLP units that matter least to a model on some text.

Axis suffixes: T tokens, U units, H hidden values, G units that are removed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfcorrect.common.errors import ModelError
from selfcorrect.models.weights.shards import layer_list
from selfcorrect.training.sizes.shapes import CUTTABLE, Anatomy, Shape, layers_at_once
from selfcorrect.training.workers import WorkerGroup

# Runs the model's trunk over the text that importance is measured on.
ForwardPass = Callable[[], None]
_OUTPUTS = ("down_proj", "dense_4h_to_h")
_DAMPING = 0.1  # The ridge penalty, as a share of a unit's energy. It keeps the fit near the parent's weights.
_ROUNDS = 8


class _SeenEnough(Exception):
    """Ends a pass at the last layer that it measures."""


def _linears(layer: Any) -> tuple[list[nn.Linear], nn.Linear]:
    """Return the linear layers that feed the MLP's units, and the one that reads them."""
    named = {name: each for name, each in layer.mlp.named_children() if isinstance(each, nn.Linear)}
    (output,) = (named.pop(name) for name in _OUTPUTS if name in named)
    return list(named.values()), output


def anatomy_of(model: Any) -> Anatomy:
    """Count where a model's parameters are. Its weights need not be loaded."""
    if (kind := model.config.model_type) not in CUTTABLE:
        raise ModelError(f"the {kind} architecture is not one that can be cut. Give your own function with --maker")
    layers = layer_list(model)
    inputs, output = _linears(layers[0])
    units, in_a_layer = output.in_features, sum(each.numel() for each in layers[0].parameters())
    in_units = output.weight.numel() + sum(each.numel() for linear in inputs for each in linear.parameters())
    outside = sum(each.numel() for each in model.parameters()) - len(layers) * in_a_layer
    return Anatomy(Shape(len(layers), units), outside, in_a_layer - in_units, in_units // units)


@contextmanager
def _hooked(modules: Iterable[nn.Module], watch: Callable[[int, Tensor, Tensor], None]) -> Iterator[None]:
    def hook(number: int, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        watch(number, inputs[0].flatten(0, -2).float(), output.flatten(0, -2).float())

    with ExitStack() as hooks:
        for number, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(hook, number)))
        yield


@contextmanager
def measuring_influence(model: Any) -> Iterator[Tensor]:
    """Sum how far each layer turns the hidden state, over the passes in this block (Men et al. 2024)."""
    influence = torch.zeros(len(layers := layer_list(model)))

    def watch(number: int, before_TH: Tensor, after_TH: Tensor) -> None:
        influence[number] += (1 - torch.cosine_similarity(before_TH, after_TH)).sum().cpu()

    with _hooked(layers, watch):
        yield influence


def keep_layers(model: Any, kept: Sequence[int]) -> None:
    layers, config = layer_list(model), model.config
    for number in sorted(set(range(len(layers))) - set(kept), reverse=True):
        del layers[number]
    for name in ("layer_types", "no_rope_layers"):
        if values := getattr(config, name, None):
            setattr(config, name, [values[number] for number in kept])
    config.num_hidden_layers = len(kept)


def fewer_units(weight_HU: Tensor, gram_UU: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the units to keep, and the output weights with which they best replace all the units.

    A unit's importance is the squared error that is left without it once the others are refitted, as in the optimal
    brain surgeon (Hassibi and Stork 1992). They go in rounds, since two that repeat each other both look needless.
    """
    scale_U = gram_UU.diagonal().clamp(min=1e-20).sqrt()
    gram_UU = gram_UU / scale_U / scale_U[:, None]
    gram_UU.diagonal().fill_(1 + _DAMPING)
    inverse_UU, weight_HU = torch.cholesky_inverse(torch.linalg.cholesky(gram_UU)), weight_HU * scale_U
    numbers_U = torch.arange(len(scale_U), device=scale_U.device)
    for left in range(_ROUNDS, 0, -1):
        order = (weight_HU.square().sum(0) / inverse_UU.diagonal()).argsort()
        going = (len(order) - count) // left
        gone, kept = order[:going], order[going:].sort().values
        shares_GU = torch.linalg.solve(inverse_UU[gone][:, gone], inverse_UU[gone][:, kept])
        weight_HU = weight_HU[:, kept] - weight_HU[:, gone] @ shares_GU
        inverse_UU = inverse_UU[kept][:, kept] - inverse_UU[kept][:, gone] @ shares_GU
        numbers_U = numbers_U[kept]
    return numbers_U, weight_HU / scale_U[numbers_U]


def _narrow(layer: Any, gram_UU: Tensor, count: int) -> None:
    inputs, output = _linears(layer)
    kept, weight = fewer_units(output.weight.float(), gram_UU, count)
    for linear in inputs:  # One may hold the gate's rows and then the values'.
        rows = torch.cat([kept + start for start in range(0, linear.out_features, output.in_features)])
        for each in linear.parameters():
            each.data = each.data[rows]
        linear.out_features = len(rows)
    output.weight.data, output.in_features = weight.to(output.weight.dtype).contiguous(), count


def _grams(layers: Sequence[Any], passes: Sequence[ForwardPass], workers: WorkerGroup) -> list[Tensor]:
    outputs, (local, num_real) = [_linears(layer)[1] for layer in layers], workers.share(passes)
    grams = [torch.zeros(each.in_features, each.in_features, device=each.weight.device) for each in outputs]

    def watch(counts: bool, number: int, units_TU: Tensor, _: Tensor) -> None:
        if counts:
            grams[number].addmm_(units_TU.T, units_TU)
        if number == len(grams) - 1:
            raise _SeenEnough

    for place, read in enumerate(local):
        with _hooked(outputs, partial(watch, place < num_real)), suppress(_SeenEnough):
            read()
    return list(map(workers.summed, grams))


@torch.no_grad()
def prune(model: Any, shape: Shape, influence: Tensor, passes: Sequence[ForwardPass]) -> None:
    """Prune a model in place, so that a parent and its child are never both in memory.

    The parent may be in main memory. Layers go to the device in their turn, and are sharded once they are narrowed.
    """
    keep_layers(model, sorted(influence.topk(shape.layers).indices.tolist()))
    if shape.units < (units := model.config.intermediate_size):
        workers, layers, at_once = WorkerGroup.here(), layer_list(model), layers_at_once(units)
        for part in (each for each in model.base_model.children() if each is not layers):
            part.to(workers.device)
        for start in range(0, len(layers), at_once):
            group = [layer.to(workers.device) for layer in list(layers)[start : start + at_once]]
            for layer, gram in zip(group, _grams(group, passes, workers), strict=True):
                _narrow(layer, gram, shape.units)
                workers.copy_from_first(layer)
                workers.shard(layer)
        model.config.intermediate_size = shape.units
