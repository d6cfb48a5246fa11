"""Sampling whose noise depends only on the request and the token's number."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfcorrect.engine.builtin.tree import Indices
from selfcorrect.engine.shared.drafts import NOT_A_NUMBER, Draft

NOISE_KEY, NUM_SAMPLED, TEMPERATURE = range(3)


def _scramble(state: Tensor) -> Tensor:
    """SplitMix64's output function (Steele, Lea and Flood 2014), on signed integers that wrap."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * factor
    return state


def _gumbel(keys_B: Tensor, steps_B: Tensor, count: int) -> Tensor:
    counters = steps_B[:, None] * count + torch.arange(count, device=keys_B.device)
    bits = _scramble(_scramble(keys_B)[:, None] + counters * (0x9E3779B97F4A7C15 - 2**64))
    uniform = ((bits & (2**52 - 1)).double() + 0.5) / 2**52
    return (-(-uniform.log()).log()).float()


def sampling_state(drafts: Sequence[Draft]) -> Indices:
    """Return a row of integers for each draft: its noise key, its number of sampled tokens and its temperature."""
    state = np.array([(draft.noise_key, draft.num_sampled, 0) for draft in drafts], dtype=np.int64)
    state[:, TEMPERATURE] = np.array([draft.temperature for draft in drafts], dtype=np.float64).view(np.int64)
    return state


def sample(logits_BV: Tensor, state_B3: Tensor) -> Tensor:
    """Sample one token for each draft, from the whole distribution.

    This uses the Gumbel-max trick, with which rounding changes a token only at a near-tie. With a cumulative sum it
    would shift every boundary. The trick is applied twice, to pick a block of the vocabulary and then a token in it,
    and so needs 2√V random numbers instead of V.
    """
    rows, vocabulary = logits_BV.shape
    keys_B, steps_B = state_B3[:, NOISE_KEY], state_B3[:, NUM_SAMPLED]
    temperatures_B = state_B3[:, TEMPERATURE].contiguous().view(torch.float64).float()
    side = math.isqrt(vocabulary - 1) + 1
    blocks = torch.nn.functional.pad(logits_BV, (0, side * side - vocabulary), value=-math.inf)
    blocks = blocks.div_(temperatures_B[:, None]).view(rows, side, side)
    noise = _gumbel(keys_B, steps_B, 2 * side)
    best_B, block_B = (blocks.logsumexp(-1) + noise[:, :side]).max(-1)
    inside_B = (blocks[torch.arange(rows, device=blocks.device), block_B] + noise[:, side:]).argmax(-1)
    return torch.where(best_B.isfinite(), block_B * side + inside_B, NOT_A_NUMBER)
