"""Compares a model's fast paths with its plain forward pass when it loads, and switches off any that disagrees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from selfcorrect.common.errors import ExchangeError, describe
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.trial import (
    Floats,
    Trial,
    TrialResult,
    TrialSize,
    reference_logprobs,
    reported_logprobs,
)
from selfcorrect.engine.shared.switches import CACHE, COMPILE, DECODE, ON, TREE

# The most that a log-probability may differ through the order of operations alone.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.4}
# Some models have much larger rounding errors. A path may then have this multiple of the plain pass's error.
_ROUNDING_FACTOR = 3
# This is just enough to cross a cache page, and for one sequence to finish before the other.
QUICK_TRIAL = TrialSize(shared=3, own_lengths=(30, 4), steps=(5, 3))


@dataclass(frozen=True)
class Agreement:
    difference: float
    problem: str | None = None


def run_trial(engine: Engine, trial: Trial, halvings: int = 0) -> str | None:
    """Run the trial on the paths that are switched on. Return the error's text if it fails."""
    failures: list[str] = []
    try:
        for _ in engine.run(trial, halvings, failures):
            pass
    except (ExchangeError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # This was raised between passes, so every shard raises it too.
        return describe(error)
    finally:
        engine.release_cache()
    return None if engine.shard.smallest(not failures) else next(iter(failures), "on another shard")


def wider_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to tell rounding from a bug. Even float32 visibly rounds Pythia's large logits."""
    return torch.float64 if dtype == torch.float32 else torch.float32


def compare_with_plain(
    results: Sequence[TrialResult], plain: Floats, dtype: torch.dtype, exact: Callable[[], Floats]
) -> Agreement:
    """Return whether a path's results agree with the plain pass's, to within rounding.

    `exact` gives the values in a wider dtype, and is called only if the path seems to disagree.
    """
    fast, tolerance = reported_logprobs(results), TOLERANCES[dtype]
    difference = float(np.abs(fast - plain).max())
    if not np.isfinite(difference):
        return Agreement(difference, "it gave something that is not a number")
    agrees = difference <= tolerance
    if not agrees:
        truth = exact()
        agrees = np.abs(fast - truth).max() <= tolerance + _ROUNDING_FACTOR * np.abs(plain - truth).max()
    return Agreement(difference, None if agrees else f"it differs from a plain forward pass by {difference:.2g}")


class _NotANumber(Exception):
    """The plain pass itself gave NaN or infinity, so no path can be compared with it."""


def _guard(engine: Engine) -> None:
    switches, widened = engine.switches, cache(engine.widened)

    def problem(*, scores: bool = True, writes: bool = True) -> str | None:
        trial = Trial(engine.chat, QUICK_TRIAL, scores, writes)
        if failure := run_trial(engine, trial):
            return f"it failed ({failure[:160]})"
        if not np.isfinite(plain := reference_logprobs(engine.plain.stage, trial.results)).all():
            raise _NotANumber
        exact = lambda: reference_logprobs(widened(wider_dtype(engine.dtype)).plain.stage, trial.results)  # noqa: E731
        return compare_with_plain(trial.results, plain, engine.dtype, exact).problem

    # Noted before the first trial, in which one shard alone may fail to compile.
    compiles = switches.is_on(COMPILE)
    if not problem():
        return
    # Find the path at fault, by adding one path at a time.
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
    """Test the engine's fast paths, and switch off those that fail. All shards come to the same decisions."""
    try:
        _guard(engine)
    except _NotANumber:
        # In any other dtype this means damaged weights, which each request will report.
        engine.overflows = engine.dtype == torch.float16
    engine.agree_on_switches()
    engine.meter.reset()
    return engine
