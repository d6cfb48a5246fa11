"""Training examples, and the common `messages` file format for them."""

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
    """A conversation to train on. The loss covers only `reply`, which follows the prefilled text `opener`."""

    messages: tuple[Message, ...]
    reply: str = ""
    opener: str = ""
    ends_turn: bool = True  # A reply that was cut off must not teach the model to stop there.

    def as_one_question(self) -> "Example":
        return Example((Message("user", " ".join([*(turn.content for turn in self.messages), self.reply])),))

    def tokens(self, chat: "Chat") -> tuple[list[int], int]:
        """Return the tokens as the engine would see them, and how many of them come before the reply."""
        from selfcorrect.models.chat.rendering import shared_length

        prompt, tokens = chat.encode([chat.render(self.messages, self.opener + each) for each in ("", self.reply)])
        start = shared_length(prompt, tokens)
        if self.ends_turn:
            return [*tokens, chat.end_of_turn], start
        return tokens, start


class SoftExample(Example):
    """An example with soft targets: its `odds` are learnt in place of its reply, which was drawn from them.

    `odds` is not a field of `Example`, whose fields determine stored runs' keys and the order of their data.
    """

    odds: tuple[tuple[str, float], ...]  # Each possible reply, with its probability.

    @classmethod
    def of(cls, drawn: Example, answer: Answer, replies: Iterable[str]) -> "SoftExample":
        """Give an example the answer's probabilities as targets. `replies` has one for each of its options."""
        example, weights = cls(*drawn), _weights(answer)
        example.odds = tuple((reply, weight / sum(weights)) for reply, weight in zip(replies, weights, strict=True))
        return example

    def fork(self, chat: "Chat") -> tuple[list[int], list[tuple[int, float]]]:
        """Return the tokens that all possible replies share, and each reply's next token with its probability."""
        from selfcorrect.models.chat.rendering import shared_length

        encodings = chat.encode([chat.render(self.messages, self.opener + reply) for reply, _ in self.odds])
        shared = min(min(shared_length(encodings[0], each), len(each) - 1) for each in encodings)
        return encodings[0][:shared], [
            (each[shared], share) for each, (_, share) in zip(encodings, self.odds, strict=True)
        ]


def _weights(answer: Answer) -> list[float]:
    return [math.exp(logprob - max(answer.logprobs)) for logprob in answer.logprobs]


def drawn(answer: Answer, chance: float) -> int:
    """Sample the index of an option by its probability. `chance` is a uniform random number in [0, 1)."""
    weights = _weights(answer)
    left = chance * sum(weights)
    for number, weight in enumerate(weights):
        if (left := left - weight) < 0:
            return number
    return weights.index(1)


class _Row(BaseModel):
    messages: list[Turn] = Field(min_length=2)


def read_messages(path: Path, notes: list[str] | None = None) -> list[Example]:
    """Read a table of conversations. Remarks on anything else that it holds are added to `notes`."""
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
