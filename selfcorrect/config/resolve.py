"""From a sweep and its options to the preset that will run, and the order for the driver."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import DEFAULT_FACTOR
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import counted, pick
from selfcorrect.common.limits import MAX_INSTRUCTIONS
from selfcorrect.common.options import fields_of
from selfcorrect.config.command_line import arguments_of
from selfcorrect.config.options import GridOptions, MakingOptions, ProbeOptions, VerdictOptions
from selfcorrect.config.order import Order
from selfcorrect.config.presets import Preset, SweepDefinition
from selfcorrect.config.tasks import choose_tasks, owners_of_options, strays
from selfcorrect.driver.planning.dtypes import choose_dtypes
from selfcorrect.driver.planning.engines import asked_engine
from selfcorrect.driver.planning.grid import as_recorded
from selfcorrect.driver.session import Session
from selfcorrect.engine.stated import as_listed
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint
from selfcorrect.models.runs.finding import Runs, find_runs
from selfcorrect.models.spec import ModelSpec, ScriptedModel, ServedModel
from selfcorrect.runtime.cluster import Cluster, is_ray_job
from selfcorrect.runtime.placement import Devices
from selfcorrect.store.manifest import Manifest, Settings
from selfcorrect.store.training_runs import measured_locations
from selfcorrect.studies import STARTER_FOLDER, prompt_files
from selfcorrect.studies.general_text import general_text
from selfcorrect.tasks.conditions import name_for
from selfcorrect.training.recipes import Recipe, TrainingRecipe

NO_PROBES = (
    "this sweep trains its models, and a probe would be untrained. Add sizes with --model, and RL steps with --step."
)
_TYPICAL_LAYERS = 64


@dataclass(frozen=True)
class PresetChoice:
    name: str | None
    preset: Preset
    reason: str


def _gpus_hold(cluster: Cluster, parameters: float) -> bool:
    devices = Devices.of(cluster.machines)
    footprint = Footprint(int(parameters), 0, _TYPICAL_LAYERS)
    try:
        devices.shards_for(footprint, DTYPE_BYTES[cluster.default_dtype()], cluster.count(devices))
    except ModelError:
        return False
    return devices.gpu


def choose_preset(sweep: SweepDefinition, grid: GridOptions, cluster: Cluster) -> PresetChoice:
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


def objects_among(*specs: ModelSpec) -> dict[str, ModelSpec]:
    """The models that a name alone would not find."""
    return {spec.id: spec for spec in specs if isinstance(spec, ScriptedModel | ServedModel)}


def _instructions(given: Sequence[str]) -> list[str]:
    if not all(instructions := [text.strip() for text in given]):
        raise InputError("--instruction is empty.")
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
    return {"name": type(recipe).__name__} | {each.name: as_recorded(getattr(recipe, each.name)) for each in fields}


def _stored(session: Session) -> Manifest | None:
    with suppress(InputError):
        return session.folder.manifest()
    return None


def _check_strays(session: Session, tasks: Collection[str], found: Iterable[tuple[str, Any, str]]) -> dict[str, Any]:
    """An option that is quietly ignored would have the user report what was not run.

    The first release did ignore them, and the command that made a stored sweep must go on resuming it.
    """
    stored = manifest.settings.model_dump() if (manifest := _stored(session)) else {}
    tolerated = {}
    for name, value, message in found:
        if stored.get("tasks") != list(tasks) or stored.get(name) != as_recorded(value):
            raise InputError(message)
        session.say(f"{message} It has no effect, and is let through only because this sweep was stored with it.")
        tolerated[name] = stored[name]
    return tolerated


def making_options(options: Mapping[str, Any], needed: str, *, is_wanted: bool) -> MakingOptions:
    making = MakingOptions().with_options(options)
    given = [each.flag for name, each in MakingOptions.options().items() if getattr(making, name)]
    if given and not is_wanted:
        raise InputError(f"{given[0]} has no effect without {needed}.")
    if making.maker and making.make_cut:
        raise InputError("--maker takes the place of --make-cut. Give one of them.")
    return making


def _stored_wordings(session: Session, stored: Manifest | None) -> int | None:
    """Other wordings are another measurement, which would be paid for again."""
    if stored is None or stored.imported:
        return None
    count = stored.settings.wordings or 1
    session.say(f"{stored.name} resumes with {counted(count, 'wording')}, as stored. For others, give --wordings.")
    return count


def make_order(
    session: Session, sweep: SweepDefinition, choice: PresetChoice, options: Mapping[str, Any], file: Path | None
) -> Order:
    preset, owners = choice.preset, owners_of_options(sweep)
    from_preset = {"limit": preset.limit or None, "cot_tokens": preset.cot_tokens}
    grid = GridOptions().with_options(from_preset | dict(options))
    chosen = session.folder.report_record.model_dump(include={"at_step", "sharp_factor"})  # They hold until replaced.
    verdicts, probing = VerdictOptions().with_options(chosen | dict(options)), ProbeOptions().with_options(options)
    given = {name: value for name, value in options.items() if name in owners}
    for name in preset.study_options().keys() - owners.keys():
        pick(name, owners, "option in the preset")
    tasks, recipe = choose_tasks(sweep, grid.tasks), preset.training or sweep.training
    tolerated = _check_strays(session, tasks, strays(given, sweep, [*tasks.values(), *filter(None, [recipe])]))
    given = preset.study_options() | given
    if recipe and probing.probes and (probing.make_probes or probing.candidates or not recipe.with_steps(())):
        raise InputError(NO_PROBES)
    if probing.make_probes and not probing.probes:
        raise InputError("--make-probes needs --probes N, the most sizes that it may make.")
    making = making_options(options, "--make-probes", is_wanted=probing.make_probes)
    recipe = recipe and recipe.with_options(given)
    if isinstance(recipe, TrainingRecipe):
        session.cluster.min_cpus = max(session.cluster.min_cpus, recipe.train_devices)
    stored = _stored(session)
    tasks = {
        key: spec.with_options(given).resolved(
            stored.options_of(spec.name) if stored else None, grid.prompts, session.say
        )
        for key, spec in tasks.items()
    }
    named = [as_listed(model, [*preset.models, *preset.candidates]) for model in grid.models]
    if recipe and grid.runs:
        raise InputError("this sweep trains its own runs. Measure yours with `selfcorrect run --runs`.")
    models = named if grid.runs else named or preset.models
    if not (models or grid.runs):
        raise InputError("the grid has no models. Name one with --model.")
    StepChoice.parse(at_step := verdicts.at_step or "last")
    dtypes = choose_dtypes(session.folder, grid.dtype, session.cluster, session.say, trains=recipe is not None)
    settings = Settings(
        preset=choice.name,
        tasks=list(grid.tasks),
        conditions=list(grid.conditions),
        instructions=_instructions(grid.instructions),
        baselines=list(grid.baselines),
        wordings=grid.wordings or _stored_wordings(session, stored),
        limit=grid.limit,
        precision=grid.precision,
        starter=preset.starter and grid.data is None,
        data=_absolute(grid.data),
        prompts=_absolute(grid.prompts),
        cot_tokens=grid.cot_tokens or preset.cot_tokens,
        seed=grid.seed,
        at_step=at_step,
        sharp_factor=verdicts.sharp_factor or DEFAULT_FACTOR,
        recipe=_recipe_record(recipe) if recipe else None,
        **dtypes.model_dump(),
        **tolerated,
    )
    # A command that repeats the sweep elsewhere has no stored results to take these from.
    settled = {"preset": choice.name, "dtype": dtypes.dtype, "engine": None}
    return Order(
        settings=settings,
        tasks=tasks,
        starter_folder=STARTER_FOLDER,
        prompt_names=[path.name for path in prompt_files()],
        sweep_file=_absolute(file),
        arguments=arguments_of(sweep, file, {**options, **settled}),
        stored_conditions={task.name: list(task.prompts) for task in stored.tasks} if stored else {},
        asked_wordings=grid.wordings,
        asked_verdicts=verdicts,
        engine=asked_engine(session, None if grid.engine == "auto" else grid.engine),
        conditions=preset.conditions or sweep.conditions,
        models=models,
        runs=find_runs(grid.runs, measured_locations(session.folder)) if grid.runs else Runs(),
        recipe=recipe,
        candidates=probing.candidates or preset.candidates,
        probes=probing.probes,
        known_models=[model for each in sweep.presets.values() for model in (*each.models, *each.candidates)],
        making=making if probing.make_probes else None,
        general_text=general_text,
        objects=objects_among(*preset.models, *preset.candidates, *grid.models, *probing.candidates),
    )
