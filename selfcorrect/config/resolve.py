"""Chooses the preset, and resolves a sweep and its options into a `SweepConfig`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import DEFAULT_FACTOR
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.files import checksum_of
from selfcorrect.common.formatting import pick
from selfcorrect.common.limits import MAX_INSTRUCTIONS
from selfcorrect.common.options import fields_of
from selfcorrect.config.command_line import arguments_of
from selfcorrect.config.options import GridOptions, VerdictOptions
from selfcorrect.config.parsing import RunOptions
from selfcorrect.config.presets import Preset, SweepDefinition
from selfcorrect.config.resuming import Say, choose_dtypes, choose_engine, choose_wordings, stored_manifest
from selfcorrect.config.sweep_config import NO_PROBES, SweepConfig, as_recorded, objects_among
from selfcorrect.config.tasks import choose_tasks, owners_of_options, refuse_unused_options
from selfcorrect.engine.resolve import as_listed
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint
from selfcorrect.models.runs.finding import Runs, find_runs
from selfcorrect.models.spec import ModelSpec
from selfcorrect.runtime.cluster import Cluster, is_ray_job
from selfcorrect.runtime.placement import Devices
from selfcorrect.store.manifest import Manifest, Settings
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.training_runs import measured_locations
from selfcorrect.tasks.conditions import name_for
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

_TYPICAL_LAYERS = 64


@dataclass(frozen=True)
class PresetChoice:
    """The preset that will run, and why. It has no name if the user listed models instead of naming a preset."""

    name: str | None
    preset: Preset
    reason: str

    @property
    def description(self) -> str:
        about = self.preset.about
        if not self.name:
            return about
        return f"the preset {self.name} ({about})" if about else f"the preset {self.name}"


def _gpus_hold(cluster: Cluster, parameters: float) -> bool:
    """Return whether the cluster has GPUs that can hold a model with this many parameters."""
    devices = Devices.of(cluster.machines)
    footprint = Footprint(int(parameters), 0, _TYPICAL_LAYERS)
    try:
        devices.shards_for(footprint, DTYPE_BYTES[cluster.default_dtype()], cluster.count(devices))
    except ModelError:
        return False
    return devices.gpu


def choose_preset(sweep: SweepDefinition, grid: GridOptions, cluster: Cluster) -> PresetChoice:
    """Return the preset that the user named, an empty one if they named models, or else the default."""
    if grid.preset is not None:
        name = pick(grid.preset, sweep.presets, "preset")
        return PresetChoice(name, sweep.presets[name], "you asked for it")
    if grid.models or grid.runs:
        data = f"the data in {grid.data}" if grid.data else "all items"
        flag = "--runs" if grid.runs else "--model"
        return PresetChoice(None, Preset(about=f"the full protocol on {data}"), f"{flag} came without --preset")
    if not sweep.presets:
        raise InputError("this sweep has no presets. Name a model with --model.")
    reason = "it is the default"
    for name, preset in sweep.presets.items():
        if preset.runs_on_gpus_that_hold and is_ray_job():
            if _gpus_hold(cluster, preset.runs_on_gpus_that_hold):
                return PresetChoice(name, preset, "this is a job on a cluster whose GPUs can hold it")
            reason = f"it is the default, and this cluster has no GPUs that can hold {name}"
    name = next(iter(sweep.presets))
    return PresetChoice(name, sweep.presets[name], reason)


def _instructions(given: Sequence[str]) -> list[str]:
    """Check the values of --instruction, and return them without repeats."""
    if not all(instructions := [text.strip() for text in given]):
        raise InputError("--instruction is empty. Give it a text, or leave it out.")
    if len(instructions) > MAX_INSTRUCTIONS:
        raise InputError(f"--instruction is given more often than the limit of {MAX_INSTRUCTIONS}.")
    named: dict[str, str] = {}
    for text in instructions:
        if (other := named.setdefault(name_for(text), text)) != text:
            raise InputError(f"the instructions {other[:60]!r} and {text[:60]!r} would get one name. Reword one.")
    return list(named.values())


def _absolute(path: Path | None) -> str | None:
    return str(path.resolve()) if path else None


def _recipe_record(recipe: Recipe) -> dict[str, Any]:
    fields = fields_of(recipe)
    return {"name": type(recipe).__name__} | {field.name: as_recorded(getattr(recipe, field.name)) for field in fields}


def sweep_name(options: RunOptions, choice: PresetChoice) -> str:
    """Return the value of --name or, by default, the names of the sweep's file and preset, as in grid-small."""
    if options.output.name is not None:
        return options.output.name
    stem = options.sweep_file.stem if options.sweep_file else "sweep"
    return f"{stem}-{choice.name}" if choice.name else stem


def _check_probing(options: RunOptions, recipe: Recipe | None) -> None:
    probing = options.probing
    if recipe and probing.probes and (probing.make_probes or probing.candidates or not recipe.with_steps(())):
        raise InputError(NO_PROBES)
    if probing.make_probes and not probing.probes:
        raise InputError("--make-probes needs --probes N, the most sizes that it may make.")
    if not probing.make_probes:
        options.making.refuse_without("--make-probes")


