"""Writes many requests' reasoning at once, and scores each final answer from its own cache."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from selfcorrect.engine.builtin.cached_attention import ExtensionAttention, PrefillAttention, StepAttention
from selfcorrect.engine.builtin.pages import PAGE, PageTable, pages_for
from selfcorrect.engine.builtin.pipeline import Chain, Pass
from selfcorrect.engine.builtin.sampling import NUM_SAMPLED, sample, sampling_state
from selfcorrect.engine.builtin.scoring import Readout, inputs_of
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.tree import Indices, build_tree, join_trees, pack
from selfcorrect.engine.shared.batch import ReadyChoice, Work
from selfcorrect.engine.shared.drafts import NOT_A_NUMBER, Draft
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.models.chat.rendering import shared_length

# Finished drafts leave the decoding step at once. Their slots are refilled when this share is idle:
# each refill costs two passes over the weights, which one draft alone would not repay.
_REFILL_SHARE = 1 / 8
# A draft is admitted while the cache has room for this share of its token limit. Most drafts stop early. If the cache
# does fill, the newest drafts are evicted and resumed later.
_HEADROOM_SHARE = 1 / 8
# Gathering this many cached tokens takes about the memory that running one does.
_CACHED_PER_TOKEN = 8


def sampled_tokens(result: NDArray[np.float64]) -> Indices:
    return np.nan_to_num(result, nan=NOT_A_NUMBER).astype(np.int64)


@dataclass
class Decoder:
    """The decoding loop. Each active draft has a slot in the page table, and its state is kept in arrays by slot."""

    work: Work
    waiting: deque[Draft]  # Shared with the batch's other decoders.
    stage: Stage
    table: PageTable
    stop_tokens: set[int]
    token_budget: int
    meter: Meter
    _drafts: dict[int, Draft] = field(default_factory=dict)
    _finished: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        slots = len(self.table.lengths)
        self._live = np.zeros(0, dtype=np.int64)  # Oldest first.
        self._last_tokens, self._sampling = np.zeros(slots, dtype=np.int64), np.zeros((slots, 3), dtype=np.int64)

    def chain(self) -> Chain:
        while self.waiting or self._drafts:
            for drafts in pack(self._admit(), lambda draft: [draft.tokens], self.token_budget):
                yield from self._prefill(drafts)
            refill_at = max(1, int(len(self._drafts) * _REFILL_SHARE))
            while len(self._live) and len(self._finished) < refill_at:
                if self.table.can_grow(self._live, self.table.lengths[self._live] + 1):
                    yield from self._step()
                elif self._finished:
                    yield from self._conclude()
                else:
                    self._put_back_newest()
            yield from self._conclude()

    def _admit(self) -> list[Draft]:
        table = self.table
        admitted: list[Draft] = []
        headroom = sum(draft.max_tokens for draft in self._drafts.values()) * _HEADROOM_SHARE / PAGE
        free = table.pool.capacity - table.used - headroom
        while self.waiting and len(self._drafts) + len(admitted) < len(table.lengths):
            draft = self.waiting[0]
            free -= pages_for(len(draft.tokens) - table.shared) + draft.max_tokens * _HEADROOM_SHARE / PAGE
            if free < 0 and (self._drafts or admitted):
                break
            admitted.append(self.waiting.popleft())
        return admitted

    def _release(self, slots: list[int]) -> list[Draft]:
        self.table.release(np.array(slots, dtype=np.int64))
        return [self._drafts.pop(slot) for slot in slots]

    def _put_back_newest(self) -> None:
        """Evict the newest draft.

        It keeps its text, and its noise depends only on its request, so it resumes exactly.
        """
        self.waiting.extendleft(self._release(self._live[-1:].tolist()))
        self._live = self._live[:-1]

    def _take(self, slots: Indices, result: NDArray[np.float64]) -> Indices:
        """Give each slot its sampled token, and return the slots that have not finished."""
        self._last_tokens[slots] = tokens = sampled_tokens(result)
        self._sampling[slots, NUM_SAMPLED] += 1
        going: list[int] = []
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            (draft := self._drafts[slot]).take(token, self.stop_tokens)
            (self._finished if draft.finished else going).append(slot)
            self.meter.unfinished += not draft.stopped
        return np.array(going, dtype=np.int64)

    def _prefill(self, drafts: list[Draft]) -> Chain:
        device, slots = self.stage.device, np.flatnonzero(self.table.lengths == 0)[: len(drafts)]
        self._drafts.update(zip(slots.tolist(), drafts, strict=True))
        self._sampling[slots] = sampling_state(drafts)
        self.table.grow(slots, np.array([len(draft.tokens) for draft in drafts]))
        tree = build_tree([draft.tokens for draft in drafts])
        attention = PrefillAttention(tree, device, self.table, slots)
        reads = torch.tensor([path[-1] for path in tree.paths], device=device)
        choose = partial(sample, state_B3=torch.as_tensor(self._sampling[slots], device=device))
        result = yield Pass.over(self.stage, tree.tokens, reads, choose, len(drafts), attention=attention)
        self._live = np.concatenate([self._live, self._take(slots, result)])

    def _step(self) -> Chain:
        table, live = self.table, self._live
        table.grow(live, table.lengths[live] + 1)
        self.meter.cached += table.num_tokens
        self.meter.room += (table.pool.capacity if self.waiting else table.used) * PAGE
        attention = StepAttention(table, live, self.stage.device)
        choose = partial(sample, state_B3=torch.as_tensor(self._sampling[live], device=self.stage.device))
        result = yield Pass.over(self.stage, self._last_tokens[live], None, choose, len(live), attention=attention)
        self._live = self._take(live, result)

    def _conclude(self) -> Chain:
        slots, self._finished = self._finished, []
        drafts = [self._drafts[slot] for slot in slots]
        group: list[tuple[ReadyChoice, int, int]] = []
        num_tokens = 0
        for slot, draft, question in zip(slots, drafts, self.work.conclude(drafts), strict=True):
            if question is None:
                continue
            # The tokenizer may split the text differently from how it was sampled, so the cache is reused only as far
            # as the two agree. The last token of a draft that was cut off is not in the cache.
            reused = shared_length(draft.tokens[: self.table.lengths[slot]], question.choice.context[:-1])
            group.append((question, slot, reused))
            num_tokens += question.choice.length - reused + reused // _CACHED_PER_TOKEN
            if num_tokens >= self.token_budget:
                yield from self._score(group)
                group, num_tokens = [], 0
        if group:
            yield from self._score(group)
        if any(draft.broken for draft in drafts):
            self.table.pool.clean()
        self.meter.unfinished -= sum(draft.num_sampled for draft in self._release(slots))

    def _score(self, group: list[tuple[ReadyChoice, int, int]]) -> Chain:
        questions, slots, reused = zip(*group, strict=True)
        trees = [build_tree(inputs_of(each.choice, skip)) for each, skip in zip(questions, reused, strict=True)]
        tree, device = join_trees(trees, reused), self.stage.device
        starts = np.cumsum([0, *map(len, trees[:-1])]).tolist()
        readout = Readout([question.choice for question in questions], tree.paths, device)
        attention = ExtensionAttention(tree, device, starts, self.table, np.array(slots))
        token_logprobs = yield readout.over(self.stage, tree.tokens, attention)
        self.work.record(questions, readout.option_logprobs(token_logprobs))
