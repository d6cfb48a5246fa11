"""Chooses the tokenizer and the chat template that a checkpoint was trained with."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.errors import ModelError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import listed
from selfcorrect.models.chat.templates import Template, find_template, templates_in
from selfcorrect.models.contents import FolderFiles, is_tokenizer
from selfcorrect.models.layout import Location, trainers_folder
from selfcorrect.models.naming import checkpoint_of, is_checkpoint

if TYPE_CHECKING:
    from selfcorrect.models.chat.rendering import Chat

_VOCABULARIES = ("tokenizer.json", "vocab.", "tekken.json")
_chats: dict[object, "Chat"] = {}


@dataclass(frozen=True)
class TokenizerSource:
    """Where a checkpoint's tokenizer is. `template` is set if the tokenizer's fingerprinted files do not hold it."""

    location: Location
    template: str | None = None
    notes: tuple[str, ...] = ()
    special_handling: tuple[str, ...] = ()

    @property
    def hashes(self) -> tuple[str, ...]:
        files = (file.hash for file in self.location.files if is_tokenizer(file.name))
        return (*files, *([digest(self.template)] if self.template else []))

    def copy_to(self, folder: Path) -> None:
        for file in filter(is_tokenizer, self.location.hashed):
            shutil.copyfile(self.location.folder() / file, folder / file)
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, "utf-8")

    def chat(self, end_tokens: Collection[int] = ()) -> "Chat":
        from selfcorrect.models.chat.tokenizers import load_chat

        # Given none, transformers makes up an empty tokenizer for the architecture.
        if not any(is_tokenizer(file.name) for file in self.location.files):
            raise ModelError("it has no tokenizer. Save one beside the weights")
        return load_chat(self.location.folder(), self.template, end_tokens)

    @cached_property
    def _loading_settings(self) -> tuple[str, ...]:
        """The fields of the config.json beside the tokenizer that decide how transformers loads it."""
        with suppress(OSError, ValueError, AttributeError):
            settings = json.loads((self.location.folder() / "config.json").read_bytes())
            return tuple(str(settings.get(name)) for name in ("model_type", "tokenizer_class", "transformers_version"))
        return ()

    def shared_chat(self, architecture: str) -> "Chat":
        """Return a cached `Chat`, since models of one family share a tokenizer. The caller must not change it."""
        if (key := (architecture, self._loading_settings, self.hashes)) not in _chats:
            _chats[key] = self.chat()
        return _chats[key]


def _has_vocabulary(location: Location) -> bool:
    return any(
        file.name.startswith(_VOCABULARIES) or file.name.endswith((".model", ".tiktoken")) for file in location.files
    )


def _parent_folders(location: Location, *, is_needed: bool) -> Iterator[FolderFiles]:
    """Yield the parent folders, up to the run's.

    Outside a run, a parent may be unrelated, and counts only if `is_needed`.
    """
    if not isinstance(location, FolderFiles):
        return
    own = trainers_folder(location.path)
    checkpoint = checkpoint_of(own)
    is_in_run = is_checkpoint(checkpoint.name) or (checkpoint / "trainer_state.json").exists()
    top = checkpoint.parent if is_in_run else own.parent if is_needed else own
    for folder in location.path.parents:
        if folder.is_relative_to(top):
            try:
                yield FolderFiles.read(folder, "tokenizer")
            except OSError:  # A folder's permissions may allow entering it but not listing it.
                continue


def _where(location: Location) -> Path | str:
    return location.path if isinstance(location, FolderFiles) else location.repo


def _notes_on_unused_templates(folder: Path, used: Template | None) -> list[str]:
    """Return a note that names the folder's chat templates that are not used, if there are any."""
    found = [
        each for each in templates_in(folder) if each.is_default and used and each.text.strip() != used.text.strip()
    ]
    unknown = [path.name for path in sorted(folder.glob("*.jinja")) if path.name != "chat_template.jinja"]
    names = [*(each.file for each in found), *unknown]
    instead = f"the one in {used.file} is" if used else "only chat_template.jinja would be"
    return [f"The chat template in {listed(names)} is not used: {instead}."] if names else []


def _reads_alike(first: TokenizerSource, second: TokenizerSource, architecture: str) -> bool:
    if first.hashes == second.hashes:
        return True
    try:
        one, other = (each.shared_chat(architecture) for each in (first, second))
    except ModelError:
        return False
    sample = [one.frame + " Who was it? 1234"]

    def behaviour(chat: "Chat") -> tuple[object, ...]:
        tokenizer = chat.tokenizer
        return tokenizer.chat_template, chat.frame, chat.stop_tokens, chat.encode(sample), tokenizer.get_vocab()

    return behaviour(one) == behaviour(other)


def choose_tokenizer(weights: Location, adapter: Location | None, architecture: str) -> TokenizerSource:
    """Choose the tokenizer and the chat template, each from the first place that has one.

    Training may have changed either, so the order is: the adapter, its run's folder, the weights, and their run's
    folder.
    """
    default = TokenizerSource(adapter if adapter and "tokenizer_config.json" in adapter.names else weights)
    own = [each for each in (adapter, weights) if each]
    is_needed = not any(map(_has_vocabulary, own))
    places = [place for each in own for place in (each, *_parent_folders(each, is_needed=is_needed))]
    location = next(filter(_has_vocabulary, places), default.location)
    found = ((place, template) for place in places if (template := find_template(place.folder())))
    holder, template = next(found, (location, None))
    notes = _notes_on_unused_templates(holder.folder(), template)
    is_fingerprinted = template is None or (holder == location and template.file in location.hashed)
    chosen = TokenizerSource(location, None if is_fingerprinted or template is None else template.text)
    # If both give the same tokens, keep the default choice, so that its stored answers stay valid.
    is_default_complete = (
        there := find_template(default.location.folder())
    ) is None or there.file in default.location.hashed
    if chosen == default or (is_default_complete and _reads_alike(chosen, default, architecture)):
        return replace(default, notes=tuple(notes))
    borrowed = {"tokenizer": location, "chat template": holder}
    notes += [f"Its {what} is the one in {_where(place)}." for what, place in borrowed.items() if place not in own]
    if _has_vocabulary(default.location):
        chosen = replace(chosen, special_handling=("chat template" if location == default.location else "tokenizer",))
    return replace(chosen, notes=tuple(notes))
