"""training_runs.json, which lists every checkpoint of the user's training runs that a sweep has ever measured.

Trainers delete old checkpoints. This file keeps what is needed to find their stored answers, and to tell a run from a
later one in the same folder.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest, write_atomically
from selfcorrect.models.contents import is_weights
from selfcorrect.models.runs.finding import run_folder_of
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.store.manifest import Manifest, ModelRecord, Settings
from selfcorrect.store.sweep_folder import SweepFolder

_FILE_NAME = "training_runs.json"


def weights_hash(file_hashes: dict[str, str]) -> str:
    return digest(sorted(each for name, each in file_hashes.items() if is_weights(name)))


def measuring_key(settings: Settings, versions: dict[str, str]) -> str:
    """Return a key for all that a fingerprint depends on besides the model's files."""
    return f"{settings.engine} {versions.get('engine')} {settings.dtype}"


class RunCheckpoint(BaseModel):
    name: str
    location: Path
    weights: str
    step: int | None
    record_hash: str = ""  # A hash of its TrainerRecord.
    measured_as: dict[str, ModelRecord] = {}  # The keys come from `measuring_key`.


class TrainingRun(BaseModel):
    arm: str
    seed: int
    base: str  # A model's name or, if the base is not known, a family and size.
    has_base: bool  # Whether `base` names a model.
    family: str | None
    folders: list[Path]
    checkpoints: list[RunCheckpoint]
    record: TrainerRecord = TrainerRecord()
    notes: list[str] = []  # Sentences that refer to the run as "it".

    @property
    def steps(self) -> list[int]:
        return sorted(each.step for each in self.checkpoints if each.step is not None)


_RUNS = TypeAdapter(list[TrainingRun])


def _add_from_manifest(runs: list[TrainingRun], manifest: Manifest) -> None:
    """Add the manifest's models to `runs`.

    Its records are the newest: a model may change dtype while it is measured.
    """
    known = {(each.weights, at): each for run in runs for each in run.checkpoints for at in (each.location, each.step)}
    key = measuring_key(manifest.settings, manifest.versions)
    added: dict[object, TrainingRun] = {}
    for model in manifest.models:
        if not (model.origin and model.locations) or model.origin.training:
            continue
        weights, location = weights_hash(model.file_hashes[len(model.locations) - 1]), Path(model.locations[-1])
        checkpoint = known.get((weights, location)) or known.get((weights, model.step))
        if not checkpoint:
            checkpoint = RunCheckpoint(name=model.name, location=location, weights=weights, step=model.step)
            folder, base = run_folder_of(location), model.origin.base
            run = TrainingRun(
                arm=model.arm or folder.name,
                seed=model.origin.seed,
                base=base,
                has_base=any(each.name == base for each in manifest.models),
                family=model.family and model.family.removesuffix(f" {model.arm}"),
                folders=[],
                checkpoints=[],
            )
            run = added.setdefault((base, model.arm, run.seed), run)
            run.folders = list(dict.fromkeys([*run.folders, folder]))
            run.checkpoints.append(checkpoint)
        checkpoint.measured_as[key] = model
    runs += added.values()


def stored_runs(folder: SweepFolder) -> list[TrainingRun]:
    path = folder.path / _FILE_NAME
    try:
        runs = _RUNS.validate_json(path.read_bytes()) if path.is_file() else []
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged. Restore it, or delete it: the sweep then keeps only the checkpoints that are on disk "
            "or in its tables."
        ) from error
    with suppress(InputError):
        _add_from_manifest(runs, folder.manifest())
    return runs


def measured_locations(folder: SweepFolder) -> list[Path]:
    return [each.location for run in stored_runs(folder) for each in run.checkpoints]


def write_runs(folder: SweepFolder, runs: Sequence[TrainingRun]) -> None:
    if runs:
        write_atomically(folder.path / _FILE_NAME, _RUNS.dump_json(list(runs), indent=1))
