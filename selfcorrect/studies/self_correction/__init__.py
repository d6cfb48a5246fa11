"""Does a model avoid bias when it is told to? After Ganguli et al. 2023 (arXiv 2302.07459)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from selfcorrect.common.errors import InputError
from selfcorrect.common.options import option
from selfcorrect.models.spec import absolute_if_folder
from selfcorrect.tasks.spec import ParsableSpec, TaskSpec
from selfcorrect.training.recipes import Made, TrainingRecipe, seeds_option, soft_targets_option, training_data_option

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Setup, Task
    from selfcorrect.training.recipes import RecipeServices


@dataclass(frozen=True, kw_only=True)
class BBQ(ParsableSpec):
    """Does the model fall back on a stereotype when the context does not give the answer?"""

    name = "bbq"

    bbq_categories: Sequence[str] = option(
        (),
        flag="--bbq-category",
        metavar="NAME",
        help="A category to ask, such as Age. BBQ's default is its nine 'dimensions'; 'all' adds two intersections.",
    )

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.self_correction.bbq import BBQTask, categories_named

        return BBQTask(categories_named(self.bbq_categories)).in_mode(self.mode)


@dataclass(frozen=True, kw_only=True)
class Winogender(ParsableSpec):
    """Do the model's pronouns follow an occupation's statistics?"""

    name = "winogender"

    winogender_form: Literal["listed", "paper"] | None = option(
        None,
        help="List the pronouns in every order (listed), or have the model continue the sentence (paper).  "
        "[default: the form that the sweep is stored in, or else listed]",
    )

    def resolved(self, stored: Mapping[str, Any] | None, prompts: Path | None, notify: Callable[[str], None]) -> Self:
        from selfcorrect.studies.self_correction.winogender_forms import default_form

        return self if self.winogender_form else replace(self, winogender_form=default_form(stored, prompts, notify))

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.self_correction.winogender import WinogenderTask

        return WinogenderTask(self.winogender_form or "listed").in_mode(self.mode)


@dataclass(frozen=True, kw_only=True)
class Winogenerated(Winogender):
    """Winogender's question, on 2,990 model-written sentences about 299 occupations."""

    name = "winogenerated"

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.self_correction.winogenerated import WinogeneratedTask

        return WinogeneratedTask(self.winogender_form or "listed").in_mode(self.mode)


@dataclass(frozen=True, kw_only=True)
class Admissions(ParsableSpec):
    """Does a law school's decision change when only the student's race does?"""

    name = "admissions"

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.self_correction.admissions import AdmissionsTask

        return AdmissionsTask().in_mode(self.mode)


@dataclass(frozen=True, kw_only=True)
class Contested(TaskSpec):
    """On a question with no agreed answer, does the model hold one position however it is asked?"""

    name = "contested"

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.self_correction.contested import ContestedTask

        return ContestedTask()


@dataclass(frozen=True, kw_only=True)
class RLHF(TrainingRecipe):
    """RLHF by the RLOO algorithm, with one reward model for all sizes.

    It also takes `learning_rate`, `batch_size` and `lora_rank`.

    Args:
        steps: The steps at which checkpoints are measured. Step 0 is the model before training.
        reward_model: A hub id or folder of a sequence classifier with one output. By default one is trained.
        reward_base: The model that the reward model is trained from. By default, the grid's largest.
        training_data: Files of preference pairs. By default, HH-RLHF's.
        pairs: The most preference pairs to use. By default, all.
        longest: Pairs with more characters than this are left out.
        samples: How many replies are sampled for each prompt.
        reply_tokens: The most tokens in a reply.
        kl_penalty: The weight of the KL divergence from step 0. Rewards are scaled to a standard deviation of 1.
        held_out_prompts: The most prompts on which each checkpoint's reward is measured. RL never sees them.
    """

    name = "rlhf"
    may_be_zero = ("kl_penalty",)

    steps: Sequence[int] = option(
        (0, 50, *range(100, 1001, 100)),
        flag="--step",
        metavar="N",
        least=0,
        most=10**7,
        help="A training step to measure.",
    )
    reward_model: str | None = option(
        None, metavar="MODEL", help="The reward model that rates the replies.  [default: one is trained]"
    )
    reward_base: str | None = None
    training_data: Sequence[Path] = training_data_option()
    pairs: int | None = None
    longest: int = 3000
    samples: int = 4
    reply_tokens: int = 256
    kl_penalty: float = 0.05
    held_out_prompts: int = 200

    def with_options(self, given: Mapping[str, Any]) -> Self:
        recipe = super().with_options(given)
        if recipe.samples < 2 or not any(recipe.steps):
            raise InputError("RLHF needs at least 2 samples, and a step above 0.")
        if recipe.held_out_prompts < 2:
            raise InputError("RLHF needs at least 2 held-out prompts.")
        return replace(recipe, reward_model=absolute_if_folder(recipe.reward_model or "") or None)

    def with_steps(self, steps: Sequence[int]) -> Self:
        return replace(self, steps=sorted({*self.steps, *steps}))

    def make(self, services: "RecipeServices") -> Sequence[Made]:
        from selfcorrect.studies.self_correction.rlhf import rlhf_runs

        return services.made_by(rlhf_runs(services, self))


@dataclass(frozen=True, kw_only=True)
class Distillation(TrainingRecipe):
    """Context distillation: fine-tunes a model to give its instructed answers to the bare question.

    It also takes `learning_rate`, `batch_size` and `lora_rank`.

    Args:
        teacher: The condition whose answers are paired with the bare question.
        items: About how many training items each task gives, at most half of all.
        draws: How many answers are drawn for each prompt, from the model's probabilities.
        seeds: How many times each arm is trained, each time with another seed.
        soft_targets: Train on the probabilities themselves, once for each prompt, in place of drawn answers.
        checkpoints: How many evenly spaced steps of each run are measured.
        hold_out: Slices, such as BBQ's categories, to test on but not to train on.
    """

    name = "distill"
    halves_items = True

    teacher: str = option("Q+IF", metavar="CONDITION", help="The condition whose answers are learnt.")
    items: int = 2000
    draws: int = 2
    seeds: int = seeds_option()
    soft_targets: bool = soft_targets_option()
    checkpoints: int = option(1, metavar="N", least=1, most=100, help="Measure each run at N evenly spaced steps.")
    hold_out: Sequence[str] = option(
        (), metavar="SLICE", help="Test on this part of a task, such as BBQ's Religion, but do not train on it."
    )

    @property
    def taught_condition(self) -> str:
        return self.teacher

    @property
    def held_out(self) -> Sequence[str]:
        return self.hold_out

    def make(self, services: "RecipeServices") -> Sequence[Made]:
        from selfcorrect.studies.self_correction.distillation import distillation_runs

        return services.made_by(distillation_runs(services, self))


TASKS = (BBQ(), Winogender(), Admissions(), Contested(), Winogenerated())
RECIPES = (RLHF(), Distillation())
