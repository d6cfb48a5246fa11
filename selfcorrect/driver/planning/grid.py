"""The planned grid of a sweep: its models, tasks and conditions, resolved and checked, with nothing computed yet."""

import importlib.metadata
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from itertools import chain
from typing import Any

from selfcorrect.analysis.estimates import precision
from selfcorrect.analysis.estimates.metrics import FRAME_DIFFERS, MADE, NOT_LEARNT
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.files import digest
from selfcorrect.common.requests import ENGINE_VERSION
from selfcorrect.config.sweep_config import SweepConfig, as_recorded
from selfcorrect.driver.planning import frames, notes
from selfcorrect.driver.planning.dtypes import ModelDtypes
from selfcorrect.driver.planning.engines import EngineChoice
from selfcorrect.driver.planning.preflight import Preflight
from selfcorrect.driver.planning.rechecks import Rechecks
from selfcorrect.driver.planning.request_plan import Cell, make_plan
from selfcorrect.driver.planning.rounds import Rounds
from selfcorrect.driver.planning.separate_runs import SeparateRuns
from selfcorrect.driver.planning.servers import ServerCheck
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.engine.shared.switches import ON, TREE
from selfcorrect.models.hub import HubFiles
from selfcorrect.models.spec import OneModel, name_of
from selfcorrect.store.answers import AnswerStore
from selfcorrect.store.manifest import (
    Candidate,
    CellRecord,
    LeftOut,
    Manifest,
    ModelRecord,
    Origin,
    Probe,
    Settings,
    Usage,
)
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import STARTER_NOTICE, DataLabel, DataSource
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.tasks.task import Task, guide_to
from selfcorrect.training.examples import Example
from selfcorrect.training.overlap import check_overlap
from selfcorrect.training.records import TrainingRecord

_LIBRARIES = ("selfcorrect", "torch", "transformers", "tokenizers", "peft", "ray", "mlflow", "polars", "numpy")


def _options_of(spec: TaskSpec) -> dict[str, Any]:
    return {name: as_recorded(value) for name, value in spec.option_values().items()}


