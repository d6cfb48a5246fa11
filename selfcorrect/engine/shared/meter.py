"""Counts the tokens that an engine has run, so that another thread can report progress."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn


def layers_of(model: Any) -> list[nn.Module]:
    """Return a model's layers, taken to be its longest list of modules. This works for any architecture."""
    return list(max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len, default=()))


@dataclass
class Meter:
    tokens: float = 0  # The tokens run through the model so far.
    unfinished: int = 0  # The tokens written for requests that have no outcome yet.
    # The tokens in the cache and the room reserved for them, each summed over decoding steps. The room is the whole
    # cache while requests are waiting for space, and otherwise the pages in use.
    cached: int = 0
    room: int = 0
    _reported: int = 0
    _loading_since: float | None = None
    _per_layer: float = 0
    _layers: int = 1

    def reset(self) -> None:
        self.tokens = self.unfinished = self.cached = self.room = self._reported = 0

    def take_tokens(self) -> int:
        """Return the number of tokens run since the last call."""
        before, self._reported = self._reported, max(self._reported, int(self.tokens))
        return self._reported - before

    @property
    def loading_seconds(self) -> float:
        since = self._loading_since
        return 0 if since is None else time.monotonic() - since

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._loading_since = time.monotonic()
        try:
            yield
        finally:
            self._loading_since = None

    def watch(self, model: Any) -> None:
        """Count this model's tokens layer by layer, since one pass of a large model on a CPU can take a minute."""
        layers = layers_of(model)
        self._layers = max(1, len(layers))
        for layer in layers:
            layer.register_forward_hook(self._count_layer)

    def _count_layer(self, *_: Any) -> None:
        self.tokens += self._per_layer

    @contextmanager
    def running(self, tokens: int) -> Iterator[None]:
        after, self._per_layer = self.tokens + tokens, tokens / self._layers
        try:
            yield
        finally:
            self.tokens, self._per_layer = after, 0
