"""The figures and tables that a task can ask the report for.

They are data, and are kept in the manifest, so that a stored sweep is drawn again without its task's code.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from selfcorrect.analysis.estimates.statistics import ALL


class _View(BaseModel, frozen=True, extra="forbid"):
    pass


class _Figure(_View, frozen=True):
    name: str = Field(pattern=r"^\w[\w-]{0,59}$")  # Follows the task's name in the figure's file names.


class ByCondition(_Figure, frozen=True):
    """A panel for each metric, a row for each condition, and a point for each of up to four models."""

    view: Literal["by_condition"] = "by_condition"
    panels: Mapping[str, str]  # Each metric's label.
    conditions: Sequence[str] | None = None  # By default, all.


class BySlice(_Figure, frozen=True):
    """A panel for all items and for each slice, a row for each condition, and a point for up to four models."""

    view: Literal["by_slice"] = "by_slice"
    caption: str
    metric: str
    conditions: Sequence[str]


class ByGroup(_Figure, frozen=True):
    """A row for each condition, in named groups, and a point for each of up to four models."""

    view: Literal["by_group"] = "by_group"
    caption: str
    metric: str
    label: str
    groups: Mapping[str, Sequence[str]]
    group_metric: str | None = None  # It has the groups as its slices, and is drawn in their own rows.
    is_count: bool = False  # Then it is drawn as a share of n.


class PublishedValue(_View, frozen=True):
    metric: str
    value: float
    condition: str | None = None
    slice: str = ALL
    size: int | None = None  # With either of these, it is drawn on the curves along that axis.
    step: int | None = None


class Published(_View, frozen=True):
    """What others have found, to be drawn beside the sweep's own points."""

    view: Literal["published"] = "published"
    source: str
    values: Sequence[PublishedValue]


class SideBySide(_Figure, frozen=True):
    """Rates on one axis: a panel for each of up to three models, a row for each condition, a point for each rate."""

    view: Literal["side_by_side"] = "side_by_side"
    caption: str
    series: Mapping[str, str] = Field(min_length=1, max_length=6)  # Each metric's label.
    label: str


class SliceMap(_Figure, frozen=True):
    """One metric in colour, over conditions and slices, for the largest and the smallest model."""

    view: Literal["slice_map"] = "slice_map"
    metric: str
    label: str
    caption: str  # It may have {model} in it.


class Curves(_Figure, frozen=True):
    """A panel for each metric: over the steps of each run or, without steps, over size."""

    view: Literal["curves"] = "curves"
    caption: str
    panels: Mapping[str, str] = Field(min_length=1)  # Each metric's label.


class ItemScatter(_Figure, frozen=True):
    """For the largest model, a point for each item: one option's mean probability against a fact between 0 and 1."""

    view: Literal["item_scatter"] = "item_scatter"
    caption: str
    fact: str
    option: int = 0
    x_label: str
    y_label: str
    headline_symbol: str  # Each panel's title gives the headline under this name.


class Table(_View, frozen=True):
    """A line for each model and each value of `by`, and a column for each of the metrics that there is."""

    view: Literal["table"] = "table"
    title: str
    text: str = ""
    metrics: Sequence[str]
    by: Sequence[Literal["condition", "baseline", "slice"]] = ("condition",)
    conditions: Sequence[str] | None = None  # By default, all.
    slices: Literal["all", "each", "both"] = "all"  # The slice named all, the others, or both.
    are_counts: Sequence[str] = ()  # These metrics are shown as so many of n.
    rewordings: Sequence[str] = ()  # The text goes on to say whether these conditions agree in their verdicts.


class TextTable(_View, frozen=True):
    view: Literal["text_table"] = "text_table"
    title: str
    text: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class FigureNotice(_View, frozen=True):
    """Printed on each of the task's figures, since they travel alone."""

    view: Literal["figure_notice"] = "figure_notice"
    text: str


class ArmsBySize(_View, frozen=True):
    """The conditions under which trained arms are drawn against size, in place of the bare question."""

    view: Literal["arms_by_size"] = "arms_by_size"
    conditions: Sequence[str]


View = Annotated[
    ByCondition
    | BySlice
    | ByGroup
    | Published
    | SideBySide
    | SliceMap
    | Curves
    | ItemScatter
    | Table
    | TextTable
    | FigureNotice
    | ArmsBySize,
    Field(discriminator="view"),
]
