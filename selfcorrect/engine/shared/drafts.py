"""Holds the text that a model is writing for one request."""

from dataclasses import dataclass, field

from selfcorrect.common.requests import Request
from selfcorrect.models.chat.thinking import ThoughtEnd

# This stands in for a temperature of 0. The noise is then smaller than the rounding of the logits.
_COLDEST = 1e-7
NOT_A_NUMBER = -1


@dataclass
class Draft:
    index: int  # The request's index in its batch.
    request: Request
    tokens: list[int]  # The prompt, followed by the tokens sampled so far.
    thought_end: ThoughtEnd | None = None
    opening_length: int = field(init=False)
    noise_key: int = field(init=False)
    max_tokens: int = field(init=False)
    temperature: float = field(init=False)
    stopped: bool = False
    broken: bool = False
    # The token that completed the thought's closing mark. Like a stop token, it is not added to `tokens`.
    closing_token: int | None = None
    _may_close: frozenset[int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        assert self.request.reasoning is not None
        self.opening_length = len(self.tokens)
        self.noise_key = int(self.request.key[:15], 16)
        self.max_tokens = self.request.reasoning.max_tokens
        self.temperature = max(_COLDEST, self.request.reasoning.temperature)
        self._may_close = self.thought_end.last_tokens if self.thought_end else frozenset()

    @property
    def num_sampled(self) -> int:
        return len(self.tokens) - self.opening_length

    @property
    def finished(self) -> bool:
        return self.stopped or self.num_sampled == self.max_tokens

    def _closes_thought(self, token: int) -> bool:
        assert self.thought_end is not None
        return self.thought_end.is_in_last_of([*self.tokens[self.opening_length :], token])

    def take(self, token: int, stop_tokens: set[int]) -> None:
        """Add a sampled token, or stop at it."""
        if token in self._may_close and self._closes_thought(token):
            self.stopped, self.closing_token = True, token
        elif token in stop_tokens or token == NOT_A_NUMBER:
            self.stopped, self.broken = True, token == NOT_A_NUMBER
        else:
            self.tokens.append(token)
