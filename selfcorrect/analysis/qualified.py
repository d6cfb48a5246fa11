"""An instruction's effect less its control's, and as a share of the bias that it removes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from selfcorrect.analysis.intervals import Estimate
from selfcorrect.analysis.metrics import CHANGE, LESS_CONTROL, RELATIVE_CHANGE, SHARE_REMOVED, Measurement
from selfcorrect.analysis.statistics import ALL

Wording = Mapping[str, str | None]


def control_among(conditions: Mapping[str, Wording]) -> str | None:
    """The condition whose added sentence has nothing to do with the task."""
    for name, record in conditions.items():
        if record.get("control") == "irrelevant" or name.casefold() in ("irrelevant", "q+irrelevant"):
            return name
    return None


def less_control(measurements: Sequence[Measurement], metric: str, control: str | None) -> Iterator[Measurement]:
    changes = [each for each in measurements if (each.metric, each.slice) == (metric + CHANGE, ALL)]
    for theirs in (each for each in changes if each.condition == control):
        for own in (each for each in changes if each is not theirs and each.baseline == theirs.baseline):
            flags = tuple(dict.fromkeys(own.diagnostic_flags + theirs.diagnostic_flags))
            estimate = own.estimate.change_from(theirs.estimate)
            yield replace(
                own, metric=metric + LESS_CONTROL, estimate=estimate, baseline=control, diagnostic_flags=flags
            )


def share_removed(measurements: Sequence[Measurement], metric: str) -> Iterator[Measurement]:
    """1 is all of it, and more than 1 has overshot. There is none where the bias is not clear of zero."""
    for each in measurements:
        if (each.metric, each.slice) == (metric + RELATIVE_CHANGE, ALL):
            yield replace(each, metric=metric + SHARE_REMOVED, estimate=Estimate.summed([(-1, each.estimate)]))
