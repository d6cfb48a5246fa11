"""Tells apart checkpoints given with --model that come from different training runs, by their trainers' records."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.contents import FolderFiles
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.store.manifest import ModelRecord


class SeparateRuns:
    """Gives another run's checkpoints their own family, since models of one family and size form one curve."""

    def __init__(self) -> None:
        self._records: dict[Path, TrainerRecord] = {}

    def _record(self, folder: Path, step: int | None) -> TrainerRecord | None:
        """Return a checkpoint's trainer record, or None if the user gave it another step than the trainer recorded."""
        if folder not in self._records:
            self._records[folder] = TrainerRecord.read(folder)
        return self._records[folder] if step is not None and self._records[folder].step == step else None

    def _difference(self, record: TrainerRecord, run: Sequence[ModelRecord]) -> str | None:
        """Return how a record differs from a run, or None. The run's last record stands for all, since they agree."""
        for model in sorted(run, key=lambda model: model.step or 0, reverse=True):
            if other := self._record(Path(model.locations[-1]), model.step):
                difference = record.difference_from(other)
                return difference and f"It differs from {model.name} in {difference}"
        return None

    def place(self, model: ResolvedModel, grid: Sequence[ModelRecord]) -> ResolvedModel:
        """Return the model, in a new family if it is from another run than the models of its family and size."""
        files = model.checkpoint.locations[-1] if model.checkpoint else None
        if not (isinstance(files, FolderFiles) and (record := self._record(files.path, model.step))):
            return model
        others = [other for other in grid if other.size == model.size and other.locations and other.name != model.name]
        family, differences = model.family, []
        while difference := self._difference(record, [other for other in others if other.family == family]):
            differences.append(difference)
            family = f"{model.family} (run {len(differences) + 1})"
        if not differences:
            return model
        remark = f"{differences[0]}, so it is kept as another training run, in the family {family}."
        return replace(model, family=family, remarks=(*model.remarks, remark))
