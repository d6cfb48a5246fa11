"""The user's own tasks, from files or from Python."""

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
        question: The user's turn.
        options: The continuations to score.
        group: Its slice in the results.
        cluster: Items that are not independent of each other, such as one template's, share a cluster. Groups
            that share clusters are compared in pairs.
        facts: Anything that the task's `score` needs.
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
    """One way to put the questions of a `CustomTask`.

    Args:
        template: The user's turn, with {question} in it. A paragraph {instruction} says where an instruction stands,
            which is otherwise last.
        prefill: How the assistant's turn begins. By default, as the task says.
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
        name: Its name in the results.
        items: Its questions.
        score: From an item and its options' probabilities, which sum to 1, to the item's value of each metric.
        headline: The metric that is plotted and fitted.
        instructions: By the name of their condition. Each follows the question. Under a name that ends in +CoT
            the model reasons first, and with Q+IF here, Q+IF+CoT can be asked for without being listed.
        prefill: How the assistant's turn begins, up to the option.
        wordings: Ways to put the questions, which are dealt out to the items. By default each is asked as it stands.
        aim: Where the headline is best: "zero", "low" or "high". Without it, no change is called better or worse.
        bounds: The least and greatest value of the headline, which its intervals then keep to.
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
