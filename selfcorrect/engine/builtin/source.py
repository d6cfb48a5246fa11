"""A checkpoint on the built-in engine. torch is imported only when it is loaded."""

import gc
from dataclasses import dataclass
from typing import ClassVar

from selfcorrect.common.requests import Backend
from selfcorrect.engine.contract import Device
from selfcorrect.engine.shared.source import CheckpointSource
from selfcorrect.models.footprint import Footprint


@dataclass(frozen=True)
class Builtin(CheckpointSource):
    engine: ClassVar[str] = "builtin"

    @property
    def footprint(self) -> Footprint:
        return self.checkpoint.footprint

    @property
    def identity(self) -> tuple[object, ...]:
        checkpoint = self.checkpoint
        return [*checkpoint.identity, *checkpoint.further_end_tokens], *checkpoint.special_handling

    def obstacle(self) -> str | None:
        """Return why the built-in engine cannot run this checkpoint, or None if it can."""
        from selfcorrect.models.weights.architectures import needs_vllm

        method = self.checkpoint.architecture.quantisation
        return method and needs_vllm(method)

    def load(self, dtype: str, device: Device) -> Backend:
        from selfcorrect.engine.builtin.loading import load_engine

        if device.kept.keys() != {key := (self.checkpoint.weights, dtype)}:
            device.kept.clear()
            gc.collect()
        weights, adapter, tokenizer = self._prepare_to_load(device)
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
