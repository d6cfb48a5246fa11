"""Splits a model by layers, and carries activations from one shard to the next.

Tensor parallelism would need head counts that the number of shards divides, and two exchanges in every layer, which
calls for fast links. A split by layers works for any number of shards, and sends one tensor at each boundary. Its
stages do not idle, because a sweep needs only throughput and can keep one pass in flight for each shard. transformers'
own pipeline split is not used, because it gives wrong logits with a cache.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from selfcorrect.common.errors import ExchangeError, describe

_MAX_SENDS_IN_FLIGHT = 4
_TEST_VALUES = 2**18


def own_device() -> torch.device:
    """Return this process's device. A GPU has its index, since transformers' loading threads default to GPU 0."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no more specific type of error.
        raise ExchangeError(describe(error)) from error


@dataclass
class Shard:
    """This process's rank among the `count` that hold one model. With a count of one, nothing is sent.

    Activations only go forward, on the devices' own backend. Results come back over gloo, since NCCL can deadlock when
    two ranks send to each other.
    """

    rank: int = 0
    count: int = 1
    _activations: Any = None
    _sends: deque[tuple[Any, Tensor]] = field(default_factory=deque)

    @classmethod
    def join(cls, store: Any, rank: int, count: int, timeout: Any) -> "Shard":
        with _exchanging():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
            backend = "nccl" if torch.cuda.is_available() else "gloo"
            shard = cls(rank, count, dist.new_group(backend=backend, timeout=timeout))
        shard._try_links()
        return shard

    def _try_links(self) -> None:
        """Send a test tensor through the shards, to find a link that hangs or corrupts data before any weights are
        read.
        """
        known = torch.arange(_TEST_VALUES, dtype=torch.float32, device=own_device())
        is_intact = self.rank == 0 or torch.equal(self.receive(torch.zeros_like(known)), known)
        if not self.is_last:
            self.send(known)
        if not self.smallest(int(is_intact)):
            raise ExchangeError("a test tensor changed on its way from one shard to the next")

    @property
    def is_last(self) -> bool:
        return self.rank == self.count - 1

    def layers(self, total: int) -> range:
        """Return this shard's layers. The last shard, which also runs the head, never gets more than another."""
        each, extra = divmod(total, self.count)
        return range(*(rank * each + min(rank, extra) for rank in (self.rank, self.rank + 1)))

    @_exchanging()
    def send(self, hidden: Tensor) -> None:
        hidden = hidden.contiguous()
        self._sends.append((dist.isend(hidden, self.rank + 1, self._activations), hidden))
        if len(self._sends) > _MAX_SENDS_IN_FLIGHT:
            self._sends.popleft()[0].wait()

    @_exchanging()
    def receive(self, hidden: Tensor) -> Tensor:
        dist.recv(hidden, self.rank - 1, self._activations)
        return hidden

    def share(self, result: Tensor | None, length: int) -> Callable[[], Tensor]:
        """Start giving every shard the last one's result. The function returned waits for it."""
        if self.count == 1:
            assert result is not None
            return lambda: result.cpu().double()
        shared = torch.empty(length, dtype=torch.float64) if result is None else result.cpu().double()
        with _exchanging():
            work = dist.broadcast(shared, self.count - 1, async_op=True)

        @_exchanging()
        def wait() -> Tensor:
            work.wait()
            return shared

        return wait

    @_exchanging()
    def smallest(self, number: int) -> int:
        """Return the minimum of a number over all shards.

        They plan separately, so they must agree on what they measure.
        """
        agreed = torch.tensor(number)
        if self.count > 1:
            dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return int(agreed)


class _Elsewhere(nn.Module):
    """Stands in for a layer or head that another shard holds."""

    def forward(self, hidden: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return hidden


class _EmbeddingElsewhere(nn.Module):
    """Stands in for embeddings that another shard holds, and gives zeros in the shape of the activations."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._size, self._dtype = size, dtype
        # Llama 4 asks it for its device.
        self.register_buffer("weight", torch.empty(0), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*tokens.shape, self._size, dtype=self._dtype)


def held_elsewhere(model: Any) -> list[str]:
    """Return the names of the modules that other shards hold."""
    return [name for name, module in model.named_modules() if isinstance(module, _Elsewhere | _EmbeddingElsewhere)]


def layer_list(model: Any) -> nn.ModuleList:
    trunk = getattr(model, "model", None) or model.base_model
    layers: nn.ModuleList = trunk.h if hasattr(trunk, "h") else trunk.layers
    return layers


def shard_class(model_class: Any, shard: Shard, dtype: torch.dtype) -> Any:
    """Return a model class that lacks the other shards' parts, so that `from_pretrained` never reads them."""

    def build(self: Any, config: Any, **kwargs: Any) -> None:
        tied = getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = tied and shard.is_last
        model_class.__init__(self, config, **kwargs)
        layers = layer_list(self)
        for number in set(range(len(layers))) - set(shard.layers(len(layers))):
            layers[number] = _Elsewhere()
        # Gemma 4 feeds the embeddings to every layer.
        reads_embeddings = config.tie_word_embeddings or getattr(config, "hidden_size_per_layer_input", 0)
        if shard.rank > 0 and not reads_embeddings:
            self.set_input_embeddings(_EmbeddingElsewhere(config.hidden_size, dtype))
        if not shard.is_last:
            self.set_output_embeddings(_Elsewhere())

    # transformers looks up a class's checkpoint conversions by its name and module.
    return type(model_class.__name__, (model_class,), {"__init__": build, "__module__": model_class.__module__})
