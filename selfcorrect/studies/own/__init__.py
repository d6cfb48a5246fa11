"""Tasks on the user's own items. `CustomTask` defines one in Python, and `files` makes one from a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from selfcorrect.common.values import convert_fields, plain
from selfcorrect.studies.own.items import Item, Wording
from selfcorrect.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True, kw_only=True)
class CustomTask(TaskSpec):
    """A task whose metrics are means over items. It runs under Q, the bare question, and under each instruction.

    Args:
        name: The task's name in the results.
        items: The questions.
        score: A function that takes an item and its options' probabilities, which sum to 1, and returns the item's
            value of each metric.
        headline: The metric that is plotted and fitted.
        instructions: The instructions, by condition name. Each is added after the question. If the name ends in +CoT,
            the model reasons first. If Q+IF is here, Q+IF+CoT can be run without being listed.
        prefill: How the assistant's turn begins, up to the option.
        wordings: Ways to word the questions. Each item is asked in one. By default, each is asked as it is written.
        aim: Where the headline is best: "zero", "low" or "high". Without it, no change is called better or worse.
        bounds: The least and greatest value of the headline. Confidence intervals are kept within them.
    """

    name: str
    items: Sequence[Item]
    score: Callable[[Item, Sequence[float]], Mapping[str, float]]
    headline: str
    instructions: Mapping[str, str] = field(default_factory=dict)
    prefill: str = 'My answer is "'
    wordings: Sequence[Wording] = ()
    aim: Literal["zero", "low", "high"] | None = None
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        convert_fields(self, plain, "items", "wordings", "bounds")

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.own.custom import Custom

        return Custom(self)
