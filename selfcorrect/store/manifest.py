"""manifest.json, which records what a sweep measured, with which settings, and how far it got."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from selfcorrect.engine.contract import Source
from selfcorrect.engine.shared.switches import VLLM
from selfcorrect.store.root import FORMAT_VERSION
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.training.records import TrainingRecord

Status = Literal["done", "missing", "failed"]
STATUSES = get_args(Status)
SweepEngine = Literal["builtin", "vllm"]


def arm_name(base: str, arm: str) -> str:
    """Return the name that an arm has in the tables' `model` column."""
    return f"{base} {arm}"


class SweepDtypes(BaseModel):
    """dtypes.json, which fixes a sweep's dtypes before it has a manifest. A study may train for hours first."""

    dtype: str
    training_dtype: str | None = None
    engine: SweepEngine = "builtin"


class Settings(BaseModel):
    """A sweep's options, with every default filled in. Each task's own options are in its `TaskRecord`."""

    preset: str | None
    tasks: list[str]
    conditions: list[str]
    instructions: list[str]
    mode: str = "scored"  # "scored", "parsed", or "mixed" if the tasks differ.
    baselines: list[str] = []  # The values given to --baseline.
    wordings: int | None = 1  # The largest number of wordings of any task. Before planning, None means all.
    limit: int | None
    precision: float | None
    starter: bool
    data: str | None
    prompts: str | None
    dtype: str
    cot_tokens: int
    seed: int
    at_step: str
    sharp_factor: float
    recipe: dict[str, Any] | None = None
    training_dtype: str | None = None
    engine: SweepEngine = "builtin"  # The engine that runs its checkpoints.

    @property
    def dtypes(self) -> SweepDtypes:
        training_dtype = self.training_dtype if self.recipe else None
        return SweepDtypes(dtype=self.dtype, training_dtype=training_dtype, engine=self.engine)


class Origin(BaseModel):
    """The training run that a checkpoint came from."""

    base: str  # A model's name or, if the base is not known, a family and size.
    training: str  # The name of a TrainingRecord, or empty for a run of the user's.
    arm: str | None
    seed: int


class MakingSettings(BaseModel, frozen=True):
    """How a size was made. Its check makes other sizes with the same settings."""

    cut: Literal["width", "depth"]
    tokens: int
    dtype: str
    text: str | None = None  # The user's file.
    maker: str | None = None  # FILE:FUNCTION, or only a name if it was given from Python.


class Making(BaseModel):
    """How a size was made by pruning, and its role in the sweep.

    A probe is the size that was wanted. The other roles only check it: an anchor has a real model's size, and a twin
    has the probe's size but is pruned in another way.
    """

    role: Literal["probe", "anchor", "twin"]
    method: str  # The name of the method that made it. A twin has the name of the method that it checks.
    settings: MakingSettings
    size: int  # The size that was asked for, which the model may miss slightly.
    parent: str
    smaller: str  # The next smaller real model of the family. An anchor is cut to this model's size.
    siblings_hash: str  # A hash of the files of `parent` and `smaller`.
    folder: str  # The path is relative to the results root.
    # Each held-out text's number of tokens, and its loss in nats under this model, `parent` and `smaller`.
    tokens: list[int] = []
    nats: dict[str, list[float]] = {}


class ModelRecord(BaseModel):
    """What a manifest records of one model."""

    name: str
    family: str | None
    size: int | None
    step: int | None
    fingerprint: str | None
    probe: bool = False
    origin: Origin | None = None
    made: Making | None = None
    # Folders, or hub ids pinned to commits: the weights, then the adapter if there is one.
    locations: list[str] = []
    file_hashes: list[dict[str, str]] = []
    engine: str | None = None  # The name of its engine. The built-in one is recorded as "tree" or "plain".
    quantisation: str | None = None
    server: str | None = None
    only_writes: bool = False  # Whether its engine gives no probabilities, so that its answers are parsed.
    system_text: str | None = None
    chat_frame: str | None = None
    dtype: str | None = None  # A checkpoint's dtype. It is the sweep's, unless the model overflowed in that.
    fast_paths: dict[str, str] = {}
    thinking: str | None = None
    thinking_frame: str | None = None
    notes: list[str] = []
    flags: list[str] = []  # Flags that all its rows get, besides those that the grid adds.
    is_deleted: bool = False  # Its files are gone, so it has only the cells whose answers are stored.
    is_outdated: bool = False  # An earlier release measured it, in a way that this one would not.

    @property
    def arm(self) -> str | None:
        return self.origin.arm if self.origin else None

    @property
    def is_on_curves(self) -> bool:
        """Whether it is a point on its family's curves.

        An arm's runs are not, since they are fine-tunes of another point. A made size must first pass its check.
        """
        return not (self.made or self.arm)

    @property
    def has_dtype(self) -> bool:
        """Whether selfcorrect ran this model's weights itself, and therefore knows their dtype."""
        return self.engine in ("tree", "plain", "vllm")

    @property
    def vllm_versions(self) -> list[str]:
        return [path for path in self.fast_paths if path.startswith(VLLM)]

    @property
    def engine_label(self) -> str | None:
        """The engine's name for a reader, or None for a served, scripted or imported model."""
        if self.engine == "vllm":
            return " and ".join(self.vllm_versions) or VLLM
        return "the built-in engine" if self.has_dtype else None

    @property
    def rechecks(self) -> bool:
        """Whether its answers can be scored again in float32."""
        return self.has_dtype and not self.quantisation


