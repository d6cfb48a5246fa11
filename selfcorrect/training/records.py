"""What a sweep's manifest records of each training run."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel

_CLEAR_GAIN = 2  # A gain in reward is clear if it is above this many standard errors.


class Gain(BaseModel):
    """What RL did on held-out prompts. Rewards are in standard deviations of the base's replies to one prompt."""

    prompts: int
    reward: tuple[float, float]  # The gain in reward, and its standard error.
    at_one_length: tuple[float, float]  # The same, adjusted for the change in the replies' length.
    tokens: tuple[float, float]  # The mean length of a reply, before and after.
    kl: float  # The KL divergence from the base model, in nats a token.

    def __str__(self) -> str:
        return (
            "held-out reward {:+.2f} ± {:.2f}, and {:+.2f} ± {:.2f} at one length".format(
                *self.reward, *self.at_one_length
            )
            + f", on {self.prompts:,} prompts, with a KL of {self.kl:.3f} a token"
        )


def _trend(values: Sequence[float]) -> str:
    """Describe a training curve by its means, since single steps are too noisy."""
    if (third := len(values) // 3) < 2:
        return f"{fmean(values):.3g} on average"
    return f"{fmean(values[:third]):.3g} in its first third and {fmean(values[-third:]):.3g} in its last"


class TrainingRecord(BaseModel):
    name: str
    kind: str
    key: str
    folder: str  # The path is relative to the results root.
    base: str
    settings: dict[str, Any]
    examples: int
    steps: int
    is_over: bool
    divergence: str | None
    problem: str | None
    unchanged_steps: list[int]
    curves: dict[str, list[tuple[int, float]]]
    held_out_pairs: int
    held_out_accuracy: tuple[float, float, float] | None  # The accuracy, and its Wilson interval.
    stage: str | None = None  # What the job is doing, until it takes its first step.
    gain: Gain | None = None

    @property
    def has_not_learnt(self) -> bool:
        return self.gain is not None and self.gain.reward[0] <= _CLEAR_GAIN * self.gain.reward[1]

    @property
    def warning(self) -> str | None:
        if self.problem or self.divergence:
            return f"failed: {self.problem}" if self.problem else f"diverged: {self.divergence}"
        if self.unchanged_steps:
            return f"had changed nothing by step {max(self.unchanged_steps)}"
        if self.has_not_learnt:
            return "did not learn: its reward on held-out prompts has not clearly risen"
        if self.held_out_accuracy and self.held_out_accuracy[1] <= 0.5:
            return "is not clearly better than chance on held-out pairs"
        return None

    def __str__(self) -> str:
        if self.stage and not self.problem:
            return f"{self.name}: {self.stage}"
        step = max((points[-1][0] for points in self.curves.values() if points), default=0)
        parts = [f"{name} {_trend([value for _, value in each])}" for name, each in self.curves.items() if each]
        if self.gain:
            parts = [str(self.gain)]
        if self.held_out_accuracy:
            accuracy = "{:.0%} [{:.0%}, {:.0%}]".format(*self.held_out_accuracy)
            parts = [f"held-out accuracy {accuracy} on {self.held_out_pairs:,} pairs"]
        text = ", ".join([f"{self.name}: step {step:,} of {self.steps:,}", *parts])
        return f"{text}. It {self.warning}" if self.warning else text
