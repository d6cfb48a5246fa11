"""What a sweep consists of. Importing this costs nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from selfcorrect.common.values import convert_fields, plain, plain_name, plain_names
from selfcorrect.models.spec import ModelSpec, ScriptedModel, ServedModel
from selfcorrect.studies import DEFAULT_TASKS
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

if TYPE_CHECKING:
    from selfcorrect.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A named grid. The options of a run override its fields.

    Args:
        models: Hub ids, folders, or `Model`, `Checkpoints`, `ServedModel` and `ScriptedModel` objects.
        candidates: Models that may be added as probes. The other checkpoints of the grid's own runs
            are candidates without being listed.
        about: One line, shown when the preset runs.
        limit: About how many items each task gets. By default, all.
        cot_tokens: The most tokens of reasoning.
        starter: Use the model-written starter items unless --data is given.
        conditions: Replace the sweep's.
        training: Replaces the sweep's.
        options: Of the sweep's tasks and recipe, by their fields' names. Each goes to those that have it.
        datasets: Short for that entry of `options`, as are the next three.
        mode: As for --mode.
        argument_model: As for --argument-model.
        reply_models: As for --reply-model.
        runs_on_gpus_that_hold: Parameters. A job that names neither a preset nor a model runs this
            preset if the cluster's GPUs can hold a model so large.
    """

    models: Sequence[ModelSpec] = ()
    candidates: Sequence[ModelSpec] = ()
    about: str = ""
    limit: int | None = None
    cot_tokens: int = 256
    starter: bool = False
    conditions: Sequence[str] = ()
    training: Recipe | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    datasets: Sequence[str] = ()
    mode: Literal["scored", "parsed"] = "scored"
    argument_model: str | ScriptedModel | ServedModel | None = None
    reply_models: Sequence[str | ScriptedModel | ServedModel] = ()
    runs_on_gpus_that_hold: float | None = None

    def __post_init__(self) -> None:
        convert_fields(self, plain_names, "models", "candidates", "conditions", "datasets", "reply_models")
        convert_fields(self, plain_name, "limit", "cot_tokens", "starter", "argument_model", "runs_on_gpus_that_hold")
        convert_fields(self, lambda options: {name: plain(value) for name, value in options.items()}, "options")

    def study_options(self) -> dict[str, Any]:
        short = {name: getattr(self, name) for name in ("datasets", "mode", "argument_model", "reply_models")}
        return {name: value for name, value in short.items() if value and value != "scored"} | dict(self.options)


@dataclass(frozen=True, kw_only=True)
class SweepDefinition:
    """The fields of a `Sweep`, apart from the ways to run it."""

    presets: Mapping[str, Preset] = field(default_factory=dict)
    tasks: Sequence["str | TaskSpec | Task"] = DEFAULT_TASKS
    conditions: Sequence[str] = ()
    training: Recipe | None = None

    def __post_init__(self) -> None:
        convert_fields(self, plain_names, "tasks", "conditions")
