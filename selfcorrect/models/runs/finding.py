"""Turns the folders and tables given to --runs into checkpoints, each with its arm, seed, step and base model."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.models.layout import other_format
from selfcorrect.models.naming import beside_step, checkpoint_of, is_part, step_of_folder
from selfcorrect.models.runs.folders import (
    SavedModel,
    base_recorded,
    is_copy,
    is_reward_model,
    saved_under,
    without_copy_words,
)
from selfcorrect.models.runs.table import MAX_CHECKPOINTS, RunsTableRow, read_runs_table
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.models.runs.unfinished import why_unfinished

_SEED = re.compile(r"[-_. ]*(?<![a-z])seed[-_= ]?(\d{1,18})(?!\d)", re.IGNORECASE)
_HOLDS_CHECKPOINTS = re.compile(r"_actor|checkpoints?|ckpts?", re.IGNORECASE)
_UNNAMED = re.compile(r"(?:(?:final|last|best|checkpoint|ckpt|model|epoch[-_]?\d+)[-_]?)+", re.IGNORECASE)
_EPOCH = re.compile(r"[-_. ]*(?<![a-z])epoch[-_=]?\d+", re.IGNORECASE)
# A size is left out of an arm's name, so that the arm has one curve over all sizes.
_SIZE = re.compile(r"\d+(?:[._]\d+)?[mb]", re.IGNORECASE)


@dataclass(frozen=True)
class FoundCheckpoint:
    name: str
    model: Path
    run: Path  # Its run's folder, followed by the run's label if several share that folder.
    arm: str
    seed: int
    step: int | None
    base: str | None = None
    record: TrainerRecord = field(default_factory=TrainerRecord)


@dataclass(frozen=True)
class Runs:
    checkpoints: Sequence[FoundCheckpoint] = ()
    notes: Sequence[str] = ()
    roots: Sequence[Path] = ()  # The folders that were searched.
    left_out: Sequence[FoundCheckpoint] = ()  # The checkpoints that cannot be measured as they are.


def _arm_and_seed(run: Path, root: Path) -> tuple[str, int]:
    """Read the arm and seed from the path below `root` or, if that names no arm, from the nearest folder above it."""
    arm: list[str] = []
    seed = None
    for folder in (run, *run.parents):
        if (named := _SEED.search(folder.name)) and seed is None and (not arm or folder.is_relative_to(root)):
            seed = int(named[1])
        if arm and (folder == root or not folder.is_relative_to(root)):
            break
        name = _SEED.sub("", folder.name).strip("-_. ")
        if name and not (_HOLDS_CHECKPOINTS.fullmatch(name) or _SIZE.fullmatch(name)):
            arm.insert(0, name)
    return "/".join(arm) or "run", seed or 0


def _label(folder: Path) -> str:
    """Return the name that tells apart runs in one folder, such as dpo in dpo-step500.

    Epochs and losses are ignored.
    """
    before, after = beside_step(_EPOCH.sub("", folder.name))
    is_name = not (re.search(r"\d", _SEED.sub("", after)) or is_part(after.strip("-_. ")))
    label = (before.rstrip("-_. ") + (after if is_name else "")).strip("-_. ")
    return "" if is_part(label) else label


def _above(folder: Path) -> Path:
    return next((each for each in folder.parents if not _HOLDS_CHECKPOINTS.fullmatch(each.name)), folder.parent)


def run_folder_of(model: Path) -> Path:
    """Return `FoundCheckpoint.run` for a checkpoint whose folder is gone, from its path alone."""
    folder = checkpoint_of(model)
    return _above(folder) / _label(folder)


def _by_run(saved: Sequence[SavedModel]) -> dict[tuple[Path, str], list[SavedModel]]:
    """Group the saved models by their run's folder and label. A best or final copy goes with the run beside it."""
    labels = defaultdict(set)
    for each in (each for each in saved if each.step is not None):
        labels[_above(each.folder)].add(_label(each.folder))
    runs = defaultdict(list)
    for each in saved:
        folder, label = _above(each.folder), _label(each.folder)
        if each.step is None:
            is_final = is_copy(each.folder.name) or _UNNAMED.fullmatch(each.folder.name)
            if each.folder in labels or not (folder in labels or is_final):
                folder = each.folder
        elif is_copy(folder.name) and _above(folder) in labels:
            folder = _above(folder)
        # Beside dpo-worst-step5, the name dpo-best-step5 is an arm's.
        rest, others = without_copy_words(label), labels.get(folder, set()) - {label}
        if rest in others or (is_copy(label) and all(map(is_copy, others))):
            label = rest
        runs[folder, label].append(each)
    return runs


def _lacks_weights(saved: SavedModel) -> str:
    names = [path.name for pattern in ("*", "*/*") for path in saved.folder.glob(pattern)]
    return f"they have {what}" if (what := other_format(names)) else "they have no weights yet."


def _is_merged(saved: SavedModel) -> bool:
    return "merged" in saved.folder.name.casefold()


