"""Adds the checkpoints that --runs finds to a grid: as the seeds of training arms or, for a single run, as steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import counted, short_count
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.planning.attempts import Attempt, RunSorter
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.outdated import is_outdated
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.contents import FolderFiles
from selfcorrect.models.runs.finding import FoundCheckpoint, Runs
from selfcorrect.models.spec import Model, ModelSpec
from selfcorrect.store.arms import checkpoints_in_words
from selfcorrect.store.manifest import LeftOut, ModelRecord, Origin, arm_name
from selfcorrect.store.training_runs import (
    RunCheckpoint,
    TrainingRun,
    measuring_key,
    stored_runs,
    weights_hash,
    write_runs,
)

LookUp = Callable[[Sequence[ModelSpec]], list[ResolvedModel]]


@dataclass(frozen=True)
class _Placed:
    """A checkpoint with the name, family and size that it has in the grid."""

    checkpoint: RunCheckpoint
    name: str
    family: str | None
    size: int | None  # It is set if the checkpoint takes its base model's size.
    origin: Origin
    model: ResolvedModel | None  # The model, or None if its files are gone.


@dataclass(frozen=True)
class PlacedRuns:
    """The user's training runs, sorted and looked up, ready to be added to a grid."""

    runs: list[TrainingRun]  # All that the sweep knows, whether or not --runs asks for them now.
    bases: list[ResolvedModel] = field(default_factory=list)
    checkpoints: list[_Placed] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def models(self) -> list[ResolvedModel]:
        return [*self.bases, *(each.model for each in self.checkpoints if each.model)]


def _look_up_bases(names: Iterable[str], look_up: LookUp, notes: list[str]) -> dict[str, ResolvedModel]:
    bases = {}
    for name in dict.fromkeys(names):
        try:
            (bases[name],) = look_up([Model(name, step=0)])
        except InputError as error:
            notes.append(f"The runs from {name} have no step 0, since {error}")
    return bases


def _checkpoint(found: FoundCheckpoint, model: ResolvedModel) -> RunCheckpoint:
    files = model.checkpoint.locations[-1] if model.checkpoint else FolderFiles.read(found.model)
    return RunCheckpoint(
        name=found.name,
        location=found.model.resolve(),
        weights=weights_hash(files.hashed),
        step=found.step,
        record_hash=digest(found.record.model_dump()),
    )


def _one_run_each(
    pairs: Sequence[tuple[FoundCheckpoint, ResolvedModel]], bases: Mapping[str, ResolvedModel]
) -> Iterator[tuple[TrainingRun, ResolvedModel]]:
    """Yield a run of one checkpoint for each that was found.

    A damaged checkpoint takes its size from others of its run. A run that does not name its base model takes that of
    the other runs of its arm, if they agree.
    """
    intact = {found.run: model for found, model in pairs if model.size}
    bases_of_arm: defaultdict[object, set[str | None]] = defaultdict(set)
    for found, model in pairs:
        bases_of_arm[found.arm, intact.get(found.run, model).size] |= {found.base} & bases.keys()
    for found, model in pairs:
        reference = model if model.size else intact.get(found.run, model)
        known = bases_of_arm[found.arm, reference.size]
        base = bases.get(found.base or (str(*known) if len(known) == 1 else ""))
        run = TrainingRun(
            arm=found.arm,
            seed=found.seed,
            base=base.name if base else f"{reference.family} {short_count(reference.size or 0)}",
            has_base=base is not None,
            family=(base or reference).family,
            folders=[found.run],
            checkpoints=[_checkpoint(found, model)],
            record=found.record,
        )
        yield run, replace(model, size=reference.size)


def _arm_of(attempt: Attempt) -> str:
    return attempt.run.arm if attempt.number is None else f"{attempt.run.arm} (attempt {attempt.number})"


def _is_single_run(attempts: Sequence[Attempt], bases: Mapping[str, ResolvedModel]) -> bool:
    """Return whether there is only one arm and seed, so that the runs are shown as plain curves and not as arms."""
    runs = [each.run for each in attempts]
    curves = {(run.family, bases[run.base].size if run.base in bases else run.base) for run in runs}
    return len({(_arm_of(each), each.run.seed) for each in attempts}) == 1 and len(curves) == len(runs)


