"""The anchor check, which decides whether made sizes count towards a verdict. docs/training.md gives the rules.

A made size, or *probe*, lies in the *gap* between two real models of one family, its *siblings*. It is cut from the
larger one, its *parent*. An *anchor* is cut in the same way to the size of a real model, which it should then match.
Where there can be no anchor above the gap, each probe gets a *twin*: a model of the same size that is cut another way.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
import polars as pl
from scipy import special

from selfcorrect.analysis.estimates.intervals import LEVEL, Estimate
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Curve, Placed, Point
from selfcorrect.analysis.verdicts.verdict import SIZE, Verdict
from selfcorrect.common.formatting import listed, short_count

Outcome = Literal["failed", "not_run", "inconclusive", "passed"]
_WORST_FIRST: tuple[Outcome, ...] = ("failed", "not_run", "inconclusive", "passed")
# The share of the real siblings' difference by which an anchor may miss. A sharp change is 80% of the whole, so a
# miss this small cannot fake one.
MARGIN = 0.2
_LEAST_LOSS_MARGIN = 0.01  # Nats a token.
EXPERIMENT_NOTICE = (
    "Making a size is an experiment. A made size counts only if it passes an anchor check, and none made from a real "
    "model has yet passed."
)
OUTCOME_WORDS = {"failed": "failed", "not_run": "was not run", "inconclusive": "could not tell", "passed": "passed"}


class MadeRecord(Protocol):
    """What the check needs to know of a made model: its role, its real siblings and its held-out losses."""

    @property
    def role(self) -> str: ...
    @property
    def method(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def parent(self) -> str: ...
    @property
    def smaller(self) -> str: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def nats(self) -> Mapping[str, Sequence[float]]: ...


class Gap(NamedTuple):
    """The names of the sizes made in one way between two real siblings, and of the models that check them.

    `below` is the anchor at the smaller sibling's size, and `above` is the anchor at the parent's size.
    """

    method: str
    smaller: str
    parent: str
    probes: list[str]
    twins: dict[str, str]  # Each probe's twin.
    below: str | None
    above: str | None

    @property
    def place(self) -> tuple[str, str, str]:
        """The key that identifies this gap on every curve."""
        return self.method, self.smaller, self.parent

    @property
    def is_checked(self) -> bool:
        """Whether all the models that its check needs have been made."""
        has_all_twins = len(self.twins) == len(self.probes)
        return bool(self.below and (self.above or has_all_twins))


def _gap(made: Mapping[str, MadeRecord], method: str, smaller: str, parent: str) -> Gap:
    of_method = {name: record for name, record in made.items() if record.method == method}
    inside = {
        name: record for name, record in of_method.items() if (record.smaller, record.parent) == (smaller, parent)
    }
    probes = [name for name, record in inside.items() if record.role == "probe"]
    probes.sort(key=lambda name: made[name].size)
    twin_by_size = {record.size: name for name, record in inside.items() if record.role == "twin"}
    twins = {name: twin_by_size[made[name].size] for name in probes if made[name].size in twin_by_size}
    anchors = [name for name, record in of_method.items() if record.role == "anchor"]
    below = next((name for name in anchors if name in inside), None)
    above = next((name for name in anchors if made[name].smaller == parent), None)
    return Gap(method, smaller, parent, probes, twins, below, above)


def gaps_of(made: Mapping[str, MadeRecord]) -> Iterator[Gap]:
    """Yield each gap that has a probe, once for each method, in order of size."""
    probes = [record for record in made.values() if record.role == "probe"]
    probes.sort(key=lambda record: record.size)
    places = dict.fromkeys((record.method, record.smaller, record.parent) for record in probes)
    for method, smaller, parent in places:
        yield _gap(made, method, smaller, parent)


def loss_of(record: MadeRecord, name: str) -> float:
    """Return a model's loss on held-out text, in nats a token."""
    return sum(record.nats[name]) / sum(record.tokens)


def expected_loss(record: MadeRecord, size: int, smaller_size: int, parent_size: int) -> float:
    """Return the loss that a power law through the two real siblings predicts at this size."""
    share = math.log(size / smaller_size) / math.log(parent_size / smaller_size)
    return float(loss_of(record, record.smaller) ** (1 - share) * loss_of(record, record.parent) ** share)


def _extra_loss(record: MadeRecord, name: str) -> tuple[float, tuple[float, float]]:
    """Return the loss above the smaller sibling's, paired by text, and its interval by the delta method."""
    extra = np.subtract(record.nats[name], record.nats[record.smaller])
    tokens = np.array(record.tokens)
    count = len(tokens)
    value = float(extra.sum() / tokens.sum())
    error = (extra - value * tokens).std(ddof=1) / math.sqrt(count) / tokens.mean()
    half = float(special.stdtrit(count - 1, (1 + LEVEL) / 2) * error)
    return value, (value - half, value + half)


