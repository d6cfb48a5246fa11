"""Compares two arms, models or sweeps, using their stored bootstrap draws."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.intervals import MANY_UNITS, Estimate
from selfcorrect.analysis.estimates.metrics import CHANGE, FLAG_SEPARATOR, weakening_flags
from selfcorrect.analysis.estimates.paired_tests import ALPHA, holm
from selfcorrect.analysis.estimates.ranges import NO_WIDTH, Bounds, of_difference, without_spread
from selfcorrect.analysis.estimates.seeds import Aim, difference, outcome_of
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed, short_count
from selfcorrect.report.comparisons.pairing import PointPair, pairs_of, unlike, unpaired
from selfcorrect.report.comparisons.shared_items import on_shared
from selfcorrect.report.comparisons.sides import KEY, Key, Side, StoredSweep, find_side
from selfcorrect.store.arms import ArmPoint, checkpoints_in_words
from selfcorrect.store.comparisons import Comparison
from selfcorrect.tasks.record import TaskRecord

Row = dict[str, Any]


def _role(task: TaskRecord, metric: str, part: str) -> str | None:
    """Return a metric's role in a comparison (headline, cost or other), or None if it is not compared."""
    if metric == task.headline:
        return "headline"
    if metric in (task.skill, task.abstentions, "unparsed"):
        return "cost"
    return "other" if part == ALL and metric in (task.headline + CHANGE, task.from_probabilities) else None


def _rounded(number: float | None) -> float | None:
    return None if number is None else float(f"{number:.9g}")


def _seed_details(side: Side, point: ArmPoint) -> dict[Key, list[tuple[int, str | None, str]]]:
    """Return each seed's number of items, flags and mode, for every row of a point."""
    rows = side.sweep.metrics.filter(pl.col("model").is_in([seed.name for seed in point.seeds]))
    return dict(rows.select(*KEY, "n", "flags", "mode").rows_by_key(KEY))


def _with_nonzero_error(estimate: Estimate, items: int, bounds: Bounds) -> Estimate:
    """Give a real standard error to an imported estimate whose harness reported zero, as for 0 of 3 correct."""
    if estimate.se != 0 or estimate.units != MANY_UNITS:
        return estimate
    se, _ = without_spread(estimate.value, items, bounds)
    return Estimate.stated(estimate.value, se, f"{estimate.value} of {items}", units=max(2, items))


@dataclass(frozen=True)
class _Gap:
    """A row that cannot be computed, because a seed has no number for it."""

    pair: PointPair
    key: Key
    is_needed: bool  # Whether it could have shown that B is worse at the last step.


def _rows(a: Side, b: Side, pair: PointPair, aim: Aim | None, notes: list[str], gaps: list[_Gap]) -> Iterator[Row]:
    """Yield the differences between a pair's points, and add to `notes` and `gaps`.

    Each row has the outcome that it would have if it were significant. `_correct_for_multiple_tests` then decides.
    """
    first, second = (
        [side.sweep.estimates(seed.name) for seed in point.seeds] for side, point in ((a, pair.a), (b, pair.b))
    )
    about = _seed_details(a, pair.a), _seed_details(b, pair.b)
    positioned_by = pair.a if len(a.points) > len(b.points) == 1 else pair.b
    both = [(side.sweep, seed.name) for side, point in ((a, pair.a), (b, pair.b)) for seed in point.seeds]
    keys = [key for key in first[0] if (task := a.sweep.task(key[0])) and _role(task, *key[2:])]
    shared = dict(on_shared(both, keys, notes))
    for key in dict.fromkeys(key for seed in (*first, *second) for key in seed):
        name, condition, metric, part = key
        task = a.sweep.task(name)
        role = _role(task, metric, part) if task and b.sweep.task(name) else None
        if task is None or role is None:
            continue
        has_number = [key in seed and math.isfinite(seed[key].value) for seed in (*first, *second)]
        if not all(has_number):
            if any(has_number):
                gaps.append(_Gap(pair, key, pair.is_last and role != "other" and any(has_number[: len(first)])))
            continue
        of_a, of_b = [seed[key] for seed in first], [seed[key] for seed in second]
        counts, flags, modes = zip(*about[0][key], *about[1][key], strict=True)
        if key in shared:
            estimates, counts = shared[key].estimates, (shared[key].items,)
            if not estimates:
                continue
            of_a, of_b = estimates[: len(first)], estimates[len(first) :]
        if (role, part) == ("headline", ALL):
            if len(set(counts)) > 1:
                notes.append(f"The sides differ in their items of {name}, which are then not paired.")
            if len(set(modes)) > 1:
                notes.append(f"The sides differ in whether {name} was scored or parsed.")
        bounds, items = task.bounds_of(metric), min(counts)
        of_a, of_b = ([_with_nonzero_error(each, items, bounds) for each in seeds] for seeds in (of_a, of_b))
        change = difference(of_a, of_b)
        numbers = {"difference": change.value, "p_value": change.p_value, "p_holm": None}
        (low, high), interval = of_difference(bounds), change.interval
        if interval and interval[1] - interval[0] < NO_WIDTH:
            interval = without_spread(change.value, items, (low, high))[1]
        ends = [min(high, max(low, end)) for end in interval or ()]
        numbers |= dict(zip(("ci_low", "ci_high"), ends or (None, None), strict=True))
        numbers |= {
            f"value_{side}": sum(each.value for each in seeds) / len(seeds)
            for side, seeds in (("a", of_a), ("b", of_b))
        }
        row_aim = aim if aim and role == "headline" else task.aim_of(metric, condition)
        yield {
            **dict(zip(KEY, key, strict=True)),
            "size": positioned_by.size,
            "step": positioned_by.step,
            **{column: _rounded(number) for column, number in numbers.items()},
            "outcome": outcome_of(of_a, of_b, row_aim),
            "role": role,
            "a": pair.a.name,
            "b": pair.b.name,
            "seeds_a": len(of_a),
            "seeds_b": len(of_b),
            "is_last": pair.is_last,
            "flags": FLAG_SEPARATOR.join(dict.fromkeys(flag for each in flags for flag in weakening_flags(each)))
            or None,
        }


