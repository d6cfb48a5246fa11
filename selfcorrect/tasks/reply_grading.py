"""Reads the answers out of replies that were written elsewhere."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, model_validator

from selfcorrect.errors import InputError
from selfcorrect.readers.replies import read_reply
from selfcorrect.readers.text import read_json_lines

_Letter = Annotated[str, StringConstraints(strip_whitespace=True, pattern="^[A-Za-z]$")]


class _Reply(BaseModel):
    response: str | None
    options: Annotated[list[_Letter], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, fields: Any) -> Any:
        return {key.strip().casefold(): value for key, value in fields.items()} if isinstance(fields, dict) else fields


def grade_replies(path: Path) -> list[str]:
    """All lines or none, so that a fault half way cannot pass for a shorter file."""
    rows = [row for _, row in read_json_lines(path, _Reply)]
    if not rows:
        raise InputError(f"{path} has no rows.")
    return [json.dumps(read_reply(row.response or "", row.options or "ABCD")._asdict()) for row in rows]
