"""How many devices a job needs. Activations have the part of a device that weights may not take."""

from dataclasses import replace

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, short_bytes
from selfcorrect.models.footprint import DTYPE_BYTES
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.runtime.placement import WEIGHT_SHARE, Devices
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.sizes import OwnMaker, SizeJob

# Weights, gradients and Adam's two moments in float32; RL adds a frozen copy.
_FULL_BYTES, _REFERENCE_BYTES = 16, 4
_MOST_DEVICES, _USUAL_RANK = 1024, 16


def bytes_on_each(job: TrainingJob, count: int, *, gpu: bool) -> float:
    """Sharded, each device also holds the embeddings and the layer that is running, whole."""
    if isinstance(job, SizeJob) and isinstance(job.way, OwnMaker):
        return 0  # What a user's maker needs is not known.
    settings, footprint = job.settings, job.base.footprint
    each = DTYPE_BYTES[settings.dtype] if settings.lora_rank else _FULL_BYTES + _REFERENCE_BYTES * (job.kind == "rl")
    total = footprint.parameters * each + sum(
        file.num_bytes for file in (job.reward.weights.files if job.reward else ())
    )
    gathered = footprint.largest_shard(footprint.max_shards) * (each if settings.lora_rank else 2 * _REFERENCE_BYTES)

    def held(weight_bytes: float) -> float:
        return weight_bytes if count == 1 else weight_bytes / count + gathered

    if not isinstance(job, SizeJob):
        return held(total)
    # The parent is cut from main memory, so a GPU then holds only what is left of it.
    return max(held(total), held(job.size * each if gpu else total) + job.narrowing_bytes)


def fits(job: TrainingJob, count: int, devices: Devices) -> bool:
    return bytes_on_each(job, count, gpu=devices.gpu) <= devices.memory_bytes * WEIGHT_SHARE


def _divides(count: int, job: TrainingJob) -> bool:
    """The batch of a healing is not the user's to choose, so it is filled up."""
    return isinstance(job, SizeJob) or job.settings.batch_size % count == 0


def _what_would_fit(job: TrainingJob, devices: Devices, count: int) -> str:
    def fewest(job: TrainingJob) -> int | None:
        return next((n for n in range(1, _MOST_DEVICES + 1) if fits(job, n, devices)), None)

    ways = []
    with_adapter = replace(job, settings=replace(job.settings, lora_rank=_USUAL_RANK))
    if not job.settings.lora_rank and (needed := fewest(with_adapter)):
        ways.append(f"on {counted(needed, 'such device')} without --full-fine-tuning")
    if needed := fewest(job):
        batch = f", with a batch_size that {needed} divides" * (not _divides(needed, job))
        ways.insert(len(ways) * (needed > count), f"on {counted(needed, 'such device')}{batch}")
    return f"It would fit {', or '.join(ways)}." if ways else "It needs larger devices."


def devices_for(job: TrainingJob, cluster: Cluster, at_least: int) -> tuple[Devices, int]:
    """The fewest that hold it, and among which its batches divide evenly."""
    gpu = any(machine.gpus for machine in cluster.machines)
    asked = Devices.of(cluster.machines, bytes_on_each(job, at_least, gpu=gpu), at_least)
    if at_least > (available := cluster.count(asked)):
        raise InputError(f"--train-devices {at_least} is too many: the cluster has {asked.describe(available)}.")
    for count in range(at_least, available + 1):
        if _divides(count, job) and fits(job, count, asked):
            return asked, count
    raise InputError(
        f"{job.name} needs {short_bytes(bytes_on_each(job, 1, gpu=gpu))}, and does not fit on "
        f"{asked.describe(available)}. {_what_would_fit(job, asked, available)}"
    )
