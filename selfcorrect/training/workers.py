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
class WorkerGroup:
    rank: int
    size: int
    device: torch.device
    has_room: bool  # Whether one device could hold all the weights, so that they need not be gathered for every token.

    @classmethod
    def here(cls, *, has_room: bool = False) -> "WorkerGroup":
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
        """Move a model to the devices. Layers are sharded one at a time, so no device ever holds the whole."""
        if self.size == 1:
            return model.to(self.device)
        layers = max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len, default=())
        for module in (*layers, model):
            self.shard(module)
        return model

    def gathered(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gather whole weights in the first process's main memory. Every process must call this."""
        gathered = {}
        for name, weight in weights.items():
            beat()
            full = weight.full_tensor() if isinstance(weight, DTensor) else weight
            if self.is_first:
                gathered[name] = full.detach().cpu()
        pause()
        return gathered

    def state_to_save(self, model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        buffers = dict(model.named_buffers())
        return self.gathered({**weights, **{name: buffers[name] for name in model.state_dict() if name in buffers}})

    def share(self, items: Sequence[T]) -> tuple[list[T], int]:
        """Return this process's items, padded so that all processes stay in step, and how many are real."""
        local = list(items[self.rank :: self.size])
        return local + [items[0]] * (-(-len(items) // self.size) - len(local)), len(local)

    def joined(self, local: Sequence[T]) -> list[T]:
        """Gather all processes' results for their shares, in the order of the items."""
        if self.size == 1:
            return list(local)
        shares: list[Any] = [None] * self.size
        distributed.all_gather_object(shares, list(local))
        return [shares[number % self.size][number // self.size] for number in range(sum(map(len, shares)))]

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor.to(self.device))
        return tensor

    def total(self, number: float) -> float:
        return self.summed(torch.tensor(float(number))).item() if self.size > 1 else number

    def copy_from_first(self, module: nn.Module) -> None:
        """Copy the first process's weights to the others, whose own results may be rounded differently."""
        for weight in module.parameters() if self.size > 1 else ():
            distributed.broadcast(weight.data, 0)

    def are_finite(self, tensors: Iterable[Tensor]) -> bool:
        local = (each.to_local() if isinstance(each, DTensor) else each for each in tensors)
        return not self.total(not torch.stack([each.isfinite().all() for each in local]).all())

    def wait(self) -> None:
        self.total(0)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate this process's part of a summed loss. It is scaled up, since FSDP takes the mean."""
        (loss * self.size).backward()

    def passes(self, count: int) -> Iterator[slice]:
        """Yield the micro-batches in which `count` sequences go through a model."""
        step = 8 if self.device.type == "cuda" else 4
        for start in range(0, count, step):
            beat()
            yield slice(start, start + step)
