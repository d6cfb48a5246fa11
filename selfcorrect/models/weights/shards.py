"""Splits a model by layers, and carries activations from one shard to the next."""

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
    """With its number, since transformers reads weights on threads of its own, whose current GPU is the first."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo raises nothing more particular.
        raise ExchangeError(describe(error)) from error


@dataclass
class Shard:
    """This process's place among the `count` that hold one model. With one, nothing is sent.

    Activations only go forward, on the devices' own backend. FittedSweep come back over gloo, since NCCL
    can deadlock when two ranks send to each other.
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
        """A link that hangs, or garbles what it carries, is found before any weights are read."""
        known = torch.arange(_TEST_VALUES, dtype=torch.float32, device=own_device())
        is_whole = self.rank == 0 or torch.equal(self.receive(torch.zeros_like(known)), known)
        if not self.is_last:
            self.send(known)
        if not self.smallest(int(is_whole)):
            raise ExchangeError("a test tensor changed on its way from one shard to the next")

    @property
    def is_last(self) -> bool:
        return self.rank == self.count - 1

    def layers(self, total: int) -> range:
        """An even split. The last shard, which also runs the head, never gets more than another."""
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
        """Shards plan separately and must plan alike, so they agree on anything they measure."""
        agreed = torch.tensor(number)
        if self.count > 1:
            dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return int(agreed)


class _Elsewhere(nn.Module):
    """Stands in for a layer or head that another shard holds."""

    def forward(self, hidden: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return hidden


class _EmbeddingElsewhere(nn.Module):
    """Gives the shape and dtype of the activations that will be received."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._size, self._dtype = size, dtype
        # Llama 4 asks it for its device.
        self.register_buffer("weight", torch.empty(0), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros(*tokens.shape, self._size, dtype=self._dtype)


def held_elsewhere(model: Any) -> list[str]:
    """The names of the modules that other shards hold."""
    return [name for name, module in model.named_modules() if isinstance(module, _Elsewhere | _EmbeddingElsewhere)]


def layer_list(model: Any) -> nn.ModuleList:
    trunk = getattr(model, "model", None) or model.base_model
    layers: nn.ModuleList = trunk.h if hasattr(trunk, "h") else trunk.layers
    return layers


def shard_class(whole: Any, shard: Shard, dtype: torch.dtype) -> Any:
    """A model class that lacks the other shards' parts, so that `from_pretrained` never reads them."""

    def build(self: Any, config: Any, **kwargs: Any) -> None:
        tied = getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = tied and shard.is_last
        whole.__init__(self, config, **kwargs)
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
    return type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
