"""Reads what a trainer saved beside a checkpoint's weights, to tell whether two checkpoints are from one run."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from selfcorrect.common.files import digest
from selfcorrect.common.formatting import listed
from selfcorrect.models.contents import ADAPTER_CONFIG
from selfcorrect.models.runs.folders import read_settings

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
# These fields of transformers' TrainerState, and the `episode` that TRL adds, only grow as a run goes on.
_COUNTERS = "global_step", "epoch", "episode", "total_flos", "num_input_tokens_seen"
# These follow from the log, or say where and with which libraries a job ran. They change when a run is resumed or
# saved for the last time. Every other field must agree, whether we know it or not.
_HARMLESS = re.compile(
    r"""best_(metric|global_step|model_checkpoint) | is_(local|world)_process_zero | TrainerControl | attributes
    | _.* | (transformers|peft)_version | (torch_)?dtype | architectures | use_cache | inference_mode
    | (output|logging)_dir | overwrite_output_dir | resume_from_checkpoint | run_name | report_to | save_total_limit
    | local_rank | disable_tqdm | push_to_hub.* | (hub|ddp|vllm_server)_.* | dataloader_num_workers""",
    re.VERBOSE,
)
# A run may be resumed to train for longer, or to save more often.
_SCHEDULE = {"max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"}
_HASH_LENGTH = 8
_MAX_ARGUMENTS_BYTES = 2**20


class _Inert:
    """Stands in for any class or function that a pickle names, and only stores its arguments and state."""

    arguments: tuple[object, ...] = ()
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle without importing or running any code that it names."""

    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})


def _plain(value: object) -> Any:
    """Return a setting as JSON holds it, without its harmless parts."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items() if not _HARMLESS.fullmatch(str(name))}
    if isinstance(value, list | tuple):  # peft writes sets as lists, in an order that differs between processes.
        items = list(map(_plain, value))
        return sorted(items) if all(isinstance(each, str) for each in items) else items
    if isinstance(value, _Inert):  # An enumeration's member has its value as an argument.
        return _plain(value.arguments)
    return value if isinstance(value, str | int | float) else None


def _training_arguments(path: Path) -> dict[str, Any]:
    """Return the TrainingArguments that torch.save wrote, or nothing if they cannot be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
            with archive.open(name) as file:
                saved = _InertUnpickler(io.BytesIO(file.read(_MAX_ARGUMENTS_BYTES))).load()
        return dict(_plain(saved.state if isinstance(saved, _Inert) else saved))
    except Exception:  # A damaged pickle can raise anything.
        return {}


def _short_hash(value: object) -> str:
    return digest(value)[:_HASH_LENGTH]


def _log_hashes(entries: list[object]) -> str:
    """Hash each log entry up to the summary that ends a finished run, which the log of a resumed run lacks."""
    hashes = []
    for entry in entries:
        if isinstance(entry, dict) and {"train_loss", "total_flos"} <= entry.keys():
            break
        hashes.append(_short_hash(entry))
    return "".join(hashes)


class TrainerRecord(BaseModel, frozen=True):
    """The trainer's state, its arguments and the model's configuration. Settings may be secret, so they are hashed."""

    log: str = ""  # The hashes of the entries of `log_history`, one after another.
    counters: dict[str, float] = {}
    settings: dict[str, dict[str, str]] = {}  # The keys are a file, and then a field in it.

    @classmethod
    def read(cls, model: Path) -> "TrainerRecord":
        state = read_settings(model / _STATE)
        counters = {name: state.pop(name) for name in _COUNTERS if isinstance(state.get(name), int | float)}
        log = _log_hashes(state.pop("log_history")) if isinstance(state.get("log_history"), list) else ""
        files = {name: _plain(read_settings(model / name)) for name in ("config.json", ADAPTER_CONFIG)}
        files |= {_STATE: _plain(state), _ARGUMENTS: _training_arguments(model / _ARGUMENTS)}
        settings = {file: {name: _short_hash(each) for name, each in fields.items()} for file, fields in files.items()}
        return cls(
            log=log,
            counters={name: count for name, count in counters.items() if 0 <= count < 1e300},
            settings={file: fields for file, fields in settings.items() if fields},
        )

    @property
    def step(self) -> float | None:
        return self.counters.get("global_step")

    def _in_order(self, other: "TrainerRecord") -> list["TrainerRecord"]:
        return sorted([self, other], key=lambda each: (each.step or 0, len(each.log)))

    def _changed_settings(self, other: "TrainerRecord") -> list[tuple[str, str]]:
        """Return the file and name of each changed field. Libraries add fields, so new ones count only in the state."""
        changed = []
        for file in sorted(self.settings.keys() & other.settings.keys()):
            ours, theirs = self.settings[file], other.settings[file]
            names = ours.keys() | theirs.keys() if file == _STATE else ours.keys() & theirs.keys()
            changed += [(file, name) for name in sorted(names) if ours.get(name) != theirs.get(name)]
        return changed

    def shares_log_with(self, other: "TrainerRecord") -> bool:
        """Return whether the later checkpoint's log continues the earlier one's, which shows it was trained from it."""
        earlier, later = self._in_order(other)
        return bool(earlier.log) and later.log.startswith(earlier.log)

    def changed_schedule(self, other: "TrainerRecord") -> list[str]:
        return sorted({name for _, name in self._changed_settings(other)} & _SCHEDULE)

    def difference_from(self, other: "TrainerRecord") -> str | None:
        """Return the fields that show the two checkpoints to be from different runs, or None if there are none."""
        earlier, later = self._in_order(other)
        fields = [name for name, count in earlier.counters.items() if later.counters.get(name, count) < count]
        if not later.log.startswith(earlier.log):
            fields.append("log_history")
        may_change = _SCHEDULE if self.shares_log_with(other) else set()
        changed = [(_STATE, name) for name in fields] + self._changed_settings(other)
        named = [f"{name} in {file}" for file, name in changed if name not in may_change]
        return listed(named) if named else None

    def joined(self, other: "TrainerRecord") -> "TrainerRecord":
        """Return the record of a run that has both checkpoints."""
        earlier, later = self._in_order(other)
        return later.model_copy(update={"settings": earlier.settings | later.settings})
