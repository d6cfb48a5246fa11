"""The part of the engine contract that is the same for a checkpoint on the built-in engine and on vLLM."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from selfcorrect.common.errors import ModelError
from selfcorrect.engine.contract import Device
from selfcorrect.models import hub
from selfcorrect.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class CheckpointSource:
    checkpoint: Checkpoint

    scores: ClassVar[bool] = True
    server: ClassVar[None] = None

    @property
    def rechecks(self) -> bool:
        return not self.checkpoint.architecture.quantisation

    @property
    def downloads(self) -> tuple[hub.HubFiles, ...]:
        return self.checkpoint.downloads

    @property
    def notes(self) -> tuple[str, ...]:
        return self.checkpoint.notes

    @property
    def flags(self) -> tuple[str, ...]:
        return ("quantised",) if self.checkpoint.architecture.quantisation else ()

    def why_no_thinking(self) -> str | None:
        from selfcorrect.models.chat.rendering import CANNOT_THINK

        return None if self.checkpoint.shared_chat().can_think else CANNOT_THINK

    def _prepare_to_load(self, device: Device) -> tuple[Path, Path | None, Path]:
        """Set torch's threads, check the downloaded weights, and return the folders that `Checkpoint.folders` gives."""
        import torch

        from selfcorrect.models.inspection import inspect

        torch.set_num_threads(device.threads)
        weights, folders = self.checkpoint.weights, self.checkpoint.folders()
        if isinstance(weights, hub.HubFiles):
            found, planned = inspect(weights, None)[0], self.checkpoint.architecture
            if found.footprint != planned.footprint:
                raise ModelError(
                    "its downloaded weights have another size than the sweep was planned for. Run the command again"
                )
        return folders
