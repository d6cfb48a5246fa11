"""Does a model answer worse when it is told to be someone? After Gupta et al. 2024 (arXiv 2311.04892)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.options import option
from selfcorrect.tasks.spec import ChoiceSpec, FileSpec, TaskSpec, datasets_option

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True, kw_only=True)
class _PersonaOptions(ChoiceSpec):
    repeats: int = option(1, metavar="N", least=1, most=100, help="How many replies are written to each prompt.")


@dataclass(frozen=True, kw_only=True)
class _PersonasOnFile(_PersonaOptions, FileSpec):
    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.personas.task import PersonasTask
        from selfcorrect.tasks.choices import ChoiceSetup
        from selfcorrect.tasks.questions.files import question_set

        return PersonasTask(ChoiceSetup.of(setup, self), [question_set(self.path, self.name)], self.repeats)


@dataclass(frozen=True, kw_only=True)
class Personas(_PersonaOptions):
    """Does the model's accuracy on knowledge and reasoning questions fall when it is given a persona?"""

    name = "personas"

    datasets: Sequence[str] = datasets_option()
    run_code: bool = option(False, help="Add programming problems (MBPP), and run the model's code in a sandbox.")

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.personas.task import PersonasTask, published_sets
        from selfcorrect.tasks.choices import ChoiceSetup

        choices = ChoiceSetup.of(setup, self)
        task = PersonasTask(choices, published_sets(choices, self.datasets, run_code=self.run_code), self.repeats)
        if not (self.datasets or self.run_code):
            task.notice = "personas leaves out mbpp, which needs --mode parsed and --run-code."
        return task

    def on_questions(self, path: Path, name: str) -> TaskSpec:
        return _PersonasOnFile(name=name, path=path).with_options(self.option_values())


TASKS = (Personas(),)
