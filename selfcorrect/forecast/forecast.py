"""From an order to all that `selfcorrect plan` says of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from selfcorrect.analysis.verdicts.curves import runs_of
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed, short_bytes
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_missing
from selfcorrect.driver.computing.recipe_models import add_recipe_models
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.notes import on_wordings
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.preview import obstacles
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.engine.stated import resolve_or_state
from selfcorrect.forecast.advice import Adviser, Alternative
from selfcorrect.forecast.arms import ArmProspect, arm_prospects
from selfcorrect.forecast.designs import Appraiser, Design, Entry, Prospect
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.made_entries import likely_sizes, made_entries
from selfcorrect.models.spec import Model, ModelSpec
from selfcorrect.tasks.data import STARTER_NOTICE
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.recipes import Made, Recipe, RecipeServices

_MOST = 0.5


@dataclass(frozen=True)
class SizeCost:
    """Of the models of one family and size."""

    family: str | None
    size: int
    models: list[str]
    is_stated: bool
    requests: int
    hours: float
    download_bytes: int


@dataclass(frozen=True)
class Forecast:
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
    least_disk_bytes: int  # With --disk-budget 0.
    sizes: list[SizeCost]
    curves: list[Prospect]
    arms: list[ArmProspect]
    obstacles: list[str]
    as_asked: Alternative
    changes: list[Alternative]
    within_budget: Alternative | None
    left_out: list[str]  # Of the hours.
    notes: list[str]


@dataclass(frozen=True)
class _Watched(Recipe):
    """A dry run keeps only the models that exist, and those yet to be made must be priced too."""

    recipe: Recipe
    made: list[Made] = field(default_factory=list)
    jobs: dict[str, TrainingJob] = field(default_factory=dict)

    def make(self, services: RecipeServices) -> Sequence[Made]:
        train = services.train

        def note_and_train(jobs: Sequence[TrainingJob]) -> None:
            self.jobs.update({job.name: job for job in jobs})
            train(jobs)

        services.recipe, services.train = self.recipe, note_and_train
        self.made.extend(self.recipe.make(services))
        return self.made

    def supervised(self, made: Made) -> TrainingJob | None:
        job = self.jobs.get(made.training)
        return job if job and job.kind == "supervised" else None


def _entries(grid: PlannedGrid, watched: _Watched) -> Iterator[Entry]:
    made = watched.made
    arms = {each.name for each in made if each.arm} | {each.name for each in grid.records if not each.is_on_curves}
    yield from (Entry(model, is_on_curve=model.name not in arms) for model in grid.models)
    for each in (each for each in made if each.folder is None):
        model = ResolvedModel(each.name, each.base.family, each.base.size, each.step, None)
        yield Entry(model, each.base, is_on_curve=each.name not in arms, training=watched.supervised(each))


def _arms(appraiser: Appraiser, watched: _Watched) -> list[ArmProspect]:
    items = {task.name: (count, appraiser.total_items(task)) for task, count in appraiser.grid.plan.num_items.items()}
    seeds = len({each.seed for each in watched.made if each.arm})
    return list(arm_prospects(watched.recipe.arm_scatter, items, seeds)) if seeds else []


def _candidates(context: RunContext, grid: PlannedGrid, listed_models: Sequence[ModelSpec]) -> Iterator[Entry]:
    """Other steps of the grid's own runs are no further sizes."""
    sizes = {(model.family, model.size) for model in grid.models}
    for each in (each for each in grid.candidates if (each.family, each.size) not in sizes):
        spec = grid.config.model_objects.get(each.name) or Model(
            each.name, family=each.family, step=each.step, size=each.size
        )
        try:
            yield Entry(resolve_or_state([spec], context.timeouts, listed_models)[0])
        except InputError as error:
            context.say(f"A candidate is left out: {error}")


def _sizes(appraiser: Appraiser, design: Design) -> Iterator[SizeCost]:
    costs = {entry.model.name: cost for entry, cost in appraiser.costs(design).items()}
    stated = {entry.model.name for entry in design.entries if entry.is_stated}
    for (family, size), run in runs_of([entry.model for entry in appraiser.measurable(design)]).items():
        names = [model.name for model in run]
        own = [costs[name] for name in names]
        requests, download = sum(each.requests for each in own), sum(each.download_bytes for each in own)
        hours = sum(each.hours for each in own)
        yield SizeCost(family, size, names, not stated.isdisjoint(names), requests, hours, download)


