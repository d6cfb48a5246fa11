"""Made-up requests that test an engine, and the plain forward pass that their results are compared with."""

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
LONG_OPTION = 10  # The tokens in an option that is long enough for vLLM to score it in another way.
# The tokens in one plain pass. A GPU takes many, since a streamed model is copied there for each pass.
_PLAIN_TOKENS_ON_CPU, _PLAIN_TOKENS_ON_GPU = 512, 8192


class TrialSize(NamedTuple):
    """The lengths in a trial. Sequences begin with `shared` tokens, add `own_lengths`, and then write `steps`."""

    shared: int
    own_lengths: tuple[int, ...]
    steps: tuple[int, ...]


class TrialResult(NamedTuple):
    """What an engine said about `tokens[start:]`: their log-probability or, if None, that each was the likeliest."""

    tokens: tuple[int, ...]
    start: int
    logprob: float | None


class EndlessDraft(Draft):
    """A draft that ignores stop tokens, so that even a model that would stop at once is tested."""

    def take(self, token: int, stop_tokens: set[int]) -> None:
        super().take(token, set())


@dataclass
class Trial:
    """Work that tests an engine.

    Decoding is greedy. The plain pass then scores the tokens that the engine chose, so a near-tie does not look like a
    bug.
    """

    chat: Chat
    size: TrialSize
    scores: bool = True
    writes: bool = True
    has_long_option: bool = False
    results: list[TrialResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        shared, own_lengths, _ = self.size
        once = len(self.chat.encode([_TEXT])[0])
        text = self.chat.encode([_TEXT * (2 + (shared + 7 * len(own_lengths) + max(own_lengths)) // (once - 2))])[0]
        self._openings = [text[:shared] + text[shared + 7 * n :][:length] for n, length in enumerate(own_lengths)]
        self._ending, self._options = text[1:3], [text[3:4], text[4:5], text[3:4] + text[5:6]]
        if self.has_long_option:
            self._options.append(text[4 : 4 + LONG_OPTION])

    def _question(self, index: int, context: list[int]) -> ReadyChoice:
        return ReadyChoice(index, Choice("", ("",) * len(self._options), context + self._ending, self._options))

    def questions(self) -> Iterator[ReadyChoice]:
        return (self._question(*each) for each in enumerate(self._openings) if self.scores)

    def expected_results(self) -> list[TrialResult]:
        """Return the results that scoring will give, sorted, with NaN in place of each value."""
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
                self.results.append(TrialResult((*draft.tokens, self._ending[0]), len(draft.tokens), math.nan))
            elif draft.num_sampled:
                self.results.append(TrialResult(tuple(draft.tokens), draft.opening_length, None))
        return [self._question(draft.index, draft.tokens) for draft in drafts]

    def record(self, questions: Sequence[ReadyChoice], logprobs: Sequence[list[float]]) -> None:
        for question, values in zip(questions, logprobs, strict=True):
            context = question.choice.context
            for option, value in zip(question.choice.continuations, values, strict=True):
                self.results.append(TrialResult((*context, *option), len(context), value))


def reported_logprobs(results: Sequence[TrialResult]) -> Floats:
    """Return the engine's log-probabilities, with 0 for tokens that it took for the likeliest."""
    return np.array([trial_result.logprob or 0 for trial_result in results], dtype=np.float64)


@torch.inference_mode()
def reference_logprobs(stage: Stage, results: Sequence[TrialResult]) -> Floats:
    """Return what `reported_logprobs` should give, from the model's own forward pass over whole sequences."""
    # A sequence that is a prefix of another is read from that one's row.
    inputs = sorted({trial_result.tokens[:-1] for trial_result in results}, key=len, reverse=True)
    row_of = {tokens: next(longer for longer in inputs if longer[: len(tokens)] == tokens) for tokens in inputs}
    rows, expected = list(dict.fromkeys(row_of.values())), np.zeros(len(results))

    def over(group: list[tuple[int, ...]]) -> Chain:
        padded, paths = padded_rows(group)
        path_of = dict(zip(group, paths, strict=True))
        in_group = {number: each for number, each in enumerate(results) if row_of[each.tokens[:-1]] in path_of}
        nodes = [path_of[row_of[each.tokens[:-1]]][each.start - 1 : len(each.tokens) - 1] for each in in_group.values()]
        reads, places = np.unique(np.concatenate(nodes), return_inverse=True)
        targets = np.concatenate([each.tokens[each.start :] for each in in_group.values()])
        reads_R, places_N, targets_N = (torch.as_tensor(each, device=stage.device) for each in (reads, places, targets))

        def reduce(logits_RV: Tensor) -> Tensor:
            logprobs = logits_RV.log_softmax(-1)
            return torch.cat([logprobs[places_N, targets_N], logprobs.amax(-1)[places_N]])

        result = yield Pass.over(stage, padded, reads_R, reduce, 2 * len(targets), targets_N.unique())
        parts = np.split(result.reshape(2, -1), np.cumsum(list(map(len, nodes)))[:-1], axis=1)
        for (number, trial_result), (logprobs, best) in zip(in_group.items(), parts, strict=True):
            expected[number] = (logprobs - best).min() if trial_result.logprob is None else logprobs.sum()

    def chains() -> Iterator[Chain]:
        budget, left = _PLAIN_TOKENS_ON_CPU if stage.device.type == "cpu" else _PLAIN_TOKENS_ON_GPU, rows
        while left:
            count = max(1, budget // len(left[0]))
            yield over(left[:count])
            left = left[count:]

    for _ in run_chains(chains(), Meter()):
        pass
    return expected
