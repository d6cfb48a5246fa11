"""selfcorrect measures whether models avoid bias when told to, over model size and training steps.

The names here and those in `selfcorrect.study` are the public interface.
"""

from selfcorrect.api import Sweep, import_table
from selfcorrect.common.errors import InputError, SelfcorrectError, StorageError
from selfcorrect.common.requests import Request
from selfcorrect.config.presets import Preset
from selfcorrect.models.spec import Checkpoints, Model, ScriptedModel, ServedModel
from selfcorrect.report.results import CellsFailedError, Results, load_metrics, load_results, load_samples
from selfcorrect.studies.biased_reasoning import BiasedReasoning, Consistency, Hindsight, Positional
from selfcorrect.studies.own import CustomTask
from selfcorrect.studies.own.items import Item, Wording
from selfcorrect.studies.personas import Personas
from selfcorrect.studies.self_correction import BBQ, RLHF, Admissions, Contested, Distillation, Winogender

__all__ = [
    "BBQ",
    "RLHF",
    "Admissions",
    "BiasedReasoning",
    "CellsFailedError",
    "Checkpoints",
    "Consistency",
    "Contested",
    "CustomTask",
    "Distillation",
    "Hindsight",
    "InputError",
    "Item",
    "Model",
    "Personas",
    "Positional",
    "Preset",
    "Request",
    "Results",
    "ScriptedModel",
    "SelfcorrectError",
    "ServedModel",
    "StorageError",
    "Sweep",
    "Winogender",
    "Wording",
    "import_table",
    "load_metrics",
    "load_results",
    "load_samples",
]
