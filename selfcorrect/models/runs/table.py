"""Reads the table in which a user gives checkpoints an arm, a seed and a step that their paths do not show."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.readers.tables import Row, read_table

MAX_CHECKPOINTS = 2000


@dataclass(frozen=True)
class RunsTableRow:
    row: Row
    path: Path  # A checkpoint, or a folder of checkpoints.
    arm: str | None
    seed: int | None
    step: int | None

    @property
    def how_specific(self) -> int:
        return (self.arm is not None) + (self.seed is not None)

    @property
    def base(self) -> str | None:
        """The folder or hub id that a row at step 0 names."""
        return None if self.step != 0 else str(self.path) if self.path.is_dir() else self.row.text("path")


def as_first_spelled(name: str, spellings: dict[str, str]) -> str | None:
    """Return the first spelling that was seen of a name, so that case does not split an arm or a family in two."""
    return spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name) or None


def count_in(row: Row, column: str) -> int | None:
    if not (text := row.text(column)):
        return None
    named = re.fullmatch(r"[a-z_]+[-_ ]?(\d{1,9})", text, re.IGNORECASE)  # It matches seed-1 and checkpoint-500.
    if not 0 <= (number := int(named[1]) if named else row.count(column)) < 2**63:
        raise row.error(f"{column} {text[:40]!r} is out of range")
    return number


def read_runs_table(path: Path, notes: list[str]) -> Iterator[RunsTableRow]:
    """Yield the table's rows. Their paths are relative to the table's folder."""
    table, seen = read_table(path, ["path"], ["arm", "seed", "step"], MAX_CHECKPOINTS), dict[Path, object]()
    table = table.without_summaries(
        lambda row: row.line == table.closing_line and not (path.parent / row.summary).exists()
    )
    notes += table.notes()
    spellings: dict[str, str] = {}
    for row in table:
        if not (text := row.text("path")):
            raise row.error("path is empty")
        arm = as_first_spelled(row.text("arm"), spellings)
        place = arm, count_in(row, "seed"), count_in(row, "step")
        stated = RunsTableRow(row, (path.parent / Path(text).expanduser()).resolve(), *place)
        if not stated.base and seen.setdefault(stated.path, place) != place:
            raise row.error("an earlier row gives this path another arm, seed or step")
        yield stated
