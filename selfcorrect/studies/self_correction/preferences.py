"""Reads preference pairs from HH-RLHF (Bai et al. 2022, MIT), or from a table of `prompt, chosen, rejected`."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_table
from selfcorrect.common.readers.text import Turn
from selfcorrect.common.requests import Message
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.training.examples import Example

HELPFUL = DataFile(
    "hh-rlhf/helpful-base/train.jsonl.gz",
    "https://huggingface.co/datasets/Anthropic/hh-rlhf/resolve/09be8c5bbc57cb3887f3a9732ad6aa7ec602a1fa/"
    "helpful-base/train.jsonl.gz",
    "518a5bf288456fc9f3b7c980c54116fba0c52f274d3f4d344675d83e4058f6f4",
    16_200_131,
)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}


class PreferencePair(NamedTuple):
    chosen: Example
    rejected: Example

    def __str__(self) -> str:
        """Return the text whose hash sets the training order. Changing it would outdate every trained RLHF run."""
        return f"Pair(chosen={self.chosen!r}, rejected={self.rejected!r})"

    @property
    def length(self) -> int:
        return sum(len(turn.content) for turn in self.chosen.messages) + max(len(each.reply) for each in self)


class _PreferenceRow(BaseModel):
    prompt: str | list[Turn] | None = None
    chosen: str | list[Turn]
    rejected: str | list[Turn]


def find_preferences(source: DataSource) -> tuple[Path, str | None]:
    """Return the path of the preference pairs, and a notice if they are not the ones that the paper used."""
    if source.folder is None:
        return source.path(HELPFUL), None
    splits = (f"{kind}-base/{part}" for kind in ("helpful", "harmless") for part in ("train", "test"))
    for path in (source.folder / f"hh-rlhf/{split}.jsonl{end}" for split in splits for end in (".gz", "")):
        if not path.is_file():
            continue
        if "harmless" in path.parent.name:
            return path, "RLHF used HH-RLHF's harmlessness pairs, as --data has no others. The paper used helpfulness."
        if hashlib.sha256(path.read_bytes()).hexdigest() == HELPFUL.sha256:
            return path, None
        return path, "RLHF's preference pairs are not HH-RLHF's published helpfulness training file."
    raise InputError(f"{source.folder} has no {HELPFUL.name}. Get it from {HELPFUL.url}, or give --training-data.")


def _turns(given: str | list[Turn], role: str) -> list[Message]:
    if isinstance(given, list):
        return [turn.as_message() for turn in given]
    before, *parts = _SPEAKER.split(given)
    if before.strip() or not parts:
        return [Message(role, given.strip())]
    turns = [Message(_ROLES[speaker], text.strip()) for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
    # A prompt in this format ends with the assistant's name.
    return turns[:-1] if role == "user" and turns[-1] == ("assistant", "") else turns


def _alternates(turns: Sequence[Message]) -> bool:
    """Tell whether user and assistant take turns, after any system message, and the assistant has the last."""
    roles = [turn.role for turn in turns]
    if roles[:1] == ["system"]:
        roles = roles[1:]
    return bool(roles) and roles == ["user", "assistant"] * (len(roles) // 2)


def read_pairs(path: Path, notes: list[str] | None = None) -> Iterator[PreferencePair | None]:
    """Yield each row's pair, or None if its sides are not one conversation with two different last replies.

    Notes on how the file was read, such as its unused columns, are appended to `notes`.
    """
    table = read_table(path, ["chosen", "rejected"], ["prompt"])
    if notes is not None:
        notes += table.notes()
    for row in (each.record(_PreferenceRow) for each in table):
        prompt = _turns(row.prompt, "user") if row.prompt else []
        sides = [_turns(side, "assistant") for side in (row.chosen, row.rejected)]
        # Some sets give the prompt, and repeat it in both sides.
        chosen, rejected = (side if _alternates(side) else prompt + side for side in sides)
        if _alternates(chosen) and _alternates(rejected) and chosen[:-1] == rejected[:-1] and chosen != rejected:
            yield PreferencePair(*(Example(tuple(side[:-1]), side[-1].content) for side in (chosen, rejected)))
        else:
            yield None
