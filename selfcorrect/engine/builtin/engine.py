"""A loaded model, or one shard of it: sends each request down the fastest path that is switched on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from selfcorrect.common.requests import OVERFLOW, Outcome, Request, Status
from selfcorrect.engine.builtin.budget import Budget, free_bytes
from selfcorrect.engine.builtin.compiling import compile_layers
from selfcorrect.engine.builtin.cpu import has_fast_products, keep_freed_memory, use_fast_products
from selfcorrect.engine.builtin.fast import FastPaths
from selfcorrect.engine.builtin.pipeline import run_chains
from selfcorrect.engine.builtin.plain import PlainPath
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.streaming import stream
from selfcorrect.engine.builtin.threads import Threads
from selfcorrect.engine.shared.batch import Batch, Work, split_off_rechecks
from selfcorrect.engine.shared.meter import Meter, layers_of
from selfcorrect.engine.shared.switches import CACHE, COMPILE, DECODE, TREE, Switches
from selfcorrect.models.chat.rendering import Chat
from selfcorrect.models.weights.architectures import context_length, end_tokens, has_experts, takes_tree
from selfcorrect.models.weights.loading import over_same_weights
from selfcorrect.models.weights.shards import Shard

# The largest share of the free memory that a second copy of the weights may take.
_PACKED_SHARE = 0.3


class Engine:
    """A model, or one shard of it, loaded on the built-in engine.

    With `streamed_to`, the weights stay where they are, and each layer in turn runs on that device in that dtype.
    `read_again` loads the model again without rounding its weights, for the rechecks in float32.
    """

    def __init__(
        self,
        model: Any,
        chat: Chat,
        shard: Shard | None = None,
        *,
        memory_bytes: int | None = None,
        compiles: bool = False,
        plain: bool = False,
        streamed_to: tuple[torch.device, torch.dtype] | None = None,
        read_again: Callable[[], Any] | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.chat, self.shard, self.switches, self.meter = chat, shard or Shard(), Switches(), meter or Meter()
        self.device: torch.device = streamed_to[0] if streamed_to else model.device
        self.dtype: torch.dtype = streamed_to[1] if streamed_to else model.dtype
        self.config, self._memory_bytes, self._read_again = model.config.get_text_config(), memory_bytes, read_again
        self.overflows, self._threads = False, Threads(torch.get_num_threads())
        stop_tokens = chat.stop_tokens | end_tokens(self.config)
        # A streamed model's weights are memory-mapped, so the system can drop them when memory is short.
        free = free_bytes(0 if streamed_to else model.get_memory_footprint(), self.shard, self.device, memory_bytes)

        def parts() -> tuple[Stage, set[int], Budget, Meter]:
            copy = over_same_weights(model).eval()
            if streamed_to:
                stream(copy, *streamed_to)
            self.meter.watch(copy)
            for layer in layers_of(copy) if self.device.type == "cpu" else ():
                layer.register_forward_pre_hook(self._threads.adjust)
            stage = Stage(copy, self.shard, self.device, self.dtype)
            return stage, stop_tokens, Budget(stage, free, is_streamed=bool(streamed_to)), self.meter

        self.plain = PlainPath(*parts(), self.switches)
        self.fast = FastPaths(*parts()) if takes_tree(model.config) and not plain else None
        self._offer(compiles, has_experts(model))
        if self.device.type == "cpu":
            keep_freed_memory()
        # The compiler picks its own products.
        if self.fast and has_fast_products(self.device, self.dtype) and not self.switches.is_on(COMPILE):
            has_room = model.get_memory_footprint() < _PACKED_SHARE * free
            use_fast_products(self.fast.stage.model, pack=has_room and not streamed_to)

    def _offer(self, compiles: bool, picks_experts: bool) -> None:
        if self.fast is None:
            self.switches.offer(TREE, f"the {self.config.model_type} architecture takes the plain path")
            self.switches.offer(CACHE)
            return
        self.switches.offer(TREE)
        self.switches.offer(DECODE)
        if not compiles:
            self.switches.offer(COMPILE, "it would not repay its cost, or was declined")
        elif self.shard.smallest(not picks_experts):  # All must agree, and one shard may hold only dense layers.
            self.switches.offer(COMPILE)
            compile_layers(self.fast.stage.model, self.switches)
        else:
            self.switches.turn_off(COMPILE, "its experts are picked as it runs")

    def release_cache(self) -> None:
        if self.fast:
            self.fast.release_cache()

    @torch.inference_mode()
    def run(self, work: Work, halvings: int = 0, failures: list[str] | None = None) -> Iterator[None]:
        """Run the work, and yield after every forward pass."""
        scorer = self.fast if self.fast and self.switches.is_on(TREE) else self.plain
        writer = self.fast if self.fast and self.switches.is_on(DECODE) else self.plain
        self.meter.unfinished = 0
        try:
            chains = chain(scorer.scoring(work, halvings), writer.decoding(work, halvings))
            yield from run_chains(chains, self.meter, failures)
        except BaseException:
            self.release_cache()  # The next try may need the memory.
            raise
        finally:
            self._threads.restore()

    def widened(self, dtype: torch.dtype) -> "Engine":
        """Return the same model in a wider dtype. It is streamed a layer at a time, and the cache is freed for it."""
        if self.dtype == dtype:
            return self
        assert self._read_again is not None
        self.release_cache()
        with self.meter.loading():
            model = self._read_again()
        return Engine(
            model,
            self.chat,
            self.shard,
            memory_bytes=self._memory_bytes,
            plain=not self.switches.is_on(TREE),
            streamed_to=(self.device, dtype),
            meter=self.meter,
        )

    def answer_numbered(self, requests: Mapping[int, Request], halvings: int) -> Iterator[list[Outcome]]:
        batch = Batch(requests, self.chat, context_length(self.config), is_float16=self.dtype == torch.float16)
        return batch.outcomes_during(self.run(batch, halvings))

    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        if self.overflows:
            yield [(index, OVERFLOW) for index in range(len(requests))]
            return
        ordinary, rechecks = split_off_rechecks(requests)
        yield from self.answer_numbered(ordinary, halvings)
        if rechecks:
            yield from self.widened(torch.float32).answer_numbered(rechecks, halvings)
        self.agree_on_switches()

    def agree_on_switches(self) -> None:
        """Switch compiling off on all shards if it failed on any, since only the first shard reports."""
        if not self.shard.smallest(self.switches.is_on(COMPILE)) and self.switches.is_on(COMPILE):
            self.switches.turn_off(COMPILE, "it failed on another shard")

    def take_notices(self) -> list[str]:
        notices, self.switches.notices = self.switches.notices, []
        return notices

    def take_status(self) -> Status:
        meter, states = self.meter, dict(self.switches.states)
        return Status(meter.take_tokens(), meter.unfinished, states, self.take_notices(), meter.loading_seconds)
