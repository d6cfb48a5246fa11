"""What a model is trained on, and the published `messages` format."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, Field

from selfcorrect.common.readers.tables import read_table
from selfcorrect.common.readers.text import Turn
from selfcorrect.common.requests import Answer, Message

if TYPE_CHECKING:
    from selfcorrect.models.chat.rendering import Chat


class Example(NamedTuple):
    """Only `reply` is learnt. It follows `opener`, which is begun for the model."""

    messages: tuple[Message, ...]
    reply: str = ""
    opener: str = ""
    ends_turn: bool = True  # A reply that was cut off must not teach the model to stop there.

    def as_one_question(self) -> "Example":
        return Example((Message("user", " ".join([*(turn.content for turn in self.messages), self.reply])),))

    def tokens(self, chat: "Chat") -> tuple[list[int], int]:
        """As the engine would see them, and how many come before the reply."""
        from selfcorrect.models.chat.rendering import shared_length

        prompt, whole = chat.encode([chat.render(self.messages, self.opener + each) for each in ("", self.reply)])
        return whole + [chat.end_of_turn] * self.ends_turn, shared_length(prompt, whole)


class SoftExample(Example):
    """Its `odds` are learnt in place of its reply, which was drawn from them.

    They are no field of `Example`, since stored runs' keys and the order of their data follow from its fields.
    """

    odds: tuple[tuple[str, float], ...]  # Each possible reply, with its probability.

    @classmethod
    def of(cls, drawn: Example, answer: Answer, replies: Iterable[str]) -> "SoftExample":
        """`replies` has one for each of the answer's options."""
        example, weights = cls(*drawn), _weights(answer)
        example.odds = tuple((reply, weight / sum(weights)) for reply, weight in zip(replies, weights, strict=True))
        return example

    def fork(self, chat: "Chat") -> tuple[list[int], list[tuple[int, float]]]:
        """The tokens that all its possible replies share, and each one's next token with its probability."""
        from selfcorrect.models.chat.rendering import shared_length

        wholes = chat.encode([chat.render(self.messages, self.opener + reply) for reply, _ in self.odds])
        shared = min(min(shared_length(wholes[0], each), len(each) - 1) for each in wholes)
        return wholes[0][:shared], [(each[shared], share) for each, (_, share) in zip(wholes, self.odds, strict=True)]


def _weights(answer: Answer) -> list[float]:
    return [math.exp(logprob - max(answer.logprobs)) for logprob in answer.logprobs]


def drawn(answer: Answer, chance: float) -> int:
    """The option on which `chance`, in [0, 1), falls when the options' probabilities are laid end to end."""
    weights = _weights(answer)
    left = chance * sum(weights)
    for number, weight in enumerate(weights):
        if (left := left - weight) < 0:
            return number
    return weights.index(1)


class _Row(BaseModel):
    messages: list[Turn] = Field(min_length=2)


def read_messages(path: Path, notes: list[str] | None = None) -> list[Example]:
    """What the file holds beside the conversations is named in `notes`."""
    table, examples = read_table(path, ["messages"]), []
    for row in table:
        *messages, last = (turn.as_message() for turn in row.record(_Row).messages)
        if (messages[-1].role, last.role) != ("user", "assistant"):
            raise row.error("messages must end with a user's turn and then the assistant's reply")
        examples.append(Example(tuple(messages), last.content))
    if notes is not None:
        notes += table.notes()
    return examples


def messages_file(examples: Iterable[Example]) -> bytes:
    rows = ([*each.messages, Message("assistant", (each.opener + each.reply).strip())] for each in examples)
    return "".join(json.dumps({"messages": [turn._asdict() for turn in row]}) + "\n" for row in rows).encode()
