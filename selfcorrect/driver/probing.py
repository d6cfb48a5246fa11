"""What `selfcorrect probe` does when it adds or makes a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import checksum_of
from selfcorrect.config.options import MachineOptions, MakingOptions, OutputOptions
from selfcorrect.config.order import Order
from selfcorrect.config.presets import Preset, SweepDefinition
from selfcorrect.config.resolve import NO_PROBES, making_options, objects_among
from selfcorrect.config.tasks import choose_tasks
from selfcorrect.driver import made_sizes
from selfcorrect.driver import run as driver
from selfcorrect.driver.entry import whole
from selfcorrect.driver.planning.grid import as_recorded
from selfcorrect.driver.publishing.dependents import update_dependents
from selfcorrect.driver.session import Session
from selfcorrect.models.spec import Model, lasting_name
from selfcorrect.report.results import Results, read_fitted
from selfcorrect.runtime.calling_process import borrowed_process
from selfcorrect.store.manifest import Candidate, Manifest, Probe
from selfcorrect.studies import RECIPES, STARTER_FOLDER, TASKS, prompt_files
from selfcorrect.studies.general_text import general_text
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import TrainingRecipe

LoadSweep = Callable[[Path], SweepDefinition]


def _has_own_code(task: TaskRecord) -> bool:
    return task.kind == "custom" or bool(task.has_own_code)


def _with_recorded_options(spec: TaskSpec, manifest: Manifest, preset: Preset) -> TaskSpec:
    """A model is recorded by its name alone, so the sweep's own value is kept where it is the recorded one."""
    recorded = manifest.options_of(spec.name) or {}
    spec = spec.with_options(preset.study_options())
    others = [name for name, value in spec.option_values().items() if as_recorded(value) != recorded.get(name)]
    spec = spec.with_options({name: recorded.get(name) for name in others})
    return spec.resolved(recorded, None, lambda _: None)  # Nothing is news: a probe takes every option as recorded.


@contextmanager
def _stored(options: Mapping[str, Any], *, may_train: bool = False) -> Iterator[tuple[Session, Manifest]]:
    output, machine = OutputOptions().with_options(options), MachineOptions().with_options(options)
    with borrowed_process(), Session(output, machine) as session:
        session.open(output.name or "", must_exist=True)
        if (manifest := session.folder.manifest()).settings.recipe and not may_train:
            raise InputError(NO_PROBES)
        yield session, manifest
        update_dependents(session.folder, read_fitted, session.say)


def _order_as_recorded(
    manifest: Manifest, load_sweep: LoadSweep, known: Candidate | None = None, making: MakingOptions | None = None
) -> Order:
    # The sweep's file is a program, and is run only for what the manifest cannot hold.
    needs_objects = (known and known.in_sweep_file) or any(map(_has_own_code, manifest.tasks))
    if needs_objects and not manifest.sweep_file:
        raise InputError(
            f"{manifest.name} was run from Python, with objects that only that code has. Add the model there, "
            "to `models` or to `candidates`."
        )
    needs_file = needs_objects or any(task.written_by or task.name not in TASKS for task in manifest.tasks)
    sweep = load_sweep(Path(manifest.sweep_file)) if manifest.sweep_file and needs_file else SweepDefinition()
    preset = sweep.presets.get(manifest.settings.preset or "", Preset())
    tasks = choose_tasks(sweep, manifest.settings.tasks)
    sources = dict(manifest.source_files)
    if needs_file and (file := manifest.sweep_file) and sources.get(file) != checksum_of(Path(file)):
        sources[file] = None  # Two versions of it have run.
    return Order(
        settings=manifest.settings,
        engine=manifest.settings.engine,
        tasks={key: _with_recorded_options(spec, manifest, preset) for key, spec in tasks.items()},
        starter_folder=STARTER_FOLDER,
        prompt_names=[path.name for path in prompt_files()],
        sweep_file=manifest.sweep_file,
        source_files=sources,
        arguments=manifest.arguments,
        making=making,
        general_text=general_text,
        objects=objects_among(*preset.models, *preset.candidates),
    )


def add_probe(model: str, family: str | None, options: Mapping[str, Any], load_sweep: LoadSweep) -> Results:
    making_options(options, "--make", is_wanted=False)
    with _stored(options) as (session, manifest):
        name = lasting_name(model)
        if any(lasting_name(each.name) == name and (each.made or not each.probe) for each in manifest.models):
            raise InputError(f"{model} is in the grid of {manifest.name} already.")
        known = next((each for each in (*manifest.candidates, *manifest.known_siblings) if each.name == name), None)
        probe = known.as_probe(automatic=False) if known else Probe(name=name)
        if family:  # Another spelling of a family would give the probe a level of its own.
            spelled = {each.family.casefold(): each.family for each in manifest.models if each.family}
            probe.family = spelled.get(family.casefold(), family)
        outcome = driver.add_probe(session, _order_as_recorded(manifest, load_sweep, known), probe)
    return whole(*outcome)


def add_steps(steps: Sequence[int], options: Mapping[str, Any], load_sweep: LoadSweep) -> Results:
    making_options(options, "--make", is_wanted=False)
    with _stored(options, may_train=True) as (session, manifest):
        fields = dict(manifest.settings.recipe or {})
        kind = next((type(each) for each in RECIPES if type(each).__name__ == fields.get("name")), None)
        recipe = kind(**{name: value for name, value in fields.items() if name != "name"}) if kind else None
        if not (recipe and recipe.with_steps(())):
            raise InputError("--step is for a sweep that trains with RLHF. For another, give a checkpoint to --add.")
        bases = [Model(each.name, family=each.family) for each in manifest.on_curves if not each.origin]
        order = replace(_order_as_recorded(manifest, load_sweep), models=bases, recipe=recipe.with_options({}))
        if isinstance(recipe, TrainingRecipe):
            session.cluster.min_cpus = max(session.cluster.min_cpus, recipe.train_devices)
        taken = {*session.folder.probed_steps(), *(each.step for each in manifest.models)}
        new = [Probe.at_step(step, automatic=False) for step in dict.fromkeys(steps) if step not in taken]
        session.folder.write_probes([*session.folder.probes(), *new])
        fitted = driver.run(session, order)
    return whole(fitted)


def make_sizes(
    sizes: Sequence[int], family: str | None, options: Mapping[str, Any], load_sweep: LoadSweep, *, check: bool
) -> Results:
    # A check goes by what was recorded, which of a maker that was given from Python is only the name.
    making_options({**options, "maker": None} if check else options, "--make", is_wanted=bool(sizes))
    making = making_options(options, "--make", is_wanted=True)
    with _stored(options) as (session, manifest):
        order = _order_as_recorded(manifest, load_sweep, making=making)
        outcome = made_sizes.make_sizes(session, order, sizes, family, check=check)
    return whole(*outcome)
