"""The resolved configuration of a sweep. The driver gets the user's choices of what to measure from here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from selfcorrect.config.options import MakingOptions, VerdictOptions
from selfcorrect.models.runs.finding import Runs
from selfcorrect.models.spec import ModelSpec, ScriptedModel, ServedModel
from selfcorrect.store.manifest import Settings, SweepEngine
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

NO_PROBES = (
    "this sweep trains its models, and a probe would be untrained. Add sizes with --model, and RL steps with --step."
)


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """A sweep with its preset applied, its tasks looked up and its options handed to the tasks and the recipe."""

    # The settings that the manifest stores. At this stage they list only the tasks and conditions that the user named.
    settings: Settings
    tasks: Mapping[str, TaskSpec]  # The key is the task's name, or the absolute path of its file.
    conditions: Sequence[str] = ()  # The conditions that the preset or the sweep lists.
    models: Sequence[ModelSpec] = ()
    runs: Runs = field(default_factory=Runs)  # The checkpoints that --runs found.
    recipe: Recipe | None = None
    engine: SweepEngine | None = None  # The engine that was asked for or is stored. None lets the planner choose.

    probes: int = 0  # The most probes to add automatically.
    candidates: Sequence[ModelSpec] = ()
    making: MakingOptions | None = None  # How to make sizes by pruning, or None if none may be made.
    known_models: Sequence[ModelSpec] = ()  # The models and candidates of all the sweep's presets.
    model_objects: Mapping[str, ModelSpec] = field(default_factory=dict)  # Scripted and served models, by name.

    # The conditions that each task had in the last run.
    stored_conditions: Mapping[str, Collection[str]] = field(default_factory=dict)
    asked_wordings: int | None = None  # The value of --wordings.
    asked_verdicts: VerdictOptions = field(default_factory=VerdictOptions)  # From this run, or else an earlier one.

    # These go into the manifest, so that the sweep can be repeated.
    sweep_file: str | None = None
    source_files: Mapping[str, str | None] = field(default_factory=dict)  # Checksums of the sweep and prompt files.
    arguments: list[str] | None = None


def objects_among(*models: ModelSpec) -> dict[str, ModelSpec]:
    """Return the scripted and served models by name, since a name alone cannot be resolved to one of these."""
    return {model.id: model for model in models if isinstance(model, ScriptedModel | ServedModel)}


def as_recorded(value: object) -> Any:
    """Return an option's value as the manifest stores it. A model is stored as its name."""
    if isinstance(value, list | tuple | range):
        return list(map(as_recorded, value))
    if isinstance(value, Path):
        return str(value.resolve())
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "id", None) or repr(value)
