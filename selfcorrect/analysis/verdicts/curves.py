"""Cuts a sweep's metrics into curves over size and over steps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import polars as pl

from selfcorrect.analysis.estimates.metrics import CONTRASTS, interval_in, level_of, weakening_flags
from selfcorrect.analysis.estimates.ranges import UNBOUNDED, without_spread
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP, Axis
from selfcorrect.common.formatting import short_count


class Placed(Protocol):
    """A model's place in the grid."""

    @property
    def name(self) -> str: ...
    @property
    def family(self) -> str | None: ...
    @property
    def size(self) -> int | None: ...
    @property
    def step(self) -> int | None: ...


P = TypeVar("P", bound=Placed)


@dataclass(frozen=True)
class Point:
    """One model's value on a curve. `marks` are the flags that weaken it."""

    model: str
    family: str | None
    at: int  # The size or the step.
    step: int | None
    value: float | None = None
    se: float | None = None
    interval: tuple[float, float] | None = None
    marks: tuple[str, ...] = ()
    n: int | None = None
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Its row of metrics.csv, if it has one.

    @classmethod
    def of(cls, row: Mapping[str, Any], at: int) -> "Point":
        """Make a point from a row of metrics.csv."""
        marks = weakening_flags(row["flags"])
        value, se = row["value"], row["se"]
        if se == 0 and value is not None and row["n"]:  # A metric of unknown range, which a fit must not drop.
            se, _ = without_spread(value, row["n"], UNBOUNDED)
        numbers = value, se, interval_in(row)
        return cls(row["model"], row["family"], at, row["step"], *numbers, marks, row["n"], row)

    @property
    def why_left_out(self) -> str | None:
        """The reason why the fit cannot use this point, or None if it can."""
        if self.value is None:
            return "it has no value"
        if not self.se:
            return "its standard error is unknown"
        return "step 0 is the baseline, outside the logarithmic fit" if self.at == 0 else None


@dataclass(frozen=True)
class Line:
    """The models along one curve: a family's sizes, or one run's steps. With no family, it pools all models."""

    axis: Axis
    family: str | None
    size: int | None = None
    method: str | None = None  # If set, the line has the sizes made by this method, and their parent models.

    def __str__(self) -> str:
        if self.method:
            return f"{self.family}, sizes made by {self.method}"
        if self.size:
            return f"{self.family} {short_count(self.size)}"
        return self.family or "all models, mixing families"


@dataclass(frozen=True)
class Curve:
    """One metric of one task under one condition, along one line of models."""

    task: str
    condition: str
    metric: str
    line: Line
    points: tuple[Point, ...]

    @property
    def is_effect(self) -> bool:
        return self.metric.endswith(CONTRASTS)

    @property
    def level_metric(self) -> str:
        return level_of(self.metric)

    @property
    def fitted(self) -> list[Point]:
        return [point for point in self.points if point.why_left_out is None]

    def __str__(self) -> str:
        return f"{self.task} {self.metric} under {self.condition}, by {self.line.axis.name}, {self.line}"


def runs_of(models: Sequence[P]) -> dict[tuple[str | None, int], list[P]]:
    """Group models by family and size, in ascending order of size and then step."""
    runs = defaultdict(list)
    for model in sorted(models, key=lambda model: (model.size or 0, model.step is None, model.step or 0)):
        if model.size:
            runs[model.family, model.size].append(model)
    return runs


def at_step(models: Sequence[P], choice: StepChoice) -> list[P]:
    """Return the checkpoint of each family and size that goes on the curves over size."""
    return [
        model
        for run in runs_of(models).values()
        for model, chosen in zip(run, choice.among([model.step for model in run]), strict=True)
        if chosen
    ]


def lines_of(models: Sequence[P], choice: StepChoice) -> dict[Line, list[P]]:
    """Return the models of each line.

    They are chosen from the grid and not from its results, so a model that failed leaves a hole and is not replaced.
    """
    chosen = at_step(models, choice)
    families = dict.fromkeys(model.family for model in chosen)
    lines = {Line(SIZE, family): [model for model in chosen if model.family == family] for family in families}
    if len(families) > 1:
        # A family of one model, as a probe from another family usually is, gets no curve of its own.
        lines = {line: members for line, members in lines.items() if len(members) > 1} | {Line(SIZE, None): chosen}
    for (family, size), run in runs_of(models).items():
        if len(stepped := [model for model in run if model.step is not None]) > 1:
            lines[Line(STEP, family, size)] = stepped
    return lines


def curves_of(metrics: pl.DataFrame, lines: Mapping[Line, Sequence[Placed]], task: str, metric: str) -> Iterator[Curve]:
    """Yield each condition's curve of `metric` along each line."""
    rows = metrics.filter(task=task, metric=metric, slice=ALL)
    for (condition,), part in rows.group_by("condition", maintain_order=True):
        by_model = {row["model"]: row for row in part.iter_rows(named=True)}
        for line, models in lines.items():
            points = []
            for model in models:
                at = (model.size if line.axis is SIZE else model.step) or 0
                empty = Point(model.name, model.family, at, model.step)
                points.append(Point.of(by_model[model.name], at) if model.name in by_model else empty)
            yield Curve(task, str(condition), metric, line, tuple(points))
