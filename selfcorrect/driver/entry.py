"""The driver's entry points: run a sweep, preview a run, or add probes to a stored sweep.

Each one opens the sweep's folder and gets a `SweepConfig`. It then plans, computes and publishes, in that order.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.config.from_manifest import LoadSweep, config_from_manifest, stored_recipe
from selfcorrect.config.parsing import RunOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.resolve import PresetChoice, choose_preset, resolve_config, sweep_name
from selfcorrect.config.sweep_config import NO_PROBES, SweepConfig
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_missing
from selfcorrect.driver.computing.recipe_models import add_recipe_models
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.made_sizes.jobs import SizePlanner
from selfcorrect.driver.made_sizes.making import SizeMaker, add_made_sizes
from selfcorrect.driver.measuring import GridMeasurer
from selfcorrect.driver.planning import narrowing, preview
from selfcorrect.driver.planning.dtypes import GeneratedTextOutdated
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.work import find_work
from selfcorrect.driver.publishing.dependents import update_dependents
from selfcorrect.models.spec import Model, absolute_if_folder
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.results import CellsFailedError, Results
from selfcorrect.store.manifest import Manifest, Probe, Usage


def run_sweep(sweep: SweepDefinition, options: RunOptions) -> Results:
    """Compute what the store lacks of a sweep, and publish its results."""
    with RunContext(options.output, options.machine) as context:
        choice = choose_preset(sweep, options.grid, context.cluster)
        fitted = _run(context, configure(context, sweep, options, choice))
        update_dependents(context.folder, context.say)
    return results_or_error(fitted)


def dry_run_sweep(sweep: SweepDefinition, options: RunOptions) -> None:
    """Print what `run_sweep` would compute and download."""
    with RunContext(options.output, options.machine, dry_run=True) as context:
        choice = choose_preset(sweep, options.grid, context.cluster)
        config = _with_probed_steps(context, configure(context, sweep, options, choice))
        planner = Planner(context, config)
        grid = _complete_grid(config, planner, AnswerCollector(context, planner))
        preview.print_dry_run(context.console, grid, find_work(grid.rounds(context.store), grid.dtypes, grid.models))
    for model in grid.models:
        if model.problem:
            raise CellsFailedError(f"{model.name}: {model.problem}.")


def add_probe(model: str, family: str | None, options: RunOptions, load_sweep: LoadSweep) -> Results:
    """Measure one more model, and keep it in a stored sweep."""
    with _open_stored(options) as (context, manifest):
        name = absolute_if_folder(model)
        for record in manifest.models:
            if absolute_if_folder(record.name) == name and (record.made or not record.probe):
                raise InputError(f"{model} is in the grid of {manifest.name} already.")
        candidate = next((each for each in (*manifest.candidates, *manifest.known_siblings) if each.name == name), None)
        probe = candidate.as_probe(automatic=False) if candidate else Probe(name=name)
        if family:  # Take the stored spelling, since another one would count as another family.
            spellings = {record.family.casefold(): record.family for record in manifest.models if record.family}
            probe.family = spellings.get(family.casefold(), family)
        is_object = candidate is not None and candidate.in_sweep_file
        planner = Planner(context, config_from_manifest(manifest, load_sweep, needs_model_object=is_object))
        grid = planner.plan_as_stored(context.folder.manifest())
        with closing(GridMeasurer(grid, planner, AnswerCollector(context, planner), keep=True)) as measurer:
            refusal = measurer.add(probe)
            fitted = measurer.conclude()
    return results_or_error(fitted, refusal)


def add_steps(steps: Sequence[int], options: RunOptions, load_sweep: LoadSweep) -> Results:
    """Measure further steps of the RL runs that a stored sweep trained."""
    with _open_stored(options, may_train=True) as (context, manifest):
        recipe = stored_recipe(manifest)
        if not (recipe and recipe.with_steps(())):
            raise InputError("--step is for a sweep that trains with RLHF. For another, give a checkpoint to --add.")
        bases = [Model(record.name, family=record.family) for record in manifest.on_curves if not record.origin]
        config = replace(config_from_manifest(manifest, load_sweep), models=bases, recipe=recipe)
        context.reserve_cpus_for(recipe)
        known_steps = {*context.folder.probed_steps(), *(record.step for record in manifest.models)}
        new = [Probe.at_step(step, automatic=False) for step in dict.fromkeys(steps) if step not in known_steps]
        context.folder.write_probes([*context.folder.probes(), *new])
        fitted = _run(context, config)
    return results_or_error(fitted)


def make_sizes(
    sizes: Sequence[int], family: str | None, options: RunOptions, load_sweep: LoadSweep, *, check: bool
) -> Results:
    """Prune models to these sizes and add them to a stored sweep. With `check`, also run the anchor check."""
    with _open_stored(options) as (context, manifest):
        config = replace(config_from_manifest(manifest, load_sweep), making=options.making)
        fitted, refusal = add_made_sizes(context, config, sizes, family, check=check)
    return results_or_error(fitted, refusal)


def configure(
    context: RunContext, sweep: SweepDefinition, options: RunOptions, choice: PresetChoice, *, announce: bool = True
) -> SweepConfig:
    """Open the sweep's folder and resolve its configuration. With `announce`, say which preset runs, and why."""
    context.open(sweep_name(options, choice))
    if announce:
        context.say(f"Running {choice.description}, because {choice.reason}.")
        if others := [name for name in sweep.presets if name != choice.name]:
            context.say(f"For another grid, give --preset ({', '.join(others)}) or --model.")
    config = resolve_config(sweep, options, choice, context.folder, context.cluster, context.say)
    context.reserve_cpus_for(config.recipe)
    return config