def _left_out(grid: PlannedGrid, watched: _Watched, *, downloads: bool, writes: bool) -> list[str]:
    parts = {
        "waiting for downloads": downloads,
        "writing the training examples": grid.config.recipe is not None,
        "the training itself": any(not (each.folder or watched.supervised(each)) for each in watched.made),
        "the text that models must write first, and the items that are built from it": writes,
        "every turn after a conversation's first": any(not cell.is_last_turn for cell in grid.plan.cells),
        "probes": grid.config.probes > 0 and not grid.config.making,
        "the difference between your maker's time and ours": bool(grid.config.making and grid.config.making.maker),
        "the time that servers take": any(record.server for record in grid.records),
    }
    return [part for part, applies in parts.items() if applies]


def _notes(grid: PlannedGrid, hardware: Hardware, design: Design, curves: Sequence[Prospect]) -> Iterator[str]:
    if stated := [entry.model for entry in design.entries if entry.is_stated]:
        yield (
            f"{counted(len(stated), 'model')} could not be looked up, and the sweep file's sizes stand in, with a "
            f"typical shape and nothing stored or cached. A run would stop at this: {stated[0].remarks[0]}"
        )
    if hardware.is_gpu:
        yield "GPU hours are estimates from other code's rates: selfcorrect has not been run on a GPU."
        rounded = [each.footprint.weight_bytes(2) for each in design.entries if each.footprint]
        if rounded and grid.settings.dtype != "float32":
            yield (
                f"A node needs {short_bytes(max(rounded))} of free main memory to cache the largest model's files. "
                "With less, its float32 rechecks read them from the disk again."
            )
        if any(each.reasoning for each in grid.plan.requests):
            yield "Reasoning is the least certain part, and could take from a third to three times as long."
    if made := [entry.model.name for entry in design.entries if entry.cut_from]:
        yield (
            f"The hours include making {counted(len(made), 'model')}: {listed(made)}. The chances assume that their "
            "anchor check passes."
        )
    if limited := [each for each in curves if each.wording_share > _MOST]:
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


def forecast(
    context: RunContext,
    config: SweepConfig,
    hardware: Hardware,
    budget: float | None,
    listed_models: Sequence[ModelSpec],
) -> Forecast:
    """`listed_models` are those of all the sweep's presets, which may state the size of one that is only named."""
    # A recipe reads its models' files.
    planner = Planner(context, config, resolve if config.recipe else partial(resolve_or_state, listed=listed_models))
    grid, collector = planner.plan(), AnswerCollector(context, planner)
    writes, watched = bool(planner.generated.missing), _Watched(config.recipe or Recipe())
    generate_missing(planner.generated, collector)
    if config.recipe:
        add_recipe_models(watched, grid, planner, collector)
    design = Design(tuple(_entries(grid, watched)), grid.settings.limit)
    appraiser = Appraiser(context, grid, hardware)
    if config.making:
        family, sizes = appraiser.longest_ladder(appraiser.measurable(design))
        threshold = next((task.claim.threshold for task in grid.conditions if task.claim), None)
        wanted = likely_sizes(sizes, config.probes - sum(each.automatic for each in context.folder.probes()), threshold)
        design = replace(design, entries=(*design.entries, *made_entries(family, sizes, wanted, config.making)))
    adviser = Adviser(appraiser, design, list(_candidates(context, grid, listed_models)))
    costs, curves = appraiser.costs(design).values(), list(appraiser.prospects(design))
    problems = {entry.model.name: appraiser.problem(entry, design.limit, design.reasons) for entry in design.entries}
    failing: dict[str, list[str]] = {}
    for name, problem in problems.items():
        if problem:
            failing.setdefault(problem, []).append(name)
    measured = [entry.model for entry in appraiser.measurable(design) if entry.is_on_curve]
    results, download = sum(cost.result_bytes for cost in costs), sum(cost.download_bytes for cost in costs)
    peak, least = appraiser.weights_on_disk(design)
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
        sizes=list(_sizes(appraiser, design)),
        curves=curves,
        arms=_arms(appraiser, watched),
        obstacles=[
            *(f"Left out of the hours and chances is {listed(names)}: {why}." for why, names in failing.items()),
            *obstacles(grid, measured),
        ],
        as_asked=adviser.as_asked,
        changes=adviser.changes(),
        within_budget=None if budget is None else adviser.within(budget),
        left_out=_left_out(grid, watched, downloads=download > 0, writes=writes),
        notes=[*dict.fromkeys(context.said), *_notes(grid, hardware, design, curves)],
    )