class CheckPart(NamedTuple):
    outcome: Outcome
    sentence: str


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    return min(outcomes, key=_WORST_FIRST.index)


@dataclass(frozen=True)
class Check:
    """The anchor check of one gap on one curve. Its outcome is the worst of its parts'."""

    gap: Gap
    parts: list[CheckPart]

    @property
    def outcome(self) -> Outcome:
        return worst([part.outcome for part in self.parts])

    @property
    def reasons(self) -> str:
        """The sentences of the parts that decide the outcome."""
        return " ".join(part.sentence for part in self.parts if part.outcome == self.outcome)


def _format_difference(value: float, interval: tuple[float, float] | None) -> str:
    """Format a difference with two significant digits, since a margin may be tiny."""
    return f"{value:+.2g}" + (" [{:+.2g}, {:+.2g}]".format(*interval) if interval else "")


def _within(interval: tuple[float, float] | None, margin: float) -> Outcome:
    """Test an interval against ±margin. One that only overlaps the margin is inconclusive."""
    if interval is None:
        return "inconclusive"
    low, high = interval
    if -margin <= low and high <= margin:
        return "passed"
    return "failed" if low > margin or high < -margin else "inconclusive"


@dataclass(frozen=True)
class AnchorChecker:
    """Runs the anchor check on one curve. `estimate` gives a model's value on that curve, if it has one."""

    made: Mapping[str, MadeRecord]
    sizes: Mapping[str, int]
    estimate: Callable[[str], Estimate | None]

    def _difference(self, name: str, other: str) -> Estimate | None:
        first, second = self.estimate(name), self.estimate(other)
        return first.change_from(second) if first and second else None

    def _anchor(self, side: str, name: str, loss_margin: float, margin: float | None) -> Iterator[CheckPart]:
        """Compare an anchor with the real model of its size, in held-out loss and then on the curve."""
        record = self.made[name]
        parent = short_count(self.sizes[record.parent])
        real = short_count(self.sizes[record.smaller])
        cut = f"{side}, the {parent} cut to {real} differs from the real one"
        value, interval = _extra_loss(record, name)
        text = f"{cut} in held-out loss by {_format_difference(value, interval)}, where ±{loss_margin:.2g} is allowed."
        yield CheckPart(_within(interval, loss_margin), text)
        if (difference := self._difference(name, record.smaller)) is None:
            yield CheckPart("inconclusive", f"{side}, the anchor has no value.")
        elif margin:
            shown = _format_difference(difference.value, difference.interval)
            yield CheckPart(_within(difference.interval, margin), f"{cut} by {shown}, where ±{margin:.2g} is allowed.")

    def _keeps_the_effect(self, name: str, gap: Gap) -> bool | None:
        """Return whether a model is nearer to the parent than to the smaller sibling, or None if that is unclear."""
        past_smaller = self._difference(name, gap.smaller)
        short_of_parent = self._difference(gap.parent, name)
        if not (past_smaller and short_of_parent):
            return None
        lead = past_smaller.change_from(short_of_parent)
        if not lead.excludes_zero:
            return None
        whole_change = past_smaller.value + short_of_parent.value
        return lead.value * whole_change > 0

    def _twins(self, gap: Gap, margin: float) -> CheckPart:
        """Test whether each probe and its twin lie on the same side of the change between the siblings."""
        sides = {
            probe: [self._keeps_the_effect(probe, gap), self._keeps_the_effect(twin, gap)]
            for probe, twin in gap.twins.items()
        }

        def at(names: Sequence[str]) -> str:
            return listed([short_count(self.made[name].size) for name in names])

        def are_close(probe: str) -> bool:
            difference = self._difference(probe, gap.twins[probe])
            return bool(difference and _within(difference.interval, margin) == "passed")

        apart = [probe for probe in sides if not are_close(probe)]
        if opposed := [probe for probe in apart if set(sides[probe]) == {True, False}]:
            return CheckPart("failed", f"Above, two ways of cutting put {at(opposed)} on opposite sides of the change.")
        if unclear := [probe for probe in apart if None in sides[probe]]:
            return CheckPart(
                "inconclusive", f"Above, the noise hides whether two ways of cutting agree at {at(unclear)}."
            )
        if [True, True] not in sides.values():
            return CheckPart(
                "inconclusive", "Above, no made size keeps the parent's value, which damage could explain."
            )
        return CheckPart("passed", "Above, two ways of cutting put the change between the same sizes.")

    def _parts(self, gap: Gap) -> Iterator[CheckPart]:
        record = self.made[gap.probes[0]]
        loss_difference = loss_of(record, gap.smaller) - loss_of(record, gap.parent)
        loss_margin = max(_LEAST_LOSS_MARGIN, MARGIN * abs(loss_difference))
        jump = self._difference(gap.parent, gap.smaller)
        margin = MARGIN * abs(jump.value) if jump and jump.clear_of_zero else None
        if margin is None:
            yield CheckPart(
                "inconclusive", "The real siblings do not clearly differ, so there is no change to check against."
            )
        if gap.below:
            yield from self._anchor("Below", gap.below, loss_margin, margin)
        if gap.above:
            yield from self._anchor("Above", gap.above, loss_margin, margin)
        elif gap.is_checked and margin:
            yield self._twins(gap, margin)
        if not gap.is_checked:
            yield CheckPart("not_run", f"`selfcorrect probe` runs it with --check. {EXPERIMENT_NOTICE}")

    def check(self, gap: Gap) -> Check:
        return Check(gap, list(self._parts(gap)))


