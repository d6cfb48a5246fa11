"""The plain engine: the reference for the token tree, and the path of every other architecture."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from selfcorrect.engine.architectures import context_length
from selfcorrect.engine.batch import Batch, Question
from selfcorrect.engine.chat import Chat
from selfcorrect.engine.drafts import Draft
from selfcorrect.engine.head import reading
from selfcorrect.engine.sampling import sample
from selfcorrect.engine.scoring import Readout, inputs_of
from selfcorrect.requests import Outcome, Request

_REQUESTS_AT_ONCE = {"cpu": 8, "cuda": 64}


class PlainEngine:
    """Runs whole sequences through the unmodified model, and decodes with `generate`."""

    def __init__(self, model: Any, chat: Chat, stop_tokens: set[int]) -> None:
        self._model, self._chat, self._stop_tokens = model, chat, stop_tokens
        # Otherwise `generate` would apply the checkpoint's own top-p, penalties and so on.
        model.generation_config = GenerationConfig()

    def _score(self, batch: Batch, questions: Sequence[Question]) -> None:
        inputs = [tuple(tokens) for question in questions for tokens in inputs_of(question.choice)]
        rows = {tokens: row for row, tokens in enumerate(dict.fromkeys(inputs))}
        # Padding comes last, where no causal model can see it, so it needs no mask.
        width = max(map(len, rows))
        padded = torch.tensor([tokens + tokens[-1:] * (width - len(tokens)) for tokens in rows])
        paths = [rows[tokens] * width + np.arange(len(tokens)) for tokens in inputs]
        readout = Readout([question.choice for question in questions], paths, self._model.device)
        with reading(self._model, readout.positions, readout.tokens):
            logits = self._model(padded.to(self._model.device), use_cache=False).logits[0]
        batch.record(questions, readout.option_logprobs(readout.token_logprobs(logits).cpu().double().numpy()))

    def _write(self, drafts: list[Draft]) -> None:
        def force_our_sample(_: Tensor, logits: Tensor) -> Tensor:
            tokens = sample(logits, drafts)
            for draft, token in zip(drafts, tokens.tolist(), strict=True):
                if not draft.finished:
                    draft.take(token, self._stop_tokens)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None].clamp(min=0), 0.0)

        openings = torch.tensor([draft.tokens for draft in drafts], device=self._model.device)
        self._model.generate(
            openings,
            attention_mask=torch.ones_like(openings),
            logits_processor=LogitsProcessorList([force_our_sample]),
            max_new_tokens=drafts[0].max_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=sorted(self._stop_tokens) or None,
            pad_token_id=min(self._stop_tokens, default=0),
        )

    def take_notices(self) -> list[str]:
        return []

    @torch.inference_mode()
    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        batch = Batch(requests, self._chat, context_length(self._model.config))
        size = max(1, _REQUESTS_AT_ONCE[self._model.device.type] >> halvings)
        questions = sorted(batch.questions(), key=lambda question: question.choice.length)
        for start in range(0, len(questions), size):
            self._score(batch, questions[start : start + size])
            yield batch.take_outcomes()

        # Only openings of one length are decoded together: left padding leaks into recurrent state.
        def shape(draft: Draft) -> tuple[int, int]:
            return draft.opening_length, draft.max_tokens

        for _, same_shape in groupby(sorted(batch.drafts(), key=shape), key=shape):
            drafts = list(same_shape)
            for start in range(0, len(drafts), size):
                self._write(group := drafts[start : start + size])
                if concluded := [question for question in batch.conclude(group) if question]:
                    self._score(batch, concluded)
                yield batch.take_outcomes()
        yield batch.take_outcomes()
