"""Writes many requests' reasoning at once, and scores each final answer from its own cache."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch

from selfcorrect.engine.attention import ExtensionAttention, PrefillAttention, Slots, StepAttention
from selfcorrect.engine.batch import Batch, Question
from selfcorrect.engine.chat import shared_length
from selfcorrect.engine.drafts import Draft
from selfcorrect.engine.graphs import StepGraphs
from selfcorrect.engine.pipeline import Chain, Pass
from selfcorrect.engine.sampling import sample
from selfcorrect.engine.scoring import Readout, inputs_of
from selfcorrect.engine.tree import build_tree, join_trees, pack

# Finished drafts leave the decoding step at once. Their slots are refilled when this share is idle:
# each refill costs two passes over the weights, which one draft alone would not repay.
_REFILL_SHARE = 1 / 8


@dataclass
class Decoder:
    """`_drafts[i]` owns slot i. The first `_num_live` are still being written."""

    batch: Batch
    waiting: deque[Draft]  # Shared with the batch's other decoders.
    slots: Slots
    stop_tokens: set[int]
    token_budget: int
    device: torch.device
    graphs: StepGraphs | None = None
    _drafts: list[Draft] = field(default_factory=list)
    _num_live: int = 0

    def chain(self) -> Chain:
        refill_at = max(1, int(self.slots.count * _REFILL_SHARE))
        while self.waiting or self._drafts:
            while self.waiting and len(self._drafts) < self.slots.count:
                yield from self._prefill()
            self._retire()
            while self._num_live and len(self._drafts) - self._num_live < refill_at:
                yield from self._step()
                self._retire()
            yield from self._conclude()

    def _sampled(self, step: Pass, drafts: list[Draft]) -> Chain:
        tokens = yield step
        for draft, token in zip(drafts, tokens.astype(int).tolist(), strict=True):
            draft.take(token, self.stop_tokens)

    def _prefill(self) -> Chain:
        room = self.slots.count - len(self._drafts)
        drafts = next(pack(islice(self.waiting, room), lambda draft: [draft.tokens], self.token_budget))
        for _ in drafts:
            self.waiting.popleft()
        tree = build_tree([draft.tokens for draft in drafts])
        attention = PrefillAttention(tree, self.device, self.slots, first_slot=len(self._drafts))
        reads = torch.tensor([path[-1] for path in tree.paths], device=self.device)
        self._drafts += drafts
        self._num_live = len(self._drafts)
        step = Pass(tree.tokens, tree.depths, attention, reads, partial(sample, drafts=drafts), len(drafts))
        yield from self._sampled(step, drafts)

    def _step(self) -> Chain:
        drafts = self._drafts[: self._num_live]
        tokens, positions = np.array([(draft.tokens[-1], len(draft.tokens) - 1) for draft in drafts]).T
        longest = positions.max() + 1
        attention = self.graphs or StepAttention(self.slots, torch.as_tensor(positions, device=self.device), longest)
        step = Pass(tokens, positions, attention, None, partial(sample, drafts=drafts), len(drafts))
        yield from self._sampled(step, drafts)

    def _retire(self) -> None:
        """Swap finished drafts behind the live ones, so that a step reads one unbroken run of slots."""
        finished = [draft.finished for draft in self._drafts[: self._num_live]]
        self._num_live = finished.count(False)
        holes = [slot for slot in range(self._num_live) if finished[slot]]
        strays = [slot for slot in range(self._num_live, len(finished)) if not finished[slot]]
        for hole, stray in zip(holes, strays, strict=True):
            self._drafts[hole], self._drafts[stray] = self._drafts[stray], self._drafts[hole]
        if holes:
            self.slots.move(holes + strays, strays + holes)

    def _conclude(self) -> Chain:
        group: list[tuple[Question, int]] = []
        first_slot, num_tokens = self._num_live, 0
        for slot in range(self._num_live, len(self._drafts)):
            draft = self._drafts[slot]
            if question := self.batch.conclude([draft])[0]:
                # Sampled tokens need not be how the tokenizer would write their text, so the cache
                # serves only as far as the two agree. A last token that was cut off never ran.
                cached = draft.tokens if draft.stopped else draft.tokens[:-1]
                reused = shared_length(cached, question.choice.context[:-1])
                group.append((question, reused))
                num_tokens += question.choice.length - reused
            if question is None or num_tokens >= self.token_budget or slot == len(self._drafts) - 1:
                if group:
                    yield from self._score(group, first_slot)
                group, first_slot, num_tokens = [], slot + 1, 0
        del self._drafts[self._num_live :]

    def _score(self, group: list[tuple[Question, int]], first_slot: int) -> Chain:
        questions = [question for question, _ in group]
        trees = [build_tree(inputs_of(question.choice, skip=reused)) for question, reused in group]
        tree = join_trees(trees, [reused for _, reused in group])
        starts = np.cumsum([0, *map(len, trees[:-1])]).tolist()
        readout = Readout([question.choice for question in questions], tree.paths, self.device)
        attention = ExtensionAttention(tree, self.device, starts, self.slots, first_slot)
        token_logprobs = yield Pass.scoring(tree, attention, readout)
        self.batch.record(questions, readout.option_logprobs(token_logprobs))
