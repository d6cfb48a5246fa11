"""Builds the `Forecast` that `selfcorrect plan` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from selfcorrect.analysis.verdicts.curves import at_step, runs_of
from selfcorrect.analysis.verdicts.made_sizes import EXPERIMENT_NOTICE
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed, short_bytes, short_count
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.config.parsing import RunOptions
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.resolve import choose_preset
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_missing
from selfcorrect.driver.computing.recipe_models import add_recipe_models
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.entry import configure
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.notes import on_wordings
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.preview import obstacles
from selfcorrect.engine.resolve import ResolvedModel, resolve, resolve_or_state
from selfcorrect.forecast.advice import Adviser, Alternative
from selfcorrect.forecast.arms import ArmForecast, arm_forecasts
from selfcorrect.forecast.designs import CurveForecast, Design, Estimator, PlannedModel
from selfcorrect.forecast.hardware import Hardware, PlannedCluster, choose_hardware
from selfcorrect.forecast.made_sizes import likely_sizes, models_to_make
from selfcorrect.models.spec import Model, ModelSpec
from selfcorrect.tasks.data import STARTER_NOTICE
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.recipes import Made, Recipe, RecipeServices

_MOST_OF_THE_VARIANCE = 0.5


@dataclass(frozen=True)
class SizeCost:
    """The cost of the models of one family and size."""

    family: str | None
    size: int
    models: list[str]
    is_stated: bool
    requests: int
    hours: float
    download_bytes: int


@dataclass(frozen=True)
class Forecast:
    """All that `selfcorrect plan` reports. Its fields are the keys of --json."""

    sweep: str
    preset: str | None
    hardware: str
    dtype: str
    engine: str
    hours: float
    gpu_hours: float | None
    requests: int
    download_bytes: int
    peak_disk_bytes: int
    least_disk_bytes: int  # The peak with --disk-budget 0.
    sizes: list[SizeCost]
    curves: list[CurveForecast]
    arms: list[ArmForecast]
    obstacles: list[str]
    as_asked: Alternative
    changes: list[Alternative]
    within_budget: Alternative | None
    left_out: list[str]  # The work that the hours do not include.
    notes: list[str]


@dataclass(frozen=True)
class _RecordingRecipe(Recipe):
    """Wraps a recipe to record its jobs and models, since a dry run's grid keeps only those that exist already."""

    recipe: Recipe
    made: list[Made] = field(default_factory=list)
    jobs: dict[str, TrainingJob] = field(default_factory=dict)

    def make(self, services: RecipeServices) -> Sequence[Made]:
        train = services.train

        def note_and_train(jobs: Sequence[TrainingJob]) -> None:
            self.jobs.update({job.name: job for job in jobs})
            train(jobs)

        services.recipe = self.recipe
        services.train = note_and_train
        self.made.extend(self.recipe.make(services))
        return self.made

    def supervised(self, made: Made) -> TrainingJob | None:
        job = self.jobs.get(made.training)
        return job if job and job.kind == "supervised" else None


def _planned_models(grid: PlannedGrid, recording: _RecordingRecipe) -> Iterator[PlannedModel]:
    made = recording.made
    arms = {each.name for each in made if each.arm} | {each.name for each in grid.records if not each.is_on_curves}
    yield from (PlannedModel(model, is_on_curve=model.name not in arms) for model in grid.models)
    not_yet_trained = [each for each in made if each.folder is None]
    for each in not_yet_trained:
        model = ResolvedModel(each.name, each.base.family, each.base.size, each.step, None)
        yield PlannedModel(model, each.base, is_on_curve=each.name not in arms, training=recording.supervised(each))


def _arms(estimator: Estimator, recording: _RecordingRecipe) -> list[ArmForecast]:
    items = {task.name: (count, estimator.total_items(task)) for task, count in estimator.grid.plan.num_items.items()}
    seeds = len({each.seed for each in recording.made if each.arm})
    return list(arm_forecasts(recording.recipe.arm_scatter, items, seeds)) if seeds else []


def _candidates(context: RunContext, grid: PlannedGrid, listed_models: Sequence[ModelSpec]) -> Iterator[PlannedModel]:
    """Yield the published models that could add a size: the preset's candidates, and other presets' siblings."""
    sizes = {(model.family, model.size) for model in grid.models}
    siblings = at_step(grid.known_siblings, StepChoice.parse(grid.settings.at_step))
    by_name = {each.name: each for each in (*siblings, *grid.candidates)}
    for each in by_name.values():
        if (each.family, each.size) in sizes:
            continue
        spec = grid.config.model_objects.get(each.name) or Model(
            each.name, family=each.family, step=each.step, size=each.size
        )
        try:
            yield PlannedModel(resolve_or_state([spec], context.timeouts, listed_models)[0])
        except InputError as error:
            context.say(f"A candidate is left out: {error}")


