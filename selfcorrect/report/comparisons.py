"""Compares two arms, models or sweeps, from what is stored of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from selfcorrect.analysis.arms import is_control
from selfcorrect.analysis.differences import Aim, difference, outcome_of
from selfcorrect.analysis.intervals import MANY_UNITS, Estimate
from selfcorrect.analysis.metrics import CHANGE, FLAG_SEPARATOR, weakening
from selfcorrect.analysis.paired_tests import ALPHA, holm
from selfcorrect.analysis.ranges import NO_WIDTH, Bounds, of_difference, without_spread
from selfcorrect.analysis.statistics import ALL
from selfcorrect.errors import InputError
from selfcorrect.report.pairing import Pair, pairs_of, unlike, unmet
from selfcorrect.report.shared_items import on_shared
from selfcorrect.report.sides import KEY, Key, Side, Stored, find_side
from selfcorrect.store.arms import ArmPoint
from selfcorrect.store.comparisons import Comparison, stored_comparisons
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.wording import listed, short_count

__all__ = ["Comparison", "compare", "comparisons_of"]
Row = dict[str, Any]
_MAX_UNASKED = 12


def _role(task: TaskRecord, metric: str, part: str) -> str | None:
    if metric == task.headline:
        return "headline"
    if metric in (task.skill, task.abstentions, "unparsed"):
        return "cost"
    return "other" if part == ALL and metric in (task.headline + CHANGE, task.from_probabilities) else None


def _rounded(number: float | None) -> float | None:
    return None if number is None else float(f"{number:.9g}")


def _about(side: Side, point: ArmPoint) -> dict[Key, list[tuple[int, str | None, str]]]:
    """Each seed's number of items, flags and mode."""
    rows = side.sweep.metrics.filter(pl.col("model").is_in([seed.name for seed in point.seeds]))
    return dict(rows.select(*KEY, "n", "flags", "mode").rows_by_key(KEY))


def _with_an_error(estimate: Estimate, items: int, bounds: Bounds) -> Estimate:
    """A harness gives 0 of 3 a standard error of zero, and without samples nothing else says how few they were."""
    if estimate.se != 0 or estimate.units != MANY_UNITS:
        return estimate
    se, _ = without_spread(estimate.value, items, bounds)
    return Estimate.stated(estimate.value, se, f"{estimate.value} of {items}", units=max(2, items))


def _rows(a: Side, b: Side, pair: Pair, aim: Aim | None, notes: list[str]) -> Iterator[Row]:
    """Each has the outcome that it would have if it were clear."""
    first, second = (
        [side.sweep.estimates(seed.name) for seed in point.seeds] for side, point in ((a, pair.a), (b, pair.b))
    )
    about = _about(a, pair.a), _about(b, pair.b)
    placed = pair.a if len(a.points) > len(b.points) == 1 else pair.b
    both = [(side.sweep, seed.name) for side, point in ((a, pair.a), (b, pair.b)) for seed in point.seeds]
    keys = [key for key in first[0] if (task := a.sweep.task(key[0])) and _role(task, *key[2:])]
    shared = dict(on_shared(both, keys, notes))
    for key in dict.fromkeys(key for seed in (*first, *second) for key in seed):
        name, condition, metric, part = key
        if not ((task := a.sweep.task(name)) and b.sweep.task(name) and (role := _role(task, metric, part))):
            continue
        if not all(key in seed and math.isfinite(seed[key].value) for seed in (*first, *second)):
            continue
        ones, others = [seed[key] for seed in first], [seed[key] for seed in second]
        counts, flags, modes = zip(*about[0][key], *about[1][key], strict=True)
        if key in shared:
            estimates, counts = shared[key].estimates, (shared[key].items,)
            if not estimates:
                continue
            ones, others = estimates[: len(first)], estimates[len(first) :]
        if (role, part) == ("headline", ALL):
            notes += [f"The sides differ in their items of {name}, which are then not paired."] * (len(set(counts)) > 1)
            notes += [f"The sides differ in whether {name} was scored or parsed."] * (len(set(modes)) > 1)
        bounds, items = task.bounds_of(metric), min(counts)
        ones, others = ([_with_an_error(each, items, bounds) for each in seeds] for seeds in (ones, others))
        change = difference(ones, others)
        numbers = {"difference": change.value, "p_value": change.p_value, "p_holm": None}
        (low, high), interval = of_difference(bounds), change.interval
        if interval and interval[1] - interval[0] < NO_WIDTH:
            interval = without_spread(change.value, items, (low, high))[1]
        ends = [min(high, max(low, end)) for end in interval or ()]
        numbers |= dict(zip(("ci_low", "ci_high"), ends or (None, None), strict=True))
        numbers |= {
            f"value_{side}": sum(each.value for each in seeds) / len(seeds)
            for side, seeds in (("a", ones), ("b", others))
        }
        own_aim = aim if aim and role == "headline" else task.aim_of(metric, condition)
        yield {
            **dict(zip(KEY, key, strict=True)),
            "size": placed.size,
            "step": placed.step,
            **{column: _rounded(number) for column, number in numbers.items()},
            "outcome": outcome_of(ones, others, own_aim),
            "role": role,
            "a": pair.a.name,
            "b": pair.b.name,
            "seeds_a": len(ones),
            "seeds_b": len(others),
            "is_last": pair.is_last,
            "flags": FLAG_SEPARATOR.join(dict.fromkeys(flag for each in flags for flag in weakening(each))) or None,
        }


