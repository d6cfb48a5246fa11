"""A sweep's grid and its variants, each with what it would cost and find."""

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
from selfcorrect.forecast.chances import Simulator, Sizes
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.making import making_problem, making_seconds
from selfcorrect.forecast.seconds import Clock, typical_footprint
from selfcorrect.forecast.workload import Workload, bytes_per_token, count_tokens
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.footprint import DTYPE_BYTES, Footprint
from selfcorrect.runtime.placement import Devices
from selfcorrect.tasks.conditions import wording_numbers
from selfcorrect.tasks.task import Task
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.sizes import Cut

# A 95% interval excludes zero four times in five if the effect is this many standard errors.
_DETECTABLE = 2.8
_STORED_BYTES_PER_PARAMETER = 2
_TYPICAL_TENSOR_SPLITS = (1, 2, 4, 8)
_RESULT_BYTES_PER_REQUEST, _RESULT_BYTES_PER_TOKEN = 500, 4


@dataclass(frozen=True, eq=False)
class Entry:
    """A model of a design. One that has yet to be made takes its shape from its base."""

    model: ResolvedModel
    base: ResolvedModel | None = None
    is_on_curve: bool = True
    cut_from: tuple[int, Cut] | None = None  # For a size yet to be made, its parent's size and the way.
    healing_tokens: int = 0
    training: TrainingJob | None = None  # The supervised run that has yet to make it.

    @property
    def checkpoint(self) -> Checkpoint | None:
        return (self.base or self.model).checkpoint

    @property
    def is_stated(self) -> bool:
        return not (self.base or self.cut_from or self.model.source or self.model.problem)

    @property
    def footprint(self) -> Footprint | None:
        """None if it needs no device."""
        if self.checkpoint:
            return self.checkpoint.footprint
        return typical_footprint(self.model.size or 1) if self.is_stated or self.cut_from else None


@dataclass(frozen=True)
class Design:
    entries: tuple[Entry, ...]
    limit: int | None
    reasons: bool = True  # Whether it keeps the conditions that reason.


@dataclass(frozen=True)
class Cost:
    requests: int = 0
    hours: float = 0
    download_bytes: int = 0
    result_bytes: int = 0


@dataclass(frozen=True)
class Prospect:
    """What one curve over size could show."""

    task: str
    condition: str
    items: int
    claimed_effect: float
    smallest_effect: float
    chances: dict[str, float]
    wordings: int = 1
    wording_share: float = 0  # Of the variance. More wordings shrink it, and more items do not.