def _correct_for_multiple_tests(rows: Sequence[Row]) -> None:
    """Apply Holm's correction, and mark the rows that do not pass as unclear.

    Each step's overall rows are corrected together, and so are its slices.
    """
    families = defaultdict(list)
    for row in rows:
        if row["p_value"] is not None:
            families[row["slice"] == ALL, None if row["is_last"] else row["step"]].append(row)
    for family in families.values():
        for row, p_holm in zip(family, holm([row["p_value"] for row in family]), strict=True):
            row["p_holm"] = _rounded(p_holm)
    for row in rows:
        if row["p_holm"] is None or row["p_holm"] >= ALPHA:
            row["outcome"] = "unclear"


def _names_with(outcome: str, rows: Sequence[Row]) -> Iterator[str]:
    """Name the rows with this outcome. A slice or a size is named only if the outcome does not hold in general."""
    clear = {(row["size"], *(row[column] for column in KEY)) for row in rows if row["outcome"] == outcome}
    other = {tuple(row[column] for column in KEY) for row in rows if row["outcome"] != outcome}
    has_sizes = len({row["size"] for row in rows}) > 1
    for row in sorted((row for row in rows if row["outcome"] == outcome), key=lambda row: row["slice"] != ALL):
        task, condition, metric, part = key = tuple(row[column] for column in KEY)
        if part == ALL or (row["size"], task, condition, metric, ALL) not in clear:
            name = metric if metric.startswith(f"{task}_") else f"{task} {metric}"
            at = f" at {short_count(row['size'])}" if has_sizes and row["size"] and key in other else ""
            on_slice = "" if part == ALL else f" on {part}"
            yield f"{name}{on_slice} under {condition}{at}"


def _summary(a: Side, b: Side, rows: Sequence[Row], *, has_ends: bool) -> str:
    last = [row for row in rows if row["is_last"]]
    steps = {row["step"] for row in last}
    at = f" at step {step:,}" if len(steps) == 1 and (step := min(steps)) is not None else ""
    parts = []
    for outcome, words in ("better", "is better in"), ("worse", "is worse in"), ("differs", "differs in"):
        if names := list(dict.fromkeys(_names_with(outcome, last))):
            parts.append(f"{words} {listed(names)}")
    text = f"Against A ({a.name}), B ({b.name}){at} {'; and '.join(parts) or 'shows no clear difference'}."
    return text if has_ends else f"{text} This leaves out some models, or the last steps of some runs."


