"""A conversation's turn, as JSON files spell it."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from selfcorrect.common.requests import Message


class Turn(BaseModel):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(lambda role: str(role).strip().lower())]
    content: str

    def as_message(self) -> Message:
        return Message(self.role, self.content)
