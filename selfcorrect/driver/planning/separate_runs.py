"""Keeps checkpoints that are named one by one off each other's curves, if their trainers' records disagree."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.contents import FolderFiles
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.store.manifest import ModelRecord


class SeparateRuns:
    """The checkpoints of one family and size form one curve, so those of another run get a family of their own."""

    def __init__(self) -> None:
        self._records: dict[Path, TrainerRecord] = {}

    def _record(self, folder: Path, step: int | None) -> TrainerRecord | None:
        """A checkpoint that was given another step than its trainer's is placed on the user's word."""
        if folder not in self._records:
            self._records[folder] = TrainerRecord.read(folder)
        return self._records[folder] if step is not None and self._records[folder].step == step else None

    def _difference(self, record: TrainerRecord, run: Sequence[ModelRecord]) -> str | None:
        """The run's last checkpoint with a record stands for the others, which agree with it."""
        for each in sorted(run, key=lambda each: each.step or 0, reverse=True):
            if other := self._record(Path(each.locations[-1]), each.step):
                difference = record.difference_from(other)
                return difference and f"It differs from {each.name} in {difference}"
        return None

    def place(self, model: ResolvedModel, grid: Sequence[ModelRecord]) -> ResolvedModel:
        files = model.checkpoint.locations[-1] if model.checkpoint else None
        if not (isinstance(files, FolderFiles) and (record := self._record(files.path, model.step))):
            return model
        others = [each for each in grid if each.size == model.size and each.locations and each.name != model.name]
        family, differences = model.family, []
        while difference := self._difference(record, [each for each in others if each.family == family]):
            differences.append(difference)
            family = f"{model.family} (run {len(differences) + 1})"
        if not differences:
            return model
        remark = f"{differences[0]}, so it is kept as another training run, in the family {family}."
        return replace(model, family=family, remarks=(*model.remarks, remark))
