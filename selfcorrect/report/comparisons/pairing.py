"""Pairs the points of a comparison's two sides, and lists what besides their weights could explain a difference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.report.comparisons.sides import Side
from selfcorrect.store.arms import ArmPoint
from selfcorrect.store.manifest import LeftOut, ModelRecord
from selfcorrect.tasks.record import TaskRecord

Run = list[ArmPoint]  # One training run's points, in order of step.


class PointPair(NamedTuple):
    a: ArmPoint
    b: ArmPoint
    is_last: bool


def _identity(point: ArmPoint) -> object:
    """Return a key that the points of one training run share."""
    if point.arm:
        return point.base, point.arm
    return point.name if point.step is None else (point.family, point.size)


def _runs(side: Side) -> list[Run]:
    runs = defaultdict(list)
    for point in sorted(side.points, key=lambda point: point.step or 0):
        runs[_identity(point)].append(point)
    return list(runs.values())


def _matched(a: Side, b: Side) -> list[tuple[Run, Run]]:
    """Match A's runs with B's.

    Each key is tried in turn on the unmatched runs, and counts only if it is unambiguous.
    """
    left, matches = (_runs(a), _runs(b)), []
    if len(left[0]) == len(left[1]) == 1:
        return [(left[0][0], left[1][0])]
    keys: list[Callable[[ArmPoint], object]] = [
        _identity,
        lambda point: point.arm and (point.arm, point.size),
        lambda point: point.base,
        lambda point: point.size,
    ]
    for key_of in keys:
        for key in dict.fromkeys(filter(None, (key_of(run[0]) for run in left[0]))):
            ones, others = ([run for run in runs if key_of(run[0]) == key] for runs in left)
            if len(ones) == len(others) == 1:
                matches.append((ones[0], others[0]))
                left[0].remove(ones[0])
                left[1].remove(others[0])
    return matches


def _pairs_by_step(first: Run, second: Run) -> list[tuple[ArmPoint, ArmPoint]]:
    """Pair two runs at the steps that both have. If they share only step 0, pair their last steps too."""
    shared = [(one, other) for one in first for other in second if one.step == other.step]
    has_later = any(one.step != 0 for one, _ in shared) or (first[-1], second[-1]) in shared
    return shared if has_later else [*shared, (first[-1], second[-1])]


def pairs_of(a: Side, b: Side) -> list[PointPair]:
    """Return the pairs of points to compare. A side that is a single model is paired with every point of the other."""
    if not (a.points and b.points):
        raise InputError(f"the seeds of {b.name if a.points else a.name} have no step in common.")
    if any(len(side.points) == 1 and not side.points[0].arm and not side.is_whole_sweep for side in (a, b)):
        lines = [[(x, y) for x in first for y in second] for first in _runs(a) for second in _runs(b)]
    elif not (lines := [_pairs_by_step(*match) for match in _matched(a, b)]):
        raise InputError(
            f"it is not clear which of {a.name} and {b.name} correspond. Name one of each, as SWEEP:MODEL."
        )
    # Several models may share a run's last step.
    return [
        PointPair(one, other, (one.step, other.step) == (line[-1][0].step, line[-1][1].step))
        for line in lines
        for one, other in line
    ]


class Unpaired(NamedTuple):
    """Checkpoints of one side that are in no pair, all for the same reason."""

    why: str
    checkpoints: Sequence[ModelRecord | LeftOut]
    has_ends: bool  # Whether any belongs to a run that was not compared, or lies past its last compared step.


def _is_past(step: int | None, compared: Sequence[ArmPoint]) -> bool:
    return not compared or (step or 0) > max(seed.step or 0 for point in compared for seed in point.seeds)


def unpaired(side: Side, met: Sequence[ArmPoint]) -> Iterator[Unpaired]:
    """Yield a side's checkpoints that were not compared, grouped by the reason. `met` are its compared points."""
    by_run, paired = defaultdict(list), {seed.name for point in met for seed in point.seeds}
    for point in met:
        by_run[_identity(point)].append(point)
    run_of = {seed.name: _identity(point) for point in side.points for seed in point.seeds}
    groups, ends = defaultdict(list), set()
    for model in (each for each in side.models if each.name not in paired):
        if model.origin and model.name not in run_of:
            why, compared = "other seeds of the arm lack the step", by_run[model.origin.base, model.arm]
        else:
            compared = by_run[run_of[model.name]]
            why = "the other side lacks the step" if compared else "the other side has nothing like them"
        groups[why].append(model)
        if _is_past(model.step, compared):
            ends.add(why)
    yield from (Unpaired(why, models, why in ends) for why, models in groups.items())
    if side.left_out:
        has_ends = any(_is_an_end(each, list(by_run.values())) for each in side.left_out)
        yield Unpaired(f"{side.sweep.folder.name} has no numbers for them", side.left_out, has_ends)


