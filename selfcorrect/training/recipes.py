"""How a sweep makes models from its own before it measures them. Importing this costs nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from selfcorrect.common.errors import InputError
from selfcorrect.common.options import HasOptions, option
from selfcorrect.common.values import convert_fields, plain

if TYPE_CHECKING:
    from selfcorrect.engine.resolve import ResolvedModel
    from selfcorrect.training.services import RecipeServices


@dataclass(frozen=True, kw_only=True)
class Made:
    """A model that a recipe has made.

    Args:
        name: Its name in the results.
        base: The model of the grid that it was made from.
        folder: Its weights or adapter. None if it could not be made, or in a dry run has yet to be.
        step: Without an arm, it lies at this step on its base's curve, and the base at step 0.
        arm: The variant of the recipe. An arm's seeds are compared with their base, and with an arm named control.
        seed: Tells the runs of one arm apart.
        training: The name of the job that trained it, if `RecipeServices.train` did.
    """

    name: str
    base: "ResolvedModel"
    folder: Path | None
    step: int | None = None
    arm: str | None = None
    seed: int = 0
    training: str = ""

    def __post_init__(self) -> None:
        convert_fields(self, plain, "step", "seed")


class ArmScatter(NamedTuple):
    """Standard deviations of an arm's difference from its control, in a task's headline."""

    item: float
    seed: float


class Recipe(HasOptions):
    """A subclass is a frozen dataclass, whose options are the fields that `option` makes."""

    name: ClassVar[str] = "its recipe"
    # Whether it trains on half of each task's items, so that only the other half is tested.
    halves_items: ClassVar[bool] = False

    @property
    def taught_condition(self) -> str | None:
        """The condition whose effect it tries to teach. It is measured too, with the bare question."""
        return None

    @property
    def arm_scatter(self) -> Mapping[str, ArmScatter]:
        """By task, as earlier runs have shown it. From this, `selfcorrect plan` says how wide intervals will be."""
        return {}

    def with_steps(self, steps: Sequence[int]) -> Self | None:
        """A copy that also measures these steps, for probes. None if it has no steps to choose."""
        return None

    def make(self, services: "RecipeServices") -> Sequence[Made]:
        """Called by every run, so it must not make again what it has made before."""
        raise NotImplementedError(f"{type(self).__name__} has no make method")


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    """One that trains with `RecipeServices.job`. The same settings serve every size.

    Args:
        learning_rate: By default 1e-4 for LoRA, and 1e-5 for full fine-tuning.
        batch_size: Examples, or for RL prompts, in one step.
        lora_rank: None trains all the weights.
        full_fine_tuning: Sets `lora_rank` to None.
        train_devices: The fewest devices over which each run is sharded. A model that needs more gets them.
    """

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    learning_rate: float | None = option(
        None, metavar="X", above=0, help="The size of each update.  [default: 1e-4, or 1e-5 with --full-fine-tuning]"
    )
    batch_size: int = 16
    lora_rank: int | None = 16
    full_fine_tuning: bool = option(False, help="Train every weight, in place of a small adapter (LoRA).")
    train_devices: int = option(1, metavar="N", least=1, help="Shard each run over at least N devices.")

    def with_options(self, given: Mapping[str, Any]) -> Self:
        if given.get("full_fine_tuning") and self.lora_rank:  # A rate that suits LoRA would wreck the weights.
            given = {"learning_rate": None, **given}
        recipe = super().with_options(given)
        for field in fields(recipe):
            value, may_be_zero = getattr(recipe, field.name), field.name in self.may_be_zero
            if type(value) in (int, float) and not (0 < value < math.inf or (may_be_zero and value == 0)):
                raise InputError(f"{type(self).__name__}'s {field.name} cannot be {value}.")
        if recipe.batch_size % recipe.train_devices:
            raise InputError(f"--train-devices must divide the batch size, which is {recipe.batch_size}.")
        return replace(recipe, lora_rank=None) if recipe.full_fine_tuning else recipe


def seeds_option() -> Any:
    return option(3, metavar="N", least=1, most=100, help="How often each variant is trained.")


def training_data_option() -> Any:
    return option(
        (),
        metavar="FILE",
        existing="file",
        help="A table of your own to train on, in the form that the recipe reads.",
    )


def soft_targets_option() -> Any:
    return option(False, help="Learn the options' probabilities in place of drawn answers, so seeds vary less.")
