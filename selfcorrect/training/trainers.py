"""Runs one job in this process, as one of its workers.

Batches and sampled replies depend only on the seed and the step. So a run ends the same, up to rounding, on any number
of devices and however often it is interrupted.
"""

import math
import time

import torch
import transformers
from torch.distributed.fsdp import FSDPModule

from selfcorrect.engine.builtin.cpu import keep_freed_memory
from selfcorrect.training.heartbeat import beat
from selfcorrect.training.job import TrainingJob, TrainingProgress
from selfcorrect.training.loading import RewardScorer, load_base, load_trainee
from selfcorrect.training.objectives import Objective, Preference, Supervised
from selfcorrect.training.rloo import RLOO
from selfcorrect.training.saving import Saver
from selfcorrect.training.trainee import PlacedModel
from selfcorrect.training.workers import WorkerGroup

_SAVE_SECONDS, _MOST_STATES = 60, 20
_MOST_POINTS = 1000
_SMALLEST_CHANGE = 1e-3  # A checkpoint counts as unchanged unless some logit has moved by this much.
_LOSS_GROWTH, _LOSS_MARGIN, _LARGEST_KL = 2, 1, 5


def late_divergence(curves: dict[str, list[tuple[int, float]]]) -> str | None:
    """Say how a run has diverged although its numbers are finite, or return None if it has not."""
    for name, points in curves.items():
        values = [value for _, value in points]
        # Single batches differ severalfold, so it counts only if all of the last ones are bad.
        end = min(values[1:][-max(3, len(values) // 10) :], default=0)
        if name == "loss" and end > _LOSS_GROWTH * values[0] + _LOSS_MARGIN:
            return f"its loss rose from {values[0]:.2f} to {end:.2f}"
        if name == "kl" and end > _LARGEST_KL:
            return f"its KL from step 0 reached {end:.1f} nats a token"
    return None


def _objective(job: TrainingJob, trainee: PlacedModel) -> Objective:
    if job.reward is None:
        return Preference(job, trainee) if job.kind == "reward" else Supervised(job, trainee)
    reference = None if job.settings.lora_rank else load_base(job, trainee.workers)
    return RLOO(job, trainee, reference, RewardScorer.load(job.reward, job.settings.dtype, trainee.workers))


class _Run:
    def __init__(self, job: TrainingJob, workers: WorkerGroup) -> None:
        self._job, self._workers, self._trainee = job, workers, load_trainee(job, workers)
        model = self._trainee.model
        self._weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._optimizer = torch.optim.AdamW(self._weights.values(), weight_decay=0)
        self._saver = Saver(job, workers, model, self._weights, self._optimizer)
        self._objective = _objective(job, self._trainee)
        self._base_logits, self._step = self._logits(), 0
        self._progress: TrainingProgress = job.progress()
        self._objective.assess(0, self._progress)

    @torch.no_grad()
    def _logits(self) -> torch.Tensor:
        prompts = [each.tokens[: each.start] for each in self._objective.encoded[:4]]
        outputs = (self._trainee(**self._trainee.padded([prompt])).logits for prompt in prompts)
        return torch.cat([each[0, -1].flatten().float().cpu() for each in outputs])

    def _record(self) -> None:
        if self._workers.is_first:
            self._job.record(self._progress)

    def _take_step(self) -> bool:
        """Take one optimizer step, and return whether the weights are still finite."""
        job, progress = self._job, self._progress
        step, total = self._step + 1, job.steps[-1]
        # With a decay, step 100 of a ladder would depend on where the ladder ends.
        share = 1 if job.kind == "rl" else 1 - self._step / total
        self._optimizer.param_groups[0]["lr"] = job.settings.learning_rate * share
        points = self._objective.learn(step)
        torch.nn.utils.clip_grad_norm_(self._weights.values(), 1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not self._workers.are_finite(self._weights.values()):
            progress.divergence = f"its weights stopped being finite at step {step}"
            return False
        self._step = step
        if step > progress.step:  # Otherwise the step is being replayed.
            progress.step = step
            for name, value in points.items():
                if math.isfinite(value) and (step == 1 or step % math.ceil(total / _MOST_POINTS) == 0):
                    progress.curves.setdefault(name, []).append((step, value))
            self._record()
        return True

    def _restore(self, step: int) -> None:
        # Weights that were gathered for the base's logits would go on being used.
        for module in self._trainee.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        self._saver.restore(step)
        self._step = step

    def _reach(self, target: int) -> bool:
        stored = [step for step in self._saver.stored_steps() if self._step < step <= min(target, self._progress.step)]
        if stored:
            self._restore(stored[-1])
        saved_at, stride = time.monotonic(), math.ceil(self._job.steps[-1] / _MOST_STATES)
        while self._step < target:
            if not self._take_step():
                return False
            is_due = self._workers.total(time.monotonic() - saved_at >= _SAVE_SECONDS) or self._step % stride == 0
            if self._step == target or is_due:
                self._saver.keep_state(self._step)
                saved_at = time.monotonic()
        return True

    def finish(self) -> None:
        job, progress = self._job, self._progress
        missing_steps = job.missing_steps(progress)
        self._workers.wait()  # All have looked at the folder before any writes to it.
        progress.is_over = False
        for step in missing_steps:
            if not self._reach(step):
                break
            self._objective.assess(step, progress)
            if (self._logits() - self._base_logits).abs().max() < _SMALLEST_CHANGE:
                progress.unchanged_steps = sorted({*progress.unchanged_steps, step})
            self._record()
            self._saver.save_checkpoint(step)
        progress.divergence, progress.is_over = progress.divergence or late_divergence(progress.curves), True
        self._record()
        if self._workers.is_first:
            self._saver.drop_states()


def train(job: TrainingJob, *, has_room: bool) -> None:
    """Run the job, resuming from what its folder holds."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    keep_freed_memory()
    beat()
    _Run(job, WorkerGroup.here(has_room=has_room)).finish()
