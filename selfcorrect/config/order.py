"""What the driver is asked to run, with every name looked up and every option given to its owner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from selfcorrect.config.options import MakingOptions, VerdictOptions
from selfcorrect.models.runs.finding import Runs
from selfcorrect.models.spec import ModelSpec
from selfcorrect.store.manifest import Settings, SweepEngine
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.examples import Example
from selfcorrect.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Order:
    settings: Settings  # Its tasks and conditions are those that the user narrowed the grid to, if any.
    tasks: Mapping[str, TaskSpec]  # By the name or path that finds each again.
    starter_folder: Path
    prompt_names: Collection[str]  # Files that --prompts may hold, although none of these tasks reads them.
    sweep_file: str | None = None
    source_files: Mapping[str, str | None] = field(default_factory=dict)  # As the manifest keeps them.
    arguments: list[str] | None = None  # As the manifest keeps them.
    conditions: Sequence[str] = ()  # The sweep's own list.
    stored_conditions: Mapping[str, Collection[str]] = field(default_factory=dict)  # By task, as it last ran.
    asked_wordings: int | None = None  # As given to --wordings.
    asked_verdicts: VerdictOptions = field(default_factory=VerdictOptions)  # As a user last gave them.
    engine: SweepEngine | None = None  # As asked for or stored. None leaves it to the planner.
    models: Sequence[ModelSpec] = ()
    runs: Runs = field(default_factory=Runs)
    recipe: Recipe | None = None
    candidates: Sequence[ModelSpec] = ()
    probes: int = 0
    known_models: Sequence[ModelSpec] = ()  # Of all the sweep's presets.
    making: MakingOptions | None = None  # Given where sizes may be made.
    general_text: Callable[[DataSource], tuple[str, list[Example]]]  # To heal them with, and its name.
    # Models that a name alone would not find.
    objects: Mapping[str, ModelSpec] = field(default_factory=dict)
