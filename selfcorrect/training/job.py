"""One training run: what determines it, and the folder that it fills."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from selfcorrect.common.files import digest, write_atomically
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.layout import Location
from selfcorrect.training.examples import Example, SoftExample
from selfcorrect.training.records import Gain

# Raise it with any fix that changes what a run learns, so that finished runs are trained again.
TRAINING_VERSION = 1
Kind = Literal["supervised", "reward", "rl", "size"]


@dataclass(frozen=True)
class Hyperparameters:
    learning_rate: float
    batch_size: int
    lora_rank: int | None
    dtype: str
    seed: int
    samples: int = 1
    reply_tokens: int = 0
    kl_penalty: float = 0


@dataclass(frozen=True)
class RewardModel:
    weights: Location
    adapter: Location | None = None

    @property
    def locations(self) -> list[Location]:
        return [self.weights, self.adapter] if self.adapter else [self.weights]


class TrainingProgress(BaseModel):
    """How far a run has got. The trainer keeps it in progress.json."""

    step: int = 0
    curves: dict[str, list[tuple[int, float]]] = {}
    unchanged_steps: list[int] = []  # Checkpoints that answer just as the base does.
    held_out_accuracy: float | None = None
    gains: dict[int, Gain] = {}  # The gain at each step.
    divergence: str | None = None
    is_over: bool = False
    stage: str | None = None  # What the job is doing, until it takes its first step.


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingJob:
    """One training run. Its key is a hash of all that determines what it learns.

    For a reward model, `examples` and `held_out` hold each chosen reply and then its rejected one. For RL they hold
    prompts.
    """

    name: str
    kind: Kind
    base_name: str
    base: Checkpoint
    examples: Sequence[Example]
    settings: Hyperparameters
    root: Path
    rl_steps: Sequence[int] = ()
    num_checkpoints: int = 1  # How often a run without RL is saved.
    held_out: Sequence[Example] = ()
    reward: RewardModel | None = None

    @cached_property
    def key(self) -> str:
        reward = [file.hash for each in self.reward.locations for file in each.files] if self.reward else None
        examples = [(*each, each.odds) if isinstance(each, SoftExample) else each for each in self.examples]
        # Steps only say where a run is saved. They stay in the key of an RL run without held-out prompts, as stored.
        steps = None if self.rl_steps and self.held_out else self.rl_steps or self.steps[-1:]
        data = examples, self.held_out, steps, reward
        base = self.base.identity_in_training(writes=self.kind == "rl")
        if not self.settings.lora_rank:  # Its checkpoints hold a copy of the base's end tokens.
            base += self.base.further_end_tokens
        return digest(TRAINING_VERSION, self.kind, base, asdict(self.settings), data)

    @property
    def folder(self) -> Path:
        return self.root / self.key[:16]

    @property
    def num_examples(self) -> int:
        return len(self.examples) // (2 if self.kind == "reward" else 1)

    @property
    def steps(self) -> Sequence[int]:
        """The steps at which the run is saved. Without RL they are evenly spaced over one pass through the examples."""
        last, count = math.ceil(self.num_examples / self.settings.batch_size), self.num_checkpoints
        return self.rl_steps or sorted({math.ceil(last * number / count) for number in range(1, count + 1)})

    def checkpoint(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def missing_steps(self, progress: TrainingProgress) -> list[int]:
        """Return the steps whose checkpoints are still to be made. A run that has diverged goes no further."""
        reachable = [step for step in self.steps if not progress.divergence or step <= progress.step]
        return [step for step in reachable if not self.checkpoint(step).is_dir()]

    def progress(self) -> TrainingProgress:
        try:
            progress = TrainingProgress.model_validate_json((self.folder / "progress.json").read_bytes())
        except (OSError, ValueError):
            return TrainingProgress()
        progress.is_over &= not self.missing_steps(progress)
        return progress

    def record(self, progress: TrainingProgress) -> None:
        write_atomically(self.folder / "progress.json", progress.model_dump_json().encode())
