"""Runs forward passes, keeping enough of them in flight that no shard waits."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfcorrect.common.errors import describe
from selfcorrect.engine.builtin.attention import Attention
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.engine.builtin.tree import Indices
from selfcorrect.engine.shared.meter import Meter


@dataclass(frozen=True)
class Pass:
    """One forward pass.

    `run` takes the previous shard's output, and on the last shard gives `result_length` numbers.
    """

    stage: Stage
    shape: tuple[int, int]  # Rows and tokens.
    run: Callable[[Tensor | None], Tensor]
    result_length: int

    @classmethod
    def over(
        cls,
        stage: Stage,
        tokens: Indices,
        reads: Tensor | None,
        reduce: Callable[[Tensor], Tensor],
        result_length: int,
        exact_tokens: Tensor | None = None,
        attention: Attention | None = None,
        **inputs: object,
    ) -> "Pass":
        """Return a pass that applies `reduce` to the logits at `reads`, or at every token if that is None."""
        tokens_BT = torch.as_tensor(np.atleast_2d(tokens), device=stage.device)
        if attention:
            inputs |= {"attention": attention, "position_ids": attention.positions_T[None]}

        def run(incoming: Tensor | None) -> Tensor:
            output = stage.forward(tokens_BT, incoming, reads, exact_tokens, **inputs)
            return reduce(output) if stage.shard.is_last else output

        return cls(stage, (len(tokens_BT), tokens_BT.shape[1]), run, result_length)


# A chain yields a pass and is sent its result, until it needs no more. Every shard runs the same
# chains on the same results, so they stay in step without being told what to do.
Chain = Generator[Pass, NDArray[np.float64], None]


def _start(step: Pass, meter: Meter, failures: list[str] | None) -> Callable[[], Tensor]:
    stage, shard = step.stage, step.stage.shard
    incoming = shard.receive(stage.empty_input(step.shape)) if shard.rank > 0 else None
    try:
        with meter.running(step.shape[0] * step.shape[1]):
            output = step.run(incoming)
    except Exception as error:
        if failures is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        failures.append(describe(error))
        output = torch.full((step.result_length,), torch.nan) if shard.is_last else stage.failed_output(step.shape)
    if not shard.is_last:
        shard.send(output)
    return shard.share(output if shard.is_last else None, step.result_length)


def run_chains(chains: Iterable[Chain], meter: Meter, failures: list[str] | None = None) -> Iterator[None]:
    """Run the chains, as many at once as there are shards, and yield after every pass.

    If `failures` is given, a pass that raises is recorded there and gives NaNs, so that the shards stay in step.
    """
    in_flight: deque[tuple[Chain, Callable[[], Tensor]]] = deque()

    def advance_oldest() -> None:
        chain, result = in_flight.popleft()
        try:
            step = chain.send(result().numpy())
        except StopIteration:
            return
        in_flight.append((chain, _start(step, meter, failures)))

    for chain in chains:
        # Tokenising and planning come before the wait, so they overlap with a GPU's work.
        if (step := next(chain, None)) is None:
            continue
        while len(in_flight) >= step.stage.shard.count:
            advance_oldest()
            yield
        in_flight.append((chain, _start(step, meter, failures)))
    while in_flight:
        advance_oldest()
        yield
