"""Runs training jobs on the cluster, and reports their progress."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict

import filelock

from selfcorrect.analysis.estimates.paired_tests import wilson
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import write_atomically
from selfcorrect.common.formatting import counted
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.terminal import interrupt_on_termination
from selfcorrect.runtime.placement import Devices
from selfcorrect.store.mlflow.tracking import TrackingError, log_training
from selfcorrect.training.examples import messages_file
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.memory import devices_for, fits
from selfcorrect.training.recipes import Recipe, TrainingRecipe
from selfcorrect.training.records import TrainingRecord

_SHOW_SECONDS = 30


def record_of(job: TrainingJob, problem: str | None = None) -> TrainingRecord:
    """Return what the manifest stores of a training job, as far as the job has come."""
    progress, pairs = job.progress(), len(job.held_out) // 2
    accuracy = progress.held_out_accuracy
    return TrainingRecord(
        name=job.name,
        kind=job.kind,
        key=job.key,
        folder=f"{job.root.name}/{job.folder.name}",
        base=job.base_name,
        settings=asdict(job.settings),
        examples=job.num_examples,
        steps=job.steps[-1],
        is_over=progress.is_over,
        divergence=progress.divergence,
        problem=problem,
        unchanged_steps=progress.unchanged_steps,
        # Another sweep may have taken the same run further.
        curves={
            name: [point for point in points if point[0] <= job.steps[-1]] for name, points in progress.curves.items()
        },
        stage=progress.stage,
        held_out_pairs=pairs if job.kind == "reward" else 0,
        gain=progress.gains.get(job.steps[-1]),
        held_out_accuracy=None if accuracy is None else (accuracy, *wilson(accuracy, pairs)),
    )


class JobTrainer:
    """Trains the jobs that are not finished yet. It calls `on_start` before the first one begins."""

    def __init__(self, context: RunContext, recipe: Recipe | None, on_start: Callable[[], None]) -> None:
        self.context, self._on_start = context, on_start
        self._devices_a_job = recipe.train_devices if isinstance(recipe, TrainingRecipe) else 1
        self.problems: dict[TrainingJob, str | None] = {}  # Every job so far, in order.

    def records(self) -> list[TrainingRecord]:
        return [record_of(job, problem) for job, problem in self.problems.items()]

    def _claim(self, job: TrainingJob, locks: ExitStack) -> None:
        """Lock a job's folder against other drivers, and write the job's description and data there."""
        try:
            locks.enter_context(filelock.FileLock(job.folder / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(f"another driver is training {job.name} in {job.folder}. Wait for it.") from error
        about = record_of(job).model_dump(include={"name", "kind", "base", "settings", "examples", "steps"})
        write_atomically(job.folder / "job.json", json.dumps(about, indent=1).encode())
        if job.kind == "supervised":
            write_atomically(job.folder / "messages.jsonl", messages_file(job.examples))

    def _show(self, jobs: Sequence[TrainingJob]) -> None:
        for job in jobs:
            if (record := record_of(job, self.problems[job])).curves or record.stage or record.problem:
                self.context.say(f"{record}.")
                with suppress(TrackingError):  # The end of the run tries again, and says so.
                    log_training(self.context.folder, [record], self.context.say)

    def train(self, jobs: Sequence[TrainingJob]) -> None:
        self.problems |= dict.fromkeys(jobs)
        due = list({job.key: job for job in jobs if not job.progress().is_over}.values())
        # A dry run lists `jobs` and not `due`, since its placeholder examples can give different jobs one key.
        for job in jobs:
            if self.context.dry_run and not job.progress().is_over:
                steps = counted(job.steps[-1], "step")
                self.context.say(f"To train: {job.name}, {steps} on {job.num_examples:,} examples.")
        if not due or self.context.dry_run:
            return
        launches: defaultdict[tuple[Devices, int, bool], list[TrainingJob]] = defaultdict(list)
        for job in due:  # All are placed before any begins.
            devices, count = devices_for(job, self.context.cluster, self._devices_a_job)
            launches[devices, count, fits(job, 1, devices)].append(job)
        interrupt_on_termination()
        self._on_start()
        for placing, alike in launches.items():
            self._train_alike(alike, *placing)

    def _train_alike(self, due: Sequence[TrainingJob], devices: Devices, devices_a_job: int, has_room: bool) -> None:
        """Train jobs that all need the same devices, as many at once as fit."""
        from selfcorrect.training.launch import JobLaunch, run_jobs

        launch = JobLaunch(devices, devices_a_job, self.context.owner, self.context.machine.stall_seconds, has_room)
        count = self.context.cluster.count(devices)
        sharded = f", each sharded over {devices_a_job}" if devices_a_job > 1 else ""
        self.context.say(f"Training {counted(len(due), 'run')} on {devices.describe(count)}{sharded}.")
        with ExitStack() as locks:
            for job in due:
                self._claim(job, locks)
            shown_at = time.monotonic()
            for ended in locks.enter_context(closing(run_jobs(due, launch, count // launch.devices_a_job))):
                self.context.cluster.check_alive()
                problems = {job.key: problem for job, problem in ended.items()}
                self.problems |= {job: problems[job.key] for job in self.problems if job.key in problems}
                due = [job for job in due if job not in ended]
                self._show(list(ended))
                if time.monotonic() - shown_at > _SHOW_SECONDS:
                    self._show(due)
                    shown_at = time.monotonic()
