"""Sorts the checkpoints on disk, and those that a sweep measured before, into training runs.

A run that was restarted from scratch has the arm, the seed and often the folder of the one before. Such runs are kept
apart, as attempts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.store.training_runs import RunCheckpoint, TrainingRun

Place = tuple[str, str, int]  # A base, an arm and a seed.
_UNCHECKED = (
    "Its trainer saved no log that shows whether its later checkpoints continue those that were deleted. They are "
    "taken for one run. If it was begun again, give the sweep another --name."
)


@dataclass(frozen=True)
class Attempt:
    """One of the training runs that share a base model, an arm and a seed."""

    run: TrainingRun
    number: int | None  # The latest attempt has no number, and keeps the arm's name.
    difference: str | None  # How it differs from the latest.


def _place_of(run: TrainingRun) -> Place:
    return run.base, run.arm, run.seed


def _difference(one: TrainingRun, other: TrainingRun) -> str | None:
    """Return what shows that these are two different runs, or None if they could be one."""
    if one.has_base and other.has_base and one.base != other.base:
        return "their base models"
    if difference := one.record.difference_from(other.record):
        return difference
    if not (one.steps and other.steps):
        return "their weights"
    if shared := sorted(set(one.steps) & set(other.steps)):
        return f"their weights at step {shared[0]:,}"
    return None


def _absorb(run: TrainingRun, other: TrainingRun) -> None:
    """Merge the checkpoints and records of `other` into `run`."""
    if changed := run.record.changed_schedule(other.record):
        run.notes.append(f"It was resumed with another {listed(changed)}. Its log goes on unbroken, so it is one run.")
    run.notes = list(dict.fromkeys([*run.notes, *other.notes]))
    run.record, run.checkpoints = run.record.joined(other.record), [*run.checkpoints, *other.checkpoints]
    run.folders = list(dict.fromkeys([*run.folders, *other.folders]))
    run.base, run.has_base, run.family = other.base, other.has_base, other.family


def _without_copies(found: Sequence[TrainingRun]) -> list[TrainingRun]:
    """Drop checkpoints that are copies of others. Two at the same step with different weights are an error."""
    kept: defaultdict[object, list[TrainingRun]] = defaultdict(list)
    for run in sorted(found, key=lambda run: len(run.checkpoints[0].name)):
        (checkpoint,) = run.checkpoints
        same_step = kept[_place_of(run), checkpoint.step]
        if any(other.checkpoints[0].weights == checkpoint.weights for other in same_step):
            continue
        if twin := next((other for other in same_step if not other.record.difference_from(run.record)), None):
            step = "no step" if checkpoint.step is None else f"step {checkpoint.step:,}"
            raise InputError(
                f"{twin.checkpoints[0].name} and {checkpoint.name} would both be {run.arm}, seed {run.seed}, {step}. "
                "Move one, or give --runs a table too, with the columns path, arm, seed and step."
            )
        same_step.append(run)
    return sorted((run for same_step in kept.values() for run in same_step), key=lambda run: run.steps)


class RunSorter:
    """Groups checkpoints into training runs.

    `found` holds one run for each checkpoint on disk, and `stored` holds the runs that the sweep knows. `sort` changes
    the stored runs in place, and leaves all runs in `runs`.
    """

    def __init__(self, stored: Sequence[TrainingRun], found: Sequence[TrainingRun], roots: Sequence[Path]) -> None:
        self.runs, self._roots = list(stored), roots
        self._on_disk = {(each.checkpoints[0].location, each.checkpoints[0].weights) for each in found}
        self._earlier = self._match(found)
        self._found = _without_copies(found)
        for name in self._earlier.keys() - {each.checkpoints[0].name for each in self._found}:
            self._take_out(name)

    def is_on_disk(self, checkpoint: RunCheckpoint) -> bool:
        return (checkpoint.location, checkpoint.weights) in self._on_disk

    def is_lost(self, checkpoint: RunCheckpoint) -> bool:
        """Return whether a checkpoint was deleted or overwritten, as opposed to lying outside the folders of --runs."""
        location = checkpoint.location
        return not self.is_on_disk(checkpoint) and (self._is_searched(location) or not location.exists())

    def _is_searched(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self._roots)

    def _match(self, found: Sequence[TrainingRun]) -> dict[str, tuple[TrainingRun, RunCheckpoint]]:
        """Return the stored run and checkpoint for each checkpoint on disk, by name. They are matched by weights."""
        by_weights, matches = defaultdict(list), {}
        for run in self.runs:
            for entry in run.checkpoints:
                by_weights[entry.weights].append((run, entry))
        for current in (entry.checkpoints[0] for entry in found):
            same_weights = by_weights[current.weights]
            here = [pair for pair in same_weights if pair[1].location == current.location]
            # All runs from one base have the same weights at step 0.
            moved = [
                pair for pair in same_weights if self.is_lost(pair[1]) and current.step in (None, pair[1].step or None)
            ]
            for run, stored in (here or moved)[:1]:
                current.step = stored.step if current.step is None else current.step
                stored.location, current.measured_as = current.location, stored.measured_as
                matches[current.name] = run, stored
        return matches

    def _take_out(self, name: str) -> tuple[TrainingRun, RunCheckpoint]:
        """Remove the stored checkpoint that matches this name from its run, and return both."""
        run, before = self._earlier[name]
        run.checkpoints = [each for each in run.checkpoints if each is not before]
        return run, before

    def _forget_record(self, run: TrainingRun) -> None:
        """Clear the trainer's record of a run that is all on disk, since a table may have relabelled its files."""
        if all(map(self.is_on_disk, run.checkpoints)):
            run.record = TrainerRecord()
            for checkpoint in run.checkpoints:
                checkpoint.record_hash = ""

    def _new_place(self, run: TrainingRun) -> Place | None:
        """Return the base, arm and seed that a stored run has now, or None if --runs does not ask for it."""
        matched = [found for found in self._found if self._earlier.get(found.checkpoints[0].name, [None])[0] is run]
        in_same_folder = [found for found in self._found if found.folders[0] in run.folders]
        places = list(dict.fromkeys(map(_place_of, matched or in_same_folder)))
        if places and _place_of(run) not in places:
            return places[-1]
        is_searched = any(self._is_searched(found.location) for found in run.checkpoints)
        return _place_of(run) if places or is_searched else None

    def _why_apart(self, run: TrainingRun, new: TrainingRun) -> str | None:
        """Return why the new checkpoints cannot continue this run, or None if they can."""
        if difference := _difference(run, new):
            return difference
        if self._is_unchecked(run, new) and new.steps[0] < run.steps[-1]:
            return f"the order of their steps, as step {new.steps[0]:,} was saved after step {run.steps[-1]:,}"
        return None

    def _is_unchecked(self, run: TrainingRun, new: TrainingRun) -> bool:
        """Return whether neither a log nor a checkpoint on disk links a stored run to the new checkpoints."""
        return not (run.record.shares_log_with(new.record) or any(map(self.is_on_disk, run.checkpoints)))

    def _new_runs(self, found: Sequence[TrainingRun], stored: Sequence[TrainingRun]) -> list[TrainingRun]:
        """Put known checkpoints back into their stored runs. Return the others as new runs, oldest first."""
        groups: list[TrainingRun] = []
        for each in found:
            (now,) = each.checkpoints
            if now.name in self._earlier:
                run, before = self._take_out(now.name)
                is_unchanged = (before.record_hash, before.step) == (now.record_hash, now.step)
                fits = now.step not in run.steps and not run.record.difference_from(each.record)
                if any(run is other for other in stored) and (is_unchanged or fits):
                    _absorb(run, each)
                    continue
            if group := next((group for group in reversed(groups) if not _difference(group, each)), None):
                _absorb(group, each)
            else:
                groups.append(each)
        return sorted(groups, key=lambda group: max(_written_at(each.location) for each in group.checkpoints))

    def _join(self, runs: list[TrainingRun], new: TrainingRun) -> None:
        """Add new checkpoints to the last run that they fit. Only a log can show that an earlier one was resumed."""
        for run in reversed(runs):
            if (run is runs[-1] or run.record.shares_log_with(new.record)) and not self._why_apart(run, new):
                if self._is_unchecked(run, new):
                    run.notes.append(_UNCHECKED)
                _absorb(run, new)
                return
        runs.append(new)

    def _attempts(self, runs: Sequence[TrainingRun]) -> Iterator[Attempt]:
        latest = ([run for run in runs if any(map(self.is_on_disk, run.checkpoints))] or runs)[-1]
        for number, run in enumerate(runs, 1):
            if run is latest:
                yield Attempt(run, None, None)
            else:
                yield Attempt(run, number, self._why_apart(run, latest) or "the checkpoints that they have saved")

    def sort(self) -> list[Attempt]:
        """Return the runs that --runs asks for."""
        found, unmoved, renamed = (defaultdict[Place, list[TrainingRun]](list) for _ in range(3))
        for each in self._found:
            found[_place_of(each)].append(each)
        others = []
        for run in self.runs:
            if not run.checkpoints:
                continue
            if (place := self._new_place(run)) is None:
                others.append(run)
            else:
                self._forget_record(run)
                (unmoved if place[1:] == (run.arm, run.seed) else renamed)[place].append(run)
                _, run.arm, run.seed = place
        places = dict.fromkeys([*found, *unmoved, *renamed])
        new = {place: self._new_runs(found[place], unmoved[place] + renamed[place]) for place in places}
        attempts: list[Attempt] = []
        for place in places:
            runs = [run for run in unmoved[place] if run.checkpoints]
            for run in (each for each in renamed[place] + new[place] if each.checkpoints):
                self._join(runs, run)
            attempts += self._attempts(runs) if runs else ()
        self.runs = [*(run for run in others if run.checkpoints), *(each.run for each in attempts)]
        return attempts


def _written_at(folder: Path) -> float:
    return max((path.lstat().st_mtime for path in folder.glob("*")), default=0)
