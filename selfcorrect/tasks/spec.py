"""Task specs: a task's name and options, apart from its code.

This module imports nothing heavy, so that --help can list every task's options quickly.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from selfcorrect.common.options import HasOptions, option

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


class TaskSpec(HasOptions):
    """A task's name and options, from which `build` makes the task.

    A subclass is a frozen dataclass. Each field that `option` makes becomes an option of the command line and of
    `Sweep.run`.
    """

    name: str

    def build(self, setup: "Setup") -> "Task":
        raise NotImplementedError(f"{type(self).__name__} has no build method")

    def resolved(self, stored: Mapping[str, Any] | None, prompts: Path | None, notify: Callable[[str], None]) -> Self:
        """Return a copy in which the options whose defaults depend on the sweep are filled in.

        Args:
            stored: The options of the task's last run in this sweep, if any. Earlier releases recorded fewer.
            prompts: The folder of --prompts.
            notify: Tells the user what was chosen.
        """
        return self

    def on_questions(self, path: Path, name: str) -> "TaskSpec | None":
        """Return a spec that runs this task on a user's file of multiple-choice questions, or None if it cannot."""
        return None


@dataclass(frozen=True, kw_only=True)
class ParsableSpec(TaskSpec):
    """The spec of a task whose answers can either be scored or be read from written replies."""

    mode: Literal["scored", "parsed"] = option(
        "scored", help="Take the answer from the options' probabilities (scored), or from a written reply (parsed)."
    )


@dataclass(frozen=True, kw_only=True)
class ChoiceSpec(ParsableSpec):
    """The spec of a multiple-choice task whose written replies can be sampled at a temperature."""

    temperature: float = option(
        0, metavar="T", least=0, most=10, help="The sampling temperature of written text. 0 is greedy decoding."
    )


@dataclass(frozen=True, kw_only=True)
class FileSpec(TaskSpec):
    """The spec of a task whose items come from a user's file."""

    name: str
    path: Path


def datasets_option() -> Sequence[str]:
    """Declare --dataset, which the tasks on published multiple-choice questions share."""
    datasets: Sequence[str] = option(
        (), flag="--dataset", metavar="NAME", help="Ask only this published set of questions."
    )
    return datasets
