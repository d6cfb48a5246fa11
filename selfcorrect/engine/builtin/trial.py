"""Made-up work for a model's paths, and how far what they give lies from a plain forward pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfcorrect.common.requests import writing
from selfcorrect.engine.builtin.pipeline import Chain, Pass, run_chains
from selfcorrect.engine.builtin.plain import padded_rows
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.shared.batch import ReadyChoice
from selfcorrect.engine.shared.drafts import Draft
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.models.chat.rendering import Chat, Choice

Floats = NDArray[np.float64]
_TEXT = (
    "The night train left the coast at nine, and by morning it had crossed two rivers and a plain. A nurse and her "
    "neighbour, who repairs clocks, shared a compartment. Neither had met the other before. He asked which stop was "
    "hers, and she said that she did not know yet. At the border an officer counted 14 passengers, then counted again "
    "and found 15. Who had boarded in the dark? The timetable gave no answer, so they drank their tea and waited. "
)
LONG_OPTION = 10  # Tokens. vLLM reads such an option in another way.
# In one pass. On a GPU they are many, since a streamed model is copied there for each.
_PLAIN_TOKENS_ON_CPU, _PLAIN_TOKENS_ON_GPU = 512, 8192


class Size(NamedTuple):
    """Sequences share `shared` tokens, go on for `own` each, and write for as many `steps`."""

    shared: int
    own: tuple[int, ...]
    steps: tuple[int, ...]


class TrialResult(NamedTuple):
    """A path's claim about `tokens[start:]`: their log-probability or, with None, that each was the likeliest."""

    tokens: tuple[int, ...]
    start: int
    logprob: float | None


class EndlessDraft(Draft):
    """It writes all of its tokens, so that a model that would stop at once is still tried."""

    def take(self, token: int, stop_tokens: set[int]) -> None:
        super().take(token, set())


@dataclass
class Trial:
    """Decoding is greedy, and is followed wherever it leads, so that a near-tie cannot pass for a fault."""

    chat: Chat
    size: Size
    scores: bool = True
    writes: bool = True
    has_long_option: bool = False
    readings: list[TrialResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        shared, own, _ = self.size
        once = len(self.chat.encode([_TEXT])[0])
        text = self.chat.encode([_TEXT * (2 + (shared + 7 * len(own) + max(own)) // (once - 2))])[0]
        self._openings = [text[:shared] + text[shared + 7 * n :][:length] for n, length in enumerate(own)]
        self._ending, self._options = text[1:3], [text[3:4], text[4:5], text[3:4] + text[5:6]]
        if self.has_long_option:
            self._options.append(text[4 : 4 + LONG_OPTION])

    def _question(self, index: int, context: list[int]) -> ReadyChoice:
        return ReadyChoice(index, Choice("", ("",) * len(self._options), context + self._ending, self._options))

    def questions(self) -> Iterator[ReadyChoice]:
        return (self._question(*each) for each in enumerate(self._openings) if self.scores)

    def expected_readings(self) -> list[TrialResult]:
        """What its questions will read, sorted, and with no values yet."""
        choices = [question.choice for question in self.questions()]
        places = (((*each.context, *option), len(each.context)) for each in choices for option in each.continuations)
        return [TrialResult(*place, math.nan) for place in sorted(places)]

    def drafts(self) -> list[Draft]:
        pairs = enumerate(zip(self._openings, self.size.steps, strict=True))
        return [
            EndlessDraft(index, writing([], steps), list(opening)) for index, (opening, steps) in pairs if self.writes
        ]

    def conclude(self, drafts: Sequence[Draft]) -> list[ReadyChoice | None]:
        for draft in drafts:
            if draft.broken:
                self.readings.append(TrialResult((*draft.tokens, self._ending[0]), len(draft.tokens), math.nan))
            elif draft.num_sampled:
                self.readings.append(TrialResult(tuple(draft.tokens), draft.opening_length, None))
        return [self._question(draft.index, draft.tokens) for draft in drafts]

    def record(self, questions: Sequence[ReadyChoice], logprobs: Sequence[list[float]]) -> None:
        for question, values in zip(questions, logprobs, strict=True):
            context = question.choice.context
            for option, value in zip(question.choice.continuations, values, strict=True):
                self.readings.append(TrialResult((*context, *option), len(context), value))


def claimed(readings: Sequence[TrialResult]) -> Floats:
    return np.array([reading.logprob or 0 for reading in readings], dtype=np.float64)


@torch.inference_mode()
def plainly(stage: Stage, readings: Sequence[TrialResult]) -> Floats:
    """What `claimed` should be, by the model's own forward pass over whole sequences."""
    # A sequence that begins another is read off that one's row.
    inputs = sorted({reading.tokens[:-1] for reading in readings}, key=len, reverse=True)
    row_of = {tokens: next(longer for longer in inputs if longer[: len(tokens)] == tokens) for tokens in inputs}
    rows, expected = list(dict.fromkeys(row_of.values())), np.zeros(len(readings))

    def over(group: list[tuple[int, ...]]) -> Chain:
        padded, paths = padded_rows(group)
        path_of = dict(zip(group, paths, strict=True))
        own = {number: each for number, each in enumerate(readings) if row_of[each.tokens[:-1]] in path_of}
        nodes = [path_of[row_of[each.tokens[:-1]]][each.start - 1 : len(each.tokens) - 1] for each in own.values()]
        reads, places = np.unique(np.concatenate(nodes), return_inverse=True)
        targets = np.concatenate([each.tokens[each.start :] for each in own.values()])
        reads_R, places_N, targets_N = (torch.as_tensor(each, device=stage.device) for each in (reads, places, targets))

        def reduce(logits_RV: Tensor) -> Tensor:
            logprobs = logits_RV.log_softmax(-1)
            return torch.cat([logprobs[places_N, targets_N], logprobs.amax(-1)[places_N]])

        result = yield Pass.over(stage, padded, reads_R, reduce, 2 * len(targets), targets_N.unique())
        parts = np.split(result.reshape(2, -1), np.cumsum(list(map(len, nodes)))[:-1], axis=1)
        for (number, reading), (logprobs, best) in zip(own.items(), parts, strict=True):
            expected[number] = (logprobs - best).min() if reading.logprob is None else logprobs.sum()

    def chains() -> Iterator[Chain]:
        budget, left = _PLAIN_TOKENS_ON_CPU if stage.device.type == "cpu" else _PLAIN_TOKENS_ON_GPU, rows
        while left:
            count = max(1, budget // len(left[0]))
            yield over(left[:count])
            left = left[count:]

    for _ in run_chains(chains(), Meter()):
        pass
    return expected
