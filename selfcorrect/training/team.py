"""The processes that train one model together. Each holds a shard of it, and takes a share of every batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from selfcorrect.models.weights.shards import own_device
from selfcorrect.training.heartbeat import beat, pause

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    device: torch.device
    has_room: bool  # Whether a device could hold all the weights. They are then not fetched again for every token.

    @classmethod
    def here(cls, *, has_room: bool = False) -> "Team":
        if not distributed.is_initialized():
            return cls(0, 1, own_device(), has_room)
        return cls(distributed.get_rank(), distributed.get_world_size(), own_device(), has_room)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shard(self, module: nn.Module) -> None:
        if self.size > 1:
            mesh = init_device_mesh(self.device.type, (self.size,))
            fully_shard(module, mesh=mesh, reshard_after_forward=not self.has_room)

    def place(self, model: Any) -> Any:
        """One layer at a time goes to the device and is sharded, so the whole is never there."""
        if self.size == 1:
            return model.to(self.device)
        layers = max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len, default=())
        for module in (*layers, model):
            self.shard(module)
        return model

    def gathered(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole, in the first process's main memory. Every process must ask."""
        gathered = {}
        for name, weight in weights.items():
            beat()
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            if self.is_first:
                gathered[name] = whole.detach().cpu()
        pause()
        return gathered

    def state_to_save(self, model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        buffers = dict(model.named_buffers())
        return self.gathered({**weights, **{name: buffers[name] for name in model.state_dict() if name in buffers}})

    def share(self, items: Sequence[T]) -> tuple[list[T], int]:
        """This process's items, and how many of them count. A filler keeps all processes in step."""
        own = list(items[self.rank :: self.size])
        return own + [items[0]] * (-(-len(items) // self.size) - len(own)), len(own)

    def joined(self, own: Sequence[T]) -> list[T]:
        """All processes' results for their shares, in the order of the items."""
        if self.size == 1:
            return list(own)
        shares: list[Any] = [None] * self.size
        distributed.all_gather_object(shares, list(own))
        return [shares[number % self.size][number // self.size] for number in range(sum(map(len, shares)))]

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor.to(self.device))
        return tensor

    def total(self, number: float) -> float:
        return self.summed(torch.tensor(float(number))).item() if self.size > 1 else number

    def follow_first(self, module: nn.Module) -> None:
        """Shards of weights that were worked out apart, and rounded apart, might not belong together."""
        for weight in module.parameters() if self.size > 1 else ():
            distributed.broadcast(weight.data, 0)

    def are_finite(self, tensors: Iterable[Tensor]) -> bool:
        own = (each.to_local() if isinstance(each, DTensor) else each for each in tensors)
        return not self.total(not torch.stack([each.isfinite().all() for each in own]).all())

    def wait(self) -> None:
        self.total(0)

    def backward(self, loss: Tensor) -> None:
        """`loss` is this process's part of a sum. FSDP would take the mean."""
        (loss * self.size).backward()

    def passes(self, count: int) -> Iterator[slice]:
        """The parts in which `count` sequences go through a model."""
        step = 8 if self.device.type == "cuda" else 4
        for start in range(0, count, step):
            beat()
            yield slice(start, start + step)
