"""How many devices there are, and how many a model needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from selfcorrect.errors import ModelError
from selfcorrect.models.source import Footprint
from selfcorrect.wording import counted, short_bytes

# The rest of a device's memory is for the cache and the activations.
WEIGHT_SHARE = 0.8
# A forward pass gains little from more threads than this, so a larger machine runs several.
_CPUS_PER_DEVICE = 8


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0
    bfloat16: bool = False


@dataclass(frozen=True)
class Devices:
    """A device is a GPU or, where there are none, a share of one machine's cores and memory.

    Where devices differ, all are planned for as if they were the smallest.
    """

    gpu: bool
    cpus: int
    memory_bytes: int

    @classmethod
    def of(cls, machines: Sequence[Machine], largest_bytes: float = 0, shards: int = 1) -> "Devices":
        if with_gpus := [machine for machine in machines if machine.gpus]:
            return cls(True, 1, min(machine.gpu_bytes for machine in with_gpus))
        cpus, memory = min(m.cpus for m in machines), min(m.memory_bytes for m in machines)
        per_machine = min(cpus // _CPUS_PER_DEVICE, int(memory * WEIGHT_SHARE / max(1, largest_bytes)))
        share = max(1, cpus // max(1, per_machine, -(-shards // len(machines))))
        return cls(False, share, memory * share // cpus)

    @property
    def resource(self) -> str:
        return "GPU" if self.gpu else "CPU"

    def count_in(self, amount: float) -> int:
        """How many devices this much of `resource` makes."""
        return int(amount // self.cpus)

    def describe(self, count: int) -> str:
        kind = counted(count, "GPU") if self.gpu else f"{counted(count, 'worker')} of {counted(self.cpus, 'core')}"
        return f"{kind} with {short_bytes(self.memory_bytes)}{' each' if count != 1 else ''}"

    def shards_for(self, footprint: Footprint, bytes_per_parameter: int, count: int, asked: int | None = None) -> int:
        """The fewest shards that fit, or those asked for."""
        limit = footprint.max_shards
        if asked and asked > limit:
            reason = f"it has {limit} layers" if limit > 1 else "it cannot be split"
            raise ModelError(f"--shards {asked} is too many: {reason}")
        if asked and asked > count:
            raise ModelError(f"--shards {asked} is too many: the cluster has {self.describe(count)}")
        usable = self.memory_bytes * WEIGHT_SHARE
        for shards in [asked] if asked else range(1, min(limit, count) + 1):
            if footprint.largest_shard(shards) * bytes_per_parameter <= usable:
                return shards
        weights = short_bytes(footprint.parameters * bytes_per_parameter)
        split = f"in {counted(asked, 'shard')} " if asked else "in one piece " if limit == 1 else ""
        raise ModelError(
            f"its {weights} of weights do not fit {split}on {self.describe(count)}, "
            f"of which weights may take {WEIGHT_SHARE:.0%}. Use more or larger devices"
        )
