"""Picks the token probabilities that a choice needs, and adds them up to its options' log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfcorrect.engine.builtin.attention import Attention
from selfcorrect.engine.builtin.pipeline import Pass
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.tree import Indices
from selfcorrect.models.chat.rendering import Choice


def inputs_of(choice: Choice, skip: int = 0) -> list[list[int]]:
    """Return the tokens to run for each option. An option's last token is only predicted, so it is left out."""
    context = choice.context[skip:]
    return [context + continuation[:-1] for continuation in choice.continuations]


class Readout:
    """Reads the options' log-probabilities from a forward pass. `paths` locates each of `inputs_of` in that pass."""

    def __init__(self, choices: Sequence[Choice], paths: Sequence[Indices], device: torch.device) -> None:
        self._choices = choices
        continuations = [tokens for choice in choices for tokens in choice.continuations]
        nodes = [path[-len(tokens) :] for path, tokens in zip(paths, continuations, strict=True)]
        positions, rows = np.unique(np.concatenate(nodes), return_inverse=True)
        targets = np.concatenate(continuations)
        self._option_of_target = np.repeat(np.arange(len(continuations)), [len(c) for c in continuations])
        self.positions, self._rows, self._targets, self.tokens = (
            torch.as_tensor(array, device=device) for array in (positions, rows, targets, np.unique(targets))
        )

    def over(self, stage: Stage, tokens: Indices, attention: Attention | None = None) -> Pass:
        length = len(self._option_of_target)
        return Pass.over(stage, tokens, self.positions, self.token_logprobs, length, self.tokens, attention)

    def token_logprobs(self, logits_PV: Tensor) -> Tensor:
        return logits_PV[self._rows, self._targets] - logits_PV.logsumexp(-1)[self._rows]

    def option_logprobs(self, token_logprobs: NDArray[np.float64]) -> list[list[float]]:
        totals = iter(np.bincount(self._option_of_target, token_logprobs).tolist())
        return [[next(totals) for _ in choice.options] for choice in self._choices]