def _tasks_and_recipe(
    sweep: SweepDefinition, preset: Preset, options: RunOptions, stored: Manifest | None, say: Say
) -> tuple[dict[str, TaskSpec], Recipe | None]:
    """Return the tasks and the recipe with their options set. The user's values override the preset's."""
    owners = owners_of_options(sweep)
    for name in preset.study_options().keys() - owners.keys():
        pick(name, owners, "option in the preset")  # It raises an error that suggests the closest name.
    tasks = choose_tasks(sweep, options.grid.tasks)
    recipe = preset.training or sweep.training
    refuse_unused_options(options.study, sweep, [*tasks.values(), *filter(None, [recipe])])
    _check_probing(options, recipe)
    values = preset.study_options() | dict(options.study)
    recipe = recipe.with_options(values) if recipe else None
    for key, spec in tasks.items():
        stored_options = stored.options_of(spec.name) if stored else None
        tasks[key] = spec.with_options(values).resolved(stored_options, options.grid.prompts, say)
    return tasks, recipe


def _models(grid: GridOptions, preset: Preset, recipe: Recipe | None) -> Sequence[ModelSpec]:
    if recipe and grid.runs:
        raise InputError("this sweep trains its own runs. Measure yours with `selfcorrect run --runs`.")
    if grid.models or grid.runs:
        return [as_listed(model, [*preset.models, *preset.candidates]) for model in grid.models]
    if not preset.models:
        raise InputError("the grid has no models. Name one with --model.")
    return preset.models


def _verdict_options(asked: VerdictOptions, folder: SweepFolder) -> VerdictOptions:
    """Return the verdict options. One that the user did not give keeps its value from the last run."""
    stored = folder.report_record
    at_step = stored.at_step if asked.at_step is None else asked.at_step
    StepChoice.parse(at_step or "last")  # A bad value must stop the run before anything is computed.
    return VerdictOptions(at_step=at_step, sharp_factor=asked.sharp_factor or stored.sharp_factor)


def _from_preset(name: str, value: int | None) -> Any:
    """Return a preset's value, after checking it against the bounds of the option of the same name."""
    return GridOptions.options()[name].checked(value)


def _source_files(options: RunOptions) -> dict[str, str | None]:
    checksums = {}
    if options.sweep_file:
        checksums[str(options.sweep_file.resolve())] = options.sweep_file_checksum
    if options.grid.prompts:
        for path in sorted(options.grid.prompts.resolve().glob("*.toml")):
            checksums[str(path)] = checksum_of(path)
    return checksums


def resolve_config(
    sweep: SweepDefinition, options: RunOptions, choice: PresetChoice, folder: SweepFolder, cluster: Cluster, say: Say
) -> SweepConfig:
    """Combine the user's options with the preset, and with what is stored of the sweep in `folder`."""
    preset, grid, probing = choice.preset, options.grid, options.probing
    stored = stored_manifest(folder)
    tasks, recipe = _tasks_and_recipe(sweep, preset, options, stored, say)
    models = _models(grid, preset, recipe)
    verdicts = _verdict_options(options.verdicts, folder)
    dtypes = choose_dtypes(folder, grid.dtype, cluster, say, trains=recipe is not None)
    settings = Settings(
        preset=choice.name,
        tasks=list(grid.tasks),
        conditions=list(grid.conditions),
        instructions=_instructions(grid.instructions),
        baselines=list(grid.baselines),
        wordings=choose_wordings(stored, grid.wordings, say),
        limit=grid.limit or _from_preset("limit", preset.limit or None),
        precision=grid.precision,
        starter=preset.starter and grid.data is None,
        data=_absolute(grid.data),
        prompts=_absolute(grid.prompts),
        cot_tokens=grid.cot_tokens or _from_preset("cot_tokens", preset.cot_tokens),
        seed=grid.seed,
        at_step=verdicts.at_step or "last",
        sharp_factor=verdicts.sharp_factor or DEFAULT_FACTOR,
        recipe=_recipe_record(recipe) if recipe else None,
        **dtypes.model_dump(),
    )
    asked_engine = None if grid.engine == "auto" else grid.engine
    return SweepConfig(
        settings=settings,
        tasks=tasks,
        conditions=preset.conditions or sweep.conditions,
        models=models,
        engine=choose_engine(folder, asked_engine, options.machine.vllm_python, say),
        runs=find_runs(grid.runs, measured_locations(folder)) if grid.runs else Runs(),
        recipe=recipe,
        probes=probing.probes,
        candidates=probing.candidates or preset.candidates,
        making=options.making if probing.make_probes else None,
        known_models=[model for listed in sweep.presets.values() for model in (*listed.models, *listed.candidates)],
        model_objects=objects_among(*preset.models, *preset.candidates, *grid.models, *probing.candidates),
        stored_conditions={task.name: list(task.prompts) for task in stored.tasks} if stored else {},
        asked_wordings=grid.wordings,
        asked_verdicts=verdicts,
        sweep_file=_absolute(options.sweep_file),
        source_files=_source_files(options),
        arguments=arguments_of(sweep, options, choice.name, dtypes.dtype),
    )
