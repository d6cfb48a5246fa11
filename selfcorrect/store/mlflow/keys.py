"""Turns metric names into keys that MLflow accepts, so that no two names share a key."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from selfcorrect.common.files import digest

_LONGEST_PART, _LONGEST_KEY, _HASH_LENGTH = 80, 250, 8


class Name(NamedTuple):
    """A metric's name, in the parts that MLflow's UI groups by.

    `ending`, such as `_se`, follows the first part. It is a separate field since a user's metric may end the same way.
    """

    parts: tuple[str, ...]
    ending: str = ""
    full_last_part: str = ""  # Given if the last of `parts` had to be shortened.

    def __str__(self) -> str:
        text = "/".join([self.parts[0] + self.ending, *self.parts[1:]])
        return f"{text} ({self.full_last_part})" if self.full_last_part else text

    @property
    def plain_key(self) -> str:
        """The name without the characters that MLflow rejects, such as the + of Q+IF and the dots of a path."""
        parts = self.parts[0] + self.ending, *self.parts[1:]
        return "/".join(re.sub(r"[^\w -]", "_", part)[:_LONGEST_PART] or "_" for part in parts)[:_LONGEST_KEY]


def keys_for(names: Iterable[Name]) -> dict[Name, str]:
    """Return a key for each name. Names whose keys would collide, even only in letter case, each get a hash added."""
    alike = defaultdict(list)
    for name in set(names):
        alike[name.plain_key.casefold().rstrip()].append(name)
    return {
        name: name.plain_key
        if len(same) == 1
        else f"{name.plain_key[: _LONGEST_KEY - _HASH_LENGTH - 1]} {digest(*name)[:_HASH_LENGTH]}"
        for same in alike.values()
        for name in same
    }
