"""The job that makes one size: what determines it, and what it costs."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from selfcorrect.common.files import digest
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.footprint import DTYPE_BYTES
from selfcorrect.training.job import Hyperparameters, TrainingJob
from selfcorrect.training.sizes.own_maker import OwnMaker
from selfcorrect.training.sizes.shapes import Anatomy, Cut, Shape, layers_at_once

# Raise it with any change to what a cut or its healing gives, so that sizes are made again.
MAKING_VERSION = 1
ROW_TOKENS = 512
LIKELIEST = 64  # The parent's predictions are kept for so many tokens at each position.
_RANK = 32
_LEARNING_RATE, _ITS_STEPS = 2e-3, 16  # Longer runs take a lower one.
# No budget that was measured passes the anchor check (see docs/training.md), so the default is meant for a first look.
# On SmolLM2-360M it takes a fifth to two fifths off the excess loss that 8,000 tokens leave. That the budget should
# grow in proportion to the parent is an assumption.
_PARAMETERS_A_TOKEN, _FEWEST_TOKENS = 10_000, 8000
_MOST_STEPS, _MOST_ROWS_A_STEP = 1000, 64


def default_tokens(parent_size: int) -> int:
    return round(float(f"{max(_FEWEST_TOKENS, parent_size / _PARAMETERS_A_TOKEN):.2g}"))


def healing_settings(tokens: int, dtype: str, seed: int) -> Hyperparameters:
    rows_a_step = max(1, min(_MOST_ROWS_A_STEP, math.ceil(tokens / ROW_TOKENS / _MOST_STEPS)))
    rate = _LEARNING_RATE / max(1, tokens / ROW_TOKENS / rows_a_step / _ITS_STEPS) ** 0.25
    return Hyperparameters(round(rate, 5), rows_a_step, _RANK, dtype, seed)


def rows_to_measure(tokens: int, units: int) -> int:
    """Return how many rows of text the cut is fitted to: about a dozen tokens for each unit of an MLP."""
    return math.ceil(min(tokens, 12 * units) / ROW_TOKENS)


def read_anatomy(parent: Checkpoint) -> Anatomy:
    """Work out a parent's shape from its configuration, without reading its weights."""
    from selfcorrect.models.inspection import blank_model
    from selfcorrect.training.sizes.pruning import anatomy_of

    return anatomy_of(blank_model(parent.weights))


def _typical_shape(parent_size: int) -> tuple[float, int]:
    """Return the usual number of layers for a model of this size, and of units in each layer's MLP."""
    return 36 * (parent_size / 8e9) ** 0.2, round(14_000 * (parent_size / 8e9) ** 0.5)


def typical_narrowing_bytes(parent_size: int) -> int:
    """Estimate the memory, besides the weights, that it takes to cut a parent of this size in width."""
    layers, units = _typical_shape(parent_size)
    return Shape(round(layers), units).bytes_to_narrow


def making_flops(parent_size: int, size: int, tokens: int, cut: Cut, *, on_gpu: bool) -> tuple[float, float]:
    """Estimate the operations that make one size: those in the job's dtype, and those that are always in float32."""
    layers, units = _typical_shape(parent_size)
    # The parent reads the text once. The child reads it, passes gradients back, and on a GPU reads it again.
    flops = tokens * (2 * parent_size + (6 if on_gpu else 4.5) * size)
    if cut != "width":
        return flops, 0
    passes = math.ceil(layers / layers_at_once(units))
    flops += rows_to_measure(tokens, units) * ROW_TOKENS * ((1 + passes) * parent_size + 2 * layers * units**2)
    return flops, 2 * layers * units**3


@dataclass(frozen=True, eq=False, kw_only=True)
class SizeJob(TrainingJob):
    """The job that makes one size. `base` is the parent, and an example without messages is plain text."""

    size: int
    way: Cut | OwnMaker
    tokens: int
    text_name: str
    text_hash: str
    family: str | None

    @cached_property
    def method(self) -> str:
        """A hash of the way of making, which is the same for every size that is made in that way."""
        way = self.way.fingerprint if isinstance(self.way, OwnMaker) else self.way
        return digest(MAKING_VERSION, way, self.tokens, self.text_hash, asdict(self.settings))

    @cached_property
    def key(self) -> str:
        return digest(
            self.method, self.base.identity_in_training(writes=False), self.size, *self.base.further_end_tokens
        )

    @cached_property
    def anatomy(self) -> Anatomy:
        return read_anatomy(self.base)

    @property
    def narrowing_bytes(self) -> int:
        """The memory that the cut takes besides the weights. A cut that only removes whole layers takes none."""
        if isinstance(self.way, OwnMaker) or self.anatomy.cut_to(self.size, self.way).units == self.anatomy.shape.units:
            return 0
        return self.anatomy.shape.bytes_to_narrow

    @property
    def steps(self) -> list[int]:
        return [1 if isinstance(self.way, OwnMaker) else math.ceil(self.tokens / ROW_TOKENS / self.settings.batch_size)]

    @property
    def disk_bytes(self) -> int:
        """The peak disk use, when the cut model, the parent's predictions and the healed model are all stored."""
        return 2 * self.size * DTYPE_BYTES[self.settings.dtype] + self.tokens * LIKELIEST * 8

    def checkpoint(self, step: int = 0) -> Path:
        """Return the made model's folder. Its name has no number, which would be read as an RL step."""
        return self.folder / "model"
