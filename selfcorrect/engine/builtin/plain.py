"""The plain path: whole sequences through the unmodified model. It serves whatever the fast paths cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from selfcorrect.engine.builtin.budget import Budget
from selfcorrect.engine.builtin.decoding import sampled_tokens
from selfcorrect.engine.builtin.pipeline import Chain, Pass
from selfcorrect.engine.builtin.sampling import sample, sampling_state
from selfcorrect.engine.builtin.scoring import Readout, inputs_of
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.tree import Indices
from selfcorrect.engine.shared.batch import ReadyChoice, Work
from selfcorrect.engine.shared.drafts import Draft
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.engine.shared.switches import CACHE, Switches

# Finished rows are cut out of the cache, which copies it, once they are this share of all.
_IDLE_SHARE = 1 / 4


def padded_rows(sequences: Sequence[Sequence[int]]) -> tuple[Indices, list[Indices]]:
    """Return the distinct sequences as padded rows, and each sequence's indices in the flattened rows.

    Padding comes last, where no causal model can see it, so it needs no mask.
    """
    rows = {tokens: row for row, tokens in enumerate(dict.fromkeys(map(tuple, sequences)))}
    width = max(map(len, rows))
    padded = np.array([tokens + tokens[-1:] * (width - len(tokens)) for tokens in rows])
    return padded, [rows[tuple(tokens)] * width + np.arange(len(tokens)) for tokens in sequences]


@dataclass
class PlainPath:
    stage: Stage
    stop_tokens: set[int]
    budget: Budget
    meter: Meter
    switches: Switches

    def _score(self, work: Work, questions: Sequence[ReadyChoice]) -> Chain:
        padded, paths = padded_rows([tokens for question in questions for tokens in inputs_of(question.choice)])
        readout = Readout([question.choice for question in questions], paths, self.stage.device)
        token_logprobs = yield readout.over(self.stage, padded)
        work.record(questions, readout.option_logprobs(token_logprobs))

    def scoring(self, work: Work, halvings: int) -> Iterator[Chain]:
        questions = sorted(work.questions(), key=lambda question: question.choice.length)
        size = self.budget.plain_rows(halvings)
        return (self._score(work, questions[start : start + size]) for start in range(0, len(questions), size))

    def _step(self, drafts: list[Draft], start: int, end: int, held: list[Any]) -> Pass:
        """Return a pass over each draft's tokens from `start` to `end`. It reads and replaces the cache in `held`."""
        stage, device = self.stage, self.stage.device
        tokens = np.array([draft.tokens[start:end] or draft.tokens[-1:] for draft in drafts])
        reads = torch.arange(1, len(drafts) + 1, device=device) * (end - start) - 1
        choose = partial(sample, state_B3=torch.as_tensor(sampling_state(drafts), device=device))
        inputs: dict[str, Any] = {"use_cache": True, "cache": held[0]} if self.switches.is_on(CACHE) else {}
        if stage.shard.count > 1:  # A later shard would ask the first layer's cache, which it does not have.
            inputs["position_ids"] = torch.arange(start, end, device=device).expand(len(drafts), -1)
        step = Pass.over(stage, tokens, reads, choose, len(drafts), **inputs)

        def run(incoming: torch.Tensor | None) -> torch.Tensor:
            output = step.run(incoming)
            held[0], stage.cache = stage.cache, None
            return output

        return Pass(stage, step.shape, run, step.result_length)

    def _write(self, work: Work, drafts: list[Draft]) -> Chain:
        """Decode a group of drafts.

        Left padding would leak into recurrent state. So all rows start at the shortest prompt's length, and the rest of
        a longer prompt is fed in one token at a time.
        """
        rows, held, uses_cache = drafts, [None], self.switches.is_on(CACHE)
        start, end = 0, min(draft.opening_length for draft in drafts)
        while rows:
            result = yield self._step(rows, start, end, held)
            for draft, token in zip(rows, sampled_tokens(result).tolist(), strict=True):
                if not draft.finished and len(draft.tokens) == end:
                    draft.take(token, self.stop_tokens)
                    self.meter.unfinished += not draft.stopped
            going = [row for row, draft in enumerate(rows) if not draft.finished]
            if not uses_cache or len(going) <= (1 - _IDLE_SHARE) * len(rows):
                rows = [rows[row] for row in going]
                if rows and held[0] is not None:
                    held[0].reorder_cache(torch.tensor(going, device=self.stage.device))
            start, end = end if uses_cache else 0, end + 1
        held.clear()
        if questions := [question for question in work.conclude(drafts) if question]:
            yield from self._score(work, questions)
        self.meter.unfinished -= sum(draft.num_sampled for draft in drafts)

    def decoding(self, work: Work, halvings: int) -> Iterator[Chain]:
        drafts = sorted(work.drafts(), key=lambda draft: draft.opening_length)
        size = self.budget.plain_rows(halvings)
        return (self._write(work, drafts[start : start + size]) for start in range(0, len(drafts), size))