def _is_an_end(checkpoint: LeftOut, compared: Sequence[Run]) -> bool:
    """Return whether a left-out checkpoint is past the last compared step of its run.

    Its base model is not known, so it is checked against every run with its arm and seed.
    """
    place = checkpoint.arm, checkpoint.seed
    runs = [
        run
        for run in compared
        if any(seed.origin and (seed.arm, seed.origin.seed) == place for point in run for seed in point.seeds)
    ]
    return not runs or any(_is_past(checkpoint.step, run) for run in runs)


def _task_differences(one: TaskRecord, other: TaskRecord) -> Iterator[str]:
    if one.data_hashes != other.data_hashes:
        yield f"the data of {one.name}"
    if reworded := [name for name, record in one.prompts.items() if other.prompts.get(name, record) != record]:
        yield f"the prompts of {one.name}, under {listed(reworded)}"
    if [each.texts for each in one.wordings] != [each.texts for each in other.wordings]:
        counts = [len(each.wordings) or 1 for each in (one, other)]
        yield f"the wordings of {one.name}, of which they have {counts[0]} and {counts[1]}"
    theirs = other.options
    if changed := sorted(name for name, value in one.options.items() if theirs.get(name, value) != value):
        yield f"the options of {one.name}: {listed(changed)}"


def _log_differences(a: Side, b: Side, pair: PointPair) -> Iterator[str]:
    hashes = defaultdict(set)
    for side, point in (a, pair.a), (b, pair.b):
        names = {seed.name for seed in point.seeds}
        for cell in (each for each in side.sweep.manifest.cells if each.model in names):
            for what, value in cell.asked.items():
                hashes[what, cell.task, cell.condition].add(value)
    yield from (f"the {what} of {task}" for (what, task, _), values in hashes.items() if len(values) > 1)


def unlike(a: Side, b: Side, pairs: Sequence[PointPair]) -> Iterator[str]:
    """Yield what differs between the sides besides their weights, each to complete "The sides differ in …"."""
    first, second = a.sweep.manifest, b.sweep.manifest
    ones, others = [seed for pair in pairs for seed in pair.a.seeds], [seed for pair in pairs for seed in pair.b.seeds]
    dtypes, engines = (first.dtype_of(ones), second.dtype_of(others)), (first.engine_of(ones), second.engine_of(others))
    if dtypes[0] != dtypes[1]:
        yield f"dtype: {dtypes[0]} and {dtypes[1]}"
    if all(engines) and engines[0] != engines[1]:
        yield f"their engines: {engines[0]} against {engines[1]}"
    for pair in pairs:
        methods = [", ".join(sorted({seed.quantisation or "none" for seed in each.seeds})) for each in (pair.a, pair.b)]
        if methods[0] != methods[1]:
            yield f"quantisation: {methods[0]} against {methods[1]}"
        steps = [", ".join(dict.fromkeys(str(seed.step) for seed in point.seeds)) for point in (pair.a, pair.b)]
        are_runs = (pair.a.arm and pair.b.arm) or (a.is_whole_sweep and b.is_whole_sweep)
        if are_runs and len({seed.step for point in (pair.a, pair.b) for seed in point.seeds} - {None}) > 1:
            yield f"their steps: {steps[0]} against {steps[1]}"
        if len({seed.chat_frame for point in (pair.a, pair.b) for seed in point.seeds} - {None}) > 1:
            yield "their chat templates, and so in their prompts"
        yield from _log_differences(a, b, pair)
    for one in first.tasks:
        if other := b.sweep.task(one.name):
            yield from _task_differences(one, other)
            if first.settings.cot_tokens != second.settings.cot_tokens and (
                one.conditions_with("opener") or one.conditions_with("thinks")
            ):
                yield f"how long they may reason on {one.name}"
    if first.settings.seed != second.settings.seed:
        yield "--seed, and so in their items, which are then not paired"