def results_or_error(fitted: FittedSweep, refusal: str | None = None) -> Results:
    """Return the results, or raise a `CellsFailedError` with them if a cell is unfinished or a probe was refused."""
    results, cells = Results(fitted), fitted.manifest.cells
    if unfinished := [cell for cell in cells if cell.status != "done"]:
        count, first = f"{len(unfinished):,} of {counted(len(cells), 'cell')}", unfinished[0]
        raise CellsFailedError(f"{count} have no numbers. {first.model}: {first.problem or 'unfinished'}.", results)
    if refusal:
        raise CellsFailedError(refusal, results)
    return results


@contextmanager
def _open_stored(options: RunOptions, *, may_train: bool = False) -> Iterator[tuple[RunContext, Manifest]]:
    """Open a stored sweep to add probes to it. Afterwards, update the sweeps that are compared with it."""
    with RunContext(options.output, options.machine) as context:
        context.open(options.output.name or "", must_exist=True)
        manifest = context.folder.manifest()
        if manifest.settings.recipe and not may_train:
            raise InputError(NO_PROBES)
        yield context, manifest
        update_dependents(context.folder, context.say)


def _with_probed_steps(context: RunContext, config: SweepConfig) -> SweepConfig:
    """Return the configuration with the RL steps that probes have asked for added to its recipe."""
    recipe = config.recipe and config.recipe.with_steps(context.folder.probed_steps())
    return replace(config, recipe=recipe) if recipe else config


def _complete_grid(config: SweepConfig, planner: Planner, collector: AnswerCollector) -> PlannedGrid:
    """Plan the grid, and complete it with the text that models must generate and the models that a recipe trains.

    The first plan runs every check, so bad input stops the run before any compute is spent.
    """
    context = collector.context
    grid = planner.plan(announce=True)
    for line in preview.remarks(grid):
        context.say_once(line)
    while planner.generated.missing:
        generate_missing(planner.generated, collector)
        if not context.dry_run:
            grid = planner.plan()
    if config.recipe:
        add_recipe_models(config.recipe, grid, planner, collector)
    if not planner.generated.missing:
        narrowing.keep_earlier_tables(context, grid)
    for line in preview.remarks(grid):
        context.say_once(line)
    return grid


def _run(context: RunContext, config: SweepConfig) -> FittedSweep:
    """Measure the grid and its probes. It is planned again after each RL step that is added as a probe."""
    while True:
        config = _with_probed_steps(context, config)
        planner = Planner(context, config)
        collector = AnswerCollector(context, planner)
        try:
            grid = _complete_grid(config, planner, collector)
            size_planner = SizePlanner(context, grid, config.making) if config.making else None
            with closing(GridMeasurer(grid, planner, collector)) as measurer:
                measurer.measure(grid.models)
                if size_planner:
                    SizeMaker(size_planner, measurer, planner, collector).probe_up_to(config.probes)
                elif not config.recipe:
                    measurer.probe_up_to(config.probes)
                elif measurer.ask_for_step(config.probes):
                    continue
                return measurer.conclude()
        except GeneratedTextOutdated as error:  # This happens at most once for each model that generates text.
            context.say(f"{error} It starts again now.")
            context.usage = Usage()
