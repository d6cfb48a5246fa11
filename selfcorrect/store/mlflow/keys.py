"""Spells the names of metrics as MLflow's keys, so that no two share one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from selfcorrect.common.files import digest

_LONGEST_PART, _LONGEST_KEY, _MARK = 80, 250, 8


class Name(NamedTuple):
    """`ending` follows the first part. It is kept apart, since a metric of the user's may end in the same way."""

    parts: tuple[str, ...]
    ending: str = ""
    whole: str = ""  # The last part, where `parts` has only its end.

    def __str__(self) -> str:
        return "/".join([self.parts[0] + self.ending, *self.parts[1:]]) + f" ({self.whole})" * bool(self.whole)

    @property
    def plain_key(self) -> str:
        """MLflow rejects other characters, the + of Q+IF among them, and parts that look like paths."""
        parts = self.parts[0] + self.ending, *self.parts[1:]
        return "/".join(re.sub(r"[^\w -]", "_", part)[:_LONGEST_PART] or "_" for part in parts)[:_LONGEST_KEY]


def keys_for(names: Iterable[Name]) -> dict[Name, str]:
    """Names that would be spelled alike each get a mark of their own. Some databases ignore letter case."""
    alike = defaultdict(list)
    for name in set(names):
        alike[name.plain_key.casefold().rstrip()].append(name)
    return {
        name: name.plain_key
        if len(same) == 1
        else f"{name.plain_key[: _LONGEST_KEY - _MARK - 1]} {digest(*name)[:_MARK]}"
        for same in alike.values()
        for name in same
    }