def _run_notes(attempts: Sequence[Attempt]) -> Iterator[str]:
    for attempt in attempts:
        run = attempt.run
        if attempt.difference:
            yield (
                f"{run.arm}, seed {run.seed}, was trained more than once: the runs differ in {attempt.difference}. The "
                f"latest keeps the arm's name, and the other is kept as {_arm_of(attempt)}."
            )
        yield from (f"{_arm_of(attempt)}, seed {run.seed}: {note}" for note in run.notes)


def _overview(attempts: Sequence[Attempt], sorter: RunSorter, bases: Mapping[str, ResolvedModel]) -> Iterator[str]:
    """Yield lines that list the runs on disk, for the user to check before they are measured."""
    lines, count = [], 0
    for attempt in attempts:
        run = attempt.run
        if found := [checkpoint for checkpoint in run.checkpoints if sorter.is_on_disk(checkpoint)]:
            count += len(found)
            steps = ", ".join(
                f"{step:,}" for step in sorted(checkpoint.step for checkpoint in found if checkpoint.step is not None)
            )
            start = f"from {run.base} at step 0" if run.base in bases else f"of {run.base}, with no base"
            lines.append(f"  {_arm_of(attempt)}, seed {run.seed}, {start}: {f'steps {steps}' if steps else 'no step'}")
    yield f"Found {counted(count, 'checkpoint')} in {counted(len(lines), 'run')}{':' if lines else '.'}"
    yield from lines


def _free_name(checkpoint: RunCheckpoint, attempt: Attempt, taken: set[str]) -> str:
    """Return an unused name for a deleted checkpoint, whose folder may now hold another attempt or step."""
    name = checkpoint.name if attempt.number is None else f"{checkpoint.name} (attempt {attempt.number})"
    choices = name, f"{name} (step {checkpoint.step})", f"{name} ({checkpoint.weights[:8]})"
    taken.add(free := next((choice for choice in choices if choice not in taken), choices[-1]))
    return free


def place(runs: Runs, context: RunContext, look_up: LookUp) -> PlacedRuns:
    """Look up the checkpoints on disk, and sort them into runs with those that the sweep has measured before."""
    stored, notes = stored_runs(context.folder), list(runs.notes)
    if not runs.roots:
        return PlacedRuns(stored)
    models = look_up([Model(str(each.model), step=each.step) for each in runs.checkpoints])
    named = [each.base for each in runs.checkpoints if each.base]
    bases = _look_up_bases(named, look_up, notes)
    singles = list(_one_run_each(list(zip(runs.checkpoints, models, strict=True)), bases))
    on_disk = {run.checkpoints[0].name: model for run, model in singles}
    sorter = RunSorter(stored, [run for run, _ in singles], runs.roots)
    # The first arm is the one that the others are compared with, and that must not be an earlier attempt.
    attempts = sorted(sorter.sort(), key=lambda each: (each.number or 0, each.run.arm, each.run.seed))
    further = (each.run.base for each in attempts if each.run.has_base and each.run.base not in named)
    bases |= _look_up_bases(further, look_up, notes)
    is_single_run, placed, taken = _is_single_run(attempts, bases), [], set(on_disk)
    for attempt in attempts:
        run, arm = attempt.run, None if is_single_run else _arm_of(attempt)
        origin = Origin(base=run.base, training="", arm=arm, seed=run.seed)
        family = arm_name(run.family or "", arm) if arm else run.family
        # Adding a token changes the size a little, and must not split the run from its base model.
        size = bases[run.base].size if is_single_run and run.base in bases else None
        for each in sorted(run.checkpoints, key=lambda each: each.step or 0):
            if sorter.is_on_disk(each):
                model = on_disk[each.name]
                model = replace(model, name=each.name, family=family, size=size or model.size, step=each.step)
                placed.append(_Placed(each, each.name, family, size, origin, model))
            elif sorter.is_lost(each):
                placed.append(_Placed(each, _free_name(each, attempt, taken), family, size, origin, None))
    for line in _overview(attempts, sorter, bases):
        context.say(line)
    left_out = [
        LeftOut(name=each.name, arm=None if is_single_run else each.arm, seed=each.seed, step=each.step)
        for each in runs.left_out
    ]
    has_start = is_single_run and any(each.checkpoint.step == 0 for each in placed)
    notes += _run_notes(attempts)
    return PlacedRuns(sorter.runs, [] if has_start else list(bases.values()), placed, left_out, notes)


