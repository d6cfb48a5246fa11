"""How many devices there are, and how many a model needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from selfcorrect.common.errors import ModelError
from selfcorrect.common.formatting import counted, short_bytes
from selfcorrect.engine.hardware import Machine
from selfcorrect.models.footprint import Footprint

# The share of a device's memory that weights may take. The rest is for the cache and the activations.
WEIGHT_SHARE = 0.8
# A forward pass gains little from more threads than this, so a larger machine runs several.
_CPUS_PER_DEVICE = 8
# Assumed for decoding: the cache's share of what the weights leave free, a sequence's length, and the largest batch.
CACHE_SHARE, _SEQUENCE_TOKENS, MAX_SEQUENCES = 0.7, 300, 1024
# Assumed, not measured: the operations that a data-centre GPU does in the time that it reads one byte.
_OPERATIONS_PER_BYTE = 170
# The estimate is rough, and each shard adds an exchange and a way to fail, so a small gain is not taken.
_CLEAR_GAIN = 1.15


def decoding_cost(
    weight_bytes: float, sequence_bytes: float, fitting_sequences: float, max_sequences: float, fill: float = 1
) -> tuple[float, float]:
    """Return the batch size at which a model decodes, and the bytes that it then reads for each token.

    A step reads the weights once for the whole batch, and each sequence's cache for itself. `fill` is the share of
    the possible batch that is in use.
    """
    batch = max(1, fill * min(max_sequences, fitting_sequences))
    return batch, weight_bytes / batch + sequence_bytes


@dataclass(frozen=True)
class Devices:
    """A device is a GPU or, where there are none, a share of one machine's cores and memory.

    Where devices differ, all are planned for as if they were the smallest.
    """

    gpu: bool
    cpus: int
    memory_bytes: int
    logical: bool = False
    on_one_node: int = field(default=1, compare=False)  # The most devices that any one node has.

    @classmethod
    def of(cls, machines: Sequence[Machine], largest_bytes: float = 0, shards: int = 1) -> "Devices":
        if with_gpus := [machine for machine in machines if machine.gpus]:
            memory, logical = min(m.gpu_bytes for m in with_gpus), all(m.logical for m in with_gpus)
            return cls(True, 1, memory, logical, max(m.gpus for m in with_gpus))
        cpus, memory = min(m.cpus for m in machines), min(m.memory_bytes for m in machines)
        per_machine = min(cpus // _CPUS_PER_DEVICE, int(memory * WEIGHT_SHARE / max(1, largest_bytes)))
        share = max(1, cpus // max(1, per_machine, -(-shards // len(machines))))
        return cls(False, share, memory * share // cpus, on_one_node=max(m.cpus for m in machines) // share)

    @property
    def resource(self) -> str:
        return "GPU" if self.gpu else "CPU"

    def count_in(self, amount: float) -> int:
        """Return how many devices this amount of `resource` makes."""
        return int(amount // self.cpus)

    def describe(self, count: int) -> str:
        kind = counted(count, "GPU") if self.gpu else f"{counted(count, 'worker')} of {counted(self.cpus, 'core')}"
        return f"{kind} with {short_bytes(self.memory_bytes)}{' each' if count != 1 else ''}"

    def _token_cost(self, footprint: Footprint, value_bytes: int, shards: int) -> float:
        """Return the device time of one decoded token, over all shards. The unit is the time to read one byte."""
        layer_share = -(-footprint.max_shards // shards) / footprint.max_shards
        sequence_bytes = footprint.cache_values_per_token * value_bytes * _SEQUENCE_TOKENS
        room = CACHE_SHARE * (self.memory_bytes - footprint.weight_bytes(value_bytes, shards))
        # Tensor-parallel shards split one batch's cache. Otherwise each caches its layers for every shard's batch.
        held_share = 1 / shards if footprint.tensor_splits else layer_share * shards
        weight_bytes = footprint.weight_bytes(value_bytes)
        _, reading = decoding_cost(weight_bytes, sequence_bytes, room / (sequence_bytes * held_share), MAX_SEQUENCES)
        return reading + 2 * footprint.parameters / _OPERATIONS_PER_BYTE

    def _fastest(
        self, footprint: Footprint, value_bytes: int, count: int, fitting: Sequence[int], reasoning_share: float
    ) -> int:
        layers, base_cost = footprint.max_shards, self._token_cost(footprint, value_bytes, fitting[0])

        def per_device(shards: int) -> float:
            cost = 1 - reasoning_share + reasoning_share * self._token_cost(footprint, value_bytes, shards) / base_cost
            # All shards wait for the one with the most layers.
            return layers / (shards * -(-layers // shards)) / cost

        def in_all(shards: int) -> float:
            """Return the speed of the whole cluster, in which devices that make up no whole replica stand idle."""
            return per_device(shards) * (count - count % shards)

        best = fitting[0]
        for shards in fitting[1:]:
            if all(speed(shards) > _CLEAR_GAIN * speed(best) for speed in (per_device, in_all)):
                best = shards
        return best

    def shards_for(
        self,
        footprint: Footprint,
        bytes_per_parameter: int,
        count: int,
        asked: int | None = None,
        *,
        reasoning_share: float = 0,
    ) -> int:
        """Return how many shards to split a model into.

        That is the number `asked` for, or else the fewest that fit, or more if a larger cache would clearly speed up
        the work. `reasoning_share` is the share of the work's effort that is reasoning.
        """
        possible: Sequence[int] = range(1, footprint.max_shards + 1)
        if footprint.tensor_splits:
            possible = [each for each in footprint.tensor_splits if each <= self.on_one_node]
        if asked and asked not in possible:
            if footprint.tensor_splits:
                counts = " or ".join(map(str, possible))
                raise ModelError(f"--shards {asked} is not possible: on one node, vLLM can split it in {counts}")
            reason = f"it has {possible[-1]} layers" if len(possible) > 1 else "it cannot be split"
            raise ModelError(f"--shards {asked} is too many: {reason}")
        if asked and asked > count:
            raise ModelError(f"--shards {asked} is too many: the cluster has {self.describe(count)}")
        usable = self.memory_bytes * WEIGHT_SHARE
        tried = [asked] if asked else [each for each in possible if each <= count]
        if fitting := [each for each in tried if footprint.weight_bytes(bytes_per_parameter, each) <= usable]:
            if self.gpu and reasoning_share and footprint.cache_values_per_token:
                return self._fastest(footprint, bytes_per_parameter, count, fitting, reasoning_share)
            return fitting[0]
        weights = short_bytes(footprint.weight_bytes(bytes_per_parameter))
        split, fix = "", "Use more or larger devices"
        if asked:
            split = f"in {counted(asked, 'shard')} "
        elif footprint.tensor_splits and possible[-1] < count:
            split, fix = f"in {counted(possible[-1], 'shard')} ", "vLLM can split it no further. Try --engine builtin"
        elif len(possible) == 1:
            split = "in one piece "
        raise ModelError(
            f"its {weights} of weights do not fit {split}on {self.describe(count)}, "
            f"of which weights may take {WEIGHT_SHARE:.0%}. {fix}"
        )
