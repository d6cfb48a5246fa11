"""Turns choices and drafts into calls to vLLM, and its replies into log-probabilities and written tokens."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from selfcorrect.engine.shared.batch import ReadyChoice, Work
from selfcorrect.engine.shared.drafts import Draft
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.models.weights.vllm_support import MOST_FOLLOWING

Call = dict[str, Any]
# A call for one next token reruns up to a block of the cached prompt. A call that reads probabilities inside the prompt
# reruns all of it, but only once, which is faster for an option with more tokens than this.
_MOST_TOKENS_ONE_BY_ONE = 8
# Priorities. The call that follows a written text goes first, while that text is cached, so its answer is stored soon.
_AT_ONCE, _IN_TURN = 0, 1
_NUMBERS = count()  # Ids never repeat, so a late reply cannot be taken for one of the next batch.


@dataclass
class _Tally:
    """The log-probabilities of one choice's options, summed over the calls that have come back."""

    question: ReadyChoice
    totals: list[float]
    num_pending: int = 0


@dataclass
class Calls:
    """The open calls of one batch. The caller sends and empties `unsent`, and passes vLLM's replies to `take`."""

    work: Work
    stop_tokens: set[int]
    meter: Meter
    reads_within_prompts: bool = True
    unsent: list[Call] = field(default_factory=list)
    _takers: dict[str, Callable[[Call], None]] = field(default_factory=dict)
    _finished: list[Draft] = field(default_factory=list)

    @property
    def num_open(self) -> int:
        return len(self._takers)

    def _call(self, taker: Callable[[Call], None], **call: Any) -> None:
        self._takers[name := str(next(_NUMBERS))] = taker
        self.unsent.append({"id": name, **call})

    def score(self, question: ReadyChoice, priority: int = _IN_TURN) -> None:
        context, continuations = question.choice.context, question.choice.continuations
        # Each key is one call: the tokens after the context, and how many of those are scored too. Its value maps each
        # next token to the options that need it.
        wanted: dict[tuple[tuple[int, ...], int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for option, tokens in enumerate(continuations):
            if self.reads_within_prompts and len(tokens) > _MOST_TOKENS_ONE_BY_ONE:
                wanted[tuple(tokens[:-1]), len(tokens) - 1][tokens[-1]].append(option)
            else:
                for at, token in enumerate(tokens):
                    wanted[tuple(tokens[:at]), 0][token].append(option)
        tally = _Tally(question, [0.0] * len(continuations))
        for (lead, within), options_of in wanted.items():
            prompt, all_following = [*context, *lead], list(options_of)
            for first in range(0, len(all_following), MOST_FOLLOWING):
                following = all_following[first : first + MOST_FOLLOWING]
                taker = partial(self._add_up, tally, [options_of[token] for token in following])
                self._call(taker, tokens=prompt, start=len(prompt) - within, following=following, priority=priority)
                tally.num_pending += 1

    def _add_up(self, tally: _Tally, options: Sequence[list[int]], reading: Call) -> None:
        for each, logprob in zip(options, reading["following"], strict=True):
            for option in each:
                tally.totals[option] += sum(reading["within"]) + logprob
        tally.num_pending -= 1
        if not tally.num_pending:
            self.work.record([tally.question], [tally.totals])

    def write(self, draft: Draft) -> None:
        assert draft.request.reasoning is not None
        temperature = draft.request.reasoning.temperature
        sampling = {
            "max_tokens": draft.max_tokens - draft.num_sampled,
            "stop_token_ids": sorted(self.stop_tokens),
            "temperature": temperature,
            "seed": draft.noise_key if temperature else None,
        }
        self._call(partial(self._extend, draft), tokens=list(draft.tokens), sampling=sampling, priority=_IN_TURN)

    def _extend(self, draft: Draft, reading: Call) -> None:
        for token in reading["written"]:
            if not draft.finished:
                draft.take(token, self.stop_tokens)
                self.meter.unfinished += not draft.stopped
        if not draft.finished:
            if reading["finished"]:  # A trial's drafts write on past a stop token.
                self.write(draft)
            return
        # The draft has closed its thought, which vLLM cannot detect, so the call is cancelled.
        if not reading["finished"]:
            del self._takers[reading["id"]]
            self.unsent.append({"id": reading["id"]})
        if draft.request.options:
            self._finished.append(draft)
        else:
            # vLLM samples even from NaN logits. Only a probability reveals that, so one is requested here.
            tokens = draft.tokens[: draft.opening_length + draft.max_tokens - 1]
            taker = partial(self._check_for_nan, draft)
            self._call(taker, tokens=tokens, start=len(tokens), following=tokens[-1:], priority=_AT_ONCE)

    def _check_for_nan(self, draft: Draft, reading: Call) -> None:
        draft.broken = math.isnan(reading["following"][0])
        self._finished.append(draft)

    def take(self, readings: Sequence[Call]) -> None:
        for reading in readings:
            if taker := self._takers.get(reading["id"]):
                if reading["finished"]:
                    del self._takers[reading["id"]]
                taker(reading)
        if self._finished:
            finished, self._finished = self._finished, []
            self.meter.unfinished -= sum(draft.num_sampled for draft in finished)
            for question in filter(None, self.work.conclude(finished)):
                self.score(question, _AT_ONCE)
