"""Defines presets and the fields of a sweep. It imports no heavy library, so that --help answers at once."""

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
    """A named choice of models, data and limits. The options of a run override its fields.

    Args:
        models: Hub ids, folders, or `Model`, `Checkpoints`, `ServedModel` and `ScriptedModel` objects.
        candidates: Models that may be added as probes. The other checkpoints of the grid's own runs
            are candidates without being listed.
        about: One line, shown when the preset runs.
        limit: About how many items each task gets. By default, all.
        cot_tokens: The most tokens of reasoning.
        starter: Use the model-written starter items unless --data is given.
        conditions: The conditions to run, in place of the sweep's.
        training: The training recipe, in place of the sweep's.
        options: Options by field name. Each is passed to every task or recipe that declares it.
        datasets: Short for `options={"datasets": ...}`. The next three fields are shorthands too.
        mode: The value of --mode.
        argument_model: The value of --argument-model.
        reply_models: The values of --reply-model.
        runs_on_gpus_that_hold: A number of parameters. A Ray job that names neither a preset nor a model runs this
            preset if the cluster's GPUs can hold a model of that size.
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
        """Return the preset's values for the options of tasks and recipes."""
        short = {name: getattr(self, name) for name in ("datasets", "mode", "argument_model", "reply_models")}
        return {name: value for name, value in short.items() if value and value != "scored"} | dict(self.options)


@dataclass(frozen=True, kw_only=True)
class SweepDefinition:
    """The fields of a `Sweep`, without its methods. Internal code takes this type, so it need not import `api.py`."""

    presets: Mapping[str, Preset] = field(default_factory=dict)
    tasks: Sequence["str | TaskSpec | Task"] = DEFAULT_TASKS
    conditions: Sequence[str] = ()
    training: Recipe | None = None

    def __post_init__(self) -> None:
        convert_fields(self, plain_names, "tasks", "conditions")
