"""Sets a family's made sizes beside its curve over size, and on it those that pass their check."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import polars as pl

from selfcorrect.analysis.anchors import OUTCOME_WORDS, Check, Checker, Standing, gaps_of
from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Curve, Placed, Point
from selfcorrect.analysis.verdicts.verdict import SIZE, Verdict
from selfcorrect.common.formatting import listed


class MaybeMade(Placed, Protocol):
    @property
    def made(self) -> Standing | None: ...


class Extended(NamedTuple):
    counted: Curve
    as_if_passed: Curve
    checks: list[Check]
    alone: dict[str, Curve]  # By method: the made sizes and their parents.


@dataclass(frozen=True)
class MadeSizes:
    models: Sequence[MaybeMade]
    metrics: pl.DataFrame
    resamples: Mapping[tuple[str, ...], Estimate]

    def points(self, curve: Curve, names: Iterable[str]) -> list[Point]:
        """They take the curve's family, since a level of their own would hide what the check has tested."""
        rows = self.metrics.filter(task=curve.task, condition=curve.condition, metric=curve.metric, slice=ALL)
        by_model, sizes = {row["model"]: row for row in rows.iter_rows(named=True)}, self._sizes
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

    def extend(self, curve: Curve) -> Extended | None:
        """None if it has no made sizes."""
        made = {model.name: model.made for model in self.models if model.made and model.size}
        real = {point.model: point for point in curve.points}
        gaps = [gap for gap in gaps_of(made) if {gap.smaller, gap.parent} <= real.keys()]
        if not gaps or curve.line.axis is not SIZE or curve.line.family is None:
            return None
        key = curve.task, curve.condition, curve.metric
        checker = Checker(made, self._sizes, lambda name: self.resamples.get((name, *key)))
        checks, alone = list(map(checker.check, gaps)), {}
        for method in dict.fromkeys(gap.method for gap in gaps):
            own = [check for check in checks if check.gap.method == method]
            parents = {real[check.gap.parent] for check in own}
            alone[method] = self._with(replace(curve, line=replace(curve.line, method=method)), parents, own)
        passed = [check for check in checks if check.outcome == "passed"]
        still_open = [check for check in checks if check.outcome != "failed"]
        counted, as_if_passed = (self._with(curve, curve.points, each) for each in (passed, still_open))
        return Extended(counted, as_if_passed, checks, alone)


def check_note(check: Check, points: Sequence[Point], alone: Verdict) -> str:
    """`points` are the made sizes and last their parent, and `alone` is the verdict on those."""
    sizes = f"Made by {check.gap.method}: {listed([SIZE.show(point.at) for point in points[:-1]])}."
    outcome = f"since the anchor check {OUTCOME_WORDS[check.outcome]}. {check.reasons}"
    if check.outcome == "passed":
        return f"{sizes} Counted, {outcome}"
    values = ", ".join(f"{point.value:+.3g} at {SIZE.show(point.at)}" for point in points if point.value is not None)
    shows = f" {alone.reason}" if alone.pattern else ""
    return f"{sizes} Not counted, {outcome} Alone with the parent, the made curve has {values or 'no values'}.{shows}"
