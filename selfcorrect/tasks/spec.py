"""How a sweep names a task. Importing this costs nothing, so that --help can list every task's options at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from selfcorrect.common.options import HasOptions, option

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


class TaskSpec(HasOptions):
    """A task's name and options. A subclass is a frozen dataclass, whose options are the fields that `option` makes."""

    name: str

    def build(self, setup: "Setup") -> "Task":
        raise NotImplementedError(f"{type(self).__name__} has no build method")

    def resolved(self, stored: Mapping[str, Any] | None, prompts: Path | None, say: Callable[[str], None]) -> Self:
        """A copy with the options filled in whose defaults depend on the sweep.

        Args:
            stored: The options that the sweep last ran this task with, if it has. An earlier release's may lack some.
            prompts: The folder of --prompts.
            say: Tells the user what was chosen.
        """
        return self

    def on_questions(self, path: Path, name: str) -> "TaskSpec | None":
        """The same study on the user's file of multiple-choice questions, if it applies to any."""
        return None


@dataclass(frozen=True, kw_only=True)
class ParsableSpec(TaskSpec):
    """A task whose answer can also be read from a written reply."""

    mode: Literal["scored", "parsed"] = option(
        "scored", help="Take the answer from the options' probabilities, or have a reply written and read it from that."
    )


@dataclass(frozen=True, kw_only=True)
class ChoiceSpec(ParsableSpec):
    """One whose replies can also be sampled."""

    temperature: float = option(
        0, metavar="T", least=0, most=10, help="The randomness of what is written. At 0, the likeliest token is taken."
    )
