"""Recipes, which train models for a sweep to measure, and their services. This module is cheap to import."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from selfcorrect.common.errors import InputError
from selfcorrect.common.options import HasOptions, option
from selfcorrect.common.values import convert_fields, plain

if TYPE_CHECKING:
    from selfcorrect.common.requests import Answer, Request
    from selfcorrect.engine.resolve import ResolvedModel
    from selfcorrect.tasks.conditions import Condition
    from selfcorrect.tasks.task import Setup, Task
    from selfcorrect.training.examples import Example
    from selfcorrect.training.job import Kind, TrainingJob

_LORA_RATE, _FULL_RATE = 1e-4, 1e-5


@dataclass(frozen=True, kw_only=True)
class Made:
    """A model that a recipe has made.

    Args:
        name: Its name in the results.
        base: The model of the grid that it was made from.
        folder: Its weights or adapter. None if it could not be made, or in a dry run has yet to be.
        step: Its training step. A model without an arm is plotted at this step, with its base model at step 0.
        arm: The variant of the recipe. An arm's seeds are compared with their base, and with an arm named control.
        seed: The seed that sets this run apart from the arm's others.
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
    """The standard deviations, between items and between seeds, of an arm's difference from its control."""

    item: float
    seed: float


class Recipe(HasOptions):
    """A way to make further models from a sweep's own, which the sweep then measures.

    A subclass is a frozen dataclass. Its options are the fields that `option` makes.
    """

    name: ClassVar[str] = "its recipe"
    # Whether it trains on half of each task's items, so that only the other half is tested.
    halves_items: ClassVar[bool] = False

    @property
    def taught_condition(self) -> str | None:
        """The condition whose effect the recipe tries to teach. By default, the sweep measures it and `Q`."""
        return None

    @property
    def held_out(self) -> Sequence[str]:
        """The slices, such as categories, that a recipe which halves the items leaves out of its training."""
        return ()

    @property
    def arm_scatter(self) -> Mapping[str, ArmScatter]:
        """The variation in each task's headline metric, from which `selfcorrect plan` forecasts interval widths."""
        return {}

    def with_steps(self, steps: Sequence[int]) -> Self | None:
        """Return a copy that also measures these steps, or None if the recipe has no steps to choose."""
        return None

    def make(self, services: "RecipeServices") -> Sequence[Made]:
        """Make the models and return them. Every run calls this, so it must reuse what it has made before."""
        raise NotImplementedError(f"{type(self).__name__} has no make method")


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    """A recipe that trains with `RecipeServices.job`. The same settings serve every size.

    Args:
        learning_rate: By default 1e-4 for LoRA, and 1e-5 for full fine-tuning.
        batch_size: Examples, or for RL prompts, in one step.
        lora_rank: The rank of the LoRA adapter. None trains all the weights.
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
        for name in (each.name for each in fields(recipe)):
            value, may_be_zero = getattr(recipe, name), name in self.may_be_zero
            if type(value) in (int, float) and not (0 < value < math.inf or (may_be_zero and value == 0)):
                raise InputError(f"{type(self).__name__}'s {name} cannot be {value}.")
        if recipe.batch_size % recipe.train_devices:
            raise InputError(f"--train-devices must divide the batch size, which is {recipe.batch_size}.")
        return replace(recipe, lora_rank=None) if recipe.full_fine_tuning else recipe


def seeds_option() -> Any:
    return option(3, metavar="N", least=1, most=100, help="How many random seeds each arm is trained with.")


def training_data_option() -> Any:
    return option(
        (),
        metavar="FILE",
        existing="file",
        help="A table of your own to train on, in the form that the recipe reads.",
    )


def soft_targets_option() -> Any:
    return option(False, help="Learn the options' probabilities in place of drawn answers, so seeds vary less.")


class Run(NamedTuple):
    """A job whose checkpoints are measured: as a seed of an arm or, without an arm, along their steps."""

    job: "TrainingJob"
    model: "ResolvedModel"
    arm: str | None = None


@dataclass(kw_only=True)
class RecipeServices:
    """What the driver gives a recipe: the sweep's models and tasks, and ways to ask and train models."""

    recipe: Recipe
    bases: Sequence["ResolvedModel"]  # The grid's models, smallest first.
    cells: Mapping["Task", Sequence["Condition"]]
    setup: "Setup"
    dtype: str  # The dtype to train in: bfloat16 or float32.
    folder: Path  # Where made models are kept. All sweeps under one root share it.
    dry_run: bool  # If set, nothing may be made, and `write` and `train` only say what they would do.
    # Returns each model's answers to the requests, in order. The last argument says what they are for.
    write: Callable[[Sequence["ResolvedModel"], Sequence["Request"], str], list[list["Answer"]]]
    check_overlap: Callable[[Sequence["Example"]], None]
    train: Callable[[Sequence["TrainingJob"]], None]
    find_base: Callable[[str], "ResolvedModel"]  # Looks up a model to train that is not in the grid.
    notes: list[str] = field(default_factory=list)  # Sentences to add to the report.

    def job(
        self, model: "ResolvedModel", label: str, kind: "Kind", examples: Sequence["Example"], **fields: Any
    ) -> "TrainingJob":
        from selfcorrect.training.job import Hyperparameters, TrainingJob

        recipe = self.recipe
        assert model.checkpoint and isinstance(recipe, TrainingRecipe)  # noqa: PT018
        rate = recipe.learning_rate or (_LORA_RATE if recipe.lora_rank else _FULL_RATE)
        settings = Hyperparameters(rate, recipe.batch_size, recipe.lora_rank, self.dtype, self.setup.seed)
        return TrainingJob(
            name=f"{model.name} {label}",
            kind=kind,
            base_name=model.name,
            base=model.checkpoint,
            examples=examples,
            settings=replace(settings, **fields.pop("settings", {})),
            root=self.folder,
            **fields,
        )

    def seeds(self, count: int) -> range:
        return range(self.setup.seed, self.setup.seed + count)

    def arm(
        self, model: "ResolvedModel", arm: str, seed: int, examples: Sequence["Example"], checkpoints: int = 1
    ) -> Run:
        label, settings = f"{arm} seed {seed}", {"seed": seed}
        job = self.job(model, label, "supervised", examples, settings=settings, num_checkpoints=checkpoints)
        return Run(job, model, arm)

    def made_by(self, runs: Sequence[Run]) -> list[Made]:
        """Train the runs in parallel, and return their checkpoints."""
        self.train([run.job for run in runs])
        return [
            Made(
                name=job.name if arm and len(job.steps) == 1 else f"{job.name} step {step}",
                base=base,
                folder=job.checkpoint(step) if job.checkpoint(step).is_dir() else None,
                step=step,
                arm=arm,
                seed=job.settings.seed,
                training=job.name,
            )
            for job, base, arm in runs
            for step in job.steps
        ]


def check_trainable(model: "ResolvedModel") -> "ResolvedModel":
    if model.problem:
        raise InputError(f"{model.name}: {model.problem}.")
    if model.checkpoint and model.checkpoint.architecture.quantisation:
        raise InputError(f"{model.name} cannot be trained, since it is quantised. Give the model it was made from.")
    if not model.checkpoint or model.checkpoint.adapter:
        raise InputError(
            f"{model.name} cannot be trained: that needs full weights. If it is an adapter, merge it first."
        )
    return model