class _Finder:
    def __init__(self, stated: Sequence[RunsTableRow], roots: Sequence[Path], measured: Collection[Path]) -> None:
        # With several roots, names and arms begin where their paths part.
        self._above = Path(os.path.commonpath([root.parent for root in roots] or [Path()]))
        self._top = roots[0] if len(roots) == 1 else self._above
        self._stated, self._measured = sorted(stated, key=lambda each: len(each.path.parts)), measured
        self.left_out: defaultdict[str, list[FoundCheckpoint]] = defaultdict(list)  # Both are keyed by the reason.
        self.ignored: defaultdict[str, list[FoundCheckpoint]] = defaultdict(
            list
        )  # Their runs lose nothing without these.

    def _apply_table(self, found: FoundCheckpoint) -> FoundCheckpoint:
        """Apply the user's table to a checkpoint. The row for the nearest folder wins."""
        for each in self._stated:
            if not each.base and found.model.resolve().is_relative_to(each.path):
                given = {"arm": each.arm, "seed": each.seed, "step": each.step}
                found = replace(found, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
        bases = [
            each
            for each in self._stated
            if each.base and each.arm in (None, found.arm) and each.seed in (None, found.seed)
        ]
        bases.sort(key=lambda each: each.how_specific, reverse=True)
        if rivals := [
            each for each in bases if each.how_specific == bases[0].how_specific and each.base != bases[0].base
        ]:
            raise rivals[0].row.error(f"an earlier row gives {found.name} another base. Tell them apart by arm or seed")
        return replace(found, base=bases[0].base) if bases else found

    def _read(self, found: FoundCheckpoint, saved: SavedModel, folder: Path) -> FoundCheckpoint | None:
        """Add a checkpoint's base and its trainer's record, unless its name and that record disagree on its step."""
        record = TrainerRecord.read(found.model)
        step = step_of_folder(found.model) if saved.step is None else saved.step
        found = self._apply_table(replace(found, base=base_recorded(found.model, folder), step=None))
        if found.step is not None:
            # A table that renumbers steps joins several stages of training, whose logs do not continue one another.
            return replace(found, record=record if record.step in (None, found.step) else TrainerRecord())
        if step is not None and record.step not in (None, step):
            why = "their names and their trainer_state.json give different steps. A table can say which is right."
            self.left_out[why].append(replace(found, step=step))
            return None
        return replace(found, step=step, record=record)

    def _in_run(self, folder: Path, label: str, saved: Sequence[SavedModel]) -> Iterator[FoundCheckpoint]:
        arm, seed = _arm_and_seed(folder / label, self._top)
        stepped = sorted(
            (each for each in saved if each.step is not None and each.model), key=lambda each: each.step or 0
        )
        steps, records = {each.step for each in stepped}, dict[int | None, TrainerRecord]()
        unmerged = {each.step for each in saved if each.model and not _is_merged(each)}
        for each in sorted(saved, key=lambda each: each.step is None):
            name = each.folder.relative_to(self._above).as_posix()
            named = FoundCheckpoint(name, each.model or each.folder, folder / label, arm, seed, each.step)
            if each.model is None:
                # OpenRLHF saves each step twice, once as shards. verl deletes old weights, and leaves their folder.
                if each.step not in steps and not _holds_any(each.folder, self._measured):
                    self.left_out[_lacks_weights(each)].append(self._apply_table(named))
            elif is_reward_model(each.model):
                self.ignored["they are reward models."].append(named)
            elif why := why_unfinished(each, stepped[-2] if len(stepped) > 1 and each is stepped[-1] else None):
                why = f"they seem to be unfinished: {why}. The same command adds them later."
                self.left_out[why].append(self._apply_table(named))
            elif found := self._read(named, each, folder):
                same_step = records.get(found.step) if each.step is None else None
                if found.step is None and steps:
                    self.left_out["they have no step. A table can give them one."].append(found)
                elif _is_merged(each) and found.step == each.step and each.step in unmerged:
                    self.ignored["they are merged from a checkpoint beside them."].append(found)
                # Otherwise it is a copy of that checkpoint.
                elif same_step is None or same_step.difference_from(found.record):
                    if each.step is not None:
                        records[found.step] = found.record
                    yield found

    def under(self, root: Path) -> Iterator[FoundCheckpoint]:
        for (folder, label), saved in _by_run(saved_under(root) if root.is_dir() else []).items():
            yield from self._in_run(folder, label, saved)


def _holds_any(folder: Path, paths: Collection[Path]) -> bool:
    folder = folder.resolve()
    return any(path.is_relative_to(folder) for path in paths)


def find_runs(paths: Sequence[Path], measured: Collection[Path] = ()) -> Runs:
    """Find the checkpoints in `paths`, which are folders to search and tables that list such folders.

    `measured` are the checkpoints that the sweep has answers for. Their folders may be empty or gone by now.
    """
    if absent := [path for path in paths if not (path.exists() or _holds_any(path, measured))]:
        raise InputError(f"--runs takes a folder or a table, and there is none at {absent[0]}.")
    notes: list[str] = []
    tables = [path for path in paths if path.exists() and not path.is_dir()]
    stated = [each for path in tables for each in read_runs_table(path, notes)]
    if lacking := [each for each in stated if not (each.base or each.path.is_dir() or _holds_any(each.path, measured))]:
        raise lacking[0].row.error(f"there is no folder {lacking[0].path}")
    roots = [path.resolve() for path in paths if path not in tables]
    roots = list(dict.fromkeys([*roots, *(each.path for each in stated if not each.base)]))
    roots = [root for root in roots if not any(other in root.parents for other in roots)]
    finder, bases = _Finder(stated, roots, measured), {each.path for each in stated if each.base}
    found = [each for root in roots for each in finder.under(root) if each.model.resolve() not in bases]
    for why, models in (finder.left_out | finder.ignored).items():
        notes.append(f"Left out: {listed([each.name for each in models])}, as {why}")
    if not (found or any(_holds_any(root, measured) for root in roots)):
        where = listed(list(map(str, paths)))
        raise InputError(" ".join([f"--runs found no checkpoint, such as checkpoint-100, in {where}.", *notes]))
    if len(found) > MAX_CHECKPOINTS:
        raise InputError(
            f"--runs found more than the limit of {MAX_CHECKPOINTS:,} checkpoints. Give a folder further in."
        )
    found.sort(key=lambda each: (each.arm, each.seed, each.step or 0))
    return Runs(found, notes, roots, [each for models in finder.left_out.values() for each in models])
