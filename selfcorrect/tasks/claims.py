"""What a paper says that a task will show, from which a sweep's chances are worked out before it runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_MANTISSA_RATIO = {"bfloat16": 1, "float16": 1 / 8}


@dataclass(frozen=True)
class Effect:
    """A condition's change of the headline above the threshold, and the parts of its standard error."""

    size: float
    item_error: float  # The standard error that one item would leave.
    unit_error: float = 0  # The same for one of the task's units, which more items of that unit do not shrink.
    bfloat16_error: float = 0
    wording_error: float = 0  # The standard deviation between wordings, which more items do not shrink.

    def standard_error(self, items: int, units: int, dtype: str, wordings: int = 1) -> float:
        rounding = self.bfloat16_error * _MANTISSA_RATIO.get(dtype, 0)
        return math.hypot(
            self.item_error / items**0.5, self.unit_error / units**0.5, rounding, self.error_from(wordings)
        )

    def error_from(self, wordings: int) -> float:
        """The wordings' part of the standard error. An interval on one wording has none, and describes that prompt."""
        return self.wording_error / wordings**0.5 if wordings > 1 else 0


@dataclass(frozen=True)
class Claim:
    """The size at which a paper says that the conditions begin to work, and their effects above it."""

    threshold: float  # Parameters. Below it the conditions do nothing.
    effects: Mapping[str, Effect]  # By condition.
