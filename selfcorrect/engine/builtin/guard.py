"""Holds a model's fast paths to its plain forward pass when it loads, and switches off any that fails or disagrees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from selfcorrect.common.errors import ExchangeError, describe
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.trial import Floats, Size, Trial, TrialResult, claimed, plainly
from selfcorrect.engine.shared.switches import CACHE, COMPILE, DECODE, ON, TREE

# The most that a log-probability may differ through the order of operations alone.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.4}
# Some models round far worse. A path may then err this many times as much as the plain pass does.
_ROUNDING_FACTOR = 3
# Enough to cross a page, and to lose a sequence.
QUICK = Size(shared=3, own=(30, 4), steps=(5, 3))


@dataclass(frozen=True)
class Agreement:
    difference: float
    problem: str | None = None


def attempt(engine: Engine, trial: Trial, halvings: int = 0) -> str | None:
    """Run the trial on the paths that are on. Returns how it failed, if it did."""
    failures: list[str] = []
    try:
        for _ in engine.run(trial, halvings, failures):
            pass
    except (ExchangeError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Between passes, where every shard does the same.
        return describe(error)
    finally:
        engine.release_cache()
    return None if engine.shard.smallest(not failures) else next(iter(failures), "on another shard")


def wider(dtype: torch.dtype) -> torch.dtype:
    """Where rounding is told from a fault. Pythia's logits are so large that even float32 rounds them visibly."""
    return torch.float64 if dtype == torch.float32 else torch.float32


def judge(readings: Sequence[TrialResult], plain: Floats, dtype: torch.dtype, exact: Callable[[], Floats]) -> Agreement:
    """`exact` gives the values in the `wider` dtype, and is asked only where a path seems to disagree."""
    fast, tolerance = claimed(readings), TOLERANCES[dtype]
    difference = float(np.abs(fast - plain).max())
    if not np.isfinite(difference):
        return Agreement(difference, "it gave something that is not a number")
    agrees = difference <= tolerance
    if not agrees:
        truth = exact()
        agrees = np.abs(fast - truth).max() <= tolerance + _ROUNDING_FACTOR * np.abs(plain - truth).max()
    return Agreement(difference, None if agrees else f"it differs from a plain forward pass by {difference:.2g}")


class _NotANumber(Exception):
    """From the plain pass itself, so there is nothing to hold a path to."""


def _guard(engine: Engine) -> None:
    switches, widened = engine.switches, cache(engine.widened)

    def problem(*, scores: bool = True, writes: bool = True) -> str | None:
        trial = Trial(engine.chat, QUICK, scores, writes)
        if failure := attempt(engine, trial):
            return f"it failed ({failure[:160]})"
        if not np.isfinite(plain := plainly(engine.plain.stage, trial.readings)).all():
            raise _NotANumber
        exact = lambda: plainly(widened(wider(engine.dtype)).plain.stage, trial.readings)  # noqa: E731
        return judge(trial.readings, plain, engine.dtype, exact).problem

    # Noted before the first trial, in which one shard alone may fail to compile.
    compiles = switches.is_on(COMPILE)
    if not problem():
        return
    # Find out whose fault it is, by adding one path at a time.
    before = dict(switches.states)
    if compiles:
        switches.offer(COMPILE, "it needs a path that is switched off")
    try:
        if switches.is_on(TREE) and (reason := problem(writes=False)):
            switches.turn_off(TREE, reason)
            switches.offer(DECODE, "it needs the token tree")
        if switches.is_on(DECODE) and (reason := problem(scores=False)):
            switches.turn_off(DECODE, reason)
        if not switches.is_on(DECODE):
            switches.offer(CACHE)
            if reason := problem(scores=False):
                switches.turn_off(CACHE, reason)
        if compiles and switches.is_on(TREE):
            switches.states[COMPILE] = before[COMPILE]
            if (reason := problem()) and before[COMPILE] == ON:
                switches.turn_off(COMPILE, reason)
    except _NotANumber:
        switches.states = before
        raise


def guard(engine: Engine) -> Engine:
    """Every shard sees the same numbers, so all come to the same decisions."""
    try:
        _guard(engine)
    except _NotANumber:
        # In another dtype the weights are damaged, which each request will say.
        engine.overflows = engine.dtype == torch.float16
    engine.agree_on_switches()
    engine.meter.reset()
    return engine
