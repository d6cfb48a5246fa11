"""Tells what selfcorrect wrote on an MLflow run from what a person added, so that an update keeps the second."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic import BaseModel

from selfcorrect.common.files import digest

DESCRIPTION, RECORD, SUPERSEDED = "mlflow.note.content", "selfcorrect.written", "superseded"
_LONGEST_TAG = 8000
_TAGS_OF_EARLIER_RELEASES = (
    *("kind", "flags", "problem", "fingerprint", "probe", "probes_at", "reason", "parity", "report"),
    *("mlflow.runName", "mlflow.runColor"),
)
_OF_UNKNOWN_AUTHOR = "Before this run was updated, its description also said:"


def _hash(text: str) -> str:
    return digest(text.strip())[:8]


def _lines(text: str) -> list[str]:
    return [_hash(line) for line in text.splitlines() if line.strip()]


class WrittenRecord(BaseModel):
    """What selfcorrect last wrote on a run. It is stored in one of the run's tags."""

    params: list[str]
    tags: dict[str, str]  # A hash of each value.
    lines: list[str] | None = None  # A hash of each line of the description, if the run recorded them.
    numbers: str = ""  # A hash of the parameters and metrics.

    @classmethod
    def read(cls, tags: Mapping[str, str], params: Collection[str]) -> "WrittenRecord":
        """Return the record in a run's tags. If it has none, assume the tags that the first releases wrote."""
        with suppress(KeyError, ValueError):
            return cls.model_validate_json(tags[RECORD])
        return cls(
            params=list(params), tags={name: _hash(tags[name]) for name in _TAGS_OF_EARLIER_RELEASES if name in tags}
        )

    def added_tags(self, found: Mapping[str, str], metrics: Collection[str]) -> dict[str, str]:
        """Return the tags that a person added or changed. A tag named like a metric is ours, and explains that key."""
        return {
            name: value
            for name, value in found.items()
            if self.tags.get(name) != _hash(value)
            and name not in (DESCRIPTION, SUPERSEDED, *metrics)
            and not name.startswith("selfcorrect.")
        }

    def description(self, found: str, text: str) -> tuple[str, list[str]]:
        """Return our `text` followed by what a person typed, and the hashes of our lines in it."""
        if self.lines == _lines(text):
            return found, self.lines
        ours = _lines(text) if self.lines is None else self.lines
        typed = "\n".join(line for line in found.splitlines() if _hash(line) not in ours).strip()
        typed = re.sub(r"\n{3,}", "\n\n", typed)
        if typed and self.lines is None:  # It may be an earlier conclusion of ours.
            typed = f"{_OF_UNKNOWN_AUTHOR}\n\n{typed}"[-_LONGEST_TAG:]
        text = text[: max(0, _LONGEST_TAG - len(typed) - 2)]
        return f"{text}\n\n{typed}".strip(), _lines(text)


def record_of(
    params: Collection[str], tags: Mapping[str, str], metrics: Collection[str], lines: list[str], numbers: str
) -> str:
    """Return the value of the tag RECORD. It omits the tags that explain metric keys, since there may be hundreds."""
    hashes = {name: _hash(value) for name, value in tags.items() if name not in metrics}
    return WrittenRecord(params=list(params), tags=hashes, lines=lines, numbers=numbers).model_dump_json()
