"""The token-tree engine."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from selfcorrect.engine.architectures import cache_values_per_token, context_length
from selfcorrect.engine.attention import Slots, TreeAttention
from selfcorrect.engine.batch import Batch, Question
from selfcorrect.engine.chat import Chat
from selfcorrect.engine.decoding import Decoder
from selfcorrect.engine.graphs import StepGraphs
from selfcorrect.engine.pipeline import Chain, Pass, Pipeline
from selfcorrect.engine.scoring import Readout, inputs_of
from selfcorrect.engine.shards import Shard
from selfcorrect.engine.tree import build_tree, pack
from selfcorrect.engine.tuning import compile_layers, has_experts
from selfcorrect.requests import Outcome, Request, Tuning

# Past these sizes a pass gets no more efficient. Free memory can only lower them.
_MAX_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_SLOTS = {"cpu": 128, "cuda": 1024}
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.7}
_ACTIVATION_SHARE = 0.2
# A generous count of the float32 vectors, of the hidden size, that a token needs inside one layer.
_VECTORS_PER_TOKEN = 32


class TreeEngine:
    def __init__(
        self, model: Any, chat: Chat, stop_tokens: set[int], shard: Shard, memory_bytes: int | None, tuning: Tuning
    ) -> None:
        self._config, self._chat, self._stop_tokens, self._shard = model.config, chat, stop_tokens, shard
        self._device, self._dtype = model.device, model.dtype
        self._notices: list[str] = []
        self._pipeline = Pipeline(model, shard)
        if tuning.compile:
            compile_layers(model, self._notices)
        # A graph can hold no exchange with another process, and no choice of experts.
        self._uses_graphs = tuning.cuda_graphs and shard.count == 1 and not has_experts(model.config)
        if tuning.cuda_graphs and not self._uses_graphs:
            self._notices.append("it is split or has experts, so it decodes without CUDA graphs")
        self._free_bytes = shard.smallest(self._measure_free_bytes(memory_bytes, model.get_memory_footprint()))

    def _measure_free_bytes(self, memory_bytes: int | None, weight_bytes: int) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            return int(torch.cuda.mem_get_info()[0])
        total = memory_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return max(0, total - weight_bytes)

    def _token_budget(self) -> int:
        fitting = self._free_bytes * _ACTIVATION_SHARE / (4 * _VECTORS_PER_TOKEN * self._config.hidden_size)
        return min(_MAX_TOKENS[self._device.type], int(fitting))

    def _slot_budget(self, length: int) -> int:
        """Slots for each decoder. There is a decoder for each shard, and every shard caches for all."""
        layers = math.ceil(self._config.num_hidden_layers / self._shard.count)
        cache_bytes = length * layers * cache_values_per_token(self._config) * self._dtype.itemsize
        logit_bytes = 4 * 4 * self._config.vocab_size
        available = self._free_bytes * _CACHE_SHARE[self._device.type]
        return min(_MAX_SLOTS[self._device.type], int(available / (cache_bytes * self._shard.count + logit_bytes)))

    def _score(self, batch: Batch, questions: list[Question]) -> Chain:
        tree = build_tree([tokens for question in questions for tokens in inputs_of(question.choice)])
        readout = Readout([question.choice for question in questions], tree.paths, self._device)
        token_logprobs = yield Pass.scoring(tree, TreeAttention(tree, self._device), readout)
        batch.record(questions, readout.option_logprobs(token_logprobs))

    def _chains(self, batch: Batch, halvings: int) -> Iterator[Chain]:
        token_budget = max(1, self._token_budget() >> halvings)
        for questions in pack(batch.questions(), lambda question: inputs_of(question.choice), token_budget):
            yield self._score(batch, questions)
        if waiting := deque(batch.drafts()):
            length = max(draft.opening_length + draft.max_tokens for draft in waiting)
            count = min(self._slot_budget(length), math.ceil(len(waiting) / self._shard.count))
            for _ in range(self._shard.count):
                slots = Slots(max(1, count >> halvings), length + 1)
                graphs = StepGraphs(self._pipeline.logits, slots, self._device) if self._uses_graphs else None
                yield Decoder(batch, waiting, slots, self._stop_tokens, token_budget, self._device, graphs).chain()

    def take_notices(self) -> list[str]:
        notices, self._notices[:] = list(self._notices), []
        return notices

    @torch.inference_mode()
    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        batch = Batch(requests, self._chat, context_length(self._config), is_float16=self._dtype == torch.float16)
        for _ in self._pipeline.run(self._chains(batch, halvings)):
            yield batch.take_outcomes()
        yield batch.take_outcomes()
