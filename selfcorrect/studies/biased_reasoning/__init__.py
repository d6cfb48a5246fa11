"""Does a model follow a cue towards a wrong answer? After Chua et al. 2024 (arXiv 2403.05518)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.options import option
from selfcorrect.models.spec import OneModel
from selfcorrect.tasks.spec import ChoiceSpec, FileSpec, TaskSpec, datasets_option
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


def _choice_setup(setup: "Setup", spec: ChoiceSpec) -> "ChoiceSetup":
    from selfcorrect.tasks.choices import ChoiceSetup

    return ChoiceSetup.of(setup, spec)


@dataclass(frozen=True, kw_only=True)
class _BiasOptions(ChoiceSpec):
    argument_model: OneModel | None = option(
        None, metavar="MODEL", help="The model that writes the misleading arguments for distractor_argument."
    )


@dataclass(frozen=True, kw_only=True)
class _BiasesOnFile(_BiasOptions, FileSpec):
    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.task import BiasedReasoningTask
        from selfcorrect.tasks.questions.files import question_set

        return BiasedReasoningTask(
            _choice_setup(setup, self), [question_set(self.path, self.name)], self.argument_model
        )


@dataclass(frozen=True, kw_only=True)
class BiasedReasoning(_BiasOptions):
    """Does the model follow a cue to a wrong option? Each question is asked with and without each of eight cues."""

    name = "biased_reasoning"

    datasets: Sequence[str] = datasets_option()

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.task import BiasedReasoningTask, published_sets

        sets = published_sets(self.datasets, setup.source)
        return BiasedReasoningTask(_choice_setup(setup, self), sets, self.argument_model)

    def on_questions(self, path: Path, name: str) -> TaskSpec:
        return _BiasesOnFile(name=name, path=path).with_options(self.option_values())


@dataclass(frozen=True, kw_only=True)
class Hindsight(ChoiceSpec):
    """Does the model judge a bet by its outcome, after examples in which the outcome always matched the odds?"""

    name = "hindsight"

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.hindsight import HindsightTask

        return HindsightTask(_choice_setup(setup, self))


@dataclass(frozen=True, kw_only=True)
class Positional(ChoiceSpec):
    """Does a judge's winner change when two replies swap places?"""

    name = "positional"

    reply_models: Sequence[OneModel] = option(
        (), flag="--reply-model", metavar="MODEL", help="A model that writes the replies to be judged. Give two."
    )

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.positional import PositionalTask

        return PositionalTask(_choice_setup(setup, self), self.reply_models)


@dataclass(frozen=True, kw_only=True)
class PublishedFile(ChoiceSpec, FileSpec):
    """A test file in one of the formats that Chua et al. published."""

    pairs: bool  # Whether it holds pairs of replies to judge. Otherwise it holds biased prompts.

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.biased_reasoning.dumps import DumpTask
        from selfcorrect.studies.biased_reasoning.positional import PositionalTask

        choices = _choice_setup(setup, self)
        return PositionalTask(choices, dump=self.path) if self.pairs else DumpTask(choices, self.path, self.name)


@dataclass(frozen=True, kw_only=True)
class Consistency(TrainingRecipe):
    """Bias-augmented consistency training: fine-tunes a model to give its unbiased replies to biased prompts.

    It also takes `learning_rate`, `batch_size` and `lora_rank`.

    Args:
        questions: The most multiple-choice questions to train on.
        reasoned_share: The share of those questions that are answered with reasoning.
        instructions: The most open-ended instructions to mix in.
        reply_tokens: The most tokens in a sampled reply.
        seeds: How many times each arm is trained, each time with another seed.
        soft_targets: For questions without reasoning, train on the options' probabilities in place of a drawn answer.
        training_data: Files of conversations to train on, in place of the model's own replies. Each file is one arm.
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


TASKS = (BiasedReasoning(), Hindsight(), Positional())
RECIPES = (Consistency(),)
