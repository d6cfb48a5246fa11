"""Loads a checkpoint's folders into the built-in engine."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.guard import guard
from selfcorrect.engine.builtin.streaming import read_as_stored
from selfcorrect.models.chat.tokenizers import load_chat
from selfcorrect.models.weights.adapters import apply_adapter, leaves_base_alone
from selfcorrect.models.weights.loading import over_same_weights, read_model, reading_files
from selfcorrect.models.weights.shards import Shard, own_device


@reading_files()
def read_unrounded(weights: Path, adapter: Path | None, shard: Shard) -> Any:
    """Return the model with its adapter, in the dtypes that its files have."""
    model = read_as_stored(weights, shard)
    if adapter is not None:
        # An adapter that writes into its base would be rounded to the base's dtype.
        apply_adapter(model if leaves_base_alone(adapter) else model.float(), adapter, shard)
    return model


def load_engine(
    weights: Path,
    *,
    dtype: str,
    adapter: Path | None = None,
    tokenizer: Path | None = None,
    template: str | None = None,
    end_tokens: Collection[int] = (),
    shard: Shard | None = None,
    memory_bytes: int | None = None,
    compiles: bool = False,
    plain: bool = False,
    guarded: bool = True,
    kept: list[Any] | None = None,
) -> Engine:
    """Load a model, or one shard of it, onto the GPU if there is one.

    `memory_bytes` is this process's share of a machine without a GPU; by default, all of it. `kept` is a list in which
    the base model is kept between calls, so that several adapters on one base read it only once.
    """
    shard, kept = shard or Shard(), [] if kept is None else kept
    with reading_files():
        chat = load_chat(tokenizer or weights, template, end_tokens)
        base = kept.pop() if kept else read_model(weights, getattr(torch, dtype), shard, own_device())
        model = base
        if adapter is not None:
            apply_adapter(model := over_same_weights(base), adapter, shard)
        if adapter is None or leaves_base_alone(adapter):
            kept.append(base)
    read_again = partial(read_unrounded, weights, adapter, shard)
    engine = Engine(
        model, chat, shard, memory_bytes=memory_bytes, compiles=compiles, plain=plain, read_again=read_again
    )
    return guard(engine) if guarded else engine
