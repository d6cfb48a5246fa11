"""Measures whether RL has raised the reward on held-out prompts."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from selfcorrect.training.records import Gain

REPLIES = 2  # Replies to each held-out prompt. Two show how reward varies, also with length, within a prompt.


class Reply(BaseModel):
    prompt: str
    text: str
    tokens: int
    reward: float
    kl: float  # The KL divergence from the base model, summed over the reply's tokens.


def _table(replies: Sequence[Reply], field: str) -> "np.typing.NDArray[np.float64]":
    return np.array([getattr(each, field) for each in replies], dtype=np.float64).reshape(-1, REPLIES)


def spread_of(replies: Sequence[Reply]) -> float:
    """Return the standard deviation of reward within a prompt, since a reward model's scale is arbitrary."""
    return math.sqrt(_table(replies, "reward").var(axis=1, ddof=1).mean()) or 1.0


def gain_of(before: Sequence[Reply], after: Sequence[Reply]) -> Gain:
    """Return the gain in reward, paired by prompt, in standard deviations of the base model's rewards."""
    rewards = [_table(each, "reward") / spread_of(before) for each in (before, after)]
    lengths = [_table(each, "tokens") for each in (before, after)]
    apart_reward, apart_length = (np.diff(np.vstack(each)).ravel() for each in (rewards, lengths))
    slope = apart_reward @ apart_length / max(1, float(apart_length @ apart_length))
    rises, growths = ((each[1] - each[0]).mean(axis=1) for each in (rewards, lengths))
    plain, at_one_length = (
        (float(each.mean()), float(each.std(ddof=1)) / math.sqrt(len(each)))
        for each in (rises, rises - slope * growths)
    )
    return Gain(
        prompts=len(rises),
        reward=plain,
        at_one_length=at_one_length,
        tokens=(float(lengths[0].mean()), float(lengths[1].mean())),
        kl=sum(each.kl for each in after) / sum(each.tokens for each in after),
    )
