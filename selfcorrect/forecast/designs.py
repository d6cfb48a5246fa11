"""Estimates what a sweep's grid, or a variant of it, would cost and could find."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import polars as pl
from huggingface_hub import constants

from selfcorrect.analysis.estimates.rounding import sample_size
from selfcorrect.analysis.verdicts.curves import at_step
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.common.errors import ModelError
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.preview import bytes_to_download
from selfcorrect.driver.planning.request_plan import Cell, RequestPlan
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.forecast.arms import training_seconds
from selfcorrect.forecast.chances import Simulator, SizesWithFamilies
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.made_sizes import ModelToMake
from selfcorrect.forecast.seconds import Clock, typical_footprint
from selfcorrect.forecast.workload import Workload, bytes_per_token, count_tokens
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint
from selfcorrect.runtime.placement import Devices
from selfcorrect.tasks.conditions import wording_numbers
from selfcorrect.tasks.task import Task
from selfcorrect.training.job import TrainingJob

# A 95% interval excludes zero four times in five if the effect is this many standard errors.
_DETECTABLE = 2.8
_STORED_BYTES_PER_PARAMETER = 2
_TYPICAL_TENSOR_SPLITS = (1, 2, 4, 8)
_RESULT_BYTES_PER_REQUEST = 500
_RESULT_BYTES_PER_TOKEN = 4


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """A model that a run would measure. One that has yet to be trained takes its shape from `base`."""

    model: ResolvedModel
    base: ResolvedModel | None = None
    is_on_curve: bool = True
    to_make: ModelToMake | None = None
    training: TrainingJob | None = None  # The supervised run that will produce it.

    @property
    def checkpoint(self) -> Checkpoint | None:
        return (self.base or self.model).checkpoint

    @property
    def is_stated(self) -> bool:
        """Whether only its size is known, from the sweep file, and none of its files."""
        return not (self.base or self.to_make or self.model.source or self.model.problem)

    @property
    def footprint(self) -> Footprint | None:
        """The memory that it takes, or None if it needs no device."""
        if self.checkpoint:
            return self.checkpoint.footprint
        return typical_footprint(self.model.size or 1) if self.is_stated or self.to_make else None


@dataclass(frozen=True)
class Design:
    """A choice of models, and of the most items for each task."""

    models: tuple[PlannedModel, ...]
    limit: int | None


@dataclass(frozen=True)
class Cost:
    requests: int = 0
    hours: float = 0
    download_bytes: int = 0
    result_bytes: int = 0


@dataclass(frozen=True)
class CurveForecast:
    """What one curve over size could show, if the paper's claim is right."""

    task: str
    condition: str
    items: int
    claimed_effect: float
    smallest_effect: float
    chances: dict[str, float]
    wordings: int = 1
    wording_share: float = 0  # The share of the variance that only more wordings would shrink.


