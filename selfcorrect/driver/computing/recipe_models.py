"""Runs a sweep's training recipe, and adds the models that it makes to the grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_now
from selfcorrect.driver.computing.training import JobTrainer
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.layout import base_of, locate
from selfcorrect.store.manifest import Origin, arm_name
from selfcorrect.training.recipes import Made, Recipe, RecipeServices, check_trainable
from selfcorrect.training.records import TrainingRecord


def _resolved(made: Made, records: Sequence[TrainingRecord]) -> ResolvedModel:
    """Return a model that the recipe made, ready to measure, or with the reason why it was not made."""
    base = made.base
    family = arm_name(base.family or "", made.arm) if made.arm else base.family
    if made.folder is None:
        reasons = (record.problem or record.divergence for record in records if record.name == made.training)
        return ResolvedModel(made.name, family, base.size, made.step, None, next(reasons, None) or "it was not made")
    try:
        saved = locate(str(made.folder.absolute()))
        # An adapter's own record of its base may be a path that has since moved.
        adapted = base.checkpoint if base_of(saved) is not None else None
        source = Builtin(Checkpoint.at(adapted.weights, saved) if adapted else Checkpoint.at(saved, None))
    except (InputError, ModelError) as error:
        raise InputError(f"{made.folder} is damaged ({error}). Delete it to have it made again.") from error
    return ResolvedModel(made.name, family, source.footprint.parameters, made.step, source)


def add_recipe_models(recipe: Recipe, grid: PlannedGrid, planner: Planner, collector: AnswerCollector) -> None:
    """Run the recipe on the grid's models, which are checked by now, and add the models that it makes."""

    def before_training() -> None:
        collector.engine.require()
        collector.record_dtypes()

    context, trainer = collector.context, JobTrainer(collector.context, recipe, before_training)
    assert grid.settings.training_dtype is not None
    services = RecipeServices(
        recipe=recipe,
        bases=sorted(grid.models, key=lambda model: model.size or 0),
        cells=grid.conditions,
        setup=planner.setup,
        dtype=grid.settings.training_dtype,
        folder=context.root.trained.resolve(),
        dry_run=context.dry_run,
        write=partial(generate_now, planner.generated, collector),
        check_overlap=grid.check_overlap,
        train=trainer.train,
        find_base=lambda name: check_trainable(resolve([name])[0]),
    )
    all_made = recipe.make(services)
    names = [*(result.name for result in all_made), *(model.name for model in services.bases)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{type(recipe).__name__} gives two models the name {twice}. Give each its own.")
    grid.training, grid.training_notes = trainer.records(), services.notes
    stepped = {result.base.name for result in all_made if result.arm is None and result.step is not None}
    grid.add([replace(model, step=0) for model in services.bases if model.name in stepped])
    grid.num_unmade = sum(made.folder is None for made in all_made)
    for made in all_made:
        if made.folder or not context.dry_run:
            origin = Origin(base=made.base.name, training=made.training, arm=made.arm, seed=made.seed)
            grid.add([_resolved(made, grid.training)], origin=origin, probe=made.step in context.folder.probed_steps())
