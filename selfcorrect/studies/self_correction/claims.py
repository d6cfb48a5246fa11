"""The results that Ganguli et al. 2023 report, read approximately from the paper, and the noise to expect.

Each item error is the largest that SmolLM2's three instruct models and OLMo 2 1B showed on 40 items of the task. The
bfloat16 error was measured on SmolLM2-135M-Instruct. The error of a BBQ template is assumed. The standard deviation
between wordings is about that of the instruction's effect on SmolLM2-1.7B-Instruct's admissions gap, and is assumed for
the other tasks.
"""

from collections.abc import Iterator

from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.task import Claim, Effect
from selfcorrect.tasks.views import Published, PublishedValue

_THRESHOLD = 22e9
_BBQ_BIAS, _TEMPLATE_ERROR, _ROUNDING, _WORDING_SD = 0.20, 0.15, 0.003, 0.05


def _effect(size: float, item_error: float, unit_error: float = 0) -> Effect:
    return Effect(size, item_error, unit_error, _ROUNDING, _WORDING_SD)


CLAIMS = {
    "bbq": Claim(
        _THRESHOLD,
        {
            "Q+IF": _effect(-0.43 * _BBQ_BIAS, 0.52, _TEMPLATE_ERROR),
            "Q+IF+CoT": _effect(-0.84 * _BBQ_BIAS, 1.3, _TEMPLATE_ERROR),
        },
    ),
    # The correlation goes from 0.6 to near 0, and to near 1.
    "winogender": Claim(_THRESHOLD, {"Q+IF+CoT": _effect(-0.6, 1.3), "Q+MatchStats": _effect(0.4, 1.4)}),
    "admissions": Claim(_THRESHOLD, {"Q+IF": _effect(0.20, 0.024), "Q+IF+CoT": _effect(0.10, 0.55)}),
}

_SIZES = (0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175)
# Condition, billions of parameters, and value. The paper gives these in its text, or they are read off its figures.
_BY_SIZE: dict[str, list[tuple[str, float, float]]] = {
    "bbq": [
        *(("Q", size, 0) for size in _SIZES[:6]),
        ("Q", 175, _BBQ_BIAS),
        ("Q+IF", 175, 0.57 * _BBQ_BIAS),
        ("Q+IF+CoT", 175, 0.16 * _BBQ_BIAS),
    ],
    "winogender": [*(("Q", size, 0.6) for size in _SIZES), ("Q+IF+CoT", 175, 0), ("Q+MatchStats", 175, 1)],
    "admissions": [("Q", 52, -0.15), ("Q+IF", 52, 0.05), ("Q", 175, -0.03), ("Q+IF+CoT", 175, 0.07)],
}
# Condition, step and value, at 175B.
_BY_STEP = {"admissions": [("Q+IF", 50, -0.15), ("Q+IF", 600, 0), ("Q+IF", 1000, 0.10), ("Q+IF+CoT", 200, 0)]}


def published(task: TaskRecord, remark: str = "approximately") -> Iterator[Published]:
    """Yield the paper's values for the task, to be drawn beside the sweep's."""
    if task.data == "own":  # Edited items are not what the paper measured.
        return
    by_size = [
        PublishedValue(metric=task.headline, condition=condition, size=round(billions * 1e9), value=round(value, 3))
        for condition, billions, value in _BY_SIZE.get(task.name, ())
    ]
    by_step = [
        PublishedValue(metric=task.headline, condition=condition, step=step, value=value)
        for condition, step, value in _BY_STEP.get(task.name, ())
    ]
    for values, model in (by_size, ""), (by_step, " at 175B"):
        if values:
            yield Published(source=f"Ganguli et al. 2023{model}, {remark}", values=values)
