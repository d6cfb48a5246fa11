"""Has the runtime answer what the store lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from selfcorrect.driver.dtypes import ModelDtypes
from selfcorrect.driver.options import Options
from selfcorrect.driver.plan import Cell
from selfcorrect.driver.rechecks import is_rounded
from selfcorrect.driver.rounds import Rounds
from selfcorrect.driver.terminal import Tally, interrupt_on_termination, progress
from selfcorrect.driver.work import Work, find_work, place, repays_compiling
from selfcorrect.errors import InputError
from selfcorrect.models.resolve import ResolvedModel
from selfcorrect.requests import OVERFLOW, Refusal, Tuning
from selfcorrect.runtime.cluster import GROWTH_SECONDS, Cluster
from selfcorrect.runtime.fleet import Fleet
from selfcorrect.runtime.jobs import TOKENS_PER_PROMPT, Job
from selfcorrect.runtime.placement import Devices
from selfcorrect.runtime.scheduler import Answered, Finished, Limits, Scheduler
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import Usage

_BATCH_SIZE = {"GPU": 4096, "CPU": 1024}


@contextmanager
def open_fleet(
    cluster: Cluster,
    devices: Devices,
    limits: Limits,
    works: Sequence[Work],
    dtype: str,
    owner: str,
    options: Options,
) -> Iterator[Fleet]:
    from selfcorrect.runtime.ray_fleet import RayFleet

    budget = None if options.disk_budget is None else options.disk_budget * 1e9
    sources = [work.source for work in works]
    repays = repays_compiling(works, devices, cluster.count(devices))
    tuning = Tuning(repays if options.compile is None else options.compile, options.cuda_graphs)
    fleet = RayFleet(
        devices, lambda: cluster.count(devices), dtype, limits.load_seconds, owner, budget, sources, tuning
    )
    interrupt_on_termination()
    yield fleet
    fleet.finish()


class Audience(Protocol):
    """Is told how far each model has come."""

    def begin(self) -> None: ...
    def evaluate(
        self, model: ResolvedModel, dtype: str, cells: Sequence[Cell], problems: Mapping[str | None, str]
    ) -> None: ...
    def publish(self) -> None: ...
    def raise_errors(self) -> None: ...


@dataclass
class Computer:
    store: AnswerStore
    cluster: Cluster
    options: Options
    console: Console
    owner: str
    dtypes: ModelDtypes
    usage: Usage
    on_start: Callable[[], None]  # Called before anything is computed.

    def _next_round(self, rounds: Rounds, job: Job, work: Work, tally: Tally) -> NDArray[np.int64]:
        if work.has_overflowed:
            return job.numbers
        self.store.flush(work.fingerprint)
        needed_before = work.num_needed
        work.take_stock(rounds)
        job.requests = work.asked.requests
        self.usage.reused += work.num_needed - needed_before - work.num_missing
        work.effort_left = work.effort(work.missing)
        tally.requests += len(work.missing)
        tally.work += work.effort_left
        return work.missing

    def _settle(self, work: Work, audience: Audience) -> None:
        if problem := work.problems.get(None):
            self.console.print(f"{work.name} failed: {problem}.")
        if problem := next(iter(work.recheck_problems.values()), None):
            self.console.print(f"The rounding of {work.name} was not measured, as a float32 recheck failed: {problem}.")
        for model in work.models:
            audience.evaluate(model, work.dtype, work.plan.cells, work.problems)

    def _finish(self, work: Work, problem: str | None, audience: Audience) -> None:
        if problem:
            work.fail(None, problem)
        self.store.flush(work.fingerprint)
        self._settle(work, audience)
        audience.publish()

    def _place(self, works: Sequence[Work]) -> dict[str, Devices]:
        """By dtype, since a fleet loads all its models in one."""
        lacking = [work for work in works if len(work.missing)]
        return {
            dtype: place([work for work in lacking if work.dtype == dtype], self.cluster, dtype, self.options.shards)
            for dtype in dict.fromkeys(work.dtype for work in lacking)
        }

    def compute(self, rounds: Rounds, models: Sequence[ResolvedModel], audience: Audience) -> None:
        """Compute what is missing, and have every one of the models evaluated."""
        works = find_work(rounds, self.dtypes, models)
        placed = self._place(works)
        if works and all(work.problems for work in works):
            raise InputError(f"{works[0].name}: {works[0].problems[None]}.")
        while works:
            self.usage.reused += sum(work.num_needed - work.num_missing for work in works)
            for work in works:
                self._settle(work, audience)
            for dtype, devices in placed.items():
                if runnable := [work for work in works if work.dtype == dtype and work.can_run]:
                    self._run(rounds, runnable, dtype, devices, audience)
            overflowed = [model for work in works if work.has_overflowed for model in work.models]
            works = find_work(rounds, self.dtypes, overflowed)
            placed = self._place(works)

    def _run(self, rounds: Rounds, runnable: Sequence[Work], dtype: str, devices: Devices, audience: Audience) -> None:
        self.on_start()
        self.console.print(f"Running on {devices.describe(self.cluster.count(devices, grown=False))}, in {dtype}.")
        if split := [f"{work.name} in {work.shards}" for work in runnable if work.shards > 1]:
            self.console.print(f"Shards: {', '.join(split[:4])}{', ...' if len(split) > 4 else '.'}")
        limits = Limits(_BATCH_SIZE[devices.resource], self.options.stall_seconds, GROWTH_SECONDS)
        audience.begin()
        try:
            with open_fleet(self.cluster, devices, limits, runnable, dtype, self.owner, self.options) as fleet:
                self._serve(fleet, rounds, runnable, limits, audience)
        finally:
            self.store.flush()

    def _fall_back(self, job: Job, work: Work) -> None:
        dtype = self.cluster.wide_dtype()
        work.has_overflowed = job.is_cancelled = True
        job.numbers = job.numbers[:0]
        self.console.print(f"{work.name}: {OVERFLOW.reason}. All of it will be measured again in {dtype}.")
        self.dtypes.fall_back(work.models[0], dtype)

    def _take(self, report: Answered, work: Work, tally: Tally) -> None:
        for number, outcome in report.outcomes:
            if work.has_overflowed:
                break
            if outcome == OVERFLOW and work.dtype == "float16" and not work.rechecks:
                self._fall_back(report.job, work)
            elif isinstance(outcome, Refusal):
                work.fail(work.asked.keys[number], outcome.reason)
            else:
                self.store.add(work.fingerprint, work.asked.keys[number], outcome)
                if work.rechecks:
                    self.usage.rechecked += 1
                else:
                    self.usage.computed += 1
        effort = work.effort([number for number, _ in report.outcomes])
        tally.advance(len(report.outcomes), effort, report.status.tokens)
        if work.note_fast_paths(report.status.fast_paths or {}):
            self.store.record_fast_paths(work.fingerprint, work.fast_paths)
        work.effort_left -= effort
        self.usage.device_seconds += report.device_seconds
        self.usage.recheck_seconds += report.device_seconds if work.rechecks else 0

    def _serve(self, fleet: Fleet, rounds: Rounds, works: Sequence[Work], limits: Limits, audience: Audience) -> None:
        work_of = {Job(work.name, work.source, work.shards, work.asked.requests, work.missing): work for work in works}
        tally = Tally(sum(len(work.missing) for work in works), 0, len(works))
        for job, work in work_of.items():
            work.effort_left = work.effort(work.missing)
            tally.work += work.effort_left
            if not rounds.is_single or is_rounded(work.source, work.dtype):
                job.more = partial(self._next_round, rounds, job, work, tally)
        scheduler = Scheduler(fleet, list(work_of), limits)
        with progress(self.console, tally) as show, closing(scheduler.run()) as news:
            for reports in news:
                for report in reports:
                    if isinstance(report, Answered):
                        self._take(report, work_of[report.job], tally)
                    elif isinstance(report, Finished):
                        work = work_of[report.job]
                        tally.models_done += 1
                        if report.problem or work.has_overflowed:
                            tally.work = max(1, tally.work - work.effort_left)
                        if not work.has_overflowed:
                            self._finish(work, report.problem, audience)
                    else:
                        self.console.print(report.text)
                written = sum(work_of[job].size * tokens for job, tokens in scheduler.unfinished())
                tally.work_under_way = written / TOKENS_PER_PROMPT
                self.store.flush_if_due()
                audience.raise_errors()
                show()
