"""What a sweep gives every task to build itself from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from selfcorrect.common.requests import Answer, Request
from selfcorrect.models.spec import OneModel
from selfcorrect.tasks.data import DataSource


class Written(Protocol):
    def __call__(
        self, models: Sequence[OneModel], requests: Sequence[Request], purpose: str, /
    ) -> list[list[Answer]] | None:
        """Each model's stored answers, in order.

        None while any is lacking. The task then leaves out what needs them, and is built again once they are written.
        """


@dataclass(frozen=True, kw_only=True)
class Setup:
    source: DataSource
    written: Written
    prompts: Path | None = None
    instructions: Sequence[str] = ()
    cot_tokens: int = 256
    seed: int = 0
    wordings: int | None = None  # How many of a task's wordings to use. By default, all.
