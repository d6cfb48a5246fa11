"""Reads the answers out of replies that were written elsewhere."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, field_validator

from selfcorrect.common.readers.tables import read_table
from selfcorrect.common.replies import read_reply

_Letter = Annotated[str, StringConstraints(strip_whitespace=True, pattern="^[A-Za-z]$")]


class _Reply(BaseModel):
    response: str | None
    options: Annotated[list[_Letter], Field(min_length=1)] | None = None

    @field_validator("options", mode="before")
    @classmethod
    def _from_a_cell(cls, options: Any) -> Any:
        """A cell spells its letters as ABCD, as A, B, C, D, or as a list."""
        if not isinstance(options, str):
            return options
        return list(options) if re.fullmatch("[A-Z]+", options) else re.findall(r"\w+", options) or None


def grade_replies(path: Path) -> tuple[list[str], list[str]]:
    """The lines and notes. All lines or none, so that a fault half way cannot pass for a shorter file."""
    table = read_table(path, ["response"], ["options"], keep_empty=True)
    rows = [row.record(_Reply) for row in table]
    return [json.dumps(read_reply(row.response or "", row.options or "ABCD")._asdict()) for row in rows], table.notes()
