"""Sends the requests that the store lacks to the runtime, and stores the answers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import OVERFLOW, Refusal
from selfcorrect.config.options import MachineOptions
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.driver.planning.rounds import Rounds
from selfcorrect.driver.planning.work import ModelWork, find_work, place, repays_compiling
from selfcorrect.driver.terminal import ProgressCount, interrupt_on_termination, progress
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.runtime.cluster import GROWTH_SECONDS, Cluster
from selfcorrect.runtime.fleet import Fleet
from selfcorrect.runtime.jobs import TOKENS_PER_PROMPT, Job
from selfcorrect.runtime.placement import Devices
from selfcorrect.runtime.scheduler import Scheduler
from selfcorrect.runtime.scheduler_state import Answered, Finished, Limits

_BATCH_SIZE = {"GPU": 4096, "CPU": 1024}


@contextmanager
def open_fleet(
    cluster: Cluster,
    devices: Devices,
    limits: Limits,
    works: Sequence[ModelWork],
    dtype: str,
    owner: str,
    options: MachineOptions,
) -> Iterator[Fleet]:
    """Start the Ray workers for this work, and stop them afterwards."""
    from selfcorrect.runtime.ray_fleet import RayFleet

    budget = None if options.disk_budget is None else options.disk_budget * 1e9
    sources = [work.source for work in works]
    repays = repays_compiling(works, devices, cluster.count(devices))
    compiles = repays if options.compile is None else options.compile
    count = partial(cluster.count, devices)
    fleet = RayFleet(devices, count, dtype, limits.load_seconds, owner, budget, sources, compiles, cluster.is_reachable)
    interrupt_on_termination()
    try:
        yield fleet
        fleet.finish()
    finally:
        fleet.close()


class ResultListener(Protocol):
    """Receives each model as it finishes. `Publisher` is the usual one."""

    def begin(self) -> None: ...
    def evaluate(
        self, model: ResolvedModel, dtype: str, cells: Sequence[Cell], problems: Mapping[str | None, str]
    ) -> None: ...
    def publish(self) -> None: ...
    def raise_errors(self) -> None: ...


class AnswerCollector:
    """Runs the requests that models have not answered yet, and writes their answers to the store."""

    def __init__(self, context: RunContext, planner: Planner) -> None:
        self.context, self.dtypes, self.engine = context, planner.dtypes, planner.engine
        self.store, self.cluster = context.store, context.cluster
        self.console, self.usage = context.console, context.usage

    def record_dtypes(self) -> None:
        """Store the sweep's dtype and engine. Call it only when work starts, so that a refused command fixes none."""
        self.context.folder.write_dtypes(self.dtypes.sweep.model_copy(update={"engine": self.engine.name}))

    def _next_round(self, rounds: Rounds, job: Job, work: ModelWork, count: ProgressCount) -> NDArray[np.int64]:
        """Move a model on to its next round, and return the numbers of the requests that it lacks there."""
        if work.has_overflowed:
            return job.numbers
        self.store.flush(work.fingerprint)
        needed_before = work.num_needed
        work.find_missing(rounds)
        job.requests = work.asked.requests
        self.usage.reused += work.num_needed - needed_before - work.num_missing
        work.effort_left = work.effort(work.missing)
        count.requests += len(work.missing)
        count.work += work.effort_left
        return work.missing

    def _evaluate(self, work: ModelWork, listener: ResultListener) -> None:
        """Print a model's problems, and have the listener evaluate the answers that it has so far."""
        if problem := work.problems.get(None):
            self.console.print(f"{work.name} failed: {problem}.")
        if problem := next(iter(work.recheck_problems.values()), None):
            self.console.print(f"The rounding of {work.name} was not measured, as a float32 recheck failed: {problem}.")
        for model in work.models:
            listener.evaluate(model, work.dtype, work.plan.cells, work.problems)

    def _finish(self, work: ModelWork, problem: str | None, listener: ResultListener) -> None:
        if problem:
            work.fail(None, problem)
        self.store.flush(work.fingerprint)
        self._evaluate(work, listener)
        listener.publish()

    def _place(self, works: Sequence[ModelWork]) -> dict[str, Devices]:
        """Return the devices for each dtype, since a fleet loads all its models in one dtype."""
        lacking = [work for work in works if len(work.missing)]
        return {
            dtype: place(
                [work for work in lacking if work.dtype == dtype], self.cluster, dtype, self.context.machine.shards
            )
            for dtype in dict.fromkeys(work.dtype for work in lacking)
        }

    def compute(self, rounds: Rounds, models: Sequence[ResolvedModel], listener: ResultListener) -> None:
        """Compute the missing answers, and have the listener evaluate each of the models."""
        works = find_work(rounds, self.dtypes, models)
        placed = self._place(works)
        if works and all(work.problems for work in works):
            raise InputError(f"{works[0].name}: {works[0].problems[None]}.")
        while works:
            self.usage.reused += sum(work.num_needed - work.num_missing for work in works)
            for work in works:
                self._evaluate(work, listener)
            for dtype, devices in placed.items():
                if runnable := [work for work in works if work.dtype == dtype and work.can_run]:
                    self._run(rounds, runnable, dtype, devices, listener)
            overflowed = [model for work in works if work.has_overflowed for model in work.models]
            works = find_work(rounds, self.dtypes, overflowed)
            placed = self._place(works)

    def _run(
        self, rounds: Rounds, runnable: Sequence[ModelWork], dtype: str, devices: Devices, listener: ResultListener
    ) -> None:
        if on_vllm := any(work.source.engine == "vllm" for work in runnable):
            self.engine.require()
        self.record_dtypes()
        where = devices.describe(self.cluster.count(devices, grown=False))
        self.console.print(f"Running on {where}, in {dtype}{', with vLLM' if on_vllm else ''}.")
        if split := [f"{work.name} in {work.shards}" for work in runnable if work.shards > 1]:
            self.console.print(f"Shards: {', '.join(split[:4])}{', ...' if len(split) > 4 else '.'}")
        limits = Limits(_BATCH_SIZE[devices.resource], self.context.machine.stall_seconds, GROWTH_SECONDS)
        listener.begin()
        try:
            with open_fleet(
                self.cluster, devices, limits, runnable, dtype, self.context.owner, self.context.machine
            ) as fleet:
                self._schedule(fleet, rounds, runnable, limits, listener)
        finally:
            self.store.flush()

    def _fall_back(self, job: Job, work: ModelWork) -> None:
        """Cancel a model that overflowed float16. `compute` then measures it again in a wider dtype."""
        dtype = self.cluster.wide_dtype()
        work.has_overflowed = job.is_cancelled = True
        job.numbers = job.numbers[:0]
        self.console.print(f"{work.name}: {OVERFLOW.reason}. All of it will be measured again in {dtype}.")
        self.dtypes.fall_back(work.models[0], dtype)

    def _store_answers(self, report: Answered, work: ModelWork, count: ProgressCount) -> None:
        """Store a batch of answers, and update the progress and the usage."""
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
        count.advance(len(report.outcomes), effort, report.status.tokens)
        if work.note_fast_paths(report.status.fast_paths or {}):
            self.store.record_fast_paths(work.fingerprint, work.fast_paths)
        work.effort_left -= effort
        self.usage.device_seconds += report.device_seconds
        if work.rechecks:
            self.usage.recheck_seconds += report.device_seconds

    def _schedule(
        self, fleet: Fleet, rounds: Rounds, works: Sequence[ModelWork], limits: Limits, listener: ResultListener
    ) -> None:
        """Run the scheduler until every model has finished."""
        work_of = {Job(work.name, work.source, work.shards, work.asked.requests, work.missing): work for work in works}
        count = ProgressCount(sum(len(work.missing) for work in works), 0, len(works))
        for job, work in work_of.items():
            work.effort_left = work.effort(work.missing)
            count.work += work.effort_left
            if not rounds.is_single or work.needs_rechecks:
                job.more = partial(self._next_round, rounds, job, work, count)
        scheduler = Scheduler(fleet, list(work_of), limits)
        with progress(self.console, count) as show, closing(scheduler.run()) as news:
            for reports in news:
                for report in reports:
                    if isinstance(report, Answered):
                        self._store_answers(report, work_of[report.job], count)
                    elif isinstance(report, Finished):
                        work = work_of[report.job]
                        count.models_done += 1
                        if report.problem or work.has_overflowed:
                            count.work = max(1, count.work - work.effort_left)
                        if not work.has_overflowed:
                            self._finish(work, report.problem, listener)
                    else:
                        self.console.print(report.text)
                written = sum(work_of[job].size * tokens for job, tokens in scheduler.unfinished())
                count.work_under_way = written / TOKENS_PER_PROMPT
                self.store.flush_if_due()
                listener.raise_errors()
                show()
