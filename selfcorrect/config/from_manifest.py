"""Rebuilds the configuration of a stored sweep from its manifest, so that a probe is measured as the others were."""

from collections.abc import Callable
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum_of
from selfcorrect.config.presets import Preset, SweepDefinition
from selfcorrect.config.sweep_config import SweepConfig, as_recorded, objects_among
from selfcorrect.config.tasks import choose_tasks
from selfcorrect.store.manifest import Manifest
from selfcorrect.studies import RECIPES, TASKS
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

LoadSweep = Callable[[Path], SweepDefinition]


def _with_stored_options(spec: TaskSpec, manifest: Manifest, preset: Preset) -> TaskSpec:
    """Return the task with the options that the sweep last ran it with.

    A value that agrees with the stored one is left in place, since the manifest has only the name of a model object.
    """
    stored = manifest.options_of(spec.name) or {}
    spec = spec.with_options(preset.study_options())
    differing = [name for name, value in spec.option_values().items() if as_recorded(value) != stored.get(name)]
    spec = spec.with_options({name: stored.get(name) for name in differing})
    return spec.resolved(stored, None, lambda _: None)  # No choice is made here, so the user is told of none.


def stored_recipe(manifest: Manifest) -> Recipe | None:
    """Return the recipe that the sweep trained with, if it is a built-in one."""
    fields = dict(manifest.settings.recipe or {})
    class_name = fields.pop("name", None)
    for recipe in RECIPES:
        if type(recipe).__name__ == class_name:
            return type(recipe)(**fields).with_options({})
    return None


def config_from_manifest(manifest: Manifest, load_sweep: LoadSweep, *, needs_model_object: bool = False) -> SweepConfig:
    """Return the stored sweep's tasks and settings, without its models.

    The sweep's file is a program, so it is run only for what a manifest cannot hold: a task with the user's own code
    or, with `needs_model_object`, a scripted or served model.
    """
    has_own_code = any(task.has_own_code for task in manifest.tasks)
    needs_objects = needs_model_object or has_own_code
    if needs_objects and not manifest.sweep_file:
        raise InputError(
            f"{manifest.name} was run from Python, with objects that only that code has. Add the model there, "
            "to `models` or to `candidates`."
        )
    needs_file = needs_objects or any(task.written_by or task.name not in TASKS for task in manifest.tasks)
    sweep, source_files = SweepDefinition(), dict(manifest.source_files)
    if needs_file and (file := manifest.sweep_file):
        sweep = load_sweep(Path(file))
        if source_files.get(file) != checksum_of(Path(file)):
            source_files[file] = None  # Two versions of the file have now run, so no one checksum is right.
    preset = sweep.presets.get(manifest.settings.preset or "", Preset())
    tasks = choose_tasks(sweep, manifest.settings.tasks)
    return SweepConfig(
        settings=manifest.settings,
        tasks={key: _with_stored_options(spec, manifest, preset) for key, spec in tasks.items()},
        engine=manifest.settings.engine,
        model_objects=objects_among(*preset.models, *preset.candidates),
        sweep_file=manifest.sweep_file,
        source_files=source_files,
        arguments=manifest.arguments,
    )
