"""Runs jobs on Ray in parallel: each as a task on one device, or through Ray Train on several."""

import math
import shutil
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from huggingface_hub import get_token
from ray.exceptions import RayError, RayTaskError

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.common.hub_settings import quiet_hub
from selfcorrect.models.hub import HubFiles
from selfcorrect.runtime.downloader import WeightDownloader
from selfcorrect.runtime.placement import Devices
from selfcorrect.training.heartbeat import watched
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.sizes import SizeJob, make_size

_RETRIES = 2
_WAIT_SECONDS = 2
_WRITING_SECONDS = 2 * 3600  # The others wait while the first process writes a model.


@dataclass(frozen=True)
class JobLaunch:
    devices: Devices
    devices_a_job: int
    owner: str  # Names the ledger of the sweep's downloads.
    stall_seconds: float
    has_room: bool = True  # Whether one device could hold a job's weights.


def _run(job: TrainingJob, launch: JobLaunch) -> None:
    if isinstance(job, SizeJob):
        make_size(job)
    else:
        from selfcorrect.training.trainers import train

        train(job, has_room=launch.has_room)


def _train_here(job: TrainingJob, launch: JobLaunch, token: str | None) -> None:
    import torch

    torch.set_num_threads(launch.devices.cpus)
    if not (job.folder / "job.json").exists():
        raise ModelError(f"a worker cannot see {job.folder}. Put --out on storage that every node mounts at that path")
    locations = [job.base.weights, *(job.reward.locations if job.reward else ())]
    downloads = [each for each in locations if isinstance(each, HubFiles)]
    downloader = WeightDownloader(launch.owner, math.inf, token)
    try:
        with quiet_hub():
            downloader.fetch(downloads)
            with watched(launch.stall_seconds):
                _run(job, launch)
    finally:
        downloader.release(downloads)


def _train_on_several(job: TrainingJob, launch: JobLaunch, token: str | None) -> None:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    devices = launch.devices
    resources = {devices.resource: float(devices.cpus)}
    TorchTrainer(
        partial(_train_here, job, launch, token),
        torch_config=TorchConfig(timeout_s=_WRITING_SECONDS),
        scaling_config=ScalingConfig(
            num_workers=launch.devices_a_job, use_gpu=devices.gpu, resources_per_worker=resources
        ),
        run_config=RunConfig(storage_path=str(job.folder / "ray"), failure_config=FailureConfig(_RETRIES)),
    ).fit()
    shutil.rmtree(job.folder / "ray", ignore_errors=True)


def attempt(job: TrainingJob, launch: JobLaunch, token: str | None) -> str | None:
    """Run the job, and return why it failed if it did. That is text, since an error might not unpickle."""
    try:
        (_train_here if launch.devices_a_job == 1 else _train_on_several)(job, launch, token)
    except Exception as error:
        cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
        return str(cause) if isinstance(cause, ModelError) else describe(cause)
    return None


def run_jobs(
    jobs: Sequence[TrainingJob], launch: JobLaunch, at_once: int
) -> Generator[dict[TrainingJob, str | None], None, None]:
    """Every few seconds, yield the jobs that have just ended, with why they failed if they did."""
    devices, waiting = launch.devices, deque(jobs)
    needs = {"num_cpus": 0} | ({f"num_{devices.resource.lower()}s": devices.cpus} if launch.devices_a_job == 1 else {})
    # Ray starts a task again if its worker or node dies, and the job then resumes. A GPU is freed only on exit.
    remote = ray.remote(max_retries=_RETRIES, max_calls=int(devices.gpu), **needs)(attempt)  # type: ignore[call-overload]
    running: dict[Any, TrainingJob] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.popleft()
                running[remote.remote(job, launch, get_token())] = job
            ended: dict[TrainingJob, str | None] = {}
            for ref in ray.wait(list(running), timeout=_WAIT_SECONDS)[0]:
                job = running.pop(ref)
                try:
                    ended[job] = ray.get(ref)
                except RayError as error:
                    died = f"its worker died or hung {_RETRIES + 1} times ({type(error).__name__})"
                    ended[job] = describe(error.cause) if isinstance(error, RayTaskError) else died
            yield ended
    finally:
        for ref in running:
            ray.cancel(ref, force=True)