class Estimator:
    """Estimates the hours, disk and chances of any design, with the tasks and settings of one planned grid."""

    def __init__(self, context: RunContext, grid: PlannedGrid, hardware: Hardware) -> None:
        self.grid = grid
        self.hardware = hardware
        self._context = context
        self._tokenizers: dict[object, Checkpoint] = {}  # One checkpoint for each distinct tokenizer.
        self._simulator = Simulator(grid.settings.sharp_factor)
        # A budget compares many designs, which have most of their parts in common.
        self._clock = cache(lambda dtype: Clock(hardware.rates(dtype), dtype, hardware.is_gpu, grid.settings.engine))
        self._plan = cache(self._plan_of)
        self._workload = cache(self._workload_of)
        self._token_bytes = cache(self._token_bytes_of)
        self._stored = cache(self._stored_keys)
        self._items = cache(self._items_at)
        self.cost = cache(self._cost_of)
        self.total_items = cache(self._total_items)

    @property
    def threshold(self) -> float | None:
        """The size at which the paper claims that the effect appears."""
        return next((task.claim.threshold for task in self.grid.conditions if task.claim), None)

    def _total_items(self, task: Task) -> int:
        return self._items(task, None)

    def _items_at(self, task: Task, limit: int | None) -> int:
        if limit == self.grid.settings.limit:
            return self.grid.plan.num_items[task]
        return task.count(task.test_items(self.grid.source, limit, self.grid.settings.seed))

    def _effective_limit(self, task: Task, limit: int | None) -> int | None:
        """Return one value for all the limits that give every item, so that they share their cached results."""
        asked = self.grid.settings.limit
        if limit is None or limit == asked or limit < self.total_items(task):
            return limit
        return asked if self._items(task, asked) == self.total_items(task) else None

    def _cells(self, task: Task, limit: int | None) -> list[Cell]:
        is_as_asked = limit == self.grid.settings.limit
        cells = self.grid.plan.cells if is_as_asked else self.grid.cells_at(task, limit)
        return [cell for cell in cells if cell.task is task]

    def _plan_of(self, task: Task, limit: int | None) -> RequestPlan:
        return RequestPlan.of(self._cells(task, limit))

    def _stored_keys(self, fingerprint: str) -> pl.DataFrame:
        return self._context.store.read(fingerprint)

    def _token_bytes_of(self, task: Task, tokenizer: object) -> float:
        requests = self._cells(task, self.grid.settings.limit)[0].requests
        return bytes_per_token(self._tokenizers.get(tokenizer), requests)

    def _workload_of(self, task: Task, limit: int | None, tokenizer: object, fingerprint: str | None) -> Workload:
        plan = self._plan(task, limit)
        requests = plan.requests
        if fingerprint:
            missing = plan.numbered.join(self._stored(fingerprint), on="key", how="anti", maintain_order="left")
            requests = [requests[number] for number in missing["number"]]
        items = max([1, *(cell.trials["item_id"].n_unique() for cell in plan.cells)])
        return count_tokens(requests, self._token_bytes(task, tokenizer), sample_size(items) / items)

    def _missing_work(self, planned: PlannedModel, limit: int | None) -> Workload:
        fingerprint = planned.model.fingerprint(self.grid.dtypes.of(planned.model))
        with_answers = fingerprint if fingerprint and len(self._stored(fingerprint)) else None
        tokenizer = planned.checkpoint and planned.checkpoint.tokenizer_hashes
        if planned.checkpoint:
            self._tokenizers[tokenizer] = planned.checkpoint
        tasks = self.grid.conditions
        parts = (self._workload(task, self._effective_limit(task, limit), tokenizer, with_answers) for task in tasks)
        return sum(parts, Workload())

    def _placed(self, planned: PlannedModel, footprint: Footprint) -> tuple[Devices, int, int]:
        """Return the kind of device, their number, and how many of them hold one copy of the model."""
        value_bytes = DTYPE_BYTES[self.grid.dtypes.of(planned.model)]
        asked = self._context.machine.shards
        if self.grid.settings.engine == "vllm":
            splits = planned.checkpoint.architecture.tensor_splits if planned.checkpoint else _TYPICAL_TENSOR_SPLITS
            footprint = replace(footprint, tensor_splits=splits)
        devices = Devices.of(self.hardware.machines, footprint.weight_bytes(value_bytes), asked or 1)
        count = max(1 if devices.gpu else asked or 1, devices.count_in(self.hardware.count))
        return devices, count, devices.shards_for(footprint, value_bytes, count, asked)

    def problem(self, planned: PlannedModel, limit: int | None) -> str | None:
        """Say why the model could not be measured, or return None. It need not fit if all its answers are stored."""
        value_bytes = DTYPE_BYTES[self.grid.dtypes.of(planned.model)]
        if planned.to_make and (why := planned.to_make.memory_problem(self.hardware, value_bytes)):
            return why
        try:
            if planned.footprint:
                self._placed(planned, planned.footprint)
        except ModelError as error:
            return str(error) if self._missing_work(planned, limit).requests else None
        return planned.model.problem

    def _cost_of(self, planned: PlannedModel, limit: int | None, num_models: int) -> Cost:
        if self.problem(planned, limit):
            return Cost()
        work = self._missing_work(planned, limit)
        if not work.requests:
            return Cost()
        clock = self._clock(self.grid.dtypes.of(planned.model))
        checkpoint = planned.checkpoint
        footprint = planned.footprint
        results = round(work.requests * _RESULT_BYTES_PER_REQUEST + work.written_tokens * _RESULT_BYTES_PER_TOKEN)
        if footprint is None:
            return Cost(round(work.requests), clock.driver_seconds(work) / 3600, 0, results)
        devices, count, shards = self._placed(planned, footprint)
        takes_tree = not checkpoint or checkpoint.architecture.takes_tree or clock.engine == "vllm"
        replicas = count // shards
        spent = clock.model_seconds(work, footprint, devices.memory_bytes * shards, takes_tree=takes_tree)
        seconds = spent.computing / (replicas * shards * devices.cpus) + spent.host / replicas
        seconds += spent.loading / min(replicas, num_models)
        if planned.training:
            side_by_side = min(self.hardware.count, num_models) if self.hardware.is_gpu else 1
            seconds += training_seconds(planned.training, self.hardware, clock.rates) / side_by_side
        if planned.to_make:
            seconds += planned.to_make.seconds(self.hardware, clock.rates)
            results += footprint.parameters * DTYPE_BYTES[clock.dtype]
        download = footprint.parameters * _STORED_BYTES_PER_PARAMETER if planned.is_stated else 0
        download += bytes_to_download([planned.model.source]) if planned.model.source else 0
        return Cost(round(work.requests), seconds / 3600, download, results)

    def costs(self, design: Design) -> dict[PlannedModel, Cost]:
        """Return each model's cost. Models with the same weights are computed, and so counted, once."""
        costs = {}
        seen: set[str] = set()
        for planned in design.models:
            identity = planned.model.fingerprint(self.grid.dtypes.of(planned.model)) or planned.model.name
            cost = Cost() if identity in seen else self.cost(planned, design.limit, len(design.models))
            costs[planned] = cost
            seen.add(identity)
        return costs

    def hours(self, design: Design) -> float:
        computing = sum(cost.hours for cost in self.costs(design).values())
        if not computing:
            return 0
        return computing + self._clock(self.grid.settings.dtype).start_seconds / 3600

    def weights_on_disk(self, design: Design) -> tuple[int, int]:
        """Return the most bytes of downloads that one node holds: as asked, and with --disk-budget 0."""
        sizes = sorted((cost.download_bytes for cost in self.costs(design).values()), reverse=True)
        in_use = sum(sizes[: self.hardware.machines[0].gpus or 1])
        asked = self._context.machine.disk_budget
        budget = sum(sizes) if asked is None else asked * 1e9
        if asked is None and self.hardware.card is None:
            cache_folder = Path(constants.HF_HUB_CACHE).absolute()
            nearest_existing = next(path for path in (cache_folder, *cache_folder.parents) if path.exists())
            budget = shutil.disk_usage(nearest_existing).free / 2
        return round(min(sum(sizes), max(in_use, budget))), in_use

    def measurable(self, models: Sequence[PlannedModel], limit: int | None) -> tuple[PlannedModel, ...]:
        return tuple(planned for planned in models if not self.problem(planned, limit))

    def one_per_size(self, models: Sequence[PlannedModel]) -> list[PlannedModel]:
        """Return the model that stands for each size on the curves over size, smallest first."""
        by_name = {planned.model.name: planned for planned in models if planned.is_on_curve}
        chosen = at_step([planned.model for planned in by_name.values()], StepChoice.parse(self.grid.settings.at_step))
        return [by_name[model.name] for model in chosen]

    def longest_family(self, models: Sequence[PlannedModel]) -> tuple[str | None, list[int]]:
        """Return the family that has the most sizes, and those sizes in order."""
        chosen = [planned.model for planned in self.one_per_size(models)]
        families = [model.family for model in chosen]
        family = max(families, key=families.count, default=None)
        return family, [model.size or 1 for model in chosen if model.family == family]

    def curves(self, design: Design) -> Iterator[CurveForecast]:
        """Yield a forecast for each curve on which the paper makes a claim."""
        chosen = self.one_per_size(self.measurable(design.models, design.limit))
        ladder: SizesWithFamilies = tuple((planned.model.size or 1, planned.model.family) for planned in chosen)
        for task in self.grid.conditions:
            claim = task.claim
            if not claim:
                continue
            limit = self._effective_limit(task, design.limit)
            cells = {cell.condition.name: cell for cell in self._cells(task, limit)}
            for name, effect in claim.effects.items():
                if name not in cells or cells[name].condition.baseline not in cells:
                    continue
                items = self._items(task, limit)
                trials = cells[name].trials
                units = trials[task.unit].n_unique() if task.unit in trials.columns else items
                wordings = len(set(wording_numbers(trials)))
                error = effect.standard_error(items, units, self.grid.settings.dtype, wordings)
                chances = self._simulator.chances(ladder, claim.threshold, error / abs(effect.size))
                share = (effect.error_from(wordings) / error) ** 2
                yield CurveForecast(task.name, name, items, effect.size, _DETECTABLE * error, chances, wordings, share)