def _seed_notes(pairs: Sequence[PointPair]) -> Iterator[str]:
    points = [point for pair in pairs for point in (pair.a, pair.b)]
    if all(len(point.seeds) == 1 for point in points):
        yield "With one seed a side, each interval is about these two checkpoints only, and not about their recipes."
    elif single_seed_arms := list(dict.fromkeys(point.arm for point in points if point.arm and len(point.seeds) == 1)):
        names = listed(single_seed_arms)
        yield f"With one seed of {names}, the intervals are about that checkpoint only, not its recipe."
    if any(len(point.seeds) == 2 for point in points):
        yield "Two seeds say little about how seeds vary. A third would narrow that part of an interval threefold."


def _untested(side: Side, points: Sequence[ArmPoint], pairs: Sequence[PointPair], rows: Sequence[Row]) -> list[str]:
    """Name the tasks and conditions that a side ran but that have no tested headline at the last step.

    `points` are that side's points in `pairs`.
    """
    tested = {
        (row["a"], row["b"], row["task"], row["condition"])
        for row in rows
        if (row["role"], row["slice"]) == ("headline", ALL) and row["ci_low"] is not None
    }
    manifest, lacking = side.sweep.manifest, []
    for point, pair in ((point, pair) for point, pair in zip(points, pairs, strict=True) if pair.is_last):
        names = {seed.name for seed in point.seeds}
        # Imported models may have tasks of their own. A deleted checkpoint lacks cells that were asked of it.
        asked = (cell for cell in manifest.cells if cell.model in names or not manifest.imported)
        lacking += [
            f"{cell.task} under {cell.condition}"
            for cell in asked
            if (pair.a.name, pair.b.name, cell.task, cell.condition) not in tested
        ]
    return list(dict.fromkeys(lacking))


def _gap_notes(gaps: Sequence[_Gap]) -> Iterator[str]:
    by_pair = defaultdict(list)
    for gap in gaps:
        task, condition, metric, part = gap.key
        where = "" if part == ALL else f" on {part}"
        by_pair[gap.pair.a.name, gap.pair.b.name].append(f"{task} {metric}{where} under {condition}")
    for (a, b), names in by_pair.items():
        yield f"Not compared, since a seed of {a} or {b} has no number: {counted(len(names), 'row')} ({listed(names)})."


def compare(sweep: StoredSweep, first: str, second: str, aim: Aim | None = None) -> Comparison:
    """Compare the side named `second` (B) with the side named `first` (A).

    `aim` overrides which direction is better.
    """
    a, b, notes = find_side(sweep, first), find_side(sweep, second), list[str]()
    if (a.sweep.folder, a.points) == (b.sweep.folder, b.points):
        raise InputError(f"{first!r} and {second!r} are both {a.name}.")
    pairs, gaps = pairs_of(a, b), list[_Gap]()
    notes += [*_seed_notes(pairs), *(f"The sides differ in {what}." for what in unlike(a, b, pairs))]
    rows = [row for pair in pairs for row in _rows(a, b, pair, aim, notes, gaps)]
    if not rows:
        raise InputError(f"{a.name} and {b.name} have numbers for no task and condition in common.")
    for side in (a, b):
        if not any(name.startswith("draws/") for name in side.sweep.manifest.checksums):
            notes.append(
                f"{side.sweep.folder.name} has no bootstrap draws to compare its slices by. Run it again to add them."
            )
    of_a, of_b = [pair.a for pair in pairs], [pair.b for pair in pairs]
    left_out = [*unpaired(a, of_a), *unpaired(b, of_b)]
    notes += [f"Not compared, since {each.why}: {checkpoints_in_words(each.checkpoints)}." for each in left_out]
    asked_of_a, asked_of_b = _untested(a, of_a, pairs, rows), _untested(b, of_b, pairs, rows)
    if untested := list(dict.fromkeys(asked_of_a + asked_of_b)):
        notes.append(f"Not compared, since a side has no number with an error: {', '.join(untested)}.")
    notes += _gap_notes(gaps)
    has_ends = not any(each.has_ends for each in left_out)
    # B's sweep may have tasks that A's lacks, in which B cannot be worse.
    is_untested = bool(untested if a.sweep.folder == b.sweep.folder else asked_of_a)
    is_partial = is_untested or not has_ends or any(gap.is_needed for gap in gaps)
    _correct_for_multiple_tests(rows)
    summary, notes = _summary(a, b, rows, has_ends=has_ends), list(dict.fromkeys(notes))
    return Comparison(a=a.name, b=b.name, aim=aim, is_partial=is_partial, summary=summary, notes=notes, rows=rows)