def _sizes(estimator: Estimator, design: Design) -> Iterator[SizeCost]:
    costs = {planned.model.name: cost for planned, cost in estimator.costs(design).items()}
    stated = {planned.model.name for planned in design.models if planned.is_stated}
    measurable = [planned.model for planned in estimator.measurable(design.models, design.limit)]
    for (family, size), run in runs_of(measurable).items():
        names = [model.name for model in run]
        run_costs = [costs[name] for name in names]
        requests = sum(each.requests for each in run_costs)
        download = sum(each.download_bytes for each in run_costs)
        hours = sum(each.hours for each in run_costs)
        yield SizeCost(family, size, names, not stated.isdisjoint(names), requests, hours, download)


def _left_out(grid: PlannedGrid, recording: _RecordingRecipe, *, downloads: bool, writes: bool) -> list[str]:
    parts = {
        "waiting for downloads": downloads,
        "writing the training examples": grid.config.recipe is not None,
        "the training itself": any(not (each.folder or recording.supervised(each)) for each in recording.made),
        "the text that models must write first, and the items that are built from it": writes,
        "every turn after a conversation's first": any(not cell.is_last_turn for cell in grid.plan.cells),
        "probes": grid.config.probes > 0 and not grid.config.making,
        "the difference between your maker's time and ours": bool(grid.config.making and grid.config.making.maker),
        "the time that servers take": any(record.server for record in grid.records),
    }
    return [part for part, applies in parts.items() if applies]


def _notes(grid: PlannedGrid, hardware: Hardware, design: Design, curves: Sequence[CurveForecast]) -> Iterator[str]:
    if stated := [planned.model for planned in design.models if planned.is_stated]:
        yield (
            f"{counted(len(stated), 'model')} could not be looked up, so the plan assumes the sweep file's sizes, a "
            "typical shape, and nothing stored or cached. A run would stop with this error: "
            f"{stated[0].remarks[0]}"
        )
    if hardware.is_gpu:
        yield "GPU hours are estimated from other programs' measured speeds: selfcorrect has not been run on a GPU."
        rounded = [each.footprint.weight_bytes(2) for each in design.models if each.footprint]
        if rounded and grid.settings.dtype != "float32":
            yield (
                f"A node needs {short_bytes(max(rounded))} of free main memory to cache the largest model's files. "
                "With less, its float32 rechecks read them from the disk again."
            )
        if any(each.reasoning for each in grid.plan.requests):
            yield "Reasoning is the least certain part, and could take from a third to three times as long."
    if limited := [each for each in curves if each.wording_share > _MOST_OF_THE_VARIANCE]:
        shares = [f"{each.wording_share:.0%} for {each.task} under {each.condition}" for each in limited]
        yield (
            f"More wordings would help more than more items. The choice of {limited[0].wordings} wordings gives most "
            f"of the variance: {listed(shares)}. Raise --wordings, or add your own with `selfcorrect prompts`."
        )
    yield from on_wordings(grid.task_records)
    if grid.settings.precision:
        yield "With --precision a model may stop early. The hours and chances are those of all the items."
    if unclaimed := [task.name for task in grid.conditions if all(curve.task != task.name for curve in curves)]:
        yield f"No effect is claimed for {listed(unclaimed)} under these conditions, so there are no chances to give."
    if "starter" in grid.data.values():
        yield STARTER_NOTICE


def _sizes_to_make(context: RunContext, estimator: Estimator, design: Design) -> Iterator[PlannedModel]:
    """Yield the models that --make-probes would be likely to make, with those of their anchor check."""
    config = estimator.grid.config
    if not config.making:
        return
    family, sizes = estimator.longest_family(estimator.measurable(design.models, design.limit))
    count = config.probes - sum(probe.automatic for probe in context.folder.probes())
    wanted = likely_sizes(sizes, count, estimator.threshold)
    for each in models_to_make(sizes, wanted, config.making.make_cut or "width", config.making.make_tokens):
        name = f"{family} {short_count(each.size)}, made {each.purpose}".strip()
        model = ResolvedModel(name, family, each.size, None, None)
        yield PlannedModel(model, is_on_curve=not each.purpose, to_make=each)


