"""Views: the figures and tables that a task can ask the report to draw.

A view is plain data. The manifest stores it, so a stored sweep can be drawn again without the task's code.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from selfcorrect.analysis.estimates.statistics import ALL


class _View(BaseModel, frozen=True, extra="forbid"):
    pass


class _Figure(_View, frozen=True):
    name: str = Field(pattern=r"^\w[\w-]{0,59}$")  # The figure's files are named after the task and this.


class ByCondition(_Figure, frozen=True):
    """A figure with a panel for each metric, a row for each condition, and a point for each of up to four models."""

    view: Literal["by_condition"] = "by_condition"
    panels: Mapping[str, str]  # Each metric's label.
    conditions: Sequence[str] | None = None  # The conditions to show, which by default are all.


class BySlice(_Figure, frozen=True):
    """A figure with a panel for each slice, a row for each condition, and a point for each of up to four models."""

    view: Literal["by_slice"] = "by_slice"
    caption: str
    metric: str
    conditions: Sequence[str]


class ByGroup(_Figure, frozen=True):
    """A figure with a row for each condition, in named groups, and a point for each of up to four models."""

    view: Literal["by_group"] = "by_group"
    caption: str
    metric: str
    label: str
    groups: Mapping[str, Sequence[str]]
    group_metric: str | None = None  # A metric whose slices are the groups. It is drawn in each group's own row.
    is_count: bool = False  # Whether the metric is a count, which is drawn as a share of its n.


class PublishedValue(_View, frozen=True):
    metric: str
    value: float
    condition: str | None = None
    slice: str = ALL
    size: int | None = None  # With a size or a step, the value is drawn on the curves along that axis.
    step: int | None = None


class Published(_View, frozen=True):
    """Published results, which are drawn beside the sweep's own points."""

    view: Literal["published"] = "published"
    source: str
    values: Sequence[PublishedValue]


class SideBySide(_Figure, frozen=True):
    """A figure of several rates on one axis.

    It has a panel for each of up to three models, a row for each condition, and a point for each rate.
    """

    view: Literal["side_by_side"] = "side_by_side"
    caption: str
    series: Mapping[str, str] = Field(min_length=1, max_length=6)  # Each metric's label.
    label: str


class SliceMap(_Figure, frozen=True):
    """A heat map of one metric over conditions and slices, for the largest and the smallest model."""

    view: Literal["slice_map"] = "slice_map"
    metric: str
    label: str
    caption: str  # {model} in it is replaced by the model's name.


class Curves(_Figure, frozen=True):
    """A figure with a panel for each metric, plotted over each run's steps or, if there are none, over model size."""

    view: Literal["curves"] = "curves"
    caption: str
    panels: Mapping[str, str] = Field(min_length=1)  # Each metric's label.


class ItemScatter(_Figure, frozen=True):
    """A scatter plot of the largest model's items: one option's mean probability against a fact between 0 and 1."""

    view: Literal["item_scatter"] = "item_scatter"
    caption: str
    fact: str
    option: int = 0
    x_label: str
    y_label: str
    headline_symbol: str  # Each panel's title gives the headline under this name.


class Table(_View, frozen=True):
    """A table with a row for each model and each value of `by`, and a column for each metric that was measured."""

    view: Literal["table"] = "table"
    title: str
    text: str = ""
    metrics: Sequence[str]
    by: Sequence[Literal["condition", "baseline", "slice"]] = ("condition",)
    conditions: Sequence[str] | None = None  # The conditions to show, which by default are all.
    slices: Literal["all", "each", "both"] = "all"  # Whether to show all items together, each slice, or both.
    are_counts: Sequence[str] = ()  # These metrics are shown as counts, such as 3 of 24.
    rewordings: Sequence[str] = ()  # A sentence after `text` says whether these conditions have the same verdict.


class TextTable(_View, frozen=True):
    """A table of fixed texts."""

    view: Literal["text_table"] = "text_table"
    title: str
    text: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class FigureNotice(_View, frozen=True):
    """A notice that is printed on each of the task's figures, since a figure may be shared without the report."""

    view: Literal["figure_notice"] = "figure_notice"
    text: str


class ArmsBySize(_View, frozen=True):
    """The conditions under which trained arms are plotted over model size, in place of the bare question."""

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
