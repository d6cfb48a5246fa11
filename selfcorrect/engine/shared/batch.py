"""Turns a batch of requests into tokens for an engine, and the engine's results into answers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from selfcorrect.common.requests import OVERFLOW, Answer, Outcome, Refusal, Request
from selfcorrect.engine.shared.drafts import Draft
from selfcorrect.models.chat.rendering import Chat, Choice, Unrenderable

_TOKENISED_AT_ONCE = 128
_NOT_A_NUMBER = Refusal("the model's output is not a number; check its weights, or try --dtype float32")


@dataclass(frozen=True, slots=True)
class ReadyChoice:
    """A request whose prompt and options are tokenised and ready to be scored."""

    index: int
    choice: Choice
    reasoning: str | None = None
    cut_off: bool | None = None


class Work(Protocol):
    """What an engine runs: a `Batch` of requests, or a `Trial` that tests the engine itself."""

    def questions(self) -> Iterator[ReadyChoice]: ...
    def drafts(self) -> list[Draft]: ...
    def conclude(self, drafts: Sequence[Draft]) -> list[ReadyChoice | None]: ...
    def record(self, questions: Sequence[ReadyChoice], logprobs: Sequence[list[float]]) -> None: ...


def split_off_rechecks(requests: Sequence[Request]) -> tuple[dict[int, Request], dict[int, Request]]:
    """Return the ordinary requests and the rechecks, which run in float32. Both are keyed by index in `requests`."""
    ordinary = {index: request for index, request in enumerate(requests) if not request.is_recheck}
    rechecks = {index: request for index, request in enumerate(requests) if request.is_recheck}
    return ordinary, rechecks


class Batch:
    """The requests of one call to an engine, keyed by the index that each one's outcome will have."""

    def __init__(
        self, requests: Mapping[int, Request], chat: Chat, context: int | None, *, is_float16: bool = False
    ) -> None:
        self._requests, self._chat, self._context = requests, chat, context or math.inf
        self._outcomes: list[Outcome] = []
        self._not_a_number = OVERFLOW if is_float16 else _NOT_A_NUMBER

    def _fits(self, index: int, length: int) -> bool:
        if length > self._context:
            reason = f"it needs {length:,} tokens, and the model's context holds {self._context:,}"
            self._outcomes.append((index, Refusal(reason)))
        return length <= self._context

    def _accepts(self, index: int, choice: Choice | Refusal) -> Choice | None:
        if isinstance(choice, Refusal):
            self._outcomes.append((index, choice))
            return None
        return choice if self._fits(index, choice.length) else None

    def questions(self) -> Iterator[ReadyChoice]:
        """Yield the requests that need no reasoning. They are tokenised a few at a time, as they are needed."""
        indices = [index for index, request in self._requests.items() if request.reasoning is None]
        for start in range(0, len(indices), _TOKENISED_AT_ONCE):
            part = indices[start : start + _TOKENISED_AT_ONCE]
            for index, choice in zip(part, self._chat.choices([self._requests[i] for i in part]), strict=True):
                if accepted := self._accepts(index, choice):
                    yield ReadyChoice(index, accepted)

    def drafts(self) -> list[Draft]:
        """Return a draft for each request that begins by writing text."""
        drafts = []
        for index, request in self._requests.items():
            if request.reasoning is None:
                continue
            try:
                draft = Draft(index, request, self._chat.opening(request), self._chat.thought_end(request))
            except Unrenderable as error:
                self._outcomes.append((index, Refusal(str(error))))
                continue
            if self._fits(index, draft.opening_length + draft.max_tokens):
                drafts.append(draft)
        return drafts

    def _written(self, draft: Draft) -> str:
        closing = [] if draft.closing_token is None else [draft.closing_token]
        text = self._chat.text_after(draft.tokens + closing, draft.opening_length)
        return text.partition(draft.thought_end.mark)[0] if draft.thought_end else text

    def conclude(self, drafts: Sequence[Draft]) -> list[ReadyChoice | None]:
        """Return the choice to score after each finished draft, or None where the request already has its outcome."""
        written = {draft.index: self._written(draft) for draft in drafts}
        scored = []
        for draft in drafts:
            if draft.broken:
                self._outcomes.append((draft.index, self._not_a_number))
            elif draft.request.options:
                scored.append(draft)
            else:
                reply = Answer(self._chat.opening_text(draft.request), (), (), written[draft.index], not draft.stopped)
                self._outcomes.append((draft.index, reply))
        conclusions = [
            self._chat.conclusion(draft.request, written[draft.index], closed_itself=draft.closing_token is not None)
            for draft in scored
        ]
        choices = self._chat.choices(conclusions)
        questions = {
            draft.index: ReadyChoice(draft.index, accepted, written[draft.index], not draft.stopped)
            for draft, choice in zip(scored, choices, strict=True)
            if (accepted := self._accepts(draft.index, choice))
        }
        return [questions.get(draft.index) for draft in drafts]

    def record(self, questions: Sequence[ReadyChoice], logprobs: Sequence[list[float]]) -> None:
        for question, values in zip(questions, logprobs, strict=True):
            choice = question.choice
            outcome: Answer | Refusal
            if any(map(math.isnan, values)) or max(values) == -math.inf:
                outcome = self._not_a_number
            else:
                outcome = Answer(choice.prompt, choice.options, values, question.reasoning, question.cut_off)
            self._outcomes.append((question.index, outcome))

    def outcomes_during(self, steps: Iterator[None]) -> Iterator[list[Outcome]]:
        """Run an engine's steps, and yield the new outcomes after each."""
        for _ in chain(steps, [None]):
            outcomes, self._outcomes = self._outcomes, []
            yield outcomes
