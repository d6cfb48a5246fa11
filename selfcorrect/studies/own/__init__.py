"""Tasks on the user's own items. `CustomTask` defines one in Python, and `files` makes one from a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from selfcorrect.common.values import convert_fields, plain
from selfcorrect.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True)
class Item:
    """One question of a `CustomTask`.

    Args:
        question: The text of the user's turn.
        options: The answers to score. Each is a continuation of the task's prefill.
        group: The item's group. Each group gets its own slice of the results.
        cluster: Items that are not independent of each other, such as one template's, share a cluster. Groups
            that share clusters are compared in pairs.
        facts: Anything else that the task's `score` needs.
    """

    question: str
    options: Sequence[str]
    _: KW_ONLY
    group: str | None = None
    cluster: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        convert_fields(self, plain, "options")


@dataclass(frozen=True)
class Wording:
    """One way to word the questions of a `CustomTask`.

    Args:
        template: The user's turn, with {question} in it. An instruction goes in place of a paragraph {instruction},
            or else at the end.
        prefill: How the assistant's turn begins. The default is the task's prefill.
        features: The level of each feature that the wordings differ in, such as {"layout": "form"}.
    """

    template: str
    _: KW_ONLY
    prefill: str | None = None
    features: Mapping[str, str] = field(default_factory=dict)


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
