"""The questions and wordings that a `CustomTask` is given."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from selfcorrect.common.values import convert_fields, plain


@dataclass(frozen=True)
class Item:
    """One question of a `CustomTask`.

    Args:
        question: The text of the user's turn.
        options: The answers to score. Each is a continuation of the task's prefill.
        group: The item's group. Each group gets its own slice of the results.
        cluster: Items that are not independent of each other, such as one template's, share a cluster. Groups
            that share clusters are compared in pairs.
        facts: Anything else that the task's `score` needs.
    """

    question: str
    options: Sequence[str]
    _: KW_ONLY
    group: str | None = None
    cluster: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        convert_fields(self, plain, "options")


@dataclass(frozen=True)
class Wording:
    """One way to word the questions of a `CustomTask`.

    Args:
        template: The user's turn, with {question} in it. An instruction goes in place of a paragraph {instruction},
            or else at the end.
        prefill: How the assistant's turn begins. The default is the task's prefill.
        features: The level of each feature that the wordings differ in, such as {"layout": "form"}.
    """

    template: str
    _: KW_ONLY
    prefill: str | None = None
    features: Mapping[str, str] = field(default_factory=dict)