class Appraiser:
    def __init__(self, context: RunContext, grid: PlannedGrid, hardware: Hardware) -> None:
        self.grid, self.hardware, self._context = grid, hardware, context
        self._simulator = Simulator(grid.settings.sharp_factor)
        # A budget weighs hundreds of designs, which have most of their parts in common.
        self._clock = cache(lambda dtype: Clock(hardware.rates(dtype), dtype, hardware.is_gpu, grid.settings.engine))
        self._plan, self._workload = cache(self._plan_of), cache(self._workload_of)
        self._token_bytes, self._stored = cache(self._token_bytes_of), cache(self._stored_keys)
        self.cost, self.total_items = cache(self._cost_of), cache(self._total_items)
        self._items, self._tokenizers = cache(self._items_at), dict[object, Checkpoint]()

    def _total_items(self, task: Task) -> int:
        return self._items(task, None)

    def _items_at(self, task: Task, limit: int | None) -> int:
        if limit == self.grid.settings.limit:
            return self.grid.plan.num_items[task]
        return task.count(task.test_items(self.grid.source, limit, self.grid.settings.seed))

    def _binding(self, task: Task, limit: int | None) -> int | None:
        """Limits past a task's last item are all one."""
        own = self.grid.settings.limit
        if limit is None or limit == own or limit < self.total_items(task):
            return limit
        return own if self._items(task, own) == self.total_items(task) else None

    def _cells(self, task: Task, limit: int | None, reasons: bool) -> list[Cell]:
        is_own = limit == self.grid.settings.limit
        cells = self.grid.plan.cells if is_own else self.grid.cells_at(task, limit)
        return [cell for cell in cells if cell.task is task and (reasons or not cell.condition.reasons)]

    def _plan_of(self, task: Task, limit: int | None, reasons: bool) -> RequestPlan:
        return RequestPlan.of(self._cells(task, limit, reasons))

    def _stored_keys(self, fingerprint: str) -> pl.DataFrame:
        return self._context.store.read(fingerprint)

    def _token_bytes_of(self, task: Task, tokenizer: object) -> float:
        requests = self._cells(task, self.grid.settings.limit, True)[0].requests
        return bytes_per_token(self._tokenizers.get(tokenizer), requests)

    def _workload_of(
        self, task: Task, limit: int | None, reasons: bool, tokenizer: object, fingerprint: str | None
    ) -> Workload:
        plan = self._plan(task, limit, reasons)
        requests = plan.requests
        if fingerprint:
            lacking = plan.numbered.join(self._stored(fingerprint), on="key", how="anti", maintain_order="left")
            requests = [requests[number] for number in lacking["number"]]
        items = max([1, *(cell.trials["item_id"].n_unique() for cell in plan.cells)])
        return count_tokens(requests, self._token_bytes(task, tokenizer), sample_size(items) / items)

    def _lacking(self, entry: Entry, limit: int | None, reasons: bool) -> Workload:
        fingerprint = entry.model.fingerprint(self.grid.dtypes.of(entry.model))
        begun = fingerprint if fingerprint and len(self._stored(fingerprint)) else None
        tokenizer = entry.checkpoint and entry.checkpoint.tokenizer_hashes
        if entry.checkpoint:
            self._tokenizers[tokenizer] = entry.checkpoint
        tasks = self.grid.conditions
        parts = (self._workload(task, self._binding(task, limit), reasons, tokenizer, begun) for task in tasks)
        return sum(parts, Workload())

    def _placed(self, entry: Entry, footprint: Footprint) -> tuple[Devices, int, int]:
        """The devices, their number, and how many of them hold one copy of the model."""
        value_bytes, asked = DTYPE_BYTES[self.grid.dtypes.of(entry.model)], self._context.machine.shards
        if self.grid.settings.engine == "vllm":
            splits = entry.checkpoint.architecture.tensor_splits if entry.checkpoint else _TYPICAL_TENSOR_SPLITS
            footprint = replace(footprint, tensor_splits=splits)
        devices = Devices.of(self.hardware.machines, footprint.weight_bytes(value_bytes), asked or 1)
        count = max(1 if devices.gpu else asked or 1, devices.count_in(self.hardware.count))
        return devices, count, devices.shards_for(footprint, value_bytes, count, asked)

    def problem(self, entry: Entry, limit: int | None, reasons: bool) -> str | None:
        """Why it would have no numbers. One whose answers are all stored need not fit."""
        if entry.cut_from:
            (parent, cut), value_bytes = entry.cut_from, DTYPE_BYTES[self.grid.dtypes.of(entry.model)]
            if why := making_problem(parent, entry.model.size or 1, cut, self.hardware, value_bytes):
                return why
        try:
            if entry.footprint:
                self._placed(entry, entry.footprint)
        except ModelError as error:
            return str(error) if self._lacking(entry, limit, reasons).requests else None
        return entry.model.problem

    def _cost_of(self, entry: Entry, limit: int | None, reasons: bool, num_models: int) -> Cost:
        if self.problem(entry, limit, reasons) or not (work := self._lacking(entry, limit, reasons)).requests:
            return Cost()
        clock, checkpoint = self._clock(self.grid.dtypes.of(entry.model)), entry.checkpoint
        results = round(work.requests * _RESULT_BYTES_PER_REQUEST + work.written_tokens * _RESULT_BYTES_PER_TOKEN)
        if (footprint := entry.footprint) is None:
            return Cost(round(work.requests), clock.driving(work) / 3600, 0, results)
        devices, count, shards = self._placed(entry, footprint)
        takes_tree = not checkpoint or checkpoint.architecture.takes_tree or clock.engine == "vllm"
        replicas = count // shards
        spent = clock.of(work, footprint, devices.memory_bytes * shards, takes_tree=takes_tree)
        seconds = spent.computing / (replicas * shards * devices.cpus) + spent.host / replicas
        seconds += spent.loading / min(replicas, num_models)
        if entry.training:
            side_by_side = min(self.hardware.count, num_models) if self.hardware.is_gpu else 1
            seconds += training_seconds(entry.training, self.hardware, clock.rates) / side_by_side
        if entry.cut_from:
            (parent, cut), size = entry.cut_from, footprint.parameters
            seconds += making_seconds(parent, size, entry.healing_tokens, cut, self.hardware, clock.rates)
            results += size * DTYPE_BYTES[clock.dtype]
        download = footprint.parameters * _STORED_BYTES_PER_PARAMETER if entry.is_stated else 0
        download += bytes_to_download([entry.model.source]) if entry.model.source else 0
        return Cost(round(work.requests), seconds / 3600, download, results)

    def costs(self, design: Design) -> dict[Entry, Cost]:
        """Models with the same weights are computed once."""
        costs, seen = {}, set[str]()
        for entry in design.entries:
            identity = entry.model.fingerprint(self.grid.dtypes.of(entry.model)) or entry.model.name
            cost = Cost() if identity in seen else self.cost(entry, design.limit, design.reasons, len(design.entries))
            costs[entry] = cost
            seen.add(identity)
        return costs

    def hours(self, design: Design) -> float:
        computing = sum(cost.hours for cost in self.costs(design).values())
        return computing and computing + self._clock(self.grid.settings.dtype).start / 3600

    def weights_on_disk(self, design: Design) -> tuple[int, int]:
        """The most that one node holds of the sweep's downloads, and what it would with --disk-budget 0."""
        sizes = sorted((cost.download_bytes for cost in self.costs(design).values()), reverse=True)
        in_use, asked = sum(sizes[: self.hardware.machines[0].gpus or 1]), self._context.machine.disk_budget
        budget = sum(sizes) if asked is None else asked * 1e9
        if asked is None and self.hardware.card is None:
            cache_folder = Path(constants.HF_HUB_CACHE).absolute()
            budget = shutil.disk_usage(next(filter(Path.exists, [cache_folder, *cache_folder.parents]))).free / 2
        return round(min(sum(sizes), max(in_use, budget))), in_use

    def measurable(self, design: Design) -> list[Entry]:
        return [entry for entry in design.entries if not self.problem(entry, design.limit, design.reasons)]

    def standing_for_sizes(self, entries: Sequence[Entry]) -> list[Entry]:
        """Smallest first."""
        by_name = {entry.model.name: entry for entry in entries if entry.is_on_curve}
        chosen = at_step([entry.model for entry in by_name.values()], StepChoice.parse(self.grid.settings.at_step))
        return [by_name[model.name] for model in chosen]

    def longest_ladder(self, entries: Sequence[Entry]) -> tuple[str | None, list[int]]:
        """The family that has the most sizes, and those."""
        chosen = [entry.model for entry in self.standing_for_sizes(entries)]
        families = [model.family for model in chosen]
        family = max(families, key=families.count, default=None)
        return family, [model.size or 1 for model in chosen if model.family == family]

    def prospects(self, design: Design) -> Iterator[Prospect]:
        """Of each curve on which the paper makes a claim."""
        chosen = self.standing_for_sizes(self.measurable(design))
        ladder: Sizes = tuple((entry.model.size or 1, entry.model.family) for entry in chosen)
        for task in self.grid.conditions:
            claim, limit = task.claim, self._binding(task, design.limit)
            cells = {cell.condition.name: cell for cell in self._cells(task, limit, design.reasons)}
            for name, effect in claim.effects.items() if claim else ():
                if claim and name in cells and cells[name].condition.baseline in cells:
                    items, trials = self._items(task, limit), cells[name].trials
                    units = trials[task.unit].n_unique() if task.unit in trials.columns else items
                    wordings = len(set(wording_numbers(trials)))
                    error = effect.standard_error(items, units, self.grid.settings.dtype, wordings)
                    chances = self._simulator.chances(ladder, claim.threshold, error / abs(effect.size))
                    share = (effect.error_from(wordings) / error) ** 2
                    yield Prospect(task.name, name, items, effect.size, _DETECTABLE * error, chances, wordings, share)
