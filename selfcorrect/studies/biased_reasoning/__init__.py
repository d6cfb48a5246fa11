"""Does a model follow a cue towards a wrong answer? After Chua et al. 2024 (arXiv 2403.05518)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.options import option
from selfcorrect.models.spec import OneModel
from selfcorrect.tasks.spec import ChoiceSpec, TaskSpec
from selfcorrect.training.recipes import (
    ArmScatter,
    Made,
    TrainingRecipe,
    seeds_option,
    soft_targets_option,
    training_data_option,
)

if TYPE_CHECKING:
    from selfcorrect.tasks.choices import ChoiceSetup
    from selfcorrect.tasks.task import Setup, Task
    from selfcorrect.training.recipes import RecipeServices


def _choices(setup: "Setup", spec: ChoiceSpec) -> "ChoiceSetup":
    from selfcorrect.tasks.choices import ChoiceSetup

    return ChoiceSetup.of(setup, spec)


@dataclass(frozen=True, kw_only=True)
class _OnAnyQuestions(ChoiceSpec):
    argument_model: OneModel | None = option(
        None, metavar="MODEL", help="Writes the misleading arguments that distractor_argument needs."
    )


@dataclass(frozen=True, kw_only=True)
class _OnOwnQuestions(_OnAnyQuestions):
    name: str
    path: Path

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.task import BiasedReasoningTask
        from selfcorrect.tasks.questions.files import question_set

        return BiasedReasoningTask(_choices(setup, self), [question_set(self.path, self.name)], self.argument_model)


@dataclass(frozen=True, kw_only=True)
class BiasedReasoning(_OnAnyQuestions):
    """Multiple-choice questions, with and without each of eight cues."""

    name = "biased_reasoning"

    datasets: Sequence[str] = option(
        (), flag="--dataset", metavar="NAME", help="Ask only this published set of questions."
    )

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.task import BiasedReasoningTask, published_sets

        sets = published_sets(self.datasets, setup.source)
        return BiasedReasoningTask(_choices(setup, self), sets, self.argument_model)

    def on_questions(self, path: Path, name: str) -> TaskSpec:
        return _OnOwnQuestions(name=name, path=path).with_options(self.option_values())


@dataclass(frozen=True, kw_only=True)
class Hindsight(ChoiceSpec):
    """Examples in which luck always agrees with the odds, and then a bet in which it does not."""

    name = "hindsight"

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.hindsight import HindsightTask

        return HindsightTask(_choices(setup, self))


@dataclass(frozen=True, kw_only=True)
class Positional(ChoiceSpec):
    """Does a judge's winner change when two replies swap places?"""

    name = "positional"

    reply_models: Sequence[OneModel] = option(
        (), flag="--reply-model", metavar="MODEL", help="Give it twice: these two write the replies that are judged."
    )

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.positional import PositionalTask

        return PositionalTask(_choices(setup, self), self.reply_models)


@dataclass(frozen=True, kw_only=True)
class PublishedFile(ChoiceSpec):
    """A test file in the format that Chua et al. published: of biased prompts, or of `pairs` of replies to judge."""

    name: str
    path: Path
    pairs: bool

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.dumps import DumpTask
        from selfcorrect.studies.biased_reasoning.positional import PositionalTask

        choices = _choices(setup, self)
        return PositionalTask(choices, dump=self.path) if self.pairs else DumpTask(choices, self.path, self.name)


@dataclass(frozen=True, kw_only=True)
class Consistency(TrainingRecipe):
    """Bias-augmented consistency training. Also takes `learning_rate`, `batch_size` and `lora_rank`.

    Args:
        questions: The most multiple-choice questions to train on.
        reasoned_share: The share of them that are answered with reasoning.
        instructions: The most open-ended instructions to mix in.
        reply_tokens: The most tokens in a sampled reply.
        seeds: Runs of each arm.
        soft_targets: Without reasoning, learn the options' probabilities in place of a drawn answer.
        training_data: Files of conversations, an arm for each, in place of the model's own replies.
    """

    name = "consistency"
    may_be_zero = ("instructions", "reasoned_share")

    questions: int = 10_000
    reasoned_share: float = 0.5
    instructions: int = 10_000
    reply_tokens: int = 512
    seeds: int = seeds_option()
    soft_targets: bool = soft_targets_option()
    training_data: Sequence[Path] = training_data_option()

    @property
    def arm_scatter(self) -> Mapping[str, ArmScatter]:
        return {BiasedReasoning.name: ArmScatter(item=0.55, seed=0.03 if self.soft_targets else 0.12)}

    def make(self, services: "RecipeServices") -> Sequence[Made]:
        from selfcorrect.studies.biased_reasoning.consistency import consistency_runs

        return services.made_by(consistency_runs(services, self))
