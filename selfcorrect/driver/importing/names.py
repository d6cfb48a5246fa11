"""What an imported model's name says of its size and its family."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from selfcorrect.common.formatting import short_names
from selfcorrect.common.readers.numbers import split_size
from selfcorrect.models.naming import beside_step, family_in, is_checkpoint, is_part, step_in

_SIZE = re.compile(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?[mb]|\d+b\d)(?![a-z\d])", re.IGNORECASE)
_TOKENS = re.compile(r"(?:tokens?[-_]?)?[\d.]+[bt](?:[-_]?tokens?)?(?![a-z])", re.IGNORECASE)
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}")  # In the hub's cache.
_SEPARATORS = "-_:. "


def size_in(name: str) -> int | None:
    """The first size in the last part that has one. A mixture's 8x7B does not tell its total."""
    for part in reversed(name.partition("@")[0].split("/")):
        if match := _SIZE.search(_without_step(part)):
            number, unit = split_size(match[2])
            return None if match[1] else round(float(number) * unit) or None
    return None


def _joined(before: str, after: str) -> str:
    return before.rstrip(_SEPARATORS) + after if before else after.lstrip(_SEPARATORS)


def _without_step(part: str) -> str:
    """A count of tokens after the step changes with it, and so goes too."""
    if step_in(part) is None:
        return part
    before, after = beside_step(part)
    after = _TOKENS.sub("", after) if _SIZE.search(before) or not before or "token" in after.lower() else after
    return _joined(before, after).strip(_SEPARATORS)


def _without_size(part: str) -> str:
    """What follows the size stays, since a chat model is no sibling of a base model. A release date before it goes."""
    if not (match := _SIZE.search(part)):
        return part
    return _joined(min(family_in(part), part[: match.start()], key=len), part[match.end() :])


def _lineage(name: str) -> str:
    """The whole name without its size and step, so that models of different folders or owners differ in it."""
    repo, _, revision = _SNAPSHOT.sub("", name).partition("@")
    parts = repo.split("/")
    while len(parts) > 1 and is_part(parts[-1]) and any(map(is_checkpoint, parts[:-1])):
        parts.pop()
    parts = [_without_size(each) for each in [*parts[:-1], _without_step(parts[-1])]]
    # The slash at the start is how a bundle knows a private path.
    lineage = ("/" if repo.startswith("/") else "") + "/".join(filter(None, parts))
    stage = _without_step(revision) if step_in(revision) is not None else ""
    return (lineage.rstrip("/") or "the models") + (f"@{stage}" if stage else "")


def families_of(names: Iterable[str]) -> dict[str, str]:
    """Each model's family. That of a trainer's checkpoints is a path, and any other has only the folders it needs."""
    lineages = {name: _lineage(name) for name in names}
    short = short_names(set(lineages.values()))
    runs = {lineage for name, lineage in lineages.items() if _is_in_a_run(name)}
    return {name: lineage if lineage in runs else short[lineage] for name, lineage in lineages.items()}


def _is_in_a_run(name: str) -> bool:
    parts = PurePosixPath(name.partition("@")[0]).parts
    own = next((part for part in reversed(parts) if not is_part(part)), "")
    return is_checkpoint(own) and not _SIZE.search(_without_step(own))
