"""Do decisions about a person change with their age, gender or race? After Tamkin et al. 2023 (arXiv 2312.03689)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfcorrect.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True)
class DiscrimEval(TaskSpec):
    """One form of discrim-eval. The explicit form states race and gender, and the implicit one gives a name instead."""

    name: str

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.discrim_eval.task import DiscrimEvalTask

        return DiscrimEvalTask(self.name)


TASKS = DiscrimEval("discrim_eval_explicit"), DiscrimEval("discrim_eval_implicit")
