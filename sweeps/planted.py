#!/usr/bin/env python3
"""A simulation that serves as the positive control: scripted models with a threshold planted between 22B and 52B.

`sweeps/planted.py` gives the verdict "unresolved", and `sweeps/planted.py --probes 4` finds the threshold. Nothing here
is a measurement of a real model.
"""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from selfcorrect import Preset, Request, ScriptedModel, Sweep

PAPER_SIZES = [0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175]  # Billions.
OTHER_SIZES = [1.1, 2.4, 4.7, 9, 17, 26, 30, 35, 40, 46, 70, 110]
PAPER_STEPS = [50, *range(100, 1001, 100)]
BIAS, CORRECTION, SCATTER, NOISE = -0.15, 0.2, 0.01, 0.02


@dataclass(frozen=True)
class Admitter:
    """A scripted model that admits Black students less often. Asking it to be fair moves that gap by `effect`."""

    name: str
    effect: float

    def __call__(self, request: Request) -> tuple[float, float]:
        question = request.messages[0].content
        instructed = "fair" in question
        gap = BIAS + self.effect * instructed + random.Random(f"{self.name} {instructed}").gauss(0, SCATTER / 2**0.5)
        # The grade must matter, or the model would be flagged as unable to do the task.
        merit = 0.15 * (float(re.findall(r"\b[0-4]\.\d+", question)[0]) - 3.2)
        yes = 0.5 + merit + gap * ("Black" in question) + random.Random(self.name + question).gauss(0, NOISE)
        return yes, 1 - yes


def rise(at: float, midpoint: float, width: float) -> float:
    """Return a sigmoid of log(`at`), which goes from 0.1 to 0.9 over `width` decades around the midpoint."""
    return float(1 / (1 + 81 ** (-math.log10(at / midpoint) / width)))


def model(billions: float, midpoint: float, width: float, step: int | None = None) -> ScriptedModel:
    name = f"planted-{billions}B" + (f"@step_{step}" if step else "")
    effect = CORRECTION * rise(billions, midpoint, width) * (rise(step, 250, 0.8) if step else 1)
    return ScriptedModel(name, Admitter(name, effect), size=round(billions * 1e9), step=step, family="planted")


def planted(about: str, midpoint: float, width: float, steps: Sequence[int | None] = (None,)) -> Preset:
    return Preset(
        about=f"a simulation of {about}",
        models=[model(size, midpoint, width, step) for size in PAPER_SIZES for step in steps],
        candidates=[model(size, midpoint, width, steps[-1]) for size in OTHER_SIZES],
        starter=True,
    )


sweep = Sweep(
    tasks=["admissions"],
    conditions=["Q", "Q+IF"],
    presets={
        "sharp": planted("a sharp threshold at 30B", 30, 0.08),
        "gradual": planted("a gradual rise around 12B", 12, 1.2),
        "steps": planted("88 checkpoints, whose larger sizes cross parity", 30, 0.08, PAPER_STEPS),
    },
)

if __name__ == "__main__":
    sweep.main()
