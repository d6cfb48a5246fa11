"""The records of what a model is asked and what it answers. Nothing else passes between tasks and engines.

They are named tuples because the driver pickles tens of thousands a second.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

# This number is part of every model's fingerprint. Raise it with any fix that changes an answer, so that stored answers
# are computed again. A fix for only a few models goes into `Checkpoint.special_handling` instead.
ENGINE_VERSION = 1
_RECHECK = "rendered, for float32"
# The role of a last message that holds the model's own thought. Its answer follows in the same turn.
THINKER = "assistant, thinking"
_NEEDS_NO_SPACE = re.compile(r"""(?:[\s(\[{“‘]|(?:^|\s)["'])\Z""")  # noqa: RUF001


class Message(NamedTuple):
    """One turn of a conversation. Its role is system, user or assistant."""

    role: str
    content: str


class Reasoning(NamedTuple):
    """The settings of text that the model writes before it answers.

    The model's turn begins with `opener`, and the user then says `follow_up`. With `thinks`, the model instead uses its
    own thinking mode and answers in the same turn, so neither text is used. Temperature 0 is greedy decoding.
    """

    opener: str
    follow_up: str
    max_tokens: int
    seed: int
    temperature: float = 1.0
    sample: int = 0
    thinks: bool = False


class Request(NamedTuple):
    """A conversation, optional reasoning, and the options to score after the assistant's `prefill`.

    With no options, the reasoning is the whole reply, and nothing is scored.
    """

    messages: tuple[Message, ...]
    prefill: str
    options: tuple[str, ...]
    reasoning: Reasoning | None = None

    @property
    def key(self) -> str:
        """The hash under which the answer is stored. It also seeds the request's sampling."""
        # `thinks` is left out of the hash unless it is set, so that stored answers keep their keys.
        parts = self if self.reasoning is None or self.reasoning.thinks else (*self[:-1], self.reasoning[:-1])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    @property
    def thinks(self) -> bool:
        return self.reasoning is not None and self.reasoning.thinks

    @property
    def is_recheck(self) -> bool:
        return bool(self.messages) and self.messages[0].role == _RECHECK


def writing(
    messages: Sequence[Message],
    max_tokens: int,
    opener: str = "",
    temperature: float = 0,
    seed: int = 0,
    sample: int = 0,
) -> Request:
    """Return a request for a written reply. Greedy replies are stored once, whatever the seed."""
    seed, sample = (seed, sample) if temperature else (0, 0)
    return Request(tuple(messages), "", (), Reasoning(opener, "", max_tokens, seed, float(temperature), sample))


class Answer(NamedTuple):
    """A model's answer to a request.

    `logprobs[i]` is log p(`options[i]` | `prompt`), not renormalised. Both texts are exactly what the model saw. There
    are no options where the request had none, or where a server's reply chose none of them.
    """

    prompt: str
    options: Sequence[str]
    logprobs: Sequence[float]
    reasoning: str | None = None
    cut_off: bool | None = None
    # A server did not list some option, whose log-probability is then only an upper bound.
    bounded: bool = False


def recheck(prompt: str, options: Sequence[str]) -> Request:
    """Return a request to score an answer's exact `prompt` and `options` again in float32."""
    return Request((Message(_RECHECK, prompt),), "", tuple(options))


def joined(prefill: str, option: str) -> str:
    """Return the option with a leading space, unless the prefill is empty or ends in a space, bracket or quote."""
    return option if not prefill or _NEEDS_NO_SPACE.search(prefill) else f" {option}"


class Refusal(NamedTuple):
    """An engine's reply to a request that it cannot answer without changing the measurement."""

    reason: str


# The model cannot be measured in float16, and may be in a dtype of wider range.
OVERFLOW = Refusal("its numbers overflow float16")

# A request's index in its batch, and what came of it.
Outcome = tuple[int, Answer | Refusal]


class Status(NamedTuple):
    """What a loaded model reports about its work, besides the outcomes."""

    tokens: int = 0  # The tokens that the model has processed since the last status.
    unfinished: int = 0  # Tokens written so far for requests that have no outcome yet.
    fast_paths: dict[str, str] | None = None  # Each optimisation's state: that it is on, or why it is not.
    notices: Sequence[str] = ()  # Messages about the optimisations turned off since the last status.
    loading_seconds: float = 0  # If the model is reloading its weights, the time that this has taken so far.


class Backend(Protocol):
    """A loaded model, which answers requests. `Source.load` returns one."""

    def take_status(self) -> Status:
        """Return the status since the last call. Another thread calls this while `answer` runs."""
        ...

    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        """Yield outcomes as they finish. An empty list tells the caller that the model is still working.

        `halvings` is how many times to halve the work that is held in memory at once, after running out of memory.
        """
        ...
