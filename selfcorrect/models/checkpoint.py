"""The files of a transformers model, with or without a LoRA adapter."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.errors import ModelError
from selfcorrect.files import digest
from selfcorrect.models import hub
from selfcorrect.models.layout import Layout, Location, base_of, locate, notes_on_files
from selfcorrect.models.source import Footprint
from selfcorrect.models.tokenizer_source import TokenizerSource, choose_tokenizer

if TYPE_CHECKING:
    from selfcorrect.engine.chat import Chat
    from selfcorrect.models.inspection import Architecture

__all__ = ["Checkpoint", "Location", "base_of", "locate"]


@dataclass(frozen=True)
class Checkpoint:
    weights: Location
    adapter: Location | None
    architecture: "Architecture"
    tokenizer: TokenizerSource
    notes: tuple[str, ...] = ()
    layout_corrections: tuple[str, ...] = ()

    @classmethod
    def at(cls, weights: Location, adapter: Location | None) -> "Checkpoint":
        from selfcorrect.models.inspection import inspect

        if "config.json" not in weights.hashed or any(name.startswith("adapter_model.") for name in weights.hashed):
            raise ModelError("its base model is itself an adapter. Merge that one first")
        architecture, notes = inspect(weights, adapter)
        notes += notes_on_files(weights, as_adapter=False) + (
            notes_on_files(adapter, as_adapter=True) if adapter else []
        )
        tokenizer = choose_tokenizer(weights, adapter, architecture.name)
        return cls(weights, adapter, architecture, tokenizer, tuple(dict.fromkeys([*notes, *tokenizer.notes])))

    @classmethod
    def of(cls, layout: Layout) -> "Checkpoint":
        found = cls.at(layout.weights, layout.adapter)
        return replace(found, notes=layout.notes + found.notes, layout_corrections=layout.corrections)

    @property
    def footprint(self) -> Footprint:
        return self.architecture.footprint

    @property
    def locations(self) -> list[Location]:
        return [self.weights, self.adapter] if self.adapter else [self.weights]

    @property
    def downloads(self) -> tuple[hub.HubFiles, ...]:
        return tuple(location for location in self.locations if isinstance(location, hub.HubFiles))

    @property
    def identity(self) -> list[dict[str, str]]:
        identity = [location.hashed for location in self.locations]
        if self.tokenizer.template or self.tokenizer.location not in self.locations:
            identity.append({"tokenizer": digest(self.tokenizer.hashes)})
        return identity

    @property
    def tokenizer_hashes(self) -> tuple[str, ...]:
        return (self.architecture.name, *self.tokenizer.hashes)

    def chat(self) -> "Chat":
        return self.tokenizer.chat()

    def shared_chat(self) -> "Chat":
        return self.tokenizer.shared_chat(self.architecture.name)

    @property
    def corrections(self) -> list[str]:
        try:
            return [*self.shared_chat().corrections, *self.tokenizer.corrections, *self.layout_corrections]
        except ModelError:  # It is refused where its tokenizer is needed.
            return []

    def folders(self) -> tuple[Path, Path | None, Path]:
        """Of the weights, the adapter and the tokenizer. It is an error if their files have changed."""
        adapter = self.adapter.folder() if self.adapter else None
        return self.weights.folder(), adapter, self.tokenizer.location.folder()