def _deleted_record(placed: _Placed, grid: PlannedGrid) -> ModelRecord | None:
    """Return a deleted checkpoint's record, unless it was measured in another dtype or on another engine."""
    if (record := placed.checkpoint.measured_as.get(measuring_key(grid.settings, grid.versions))) is None:
        return None
    place = {"name": placed.name, "family": placed.family, "origin": placed.origin, "step": placed.checkpoint.step}
    return record.model_copy(update=place | {"size": placed.size or record.size, "is_deleted": True})


def _add_on_disk(grid: PlannedGrid, checkpoints: Sequence[_Placed]) -> None:
    """Add the checkpoints that are on disk, and store with each how it is measured, for when it is deleted."""
    key = measuring_key(grid.settings, grid.versions)
    outdated_runs = []
    for placed in checkpoints:
        if placed.model is None:
            continue
        grid.add([placed.model], origin=placed.origin)
        record = grid.records[-1]
        if record.fingerprint:
            stored = placed.checkpoint.measured_as.get(key)
            if stored and stored.dtype == record.dtype and is_outdated(stored, record.file_hashes, record.fingerprint):
                outdated_runs.append(placed.origin)
            placed.checkpoint.measured_as[key] = record
    # A deleted checkpoint cannot be measured again. If the rest of its run must be, its old numbers do not fit theirs.
    for placed in checkpoints:
        if placed.model is None and placed.origin in outdated_runs:
            placed.checkpoint.measured_as.pop(key, None)


def _add_deleted(grid: PlannedGrid, deleted: Sequence[_Placed], context: RunContext) -> None:
    """Add the deleted checkpoints whose answers are stored, and write notes on those that lack some or all."""
    rounds, kept, partial, lacking = grid.rounds(context.store), [], [], []
    for placed in deleted:
        record = _deleted_record(placed, grid)
        if record and (cells := grid.cells_of(record, rounds)):
            kept.append(record)
            if len(cells) < len(grid.plan.cells):
                partial.append(record)
        else:
            lacking.append(
                LeftOut(name=placed.name, arm=placed.origin.arm, seed=placed.origin.seed, step=placed.checkpoint.step)
            )
    grid.records += kept
    grid.left_out += lacking
    if kept:
        grid.training_notes.append(f"Deleted from disk, and kept from their answers: {checkpoints_in_words(kept)}.")
    if partial:
        grid.training_notes.append(
            f"Deleted before some of these tasks or conditions were measured, and so without rows for those: "
            f"{checkpoints_in_words(partial)}."
        )
    if lacking:
        grid.training_notes.append(
            f"Deleted from disk, and left out for lack of the answers that this run needs: "
            f"{checkpoints_in_words(lacking)}. They return with the items and options that they were measured with."
        )


def add_runs(grid: PlannedGrid, placed: PlacedRuns, context: RunContext) -> None:
    """Add the runs to the grid, and record their checkpoints before any is measured or the manifest is replaced."""
    named = {model.name for model in grid.models}
    grid.add(placed.bases)
    _add_on_disk(grid, placed.checkpoints)
    grid.from_runs = {model.name for model in placed.models} - named
    grid.left_out += placed.left_out
    grid.training_notes += placed.notes
    _add_deleted(grid, [entry for entry in placed.checkpoints if not entry.model], context)
    order = {entry.name: number for number, entry in enumerate(placed.checkpoints)}
    grid.records.sort(key=lambda record: order.get(record.name, -1))
    if placed.checkpoints and not any(record.name in order for record in grid.records):
        raise InputError(f"--runs has nothing to measure. {grid.training_notes[-1]}")
    if not context.dry_run:
        write_runs(context.folder, placed.runs)
