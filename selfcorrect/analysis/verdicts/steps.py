"""The choice of --at-step: which checkpoint of each run goes on a curve over sizes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from selfcorrect.common.errors import InputError

# A checkpoint may stand in for a step number that is this share away from its own.
_NEAR = 0.2


@dataclass(frozen=True)
class StepChoice:
    """A step number, or else a fraction of each run. The last step is the fraction 1."""

    number: int | None = None
    fraction: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "StepChoice":
        text = text.strip().casefold()
        if text == "last":
            return cls()
        if re.fullmatch(r"\d{1,18}", text):
            return cls(number=int(text))
        match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", text)
        if match and (fraction := float(match[1]) / (100 if match[2] else 1)) <= 1:
            return cls(fraction=fraction)
        raise InputError(f"--at-step {text[:40]!r} is not 'last', a step number, or a share of the run such as 50%.")

    def __str__(self) -> str:
        if self.number is not None:
            return f"at step {self.number:,}"
        return "at the last step" if self.fraction == 1 else f"at {self.fraction * 100:g}% of each run"

    def among(self, steps: Sequence[int | None]) -> list[bool]:
        """Return which of one size's models are chosen. Models without a step are chosen only if none has one."""
        known = sorted(step for step in steps if step is not None)
        if not known:
            return [True] * len(steps)
        target = self.fraction * known[-1] if self.number is None else self.number
        nearest = min(known, key=lambda step: abs(step - target))
        near_enough = self.number is None or abs(nearest - target) <= _NEAR * target
        return [near_enough and step == nearest for step in steps]
