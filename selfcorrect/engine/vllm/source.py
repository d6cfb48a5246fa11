"""A checkpoint on vLLM. torch is imported only when it is loaded."""

from dataclasses import dataclass, replace
from typing import ClassVar

from selfcorrect.common.requests import Backend
from selfcorrect.engine.contract import Device
from selfcorrect.engine.shared.source import CheckpointSource
from selfcorrect.models.footprint import Footprint


@dataclass(frozen=True)
class Vllm(CheckpointSource):
    """A checkpoint on vLLM. `python` is the interpreter that has vLLM, and is not part of the fingerprint."""

    python: str | None = None

    engine: ClassVar[str] = "vllm"

    @property
    def footprint(self) -> Footprint:
        return replace(self.checkpoint.footprint, tensor_splits=self.checkpoint.architecture.tensor_splits)

    @property
    def identity(self) -> tuple[object, ...]:
        checkpoint = self.checkpoint
        files = [*checkpoint.identity, self.engine, checkpoint.architecture.quantisation]
        return [*files, *checkpoint.further_end_tokens], *checkpoint.special_handling

    def obstacle(self) -> str | None:
        """Return why vLLM cannot run this checkpoint, or None if it can."""
        return self.checkpoint.architecture.vllm_obstacle

    def load(self, dtype: str, device: Device) -> Backend:
        from selfcorrect.engine.vllm.engine import VllmEngine
        from selfcorrect.engine.vllm.settings import Launch

        weights, adapter, _ = self._prepare_to_load(device)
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
        # vLLM reads the files again at each restart, and training may have overwritten them by then.
        engine = VllmEngine(launch, self.checkpoint.chat(), self.checkpoint.folders)
        engine.guard()
        return engine
