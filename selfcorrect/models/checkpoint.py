"""The files of a transformers model, with or without a LoRA adapter."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.common.files import digest
from selfcorrect.models import hub
from selfcorrect.models.contents import GENERATION_CONFIG
from selfcorrect.models.footprint import Footprint
from selfcorrect.models.layout import CheckpointLayout, Location, notes_on_files
from selfcorrect.models.tokenizer_source import TokenizerSource, choose_tokenizer

if TYPE_CHECKING:
    from selfcorrect.models.chat.rendering import Chat
    from selfcorrect.models.inspection import Architecture


def _end_tokens_in(path: Path) -> set[int]:
    try:
        listed = json.loads(path.read_bytes()).get("eos_token_id")
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"its {path.name} does not load ({describe(error)}). Copy or save it again") from error
    tokens = [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]
    if not all(type(each) is int for each in tokens):
        raise ModelError(f"its {path.name} has {listed!r:.60} as eos_token_id. Give the numbers of the tokens")
    return set(tokens)


def _listed_end_tokens(folders: Iterable[Path], vocabulary: int | None) -> set[int]:
    """Return the end tokens that any of these folders lists, without those that the model cannot write."""
    paths = (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG))
    listed = {token for path in paths for token in _end_tokens_in(path)}
    return {token for token in listed if token >= 0 and (vocabulary is None or token < vocabulary)}


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, adapter and tokenizer, and what is known of it without loading it."""

    weights: Location
    adapter: Location | None
    architecture: "Architecture"
    tokenizer: TokenizerSource
    notes: tuple[str, ...] = ()
    layout_handling: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()  # Every end token that its configuration files list.

    @classmethod
    def at(cls, weights: Location, adapter: Location | None) -> "Checkpoint":
        from selfcorrect.models.inspection import inspect

        if "config.json" not in weights.hashed or any(name.startswith("adapter_model.") for name in weights.hashed):
            raise ModelError("its base model is itself an adapter. Merge that one first")
        architecture, notes = inspect(weights, adapter)
        notes += notes_on_files(weights, as_adapter=False)
        if adapter:
            notes += notes_on_files(adapter, as_adapter=True)
        tokenizer = choose_tokenizer(weights, adapter, architecture.name)
        folders = [each.folder() for each in (weights, adapter, tokenizer.location) if each]
        ends = architecture.end_tokens | _listed_end_tokens(folders, architecture.vocabulary)
        notes = list(dict.fromkeys([*notes, *tokenizer.notes]))
        return cls(weights, adapter, architecture, tokenizer, tuple(notes), end_tokens=ends)

    @classmethod
    def of(cls, layout: CheckpointLayout) -> "Checkpoint":
        found = cls.at(layout.weights, layout.adapter)
        return replace(found, notes=layout.notes + found.notes, layout_handling=layout.special_handling)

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
        """The hashes of the files that define the model."""
        identity = [location.hashed for location in self.locations]
        if self.tokenizer.template or self.tokenizer.location not in self.locations:
            identity.append({"tokenizer": digest(self.tokenizer.hashes)})
        return identity

    @property
    def tokenizer_hashes(self) -> tuple[str, ...]:
        return (self.architecture.name, *self.tokenizer.hashes)

    def chat(self) -> "Chat":
        return self.tokenizer.chat(self.end_tokens)

    def shared_chat(self) -> "Chat":
        """Return a cached `Chat`, which other checkpoints with this tokenizer share. It ignores `end_tokens`."""
        return self.tokenizer.shared_chat(self.architecture.name)

    def _end_tokens_beyond_template(self) -> frozenset[int]:
        return self.end_tokens - self.shared_chat().stop_tokens

    @property
    def further_end_tokens(self) -> list[int]:
        """The end tokens that only files outside `identity` list, such as generation_config.json."""
        try:
            return sorted(self._end_tokens_beyond_template() - self.architecture.end_tokens)
        except ModelError:  # The error is reported later, where the tokenizer is needed.
            return []

    @property
    def special_handling(self) -> list[str]:
        """The names of the special cases in how the model's files are read, which are part of its fingerprint.

        Most models have none. A fix that changes only some models' answers adds a name here, so that only those are
        computed again. An existing name must never change.
        """
        try:
            names = [*self.shared_chat().special_handling, *self.tokenizer.special_handling, *self.layout_handling]
        except ModelError:  # The error is reported later, where the tokenizer is needed.
            return []
        return [*names, "end token"] if self.further_end_tokens else names

    def identity_in_training(self, *, writes: bool) -> list[object]:
        """Return what determines a training run on this model. A run that `writes` replies stops at its end tokens."""
        from selfcorrect.models.chat.tokenizers import AS_SAVED

        identity: list[object] = [*self.identity]
        if AS_SAVED in self.special_handling:
            identity.append(AS_SAVED)
        return [*identity, *sorted(self._end_tokens_beyond_template())] if writes else identity

    def folders(self) -> tuple[Path, Path | None, Path]:
        """Return the folders of the weights, the adapter and the tokenizer. Raise if their files have changed."""
        adapter = self.adapter.folder() if self.adapter else None
        return self.weights.folder(), adapter, self.tokenizer.location.folder()
