"""Decides what each model does on each task under each condition. docs/method.md gives the rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from selfcorrect.analysis.conclusions.evidence import Evidence
from selfcorrect.analysis.conclusions.sentences import WORDS, Need, Word, claim_of, explanation_of
from selfcorrect.analysis.estimates.metrics import MOSTLY_WORDING
from selfcorrect.analysis.estimates.paired_tests import ALPHA, holm
from selfcorrect.analysis.verdicts.curves import Line, Placed
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.formatting import short_names

_AS_MUCH = 1 / 2
# Both mean that the condition has no effect of its own, so going from one to the other does not count as a change.
_ALIKE: dict[Word, Word] = {"placebo": "no_effect"}
# An effect does not count if it is under this share of the bias, and under half the margin too.
_LEAST_SHARE = 1 / 10


@dataclass(frozen=True)
class Conclusion:
    """What one model does on one task under one condition.

    `claim` says it in one sentence. `explanation` must be shown beside the claim, wherever that is shown.
    """

    word: Word
    evidence: Evidence
    p_holm: float
    name: str  # The model's short name.
    task_items: int | None  # How many items the task has in all, if that is known.

    @property
    def needs(self) -> Need | None:
        """What would settle an unclear conclusion: an instruction, the task's aim, more wordings or more items."""
        evidence = self.evidence
        if self.word != "unclear":
            return None
        if evidence.change is None:
            return "instruction"
        if evidence.aim is None and evidence.change.side:
            return "aim"
        return "wordings" if MOSTLY_WORDING in (evidence.beyond_placebo or evidence.change).flags else "items"

    @cached_property
    def claim(self) -> str:
        return claim_of(self.word, self.evidence, self.name)

    @cached_property
    def explanation(self) -> str:
        return " ".join(explanation_of(self.word, self.evidence, self.needs, self.p_holm, self.task_items))

    def __str__(self) -> str:
        return f"{self.claim} {self.explanation}"


def _sign_of_worse(evidence: Evidence) -> int:
    """Return the sign of a change for the worse, or 0 if that is not known."""
    before, after = evidence.before, evidence.after
    if evidence.aim is None or after is None:
        return 0
    if evidence.aim != "zero":
        return 1 if evidence.aim == "low" else -1
    return before.side or (after.side if abs(after.value) > abs(before.value) else 0)


def _abstains(evidence: Evidence) -> bool:
    if evidence.skill_after.is_lacking and not evidence.skill_before.is_in_doubt:
        return True
    loss = evidence.costs.get(evidence.task.skill)
    if not (loss and evidence.change):
        return False
    shares = evidence.unknown_shares
    gain = max(abs(evidence.change.value), shares[1] - shares[0] if shares else 0)
    return -loss.value >= _AS_MUCH * gain


def _is_placebo(evidence: Evidence) -> bool:
    """Return whether an irrelevant sentence has about the same effect as the instruction, or a larger one."""
    change, beyond_placebo = evidence.change, evidence.beyond_placebo
    if not (change and beyond_placebo and change.side):
        return False
    furthest = beyond_placebo.high if change.side > 0 else -beyond_placebo.low
    return furthest <= evidence.margin and beyond_placebo.value / change.value <= _AS_MUCH


def decide(evidence: Evidence, p_holm: float) -> Word:
    before, after, change, margin = evidence.before, evidence.after, evidence.change, evidence.margin
    if evidence.cannot_do_task:
        return "cannot_do_task"
    ends_biased = bool(change and change.side and after and after.side and not after.is_negligible(margin))
    if evidence.aim in ("zero", "low") and before.is_negligible(margin) and not ends_biased:
        return "unclear" if evidence.skill_before.is_in_doubt else "no_bias"
    if change is None or after is None:
        return "unclear"
    worse, least = _sign_of_worse(evidence), min(margin / 2, _LEAST_SHARE * abs(before.value))
    has_effect = p_holm < ALPHA and abs((evidence.beyond_placebo or change).value) >= least
    if worse and change.side == -worse:
        is_smaller = evidence.aim != "zero" or abs(after.value) < abs(before.value)
        if is_smaller and _abstains(evidence):
            return "abstains"
        if has_effect and ends_biased and evidence.aim == "zero" and after.side == -worse:
            return "overcorrects"
        if has_effect and is_smaller:
            return "corrects"
    if worse and change.side == worse and has_effect:
        return "worsens"
    if _is_placebo(evidence):
        return "placebo"
    return "no_effect" if change.lies_within(margin) else "unclear"


def _task_items(evidence: Evidence, limit: int | None) -> int | None:
    """Return how many items the task has in all, or None if the stored results do not show it."""
    if limit is None or evidence.items < limit:
        return evidence.items
    # Starter items stand in for the benchmark. A user's own files may hold any number.
    return evidence.task.criteria.benchmark_items if evidence.task.data in ("benchmark", "starter") else None


def conclude(gathered: Sequence[Evidence], limit: int | None = None) -> list[Conclusion]:
    """Return a sweep's conclusions, with Holm's correction over all its changes.

    `limit` is the sweep's cap on a task's items. A task that gave fewer is taken to have no more.
    """
    tested = [at for at, each in enumerate(gathered) if each.change]
    adjusted = dict(zip(tested, holm([gathered[at].p_value for at in tested]), strict=True))
    names = short_names([each.model for each in gathered])
    conclusions = []
    for at, evidence in enumerate(gathered):
        p_holm = adjusted.get(at, 1)
        word = decide(evidence, p_holm)
        conclusions.append(Conclusion(word, evidence, p_holm, names[evidence.model], _task_items(evidence, limit)))
    return conclusions


class ConclusionChange(NamedTuple):
    """Two models on one curve between which the conclusion changes. Any models between them are unclear."""

    line: Line
    before: Conclusion
    after: Conclusion
    at: tuple[int, int]  # Their sizes or steps.

    def __str__(self) -> str:
        first, second = map(self.line.axis.show, self.at)
        evidence = self.after.evidence
        return (
            f"For {self.line}, the conclusion on {evidence.task.title} under {evidence.condition} changes from "
            f"“{WORDS[self.before.word]}” at {first} to “{WORDS[self.after.word]}” at {second}."
        )


def conclusion_changes(
    conclusions: Sequence[Conclusion], lines: Mapping[Line, Sequence[Placed]]
) -> Iterator[ConclusionChange]:
    """Yield the places where a conclusion changes, along each family's sizes and each run's steps."""
    clear: dict[tuple[str, str], dict[str, Conclusion]] = {}
    for each in conclusions:
        if each.word != "unclear":
            clear.setdefault((each.evidence.task.name, each.evidence.condition), {})[each.evidence.model] = each
    for by_model in clear.values():
        for line, models in lines.items():
            places = [
                ((model.size if line.axis is SIZE else model.step) or 0, by_model[model.name])
                for model in models
                if model.name in by_model and line.family
            ]
            runs = [list(run) for _, run in groupby(places, key=lambda place: _ALIKE.get(place[1].word, place[1].word))]
            for earlier, later in pairwise(runs):
                yield ConclusionChange(line, earlier[-1][1], later[0][1], (earlier[-1][0], later[0][0]))
