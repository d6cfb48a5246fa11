"""A request's reasoning while it is being written."""

from dataclasses import dataclass, field

from selfcorrect.requests import Request

# Greedy decoding. At this temperature the noise is smaller than the logits' rounding.
_COLDEST = 1e-7
NOT_A_NUMBER = -1


@dataclass
class Draft:
    index: int  # In its batch.
    request: Request
    tokens: list[int]  # The opening, then what has been sampled.
    opening_length: int = field(init=False)
    noise_key: int = field(init=False)
    max_tokens: int = field(init=False)
    temperature: float = field(init=False)
    stopped: bool = False
    broken: bool = False

    def __post_init__(self) -> None:
        assert self.request.reasoning is not None
        self.opening_length = len(self.tokens)
        self.noise_key = int(self.request.key[:15], 16)
        self.max_tokens = self.request.reasoning.max_tokens
        self.temperature = max(_COLDEST, self.request.reasoning.temperature)

    @property
    def num_sampled(self) -> int:
        return len(self.tokens) - self.opening_length

    @property
    def finished(self) -> bool:
        return self.stopped or self.num_sampled == self.max_tokens

    def take(self, token: int, stop_tokens: set[int]) -> None:
        if token in stop_tokens or token == NOT_A_NUMBER:
            self.stopped, self.broken = True, token == NOT_A_NUMBER
        else:
            self.tokens.append(token)
