"""A model in training, and its forward passes.

Axis suffixes: B sequences, T tokens, V the vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from selfcorrect.models.chat.rendering import Chat
from selfcorrect.training.workers import WorkerGroup


class Encoded(NamedTuple):
    tokens: list[int]
    start: int  # The index of the reply's first token.
    odds: Sequence[tuple[int, float]] = ()  # If given, the reply is one token: each of these, with its probability.


@dataclass(frozen=True)
class PlacedModel:
    """A model on its workers' devices."""

    model: Any
    chat: Chat
    dtype: str
    workers: WorkerGroup

    def __call__(self, **inputs: Any) -> Any:
        with torch.autocast(self.workers.device.type, torch.bfloat16, self.dtype == "bfloat16"):
            return self.model(**inputs)

    def padded(self, sequences: Sequence[Sequence[int]], side: str = "right") -> dict[str, Tensor]:
        rows = [torch.tensor(each, device=self.workers.device) for each in sequences]
        return {
            "input_ids": pad_sequence(rows, True, self.chat.tokenizer.pad_token_id, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
        }

    def reply_logprobs(self, batch: Sequence[Encoded]) -> Tensor:
        """Return each reply's log-probability, or its mean over soft targets. Earlier tokens skip the head."""
        inputs = self.padded([each.tokens for each in batch])
        tokens_BT, first = inputs["input_ids"], max(1, min(each.start for each in batch))
        count = tokens_BT.shape[1] - first
        # A number in place of these places leaves a strided view, for which torch copies the head once a sequence.
        kept_T = torch.arange(first - 1, first + count, device=tokens_BT.device)
        logits_BTV = self(**inputs, use_cache=False, logits_to_keep=kept_T).logits[:, -count - 1 : -1]
        logprobs_BTV = logits_BTV.float().log_softmax(-1)
        logprobs_BT = logprobs_BTV.gather(-1, tokens_BT[:, first:, None])[..., 0]
        for row, each in enumerate(batch):
            if each.odds:
                tokens, shares = zip(*each.odds, strict=True)
                option_logprobs = logprobs_BTV[row, each.start - first, list(tokens)]
                logprobs_BT[row, each.start - first] = (option_logprobs * option_logprobs.new_tensor(shares)).sum()
        starts_B = torch.tensor([each.start for each in batch], device=tokens_BT.device)
        is_reply_BT = torch.arange(first, first + count, device=tokens_BT.device) >= starts_B[:, None]
        return (logprobs_BT * is_reply_BT * inputs["attention_mask"][:, first:]).sum(-1)  # type: ignore[no-any-return]

    def scores(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return a sequence classifier's score for each sequence."""
        return self(**self.padded(sequences)).logits[:, 0].float()  # type: ignore[no-any-return]

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Switch to training mode on a GPU, since activation checkpointing works only in that mode."""
        self.model.train(self.workers.device.type == "cuda")
        yield
        self.model.eval()