class MaybeMade(Placed, Protocol):
    @property
    def made(self) -> MadeRecord | None: ...


class CurveWithMadeSizes(NamedTuple):
    counted: Curve  # The real models, and the made sizes that passed their check.
    as_if_passed: Curve  # The real models, and the made sizes that have not failed it.
    checks: list[Check]
    alone: dict[str, Curve]  # Each method's curve of only the made sizes and their parents.


@dataclass(frozen=True)
class MadeSizes:
    """A sweep's models and results, from which made sizes are checked and added to its curves."""

    models: Sequence[MaybeMade]
    metrics: pl.DataFrame
    resamples: Mapping[tuple[str, ...], Estimate]

    def points(self, curve: Curve, names: Iterable[str]) -> list[Point]:
        """Return made models' points in the curve's family. A baseline of their own would hide what was checked."""
        rows = self.metrics.filter(task=curve.task, condition=curve.condition, metric=curve.metric, slice=ALL)
        by_model = {row["model"]: row for row in rows.iter_rows(named=True)}
        sizes = self._sizes
        points = (
            Point.of(by_model[name], sizes[name]) if name in by_model else Point(name, None, sizes[name], None)
            for name in names
        )
        return [replace(point, family=curve.line.family) for point in points]

    @property
    def _sizes(self) -> dict[str, int]:
        return {model.name: model.size or 0 for model in self.models}

    def _with(self, curve: Curve, real: Iterable[Point], checks: Iterable[Check]) -> Curve:
        made = self.points(curve, (name for check in checks for name in check.gap.probes))
        return replace(curve, points=tuple(sorted([*real, *made], key=lambda point: point.at)))

    def extend(self, curve: Curve) -> CurveWithMadeSizes | None:
        """Check a curve's made sizes and add them to it. Return None if it has none."""
        made = {model.name: model.made for model in self.models if model.made and model.size}
        real = {point.model: point for point in curve.points}
        gaps = [gap for gap in gaps_of(made) if {gap.smaller, gap.parent} <= real.keys()]
        if not gaps or curve.line.axis is not SIZE or curve.line.family is None:
            return None
        key = curve.task, curve.condition, curve.metric
        checker = AnchorChecker(made, self._sizes, lambda name: self.resamples.get((name, *key)))
        checks = [checker.check(gap) for gap in gaps]
        alone = {}
        for method in dict.fromkeys(gap.method for gap in gaps):
            selected = [check for check in checks if check.gap.method == method]
            parents = {real[check.gap.parent] for check in selected}
            line = replace(curve.line, method=method)
            alone[method] = self._with(replace(curve, line=line), parents, selected)
        passed = [check for check in checks if check.outcome == "passed"]
        still_open = [check for check in checks if check.outcome != "failed"]
        counted = self._with(curve, curve.points, passed)
        as_if_passed = self._with(curve, curve.points, still_open)
        return CurveWithMadeSizes(counted, as_if_passed, checks, alone)


def check_note(check: Check, points: Sequence[Point], alone: Verdict) -> str:
    """Describe a check. `points` are the made sizes and then their parent, and `alone` is the verdict on them."""
    sizes = f"Made by {check.gap.method}: {listed([SIZE.show(point.at) for point in points[:-1]])}."
    outcome = f"since the anchor check {OUTCOME_WORDS[check.outcome]}. {check.reasons}"
    if check.outcome == "passed":
        return f"{sizes} Counted, {outcome}"
    values = ", ".join(f"{point.value:+.3g} at {SIZE.show(point.at)}" for point in points if point.value is not None)
    shows = f" {alone.reason}" if alone.pattern else ""
    return f"{sizes} Not counted, {outcome} Alone with the parent, the made curve has {values or 'no values'}.{shows}"
