"""Saves a run's checkpoints, which are ordinary models, and its training states, from which it resumes."""

import json
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from selfcorrect.common.files import write_atomically
from selfcorrect.models.contents import ADAPTER_CONFIG
from selfcorrect.models.hub import HubFiles
from selfcorrect.training.heartbeat import pause
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.workers import WorkerGroup


@dataclass(frozen=True)
class Saver:
    job: TrainingJob
    workers: WorkerGroup
    model: Any
    weights: dict[str, torch.Tensor]  # The weights that are trained.
    optimizer: torch.optim.Optimizer

    @property
    def _states(self) -> Path:
        return self.job.folder / "states"

    def stored_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._states.glob("[0-9]*"))

    def _state(self) -> dict[str, Any]:
        """Return the weights and the optimizer's state. A fresh optimizer is given zero moments to load into."""
        for weight in (each for each in self.weights.values() if not self.optimizer.state[each]):
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] |= moments | {"step": torch.tensor(0.0)}
        return {name: {"weight": each.detach(), **self.optimizer.state[each]} for name, each in self.weights.items()}

    def _exchange(self, load_or_save: Callable[..., object], folder: Path) -> None:
        pause()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load_or_save(self._state(), checkpoint_id=folder, no_dist=self.workers.size == 1)

    def restore(self, step: int) -> None:
        """Load a training state, which may have been saved on another number of devices."""
        self._exchange(load, self._states / str(step))

    def keep_state(self, step: int) -> None:
        partial = self._states / "partial"
        if self.workers.is_first:
            shutil.rmtree(partial, ignore_errors=True)
        self.workers.wait()
        self._exchange(save, partial)
        if self.workers.is_first:
            shutil.rmtree(self._states / str(step), ignore_errors=True)
            partial.rename(self._states / str(step))
            self.drop_states(but=step)
        self.workers.wait()

    def drop_states(self, but: int | None = None) -> None:
        """Delete training states. RL with LoRA keeps those at its checkpoints, to replay a step between two."""
        job = self.job
        for step in self.stored_steps():
            is_kept = (
                job.kind == "rl" and job.settings.lora_rank and (step in job.steps or job.checkpoint(step).is_dir())
            )
            if step != but and not is_kept:
                shutil.rmtree(doomed := self._states / "dropped", ignore_errors=True)  # Never leave half a state.
                (self._states / str(step)).rename(doomed)
                shutil.rmtree(doomed)

    def save_checkpoint(self, step: int) -> None:
        job, weights, gathered = self.job, self.job.base.weights, self.workers.state_to_save(self.model, self.weights)
        if self.workers.is_first:
            shutil.rmtree(partial := job.folder / ".partial", ignore_errors=True)
            if job.settings.lora_rank:
                self.model.save_pretrained(partial, state_dict=gathered, save_embedding_layers=False)
                (partial / "README.md").unlink(missing_ok=True)
                # Otherwise it would name a path in this node's cache.
                name, commit = (weights.repo, weights.commit) if isinstance(weights, HubFiles) else (weights.path, None)
                config = json.loads((partial / ADAPTER_CONFIG).read_bytes())
                config |= {"base_model_name_or_path": str(name), "revision": commit}
                # peft writes a set, whose order would give the same weights another fingerprint in each process.
                config["target_modules"].sort()
                write_atomically(partial / ADAPTER_CONFIG, json.dumps(config, indent=1).encode())
            else:
                self.model.save_pretrained(partial, state_dict=gathered)
                job.base.tokenizer.copy_to(partial)
            partial.rename(job.checkpoint(step))
        self.workers.wait()
