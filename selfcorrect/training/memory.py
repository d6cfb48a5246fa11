"""Works out how many devices a job needs. The memory that weights may not take is left for activations."""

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
    """Return the bytes on each of `count` devices. A shard also holds the embeddings and one whole layer."""
    if isinstance(job, SizeJob) and isinstance(job.way, OwnMaker):
        return 0  # What a user's maker needs is not known.
    settings, footprint = job.settings, job.base.footprint
    if settings.lora_rank:
        per_parameter = DTYPE_BYTES[settings.dtype]
    elif job.kind == "rl":
        per_parameter = _FULL_BYTES + _REFERENCE_BYTES
    else:
        per_parameter = _FULL_BYTES
    total = footprint.parameters * per_parameter
    if job.reward:
        total += sum(file.num_bytes for file in job.reward.weights.files)
    gathered = footprint.largest_shard(footprint.max_shards) * (
        per_parameter if settings.lora_rank else 2 * _REFERENCE_BYTES
    )

    def held(weight_bytes: float) -> float:
        return weight_bytes if count == 1 else weight_bytes / count + gathered

    if not isinstance(job, SizeJob):
        return held(total)
    # The parent is cut from main memory, so a GPU then holds only what is left of it.
    return max(held(total), held(job.size * per_parameter if gpu else total) + job.narrowing_bytes)


def fits(job: TrainingJob, count: int, devices: Devices) -> bool:
    return bytes_on_each(job, count, gpu=devices.gpu) <= devices.memory_bytes * WEIGHT_SHARE


def _batch_divides(count: int, job: TrainingJob) -> bool:
    """Whether the batch divides among the devices. A size's always does, since it is padded."""
    return isinstance(job, SizeJob) or job.settings.batch_size % count == 0


def _what_would_fit(job: TrainingJob, devices: Devices, count: int) -> str:
    def fewest(job: TrainingJob) -> int | None:
        return next((n for n in range(1, _MOST_DEVICES + 1) if fits(job, n, devices)), None)

    ways = []
    with_adapter = replace(job, settings=replace(job.settings, lora_rank=_USUAL_RANK))
    if not job.settings.lora_rank and (needed := fewest(with_adapter)):
        ways.append(f"on {counted(needed, 'such device')} without --full-fine-tuning")
    if needed := fewest(job):
        way = f"on {counted(needed, 'such device')}"
        if not _batch_divides(needed, job):
            way += f", with a batch_size that {needed} divides"
        ways.insert(len(ways) if needed > count else 0, way)
    return f"It would fit {', or '.join(ways)}." if ways else "It needs larger devices."


def devices_for(job: TrainingJob, cluster: Cluster, at_least: int) -> tuple[Devices, int]:
    """Return the kind of device, and the fewest of them that hold the job and divide its batch evenly."""
    gpu = any(machine.gpus for machine in cluster.machines)
    asked = Devices.of(cluster.machines, bytes_on_each(job, at_least, gpu=gpu), at_least)
    if at_least > (available := cluster.count(asked)):
        raise InputError(f"--train-devices {at_least} is too many: the cluster has {asked.describe(available)}.")
    for count in range(at_least, available + 1):
        if _batch_divides(count, job) and fits(job, count, asked):
            return asked, count
    raise InputError(
        f"{job.name} needs {short_bytes(bytes_on_each(job, 1, gpu=gpu))}, and does not fit on "
        f"{asked.describe(available)}. {_what_would_fit(job, asked, available)}"
    )
