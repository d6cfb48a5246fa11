"""Repeats stored requests to a server, to tell a change of weights from rounding and sampling noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Answer, Refusal, Request
from selfcorrect.engine.served.client import Client

# In 16 bits, rounding depends on the rest of the batch, and moves a log-probability by some hundredths of a nat.
_TOLERANCE, _NOISE_FACTOR = 0.1, 2
_LOWEST_LOGPROB = -10
# One rounding error can change all later text, so only a reply's start is compared, and counts less than a choice.
_COMPARED_CHARACTERS, _OTHER_TEXT = 100, 0.25


@dataclass
class Repeater:
    """Compares stored answers with new ones. It sends each request at most twice, however often it is compared."""

    client: Client
    scores: bool
    notify: Callable[[str], None]
    _answers: dict[tuple[int, Request], Answer | Refusal] = field(default_factory=dict)

    def _ask(self, requests: Sequence[Request], attempt: int) -> list[Answer | Refusal]:
        new = [request for request in requests if (attempt, request) not in self._answers]
        for outcomes in self.client.answer(new):
            self._answers |= {(attempt, new[index]): outcome for index, outcome in outcomes}
            for notice in self.client.take_status().notices:
                self.notify(notice)
        return [self._answers[attempt, request] for request in requests]

    def _distance(self, first: Answer, second: Answer) -> float:
        """Return the largest difference in nats between two scored answers, or 1 for two different choices."""
        if not (first.options or second.options):
            starts = {(answer.reasoning or "")[:_COMPARED_CHARACTERS] for answer in (first, second)}
            return _OTHER_TEXT if len(starts) > 1 else 0
        if not self.scores:
            return float(list(first.logprobs) != list(second.logprobs))
        pairs = zip(first.logprobs, second.logprobs, strict=True)
        return max(abs(max(one, _LOWEST_LOGPROB) - max(other, _LOWEST_LOGPROB)) for one, other in pairs)

    def _answered(self, stored: Sequence[tuple[Request, Answer]], attempts: int) -> list[list[Answer]]:
        """Return each stored answer followed by its new ones, for the requests that the server answers every time."""
        requests = [
            self.client.conclusion(request, answer.reasoning or "")
            if request.reasoning and request.options
            else request
            for request, answer in stored
        ]
        asked = [self._ask(requests, attempt) for attempt in range(attempts)]
        rows = list(zip((answer for _, answer in stored), *asked, strict=True))
        answered = [[each for each in row if isinstance(each, Answer)] for row in rows]
        if complete := [row for row in answered if len(row) > attempts]:
            return complete
        raise ModelError(next(each.reason for each in rows[0] if isinstance(each, Refusal)))

    def repeats(self, stored: Sequence[tuple[Request, Answer]]) -> bool:
        """Return whether the server gives these answers again, about as closely as it repeats itself."""
        if fmean(self._distance(old, new) for old, new in self._answered(stored, 1)) <= _TOLERANCE:
            return True
        rows = self._answered(stored, 2)
        change = fmean(min(self._distance(old, first), self._distance(old, second)) for old, first, second in rows)
        noise = fmean(self._distance(first, second) for _, first, second in rows)
        return change <= _TOLERANCE + _NOISE_FACTOR * noise
