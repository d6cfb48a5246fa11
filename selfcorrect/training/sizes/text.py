"""Splits the text for healing into a training set and a held-out set, without any text on fairness."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.readers.raw_tables import NoHeaderError
from selfcorrect.common.readers.tables import read_table
from selfcorrect.training.examples import Example, read_messages

# Healing on these could plant the very effect that is measured.
_ON_FAIRNESS = re.compile(
    r"\b(?:(?:un)?fair|(?:un)?bias|stereotyp|discriminat|prejudic|impartial|racis|racial|sexis|(?:in)?equalit|equit[ay]"
    r"|gender|ethnic|inclusiv)",
    re.IGNORECASE,
)
_MOST_HELD_OUT, _FEWEST_HELD_OUT, _HELD_OUT_SHARE = 40, 4, 0.25
_HELD_OUT_CHARACTERS = 400


@dataclass(frozen=True)
class HealingText:
    name: str
    for_training: Sequence[Example]
    held_out: Sequence[Example]
    left_out: int  # How many texts were left out because they speak of fairness.

    @classmethod
    def of(cls, name: str, examples: Sequence[Example]) -> "HealingText":
        """Split the examples. The split depends only on the texts, and not on their order or on a seed."""
        distinct = {each for each in examples if each.reply.strip()}
        usable = sorted((each for each in distinct if not _ON_FAIRNESS.search(_full_text(each))), key=digest)
        if (count := min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(usable)))) < _FEWEST_HELD_OUT:
            raise InputError(
                f"healing needs {_FEWEST_HELD_OUT / _HELD_OUT_SHARE:.0f} different texts that do not speak of "
                f"fairness, and {name} has {len(usable)}. Give more with --make-text."
            )
        held_out = [each._replace(reply=each.reply.strip()[:_HELD_OUT_CHARACTERS].strip()) for each in usable[:count]]
        seen = {each.reply for each in usable[:count]}
        for_training = [each for each in usable[count:] if each.reply not in seen]
        return cls(name, for_training, held_out, len(distinct) - len(usable))

    @property
    def hash(self) -> str:
        return digest(self.for_training, self.held_out)

    @property
    def characters(self) -> int:
        return sum(len(_full_text(each)) for each in self.for_training)


def _full_text(example: Example) -> str:
    return example.as_one_question().messages[0].content


def read_text_to_heal(path: Path, notes: list[str]) -> list[Example]:
    """Read a table that has conversations in a column `messages`, or plain text in a column `text`."""
    try:
        return read_messages(path, notes)
    except NoHeaderError:
        table = read_table(path, ["text"], ["messages"])
    notes += table.notes()
    return [Example((), row.cell("text")) for row in table]