def _notes_on_made_sizes(adviser: Adviser, design: Design, *, has_chances: bool) -> Iterator[str]:
    names = [planned.model.name for planned in design.models if planned.to_make]
    if not names:
        return
    yield f"The hours include making {counted(len(names), 'model')}: {listed(names)}. {EXPERIMENT_NOTICE}"
    if has_chances:
        published = tuple(planned for planned in design.models if not planned.to_make)
        without = adviser.alternative("", replace(design, models=published))
        yield (
            "Every chance in this plan assumes that the made sizes pass that check. If they do not, the mean chances "
            f"of the grid as asked are: bracket {without.bracket:.0%}, sharp {without.sharp:.0%}."
        )


def _unmeasurable(estimator: Estimator, design: Design) -> list[str]:
    """Return one sentence for each reason why some of the models could not be measured."""
    problems = {planned.model.name: estimator.problem(planned, design.limit) for planned in design.models}
    names_by_problem: dict[str, list[str]] = {}
    for name, problem in problems.items():
        if problem:
            names_by_problem.setdefault(problem, []).append(name)
    return [f"The hours and chances leave out {listed(names)}: {why}." for why, names in names_by_problem.items()]


def _forecast(
    context: RunContext,
    config: SweepConfig,
    hardware: Hardware,
    budget: float | None,
    listed_models: Sequence[ModelSpec],
) -> Forecast:
    """Forecast a run. `listed_models`, those of all presets, give the sizes of models that cannot be looked up."""
    # A recipe reads its models' files, so their stated sizes will not do.
    planner = Planner(context, config, resolve if config.recipe else partial(resolve_or_state, listed=listed_models))
    grid = planner.plan()
    collector = AnswerCollector(context, planner)
    writes = bool(planner.generated.missing)
    recording = _RecordingRecipe(config.recipe or Recipe())
    generate_missing(planner.generated, collector)
    if config.recipe:
        add_recipe_models(recording, grid, planner, collector)
    design = Design(tuple(_planned_models(grid, recording)), grid.settings.limit)
    estimator = Estimator(context, grid, hardware)
    design = replace(design, models=(*design.models, *_sizes_to_make(context, estimator, design)))
    adviser = Adviser(estimator, design, list(_candidates(context, grid, listed_models)))
    costs = estimator.costs(design).values()
    curves = list(estimator.curves(design))
    measured = [planned.model for planned in estimator.measurable(design.models, design.limit) if planned.is_on_curve]
    results = sum(cost.result_bytes for cost in costs)
    download = sum(cost.download_bytes for cost in costs)
    peak, least = estimator.weights_on_disk(design)
    return Forecast(
        sweep=grid.name,
        preset=grid.settings.preset,
        hardware=hardware.name,
        dtype=grid.settings.dtype,
        engine=grid.settings.engine,
        hours=adviser.as_asked.hours,
        gpu_hours=adviser.as_asked.hours * hardware.count if hardware.is_gpu else None,
        requests=sum(cost.requests for cost in costs),
        download_bytes=download,
        peak_disk_bytes=peak + results,
        least_disk_bytes=least + results,
        sizes=list(_sizes(estimator, design)),
        curves=curves,
        arms=_arms(estimator, recording),
        obstacles=[*_unmeasurable(estimator, design), *obstacles(grid, measured)],
        as_asked=adviser.as_asked,
        changes=adviser.changes(),
        within_budget=None if budget is None else adviser.within(budget),
        left_out=_left_out(grid, recording, downloads=download > 0, writes=writes),
        notes=[
            *_notes_on_made_sizes(adviser, design, has_chances=bool(curves)),
            *dict.fromkeys(context.said),
            *_notes(grid, hardware, design, curves),
        ],
    )


def plan_sweep(sweep: SweepDefinition, options: RunOptions, named: str | None, budget: float | None) -> Forecast:
    # What a run would say on its way goes into the forecast's notes. Only a wait for the hub is printed at once.
    with RunContext(replace(options.output, quiet=True), options.machine, dry_run=True) as context:
        context.timeouts = Timeouts(options.machine.stall_seconds)
        hardware = choose_hardware(named, context.cluster)
        choice = choose_preset(sweep, options.grid, context.cluster)
        context.cluster = PlannedCluster(context.say, hardware=hardware)
        config = configure(context, sweep, options, choice, announce=False)
        return _forecast(context, config, hardware, budget, config.known_models)
