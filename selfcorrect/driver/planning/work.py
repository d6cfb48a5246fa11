"""Works out which requests each model still has to answer, and which devices it needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from selfcorrect.common.errors import ModelError
from selfcorrect.driver.planning.dtypes import ModelDtypes
from selfcorrect.driver.planning.request_plan import RequestPlan
from selfcorrect.driver.planning.rounds import Rounds
from selfcorrect.engine.contract import Source
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.engine.shared.switches import ON
from selfcorrect.models.footprint import DTYPE_BYTES
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.runtime.jobs import TOKENS_PER_PROMPT
from selfcorrect.runtime.placement import Devices
from selfcorrect.store.manifest import is_rounded

# On one H200, a prototype scored at 4e14 operations a second. Compiling took about 15 s, which is doubled here to
# leave a margin, and saved 19% of the time.
_GPU_OPERATIONS_PER_SECOND, _COMPILE_SECONDS, _COMPILE_SAVING = 4e14, 30, 0.19


@dataclass(eq=False)
class ModelWork:
    """The requests that one fingerprint still lacks. Models with the same fingerprint are computed once."""

    fingerprint: str
    source: Source
    dtype: str
    plan: RequestPlan
    rechecks: RequestPlan | None = None  # A 16-bit model's last round, once `plan` lacks nothing.
    missing: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # Indices into `asked`.
    models: list[ResolvedModel] = field(default_factory=list)
    shards: int = 1
    effort_left: float = 0
    has_overflowed: bool = False
    # Why a request has no answer, under its key. A problem of the whole model is under None.
    problems: dict[str | None, str] = field(default_factory=dict)
    recheck_problems: dict[str | None, str] = field(default_factory=dict)  # These fail no cell.
    fast_paths: dict[str, str] = field(default_factory=dict)

    def _lacking(self, stored: pl.DataFrame) -> NDArray[np.int64]:
        refused = [key for key in (*self.problems, *self.recheck_problems) if key]
        lacking = self.asked.numbered.join(stored, on="key", how="anti", maintain_order="left")
        return lacking.filter(~lacking["key"].is_in(refused))["number"].to_numpy().astype(np.int64)

    def find_missing(self, rounds: Rounds) -> None:
        """Find the round that is due, and the numbers of its requests that are neither stored nor refused."""
        if self.rechecks is None:
            self.plan = rounds.plan_for(self.fingerprint)
        stored = rounds.store.read(self.fingerprint)
        self.missing = self._lacking(stored)
        if self.rechecks is None and not len(self.missing) and self.needs_rechecks:
            self.rechecks = rounds.rechecks_for(self.fingerprint, self.plan.cells)
            self.missing = self._lacking(stored)

    def fail(self, key: str | None, reason: str) -> None:
        (self.recheck_problems if self.rechecks else self.problems)[key] = reason

    def note_fast_paths(self, states: Mapping[str, str]) -> bool:
        """Record a replica's fast paths, and return whether that changed any. A path is on only if on in all."""
        before = self.fast_paths
        self.fast_paths = {**before, **states} | {path: state for path, state in before.items() if state != ON}
        return self.fast_paths != before

    @property
    def reasoning_share(self) -> float:
        """The share of the missing work that is reasoning."""
        efforts = self.asked.efforts[self.missing]
        return float(efforts[efforts > 1].sum() / efforts.sum())

    def effort(self, numbers: ArrayLike) -> float:
        return float(self.asked.efforts[np.asarray(numbers, dtype=np.int64)].sum()) * self.size

    @property
    def asked(self) -> RequestPlan:
        """The requests of the present round."""
        return self.rechecks or self.plan

    @property
    def needs_rechecks(self) -> bool:
        """Whether a sample of its answers is scored again in float32, to measure 16-bit rounding."""
        return is_rounded(self.source, self.dtype)

    @property
    def can_run(self) -> bool:
        return len(self.missing) > 0 and not self.problems and not self.recheck_problems

    @property
    def num_missing(self) -> int:
        """The number of requests that lack answers. Like `num_needed`, it does not count rechecks."""
        return 0 if self.rechecks else len(self.missing)

    @property
    def num_needed(self) -> int:
        return len(self.plan.requests)

    @property
    def name(self) -> str:
        return self.models[0].name

    @property
    def size(self) -> int:
        return self.models[0].size or 1


def find_work(rounds: Rounds, dtypes: ModelDtypes, models: Sequence[ResolvedModel]) -> list[ModelWork]:
    """Return the work of each distinct fingerprint among the models."""
    works: dict[str, ModelWork] = {}
    for model in models:
        if model.source and (fingerprint := model.fingerprint(dtypes.of(model))):
            if fingerprint not in works:
                works[fingerprint] = ModelWork(fingerprint, model.source, dtypes.of(model), rounds.plan)
                works[fingerprint].find_missing(rounds)
            works[fingerprint].models.append(model)
    return list(works.values())


def place(works: Sequence[ModelWork], cluster: Cluster, dtype: str, asked: int | None) -> Devices:
    """Choose the devices, and set each model's number of shards. A model that cannot fit gets a problem instead."""
    largest = max(work.source.footprint.weight_bytes(DTYPE_BYTES[dtype]) for work in works)
    devices = Devices.of(cluster.machines, largest, asked or 1)
    count = cluster.count(devices)
    for work in works:
        try:
            work.shards = devices.shards_for(
                work.source.footprint, DTYPE_BYTES[dtype], count, asked, reasoning_share=work.reasoning_share
            )
        except ModelError as error:
            work.fail(None, str(error))
    return devices


def repays_compiling(works: Sequence[ModelWork], devices: Devices, count: int) -> bool:
    """Return whether compiling would save more time than it takes.

    At worst, every device compiles once for each size of model or, with vLLM, once for each checkpoint.
    On a CPU, compiling has not repaid its time in any measurement.
    """
    seconds = sum(2 * TOKENS_PER_PROMPT * work.effort(work.missing) for work in works) / _GPU_OPERATIONS_PER_SECOND
    compilations = {work.fingerprint if work.source.engine == "vllm" else work.size for work in works}
    cost = _COMPILE_SECONDS * count * len(compilations)
    return devices.gpu and not devices.logical and _COMPILE_SAVING * seconds > cost
