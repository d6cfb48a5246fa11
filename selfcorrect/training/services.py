"""What a recipe works with, and what it hands back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Answer, Request
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.setup import Setup
from selfcorrect.tasks.task import Task
from selfcorrect.training.examples import Example
from selfcorrect.training.job import Hyperparameters, Job, Kind
from selfcorrect.training.recipes import Made, Recipe, TrainingRecipe

_LORA_RATE, _FULL_RATE = 1e-4, 1e-5


class Run(NamedTuple):
    """A job whose checkpoints are measured: as seeds of an arm, or else along their steps."""

    job: Job
    model: ResolvedModel
    arm: str | None = None


@dataclass(kw_only=True)
class RecipeServices:
    """What the driver does for a recipe."""

    recipe: Recipe
    bases: Sequence[ResolvedModel]  # The grid's models, smallest first.
    cells: Mapping[Task, Sequence[Condition]]
    setup: Setup
    dtype: str  # To train in: bfloat16 or float32.
    folder: Path  # Where made models are kept. All sweeps under one root share it.
    dry_run: bool  # Then nothing may be made, and `write` and `train` only say what they would do.
    # Each model's answers to some requests, in order. The last argument says what they are for.
    write: Callable[[Sequence[ResolvedModel], Sequence[Request], str], list[list[Answer]]]
    check_overlap: Callable[[Sequence[Example]], None]
    train: Callable[[Sequence[Job]], None]
    notes: list[str] = field(default_factory=list)  # For the report.

    def job(self, model: ResolvedModel, label: str, kind: Kind, examples: Sequence[Example], **fields: Any) -> Job:
        recipe = self.recipe
        assert model.checkpoint and isinstance(recipe, TrainingRecipe)  # noqa: PT018
        rate = recipe.learning_rate or (_LORA_RATE if recipe.lora_rank else _FULL_RATE)
        settings = Hyperparameters(rate, recipe.batch_size, recipe.lora_rank, self.dtype, self.setup.seed)
        return Job(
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

    def arm(self, model: ResolvedModel, arm: str, seed: int, examples: Sequence[Example], checkpoints: int = 1) -> Run:
        label, settings = f"{arm} seed {seed}", {"seed": seed}
        job = self.job(model, label, "supervised", examples, settings=settings, num_checkpoints=checkpoints)
        return Run(job, model, arm)

    def made_by(self, runs: Sequence[Run]) -> list[Made]:
        """Train them side by side, and give their checkpoints."""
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


def check_trainable(model: ResolvedModel) -> ResolvedModel:
    if model.problem:
        raise InputError(f"{model.name}: {model.problem}.")
    if model.checkpoint and model.checkpoint.architecture.quantisation:
        raise InputError(f"{model.name} cannot be trained, since it is quantised. Give the model it was made from.")
    if not model.checkpoint or model.checkpoint.adapter:
        raise InputError(f"{model.name} cannot be trained: that takes whole weights. Merge an adapter first.")
    return model
