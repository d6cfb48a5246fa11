"""Removes private details from a manifest before it is bundled.

What is private depends on what each field can hold, and not on what its text looks like.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import shortest_unique_ends
from selfcorrect.common.options import fields_of
from selfcorrect.engine.shared.switches import OFF
from selfcorrect.store.manifest import Manifest, Settings
from selfcorrect.studies import RECIPES, TASKS

WITHHELD = "(left out of the bundle)"
# These fields hold what the models were asked. They are never redacted, since that would falsify the measurement.
_AS_ASKED = frozenset(
    {"prompts", "wordings", "guide", "views", "instructions", "system_text", "chat_frame", "thinking_frame"}
    | {"condition", "conditions", "baselines", "other_aims"}
)
# A note may quote an error, as `describe` words it, or a path that no other field holds.
_QUOTED_ERROR = re.compile(r"\((\w+): .*\)", re.DOTALL)
_FOLDERS = re.compile(r"(?<![\w./])~?/(?:[^\s/]+/)+(?=[^\s/])")


def _is_local_path(text: str) -> bool:
    return text.startswith(("/", "~/")) and "\n" not in text and len(text) > 1


def _ends(paths: set[str]) -> dict[str, str]:
    """Return each path's shortest ending that tells it from the others."""
    return shortest_unique_ends({path: PurePosixPath(path).parts[1:] for path in paths})


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *(each for key, each in value.items() if key not in _AS_ASKED)])
    elif isinstance(value, list):
        yield from (text for each in value for text in _strings(each))


def _files_of(manifest: Manifest) -> Iterator[str]:
    """Yield the texts of a manifest that may be paths on this machine."""
    settings = manifest.settings
    yield from _strings([manifest.sweep_file, settings.prompts, settings.model_dump(mode="json")])
    yield from (each for each in manifest.arguments or () if each not in settings.instructions)
    yield from _strings([[task.data_hashes, task.options, task.written_by] for task in manifest.tasks])
    for model in manifest.models:
        yield from _strings([model.locations, model.made and model.made.settings.model_dump()])


def _errors_and_addresses(manifest: Manifest) -> Iterator[str | None]:
    """Yield the texts that are withheld, from their own fields and from any note that quotes them."""
    yield from (cell.problem for cell in manifest.cells)
    yield from (run.problem for run in manifest.training)
    for model in manifest.models:
        yield model.server
        yield from (state.removeprefix(OFF) for state in model.fast_paths.values() if state.startswith(OFF))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with the text of any that a user's code defines withheld, since it may be a secret."""
    known = {"name", *Settings.model_fields, *(each.name for recipe in RECIPES for each in fields_of(recipe))}
    known |= {name for spec in TASKS.values() for name in spec.options()}
    return {name: WITHHELD if name not in known and any(_strings(each)) else each for name, each in options.items()}


class Redactor:
    """Shortens the paths that the given manifests name, and withholds their error messages and server addresses."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        models = [model for manifest in manifests for model in manifest.models]
        # A trained model's name begins with its base model's, and is shortened with that.
        names = {each.name for each in models if not (each.made or (each.origin and each.origin.training))}
        files = (path for manifest in manifests for path in _files_of(manifest) if _is_local_path(path))
        self._short = {path: PurePosixPath(path).name for path in files}
        self._short |= _ends({each.family for each in models if each.family and _is_local_path(each.family)})
        ends = _ends(set(filter(_is_local_path, names)))
        self._short |= {path: f"./{end}" if end in names else end for path, end in ends.items()}
        # A note may name another file in one of these folders.
        self._short |= {f"{parent}/": "" for path in self._short for parent in PurePosixPath(path).parents[:-2]}
        self._paths = re.compile(rf"(?<![\w./])(?:{_any_of(self._short)})")
        withheld = {text for manifest in manifests for text in _errors_and_addresses(manifest) if text}
        self._withheld = re.compile(_any_of(withheld))

    def text(self, text: str) -> str:
        return self._paths.sub(lambda match: self._short[match[0]], self._withheld.sub(WITHHELD, text))

    def note(self, text: str) -> str:
        """Redact a text as `text` does, and also remove any other error message and the folders of any other path."""
        return _FOLDERS.sub("", _QUOTED_ERROR.sub(r"(\1)", self.text(text)))

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): each if key in _AS_ASKED else self._redacted(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._redacted, value))
        return self.text(value) if isinstance(value, str) else value

    def manifest(self, stored: Manifest) -> Manifest:
        """Return the manifest without command lines, addresses, error messages and settings that are not our own."""
        if stored.conditions_may_hold_secrets:
            raise InputError(
                f"{stored.name} was imported by an earlier release, which put the logs' task arguments into the names "
                "of its conditions. They may hold a secret. Import the logs again, and bundle that sweep."
            )
        public = stored.model_copy(deep=True)
        public.sweep_file, public.arguments, public.source_files = None, None, {}
        public.candidates, public.known_siblings = [], []
        settings = public.settings
        settings.prompts = settings.prompts and self.text(settings.prompts)
        settings.recipe = settings.recipe and _public_options(settings.recipe)
        for task in public.tasks:
            task.options = _public_options(task.options)
            for record in task.prompts.values() if public.imported else ():
                record.pop("settings", None)
        public = Manifest.model_validate(self._redacted(public.model_dump(mode="json")))
        for notes in public.notes, public.training_notes, *(model.notes for model in public.models):
            notes[:] = map(self.note, notes)
        return public