def _judge(rows: Sequence[Row]) -> None:
    """Holm's correction runs over all that is looked at together: one step's overall rows, or its slices."""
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
    """A slice is named only where the whole is not, and a size only where another size has another outcome."""
    clear = {(row["size"], *(row[column] for column in KEY)) for row in rows if row["outcome"] == outcome}
    other = {tuple(row[column] for column in KEY) for row in rows if row["outcome"] != outcome}
    has_sizes = len({row["size"] for row in rows}) > 1
    for row in sorted((row for row in rows if row["outcome"] == outcome), key=lambda row: row["slice"] != ALL):
        task, condition, metric, part = key = tuple(row[column] for column in KEY)
        if part == ALL or (row["size"], task, condition, metric, ALL) not in clear:
            name = metric if metric.startswith(f"{task}_") else f"{task} {metric}"
            at = f" at {short_count(row['size'])}" if has_sizes and row["size"] and key in other else ""
            yield f"{name}{f' on {part}' * (part != ALL)} under {condition}{at}"


def _summary(a: Side, b: Side, rows: Sequence[Row]) -> str:
    last = [row for row in rows if row["is_last"]]
    steps = {row["step"] for row in last}
    at = f" at step {step:,}" if len(steps) == 1 and (step := min(steps)) is not None else ""
    parts = []
    for outcome, words in ("better", "is better in"), ("worse", "is worse in"), ("differs", "differs in"):
        if names := list(dict.fromkeys(_names_with(outcome, last))):
            parts.append(f"{words} {listed(names)}")
    return f"Against A ({a.name}), B ({b.name}){at} {'; and '.join(parts) or 'shows no clear difference'}."


def _seed_notes(pairs: Sequence[Pair]) -> Iterator[str]:
    points = [point for pair in pairs for point in (pair.a, pair.b)]
    if all(len(point.seeds) == 1 for point in points):
        yield "With one seed a side, each interval is about these two checkpoints only, and not about their recipes."
    elif lone := list(dict.fromkeys(point.arm for point in points if point.arm and len(point.seeds) == 1)):
        yield f"With one seed of {listed(lone)}, the intervals are about that checkpoint only, not its recipe."
    if any(len(point.seeds) == 2 for point in points):
        yield "Two seeds say little of how seeds scatter. A third would narrow that part of an interval threefold."


def _untested(a: Side, pairs: Sequence[Pair], rows: Sequence[Row]) -> list[str]:
    """All that was asked of A should have a headline with an interval, at the end of each run."""
    tested = {
        (row["a"], row["b"], row["task"], row["condition"])
        for row in rows
        if (row["role"], row["slice"]) == ("headline", ALL) and row["ci_low"] is not None
    }
    lacking = (
        f"{cell.task} under {cell.condition}"
        for pair in pairs
        for cell in a.sweep.manifest.cells
        if pair.is_last
        and cell.model in [seed.name for seed in pair.a.seeds]
        and (pair.a.name, pair.b.name, cell.task, cell.condition) not in tested
    )
    return list(dict.fromkeys(lacking))


def compare(sweep: Stored, first: str, second: str, aim: Aim | None = None) -> Comparison:
    a, b, notes = find_side(sweep, first), find_side(sweep, second), list[str]()
    if (a.sweep.folder, a.points) == (b.sweep.folder, b.points):
        raise InputError(f"{first!r} and {second!r} are both {a.name}.")
    pairs = pairs_of(a, b)
    notes += [*_seed_notes(pairs), *(f"The sides differ in {what}." for what in unlike(a, b, pairs))]
    if not (rows := [row for pair in pairs for row in _rows(a, b, pair, aim, notes)]):
        raise InputError(f"{a.name} and {b.name} have numbers for no task and condition in common.")
    for side in (a, b):
        if not any(name.startswith("draws/") for name in side.sweep.manifest.checksums):
            notes.append(
                f"{side.sweep.folder.name} was stored without what its slices need. Running it again adds that."
            )
    (alone, later), untested = unmet(a, b, pairs), _untested(a, pairs, rows)
    for names, why in (
        (alone, "the other side has nothing like them"),
        (later, "the other side lacks the step"),
        (untested, "a side has no number with an error"),
    ):
        notes += [f"Not compared, since {why}: {listed(names)}."] * bool(names)
    _judge(rows)
    summary, notes = _summary(a, b, rows), list(dict.fromkeys(notes))
    return Comparison(
        a=a.name, b=b.name, aim=aim, is_partial=bool(alone or untested), summary=summary, notes=notes, rows=rows
    )


def comparisons_of(folder: SweepFolder, manifest: Manifest) -> list[Comparison]:
    """Those that were asked for, and then each arm against the control or else the first."""
    arms = sorted(
        dict.fromkeys(model.arm for model in manifest.models if model.arm), key=lambda arm: not is_control(arm)
    )
    wanted = [each for each in stored_comparisons(folder) if each.is_asked]
    taken = [{each.a, each.b} for each in wanted]
    wanted += [Comparison(a=arms[0], b=arm) for arm in arms[1 : _MAX_UNASKED + 1] if {arms[0], arm} not in taken]
    sweep, made = Stored(folder, manifest), []
    for each in wanted:
        try:
            made.append(compare(sweep, each.a, each.b, each.aim).model_copy(update={"is_asked": each.is_asked}))
        except InputError as error:
            summary = f"{each.a} and {each.b} cannot be compared now: {error}"
            made += [each.model_copy(update={"summary": summary, "rows": [], "notes": []})] * each.is_asked
    return made