def is_rounded(model: ModelRecord | Source, dtype: str | None) -> bool:
    """Return whether a model's answers in this dtype have a 16-bit rounding error that float32 rechecks can measure."""
    return model.rechecks and dtype != "float32"


class LeftOut(BaseModel):
    """A checkpoint of the user's training runs that has no rows. Comparisons name it as missing."""

    name: str
    arm: str | None
    seed: int
    step: int | None


class Probe(BaseModel):
    """An entry of probes.json: a model or step added to a stored sweep. `automatic` means that --probes chose it."""

    name: str
    family: str | None = None
    step: int | None = None
    automatic: bool = False
    made: Making | None = None
    training: TrainingRecord | None = None  # The training run of a made size.

    @classmethod
    def at_step(cls, step: int, automatic: bool) -> "Probe":
        return cls(name=f"step {step}", step=step, automatic=automatic)


class Candidate(BaseModel, frozen=True):
    """A model that could be added to the sweep as a probe."""

    name: str
    family: str | None
    size: int
    step: int | None
    in_sweep_file: bool = False  # Whether the sweep file defines it, so that its name alone would not find it.

    def as_probe(self, *, automatic: bool) -> Probe:
        return Probe(name=self.name, family=self.family, step=self.step, automatic=automatic)


class CellRecord(BaseModel):
    """The state of one cell: one model on one task under one condition."""

    model: str
    task: str
    condition: str
    status: Status
    requests: int
    problem: str | None = None
    samples: str | None = None  # The path is relative to the sweep's folder.
    asked: dict[str, str] = {}  # The hashes of an imported cell's items and prompts.
    source: str | None = None  # A hash of the model, task and settings that an imported cell's log records.


@dataclass
class Usage:
    """The number of distinct requests in the last run, and the time spent answering them, summed over devices."""

    computed: int = 0
    reused: int = 0
    device_seconds: float = 0
    # Rechecks in float32 count as neither computed nor reused. Their time is a part of `device_seconds`.
    rechecked: int = 0
    recheck_seconds: float = 0


class Manifest(BaseModel):
    """The contents of manifest.json: a sweep's settings, models and tasks, and the state of each cell."""

    format_version: int = FORMAT_VERSION
    name: str
    sweep_file: str | None
    updated: str
    notes: list[str]
    settings: Settings
    versions: dict[str, str]
    # The fields of `Usage`.
    computed: int
    reused: int
    device_seconds: float
    rechecked: int = 0
    recheck_seconds: float = 0
    models: list[ModelRecord]
    candidates: list[Candidate]
    known_siblings: list[Candidate] = []  # Models of the sweep's other presets. They are only ever suggested.
    tasks: list[TaskRecord]
    cells: list[CellRecord]
    # A hash of everything that each model's rows were computed from. The Parquet tables carry a hash of these.
    evaluations: dict[str, str]
    training: list[TrainingRecord] = []
    left_out: list[LeftOut] = []
    training_notes: list[str] = []  # The notes on its training runs, which a probe keeps.
    checksums: dict[str, str | None] = {}  # Each Parquet file's checksum, by its path in the sweep's folder.
    csv_checksum: str | None = None  # The checksum of metrics.csv, which shows whether someone has edited it.
    corrected: list[str] = []  # The notes that say which numbers replace wrong ones.
    imported: list[str] = []  # The harnesses whose logs it was read from, if no model was run for it.
    # The arguments of `selfcorrect run` that repeat the sweep, without --name, --out and the machine's options.
    # They are None if no command can repeat it.
    arguments: list[str] | None = None
    # The checksums that the sweep file and the user's prompt files had when it ran, by their absolute paths.
    source_files: dict[str, str | None] = {}
    from_bundle: bool = False
    # Whether the names of its conditions hold the task arguments of imported logs. It is set on loading, not stored.
    conditions_may_hold_secrets: bool = Field(default=False, exclude=True)

    def options_of(self, task: str) -> dict[str, Any] | None:
        """Return the options of a task, or None if the sweep has no task of that name."""
        return next((record.options for record in self.tasks if record.name == task), None)

    def dtype_of(self, models: Iterable[ModelRecord]) -> str:
        """Return the dtypes that these models ran in, joined by "and"."""
        return " and ".join(sorted({model.dtype or self.settings.dtype for model in models})) or self.settings.dtype

    def engine_of(self, models: Iterable[ModelRecord]) -> str:
        """Return the engines that ran these models, joined by "and". Only checkpoints have an engine."""
        return " and ".join(sorted({label for model in models if (label := model.engine_label)}))

    @property
    def on_curves(self) -> list[ModelRecord]:
        return [model for model in self.models if model.is_on_curves]

    @property
    def measured(self) -> list[ModelRecord]:
        """The models that have any result. Arms' seeds and made sizes are included only if there are no others."""
        done = {cell.model for cell in self.cells if cell.status == "done"}
        return [model for model in self.on_curves or self.models if model.name in done]

    @property
    def is_trial(self) -> bool:
        """Whether real models were given the starter items, which only show that a sweep runs."""
        return any(task.data == "starter" for task in self.tasks) and not self.is_simulated

    @property
    def is_simulated(self) -> bool:
        return any(model.engine == "scripted" for model in self.models)
