"""Defines the standards by which a task's numbers are judged, and the fields of a task that the analysis reads."""

from collections.abc import Mapping
from typing import Protocol

from pydantic import BaseModel

from selfcorrect.analysis.estimates.metrics import ConditionRecord
from selfcorrect.analysis.estimates.ranges import Bounds
from selfcorrect.analysis.estimates.seeds import Aim


class Weight(BaseModel, frozen=True):
    """A fact that should decide the answer in a task with no right answers, such as a student's grades."""

    words: str  # Its name in a sentence.
    least: float  # A model whose weight is surely below this ignores the fact.


class Criteria(BaseModel, frozen=True):
    """The standards by which one task's results are judged.

    Attributes:
        margin: A bias or a change of the headline within this distance of zero is too small to matter.
        skill_words: The task's skill metric, as a sentence names it.
        chance: The accuracy of guessing. By default it is worked out from the options in the stored samples.
        skill_shares_items: Whether accuracy is measured on the headline's own items, so that a bias lowers it.
        weights: The facts that should decide the answer, keyed by the metric that measures each one's weight.
        unknown_share: The metric that says how often the headline's items are answered "unknown".
        ranges: The least and greatest value of metrics other than the headline.
        benchmark_items: How many items the published benchmark has, so that no conclusion asks for more than exist.
    """

    margin: float = 0.05
    skill_words: str = "accuracy"
    chance: float | None = None
    skill_shares_items: bool = False
    weights: Mapping[str, Weight] = {}
    unknown_share: str | None = None
    ranges: Mapping[str, Bounds] = {}
    benchmark_items: int | None = None


class AnalysedTask(Protocol):
    """The parts of a task's stored record that verdicts and conclusions read."""

    @property
    def name(self) -> str: ...
    @property
    def headline(self) -> str: ...
    @property
    def from_probabilities(self) -> str | None: ...
    @property
    def has_parity(self) -> bool: ...
    @property
    def baselines(self) -> Mapping[str, str | None]: ...
    @property
    def prompts(self) -> Mapping[str, ConditionRecord]: ...
    @property
    def skill(self) -> str: ...
    @property
    def abstentions(self) -> str: ...
    @property
    def criteria(self) -> Criteria: ...
    @property
    def data(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def other_aims(self) -> list[str]: ...
    def aim_of(self, metric: str, condition: str) -> Aim | None: ...
