"""A checkpoint on each of the two engines that can run one."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Backend
from selfcorrect.engine.contract import Device, EngineName
from selfcorrect.models import hub
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.footprint import Footprint


@dataclass(frozen=True)
class _OnEngine:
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

    @property
    def corrections(self) -> list[str]:
        return self.checkpoint.corrections

    def why_no_thinking(self) -> str | None:
        from selfcorrect.models.chat.rendering import CANNOT_THINK

        return None if self.checkpoint.shared_chat().can_think else CANNOT_THINK

    def _folders(self, device: Device) -> tuple[Path, Path | None, Path]:
        import torch

        from selfcorrect.models.inspection import inspect

        torch.set_num_threads(device.threads)
        weights, folders = self.checkpoint.weights, self.checkpoint.folders()
        if isinstance(weights, hub.HubFiles):
            found, planned = inspect(weights, None)[0], self.checkpoint.architecture
            if found.footprint != planned.footprint:
                raise ModelError(
                    "its weights, now downloaded, make a model of another size than was planned. Run the command again"
                )
        return folders


@dataclass(frozen=True)
class Builtin(_OnEngine):
    engine: ClassVar[EngineName] = "builtin"

    @property
    def footprint(self) -> Footprint:
        return self.checkpoint.footprint

    @property
    def identity(self) -> object:
        return [*self.checkpoint.identity, *self.checkpoint.further_end_tokens]

    def obstacle(self) -> str | None:
        from selfcorrect.models.weights.architectures import needs_vllm

        method = self.checkpoint.architecture.quantisation
        return method and needs_vllm(method)

    def load(self, dtype: str, device: Device) -> Backend:
        from selfcorrect.engine.builtin.loading import load_engine

        if device.kept.keys() != {key := (self.checkpoint.weights, dtype)}:
            device.kept.clear()
            gc.collect()
        weights, adapter, tokenizer = self._folders(device)
        engine = load_engine(
            weights,
            dtype=dtype,
            adapter=adapter,
            tokenizer=tokenizer,
            template=self.checkpoint.tokenizer.template,
            end_tokens=self.checkpoint.end_tokens,
            shard=device.shard,
            memory_bytes=device.memory_bytes,
            compiles=device.compiles,
            kept=device.kept.setdefault(key, []),
        )
        self.checkpoint.folders()  # Training may have overwritten the files while they were read.
        return engine


@dataclass(frozen=True)
class Vllm(_OnEngine):
    """`python` has the vLLM, and is no part of what determines an answer."""

    python: str | None = None

    engine: ClassVar[EngineName] = "vllm"

    @property
    def footprint(self) -> Footprint:
        return replace(self.checkpoint.footprint, tensor_splits=self.checkpoint.architecture.tensor_splits)

    @property
    def identity(self) -> object:
        checkpoint = self.checkpoint
        return [*checkpoint.identity, self.engine, checkpoint.architecture.quantisation, *checkpoint.further_end_tokens]

    def obstacle(self) -> str | None:
        return self.checkpoint.architecture.vllm_obstacle

    def load(self, dtype: str, device: Device) -> Backend:
        from selfcorrect.engine.vllm.engine import VllmEngine
        from selfcorrect.engine.vllm.settings import Launch

        weights, adapter, _ = self._folders(device)
        launch = Launch(
            weights,
            dtype,
            adapter,
            self.python,
            shards=device.count,
            on_gpu=device.cuda,
            threads=device.threads,
            memory_bytes=device.memory_bytes,
            compiles=device.compiles,
        )
        # vLLM reads the files again whenever it is restarted, by when training may have overwritten them.
        engine = VllmEngine(launch, self.checkpoint.chat(), self.checkpoint.folders)
        engine.guard()
        return engine
