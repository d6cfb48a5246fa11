"""The fast paths: scoring over a token tree, and decoding from the paged cache."""

import math
from collections import deque
from collections.abc import Iterator
from functools import reduce

from selfcorrect.engine.builtin.attention import TreeAttention, take_over_attention
from selfcorrect.engine.builtin.budget import Budget
from selfcorrect.engine.builtin.decoding import Decoder
from selfcorrect.engine.builtin.pages import SPARE_PAGES, PageTable, Pool, pages_for
from selfcorrect.engine.builtin.pipeline import Chain
from selfcorrect.engine.builtin.scoring import Readout, inputs_of
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.tree import build_tree, pack
from selfcorrect.engine.shared.batch import ReadyChoice, Work
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.models.chat.rendering import shared_length

# A pool is made this much larger than its batch needs, so that it can serve the next.
_POOL_MARGIN = 1.25


class FastPaths:
    def __init__(self, stage: Stage, stop_tokens: set[int], budget: Budget, meter: Meter) -> None:
        take_over_attention(stage.model)
        stage.skip_unread_work()
        self.stage, self._stop_tokens, self._budget = stage, stop_tokens, budget
        self._meter = meter
        self._pools: list[Pool] = []

    def release_cache(self) -> None:
        self._pools = []

    def _score(self, work: Work, questions: list[ReadyChoice]) -> Chain:
        tree = build_tree([tokens for question in questions for tokens in inputs_of(question.choice)])
        readout = Readout([question.choice for question in questions], tree.paths, self.stage.device)
        token_logprobs = yield readout.over(self.stage, tree.tokens, TreeAttention(tree, self.stage.device))
        work.record(questions, readout.option_logprobs(token_logprobs))

    def scoring(self, work: Work, halvings: int) -> Iterator[Chain]:
        for questions in pack(work.questions(), lambda each: inputs_of(each.choice), self._budget.tokens(halvings)):
            yield self._score(work, questions)

    def _pools_for(self, least: int, wanted: int, halvings: int) -> list[Pool]:
        """Return a cache pool for each decoder. Each shard has one decoder, and holds a cache for all."""
        most = max(least, self._budget.pages(halvings))
        if not self._pools or not min(wanted, most) <= self._pools[0].capacity <= most:
            self._pools = [Pool(min(most, int(wanted * _POOL_MARGIN))) for _ in range(self.stage.shard.count)]
        return self._pools

    def decoding(self, work: Work, halvings: int) -> Iterator[Chain]:
        if not (drafts := work.drafts()):
            return
        prefix = reduce(lambda a, b: a[: shared_length(a, b)], (draft.tokens[:-1] for draft in drafts))
        shared, lengths = len(prefix), [draft.opening_length + draft.max_tokens for draft in drafts]
        slots = min(self._budget.sequences(halvings), math.ceil(len(drafts) / self.stage.shard.count))
        fixed, own = SPARE_PAGES + pages_for(shared), sorted(pages_for(length - shared) for length in lengths)
        waiting, token_budget = deque(drafts), self._budget.tokens(halvings)
        for pool in self._pools_for(fixed + own[-1], fixed + sum(own[-slots:]), halvings):
            table = PageTable(pool, slots, shared, max(lengths))
            yield Decoder(work, waiting, self.stage, table, self._stop_tokens, token_budget, self._meter).chain()