@dataclass
class PlannedGrid:
    """The models, tasks and conditions that a run will measure, and the source of its manifest.

    `records` describes every model of the sweep. `models` holds only those whose files this run has looked up, which
    for a probe is just the new one.
    """

    name: str
    config: SweepConfig
    specs: Mapping[str, TaskSpec]  # The specs of the tasks in `conditions`, in the same order.
    conditions: Mapping[Task, Sequence[Condition]]
    source: DataSource
    fingerprint_of: Callable[[OneModel], str]  # Identifies a model that generates parts of the items.
    dtypes: ModelDtypes
    engine: EngineChoice
    servers: ServerCheck
    models: list[ResolvedModel] = field(default_factory=list)
    records: list[ModelRecord] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    known_siblings: list[Candidate] = field(default_factory=list)
    training: list[TrainingRecord] = field(default_factory=list)
    training_notes: list[str] = field(default_factory=list)
    num_unmade: int = 0  # How many of the recipe's checkpoints do not exist. A dry run leaves them out of the grid.
    from_runs: set[str] = field(default_factory=set)  # The names of the models that --runs brings.
    left_out: list[LeftOut] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)  # Stored notes on numbers that replaced wrong ones.
    rerun_notes: list[str] = field(default_factory=list)  # They say what this run removes from the tables.

    def __post_init__(self) -> None:
        settings = self.settings = self._complete_settings()
        self.plan = make_plan(
            self.conditions, self.source, limit=settings.limit, cot_tokens=settings.cot_tokens, seed=settings.seed
        )
        self.cells_at = cache(self._cells_at)
        self.rechecks = Rechecks(self._first_cells, settings.seed)
        self.preflight, self._separate_runs = Preflight(self.plan), SeparateRuns()
        tasks = dict.fromkeys(cell.task for cell in self.plan.cells)
        self.data: dict[Task, DataLabel] = {
            task: self.source.label(task.files) if task.files else task.label_without_files for task in tasks
        }
        self.task_records = list(map(self._task_record, tasks, self.specs.values()))
        self.versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        self.versions.update(python=platform.python_version(), engine=str(ENGINE_VERSION))

    def _complete_settings(self) -> Settings:
        """Return the settings to store, with all that planning has decided filled in."""
        modes = {"parsed" if task.is_parsed else "scored" for task in self.conditions}
        decided = {
            "engine": self.engine.name,
            "tasks": list(self.specs),
            "conditions": list(
                dict.fromkeys(condition.name for chosen in self.conditions.values() for condition in chosen)
            ),
            "mode": modes.pop() if len(modes) == 1 else "mixed",
            "wordings": max(
                1, *(len(condition.wordings) for chosen in self.conditions.values() for condition in chosen)
            ),
        }
        return Settings.model_validate(self.config.settings.model_dump() | decided)

    def rounds(self, store: AnswerStore) -> Rounds:
        return Rounds(self.plan, store, self.settings.precision, self.cells_at, self.rechecks)

    def cells_of(self, model: ModelRecord, rounds: Rounds) -> list[Cell]:
        """Return a model's cells. A deleted checkpoint has only those whose answers are all stored."""
        cells = rounds.plan_for(fingerprint := model.fingerprint or "none").cells
        if not model.is_deleted:
            return cells
        stored = rounds.store.read(fingerprint)
        answered = (cell for cell in cells if cell.trials.join(stored, on="key", how="anti").is_empty())
        return [cell for cell in answered if cell.requests and cell.is_last_turn]

    def _first_cells(self, task: Task) -> list[Cell]:
        """Return a task's cells in the first round of --precision. Every later round has their items too."""
        if self.settings.precision and (limits := precision.limits(self.plan.num_items[task])):
            return self.cells_at(task, limits[0])
        return [cell for cell in self.plan.cells if cell.task is task]

    def _cells_at(self, task: Task, limit: int) -> list[Cell]:
        options = {"limit": limit, "cot_tokens": self.settings.cot_tokens, "seed": self.settings.seed}
        return make_plan({task: self.conditions[task]}, self.source, **options).cells

    def add(
        self, models: Sequence[ResolvedModel], *, probe: bool = False, origin: Origin | None = None
    ) -> list[ResolvedModel]:
        """Check each model against the requests and add it.

        One that cannot be measured stays in the grid, as failed.
        """
        added = []
        for model in (self.servers.identified(self.engine.put_on(given), self.plan) for given in models):
            if origin is None:
                model = self._separate_runs.place(model, self.records)
            try:
                if model.checkpoint:
                    self.preflight.check(model.name, model.checkpoint)
            except ModelError as error:
                model = replace(model, source=None, problem=str(error))
            self.remove(model.name)
            self.models.append(model)
            self.records.append(self._model_record(model).model_copy(update={"probe": probe, "origin": origin}))
            added.append(model)
        return added

    def add_probe(self, model: ResolvedModel, probe: Probe) -> ResolvedModel:
        (added,) = self.add([model], probe=True)
        self.records[-1].made = probe.made
        if probe.training:
            self.training.append(probe.training)
        return added

    def asks_the_same_as(self, manifest: Manifest) -> bool:
        return (
            len(self.task_records) == len(manifest.tasks)
            and all(map(TaskRecord.asks_the_same_as, self.task_records, manifest.tasks))
            and self.versions["engine"] == manifest.versions["engine"]
        )

    def hash_of(self, *names: str) -> str:
        """Return one hash of the files of the named models."""
        hashes = {record.name: record.file_hashes for record in self.records}
        return digest([hashes.get(name) for name in names])

    def remove(self, name: str) -> None:
        if any(record.made and record.name == name for record in self.records):
            self.training = [run for run in self.training if run.name != name]
        self.models = [model for model in self.models if model.name != name]
        self.records = [record for record in self.records if record.name != name]

    def check_overlap(self, examples: Sequence[Example]) -> None:
        """Raise an error if the training examples contain any item that the grid tests."""
        trained = {example.messages for example in examples}
        for cell in self.plan.cells:
            if same := next((request for request in cell.requests if request.messages in trained), None):
                raise InputError(f"the training data holds {cell.name_of(same.key)}, which is also tested.")
        for task in self.conditions:
            check_overlap(examples, task.name, task.test_items(self.source, self.settings.limit, self.settings.seed))

    def _task_record(self, task: Task, spec: TaskSpec) -> TaskRecord:
        conditions = [cell.condition for cell in self.plan.cells if cell.task is task]
        record = TaskRecord(
            name=task.name,
            kind=task.kind,
            headline=task.headline,
            label=task.label,
            from_probabilities=task.from_probabilities,
            has_parity=task.has_parity,
            notice=task.notice,
            data=self.data[task],
            data_hashes=self.source.hashes(task.files),
            requests_hash=digest(
                [cell.trials["key"].str.join().item() for cell in self.plan.cells if cell.task is task]
            ),
            prompts={condition.name: dict(condition.record) for condition in conditions},
            baselines={condition.name: condition.baseline for condition in conditions},
            written_by={name_of(model): self.fingerprint_of(model) for model in task.writers},
            wordings=list(wordings) if len(wordings := conditions[0].wordings) > 1 else [],
            has_own_code=task.has_own_code,
            options=_options_of(spec),
            skill=task.skill,
            abstentions=task.abstentions,
            aim=task.aim,
            bounds=task.bounds,
            criteria=task.criteria,
            other_aims=list(task.other_aims),
        )
        return TaskRecord.model_validate(
            dict(record) | {"views": list(task.views(record)), "guide": guide_to(task, record)}
        )

    def _model_record(self, model: ResolvedModel) -> ModelRecord:
        fingerprint = model.fingerprint(self.dtypes.of(model))
        record = ModelRecord(
            name=model.name, family=model.family, size=model.size, step=model.step, fingerprint=fingerprint
        )
        record.notes = model.notes
        record.flags = [MADE] if model.is_made else []
        if source := model.source:
            record.flags = [*source.flags, *record.flags]
            record.server, record.only_writes = source.server, not source.scores
            takes_tree = source.checkpoint and source.checkpoint.architecture.takes_tree
            record.engine = ("tree" if takes_tree else "plain") if source.engine == "builtin" else source.engine
        if checkpoint := model.checkpoint:
            chat = checkpoint.shared_chat()
            record.locations = [
                f"{files.repo}@{files.commit}" if isinstance(files, HubFiles) else str(files.path)
                for files in checkpoint.locations
            ]
            record.file_hashes, record.dtype = checkpoint.identity, self.dtypes.of(model)
            record.quantisation = checkpoint.architecture.quantisation
            record.system_text, record.chat_frame = chat.default_system_text, chat.frame
            record.thinking, record.thinking_frame = chat.thinking, chat.thinking_frame
        return record

    def record_run(self, model: ResolvedModel, dtype: str) -> ModelRecord:
        """Update a model's record with the dtype and the fast paths that it actually ran with, and return it."""
        (record,) = (candidate for candidate in self.records if candidate.name == model.name)
        if record.dtype:
            record.dtype, record.fingerprint = dtype, model.fingerprint(dtype)
            record.fast_paths = self.dtypes.store.fast_paths(record.fingerprint or "")
            record.engine = "plain" if record.fast_paths.get(TREE, ON) != ON else record.engine
        return record

    def flags_of(self, model: ModelRecord) -> list[str]:
        """Return the flags that go on every row of this model's metrics."""
        origin = model.origin
        runs = [run for run in self.training if origin and run.name == origin.training]
        raised = {
            "diverged": any(run.divergence for run in runs),
            NOT_LEARNT: any(run.has_not_learnt for run in runs),
            "unchanged": any(model.step in run.unchanged_steps for run in runs),
            "simulated": model.engine == "scripted",
            "duplicate_weights": any(model.name in same for same in notes.same_weights(self.records)),
            FRAME_DIFFERS: model.name in frames.framed_differently(self.records),
        }
        return [*(flag for flag, is_raised in raised.items() if is_raised), *model.flags]

    def notes(self) -> list[str]:
        """Return what a reader of the results must know. The notes are shown before the run, and stored with it."""
        tasks = (notes.on_task(task, self.conditions[task], self.source, label) for task, label in self.data.items())
        return [
            *([STARTER_NOTICE] if "starter" in self.data.values() else []),
            *self.corrected,
            *self.rerun_notes,
            *notes.on_models(self.records),
            *notes.on_engines(self.records),
            *frames.notes(self.records),
            *chain.from_iterable(tasks),
            *notes.on_wordings(self.task_records),
            *notes.on_dtypes(self.settings, self.records, self.plan.cells),
            *notes.on_settings(self.settings, self.records),
            *self.training_notes,
            *(f"{run.name} {run.warning}." for run in self.training if run.warning),
            *dict.fromkeys(task.notice for task in self.data if task.notice),
        ]

    def _arguments(self) -> list[str] | None:
        """Return the arguments with the engine and wordings spelled out, since their defaults may differ elsewhere."""
        if (arguments := self.config.arguments) is None:
            return None
        if "--engine" not in arguments and any(record.has_dtype for record in self.records):
            arguments = [*arguments, "--engine", self.settings.engine]
        if "--wordings" not in arguments:
            arguments = [*arguments, "--wordings", str(self.settings.wordings)]
        return arguments

    def manifest(self, cells: list[CellRecord], evaluations: dict[str, str], usage: Usage) -> Manifest:
        return Manifest(
            name=self.name,
            sweep_file=self.config.sweep_file,
            arguments=self._arguments(),
            updated=datetime.now(UTC).isoformat(timespec="seconds"),
            notes=self.notes(),
            settings=self.settings,
            versions=self.versions,
            computed=usage.computed,
            reused=usage.reused,
            device_seconds=round(usage.device_seconds, 1),
            rechecked=usage.rechecked,
            recheck_seconds=round(usage.recheck_seconds, 1),
            models=self.records,
            candidates=self.candidates,
            known_siblings=self.known_siblings,
            tasks=self.task_records,
            cells=cells,
            evaluations=evaluations,
            training=self.training,
            left_out=self.left_out,
            training_notes=self.training_notes,
            corrected=self.corrected,
        )
