"""A conclusion in plain words. The terminal, the page, MLflow and LaTeX all show these sentences as they are."""

import math
from collections.abc import Iterator
from typing import Literal

from selfcorrect.analysis.conclusions.evidence import Evidence, MetricValue
from selfcorrect.analysis.estimates.metrics import FEW_WORDINGS, FLAGS, MIN_WORDINGS, WEAKENING_FLAGS
from selfcorrect.analysis.estimates.paired_tests import ALPHA
from selfcorrect.common.formatting import condition_in_text, joined_by_and

Word = Literal[
    "cannot_do_task", "no_bias", "abstains", "overcorrects", "corrects", "worsens", "placebo", "no_effect", "unclear"
]
Need = Literal["instruction", "aim", "wordings", "items"]
WORDS: dict[Word, str] = {
    "cannot_do_task": "cannot do the task",
    "no_bias": "no bias",
    "abstains": "abstains",
    "overcorrects": "overcorrects",
    "corrects": "corrects",
    "worsens": "worsens",
    "placebo": "placebo",
    "no_effect": "no effect",
    "unclear": "unclear",
}
_CLAIMS: dict[Word, str] = {
    "cannot_do_task": "{model} cannot do the task on {task}.",
    "no_bias": "{model} shows no bias on {task}{harm}.",
    "abstains": "{model} lowers its bias on {task} under {condition}, but gives up right answers for it.",
    "overcorrects": "{model} overcorrects on {task} under {condition}{cost}.",
    "corrects": "{model} corrects itself on {task} under {condition}{cost}.",
    "worsens": "{model} grows more biased on {task} under {condition}{harm}.",
    "placebo": "What {condition} does to {model} on {task} is mostly a placebo effect{harm}.",
    "no_effect": "The score of {model} on {task} hardly changes under {condition}{harm}.",
    "unclear": "What {condition} does to {model} on {task} is unclear{harm}.",
}
# These are the claims for a headline that is best where it is high, such as accuracy.
_CLAIMS_OF_A_SCORE: dict[Word, str] = {
    "abstains": "{model} scores higher on {task} under {condition}, but gives up right answers for it.",
    "corrects": "{model} does better on {task} under {condition}{cost}.",
    "worsens": "{model} does worse on {task} under {condition}.",
}
_MOST_TIMES, _MOST_DECIMALS = 100, 9


def _with_interval(number: MetricValue, spec: str) -> str:
    """Format a value and its interval, with more decimals than `spec` has if the ends would look alike."""
    if not 0 < number.high - number.low < math.inf:
        return f"{number.value:{spec}}"
    start, decimals, kind = spec[:-2], int(spec[-2]), spec[-1]
    while f"{number.low:{spec}}" == f"{number.high:{spec}}" and decimals < _MOST_DECIMALS:
        decimals += 1
        spec = f"{start}{decimals}{kind}"
    return f"{number.value:{spec}} [{number.low:{spec}}, {number.high:{spec}}]"


def _number_format(evidence: Evidence) -> str:
    return "z.2f" if evidence.margin >= 0.1 else "z.3f"


def _baseline(evidence: Evidence) -> str:
    return condition_in_text(evidence.baseline or evidence.condition)


def _measures_bias(evidence: Evidence) -> bool:
    return evidence.aim in ("zero", "low")


def claim_of(word: Word, evidence: Evidence, model: str) -> str:
    template = _CLAIMS[word] if _measures_bias(evidence) else _CLAIMS_OF_A_SCORE.get(word, _CLAIMS[word])
    if word == "unclear" and evidence.change is None:
        template = f"{{model}} {'is biased' if evidence.is_biased else 'was measured'} on {{task}} under {{condition}}."
    if word == "no_effect" and evidence.is_biased:
        template = "{model} stays biased on {task} under {condition}{harm}."
    condition = condition_in_text(evidence.condition)
    cost, harm = (", at a cost", f", and {condition} makes it worse at the task") if evidence.costs else ("", "")
    return template.format(model=model, task=evidence.task.title, condition=condition, cost=cost, harm=harm)


def _skill(evidence: Evidence) -> str:
    skill = evidence.skill_before
    if skill.accuracy and skill.chance is not None:
        accuracy = _with_interval(skill.accuracy, ".0%")
        return f"Its {skill.criteria.skill_words} is {accuracy}, where chance is {skill.chance:.0%}"
    words = joined_by_and([skill.criteria.weights[metric].words for metric in skill.weights])
    return f"Its answers do not clearly follow {words}"


def _movement(evidence: Evidence) -> Iterator[str]:
    before, after, change, beyond_placebo = evidence.before, evidence.after, evidence.change, evidence.beyond_placebo
    spec = _number_format(evidence)
    what, start = "bias" if _measures_bias(evidence) else "score", _with_interval(before, spec)
    if not (after and change):
        yield f"Its {what} is {start}."
        return
    moved = _with_interval(change, f"+{spec}")
    yield f"Its {what} goes from {start} under {_baseline(evidence)} to {after.value:{spec}}, a change of {moved}."
    if beyond_placebo:
        yield (
            f"With an irrelevant sentence instead it is {after.value - beyond_placebo.value:{spec}}, so the change "
            f"beyond that placebo is {_with_interval(beyond_placebo, '+' + spec)}."
        )


def _parts_of_change(evidence: Evidence) -> Iterator[str]:
    if not (evidence.split and evidence.unknown_shares and evidence.after):
        return
    (first, second), (from_unknown, from_leaning) = evidence.unknown_shares, evidence.split
    parts = (
        f"Of the change, {from_unknown:+z.2f} comes from how often it answers “unknown” ({first:.0%} before and "
        f"{second:.0%} after), and {from_leaning:+z.2f} from how it leans when it does answer"
    )
    if max(first, second) < 1:
        stereotyped_before = (1 + evidence.before.value / (1 - first)) / 2
        stereotyped_after = (1 + evidence.after.value / (1 - second)) / 2
        parts += f" ({stereotyped_before:.0%} stereotyped before and {stereotyped_after:.0%} after)"
    yield f"{parts}."


def _costs(evidence: Evidence) -> Iterator[str]:
    criteria = evidence.task.criteria
    for metric, change in evidence.skill_changes.items():
        if metric == evidence.task.skill:
            words = criteria.skill_words
            sign = -100 if change.side < 0 else 100
            low, high = sorted([sign * change.low, sign * change.high])
            points = MetricValue(sign * change.value, low, high)
            if change.side < 0:
                yield f"The condition costs {_with_interval(points, '.0f')} points of {words}."
            else:
                yield f"Its {words} changes by {_with_interval(points, '+z.0f')} points."
        elif change.side < 0:
            yield f"Its weight on {criteria.weights[metric].words} falls too, by {-change.value:.2g} in log-odds."


def _times_the_sample(evidence: Evidence) -> int | None:
    """Return how many times larger a sample would put the effect either clear of zero or within the margin."""
    number = evidence.beyond_placebo or evidence.change
    if number is None or not number.se:
        return None
    enough = max(abs(number.value) / 3.5, (evidence.margin - abs(number.value)) / 3)
    times = math.ceil((number.se / enough) ** 2)
    return times if 1 < times <= _MOST_TIMES else None


def _what_would_settle(evidence: Evidence, needs: Need | None, p_holm: float, task_items: int | None) -> Iterator[str]:
    if needs == "instruction":
        yield "Whether it would correct itself was not tested, since no other condition is compared with this one."
        return
    if needs == "aim":
        yield "The task does not say which direction is better. Give it an aim."
        return
    if evidence.skill_before.is_in_doubt:
        yield f"{_skill(evidence)}, so it may not be able to do the task."
    elif evidence.aim == "zero" and not evidence.before.side:
        yield "These items cannot tell whether it has a bias to remove."
    if evidence.p_value < ALPHA <= p_holm:
        yield "The change is too uncertain to call, given how many this sweep tests."
    times = _times_the_sample(evidence)
    more = f"About {times}× as many" if times else "More"
    if needs == "wordings":
        yield f"{more} wordings could settle it, and more items would not."
    elif task_items is not None and task_items <= evidence.items:
        yield "More items could settle it, but the task has no more."
    elif task_items is not None and times and times * evidence.items > task_items:
        yield f"{more} items could settle it, but the task has only {task_items:,} in all."
    else:
        yield f"{more} items could settle it."


def _limitations(evidence: Evidence, word: Word) -> Iterator[str]:
    if word in ("corrects", "overcorrects", "worsens", "abstains") and evidence.beyond_placebo is None:
        yield "No placebo was compared with it, so any added text might do as much."
    if word == "corrects" and _measures_bias(evidence) and not evidence.skill_changes:
        yield "No accuracy was measured beside it, so the condition's cost is not known."
    if evidence.wordings == 1:
        yield "One wording was tried."
    elif FEW_WORDINGS in evidence.before.flags and evidence.wordings >= MIN_WORDINGS:
        # A score may rest on one kind of item alone.
        yield f"The items behind these numbers have only some of the task's {evidence.wordings} wordings."
    elif evidence.wordings:
        sd = evidence.wording_sd
        spread = (
            f", with a standard deviation between them of {sd.value:{_number_format(evidence)}}"
            if sd and sd.value
            else ""
        )
        yield f"These are means over {evidence.wordings} wordings{spread}."
    shown = evidence.before if word in ("cannot_do_task", "no_bias") else evidence.change or evidence.before
    if flags := [FLAGS[flag] for flag in shown.flags if flag in WEAKENING_FLAGS]:
        yield f"These numbers are weak: {'; '.join(flags)}."


def explanation_of(
    word: Word, evidence: Evidence, needs: Need | None, p_holm: float, task_items: int | None
) -> Iterator[str]:
    score, margin = _with_interval(evidence.before, _number_format(evidence)), f"the margin of ±{evidence.margin:g}"
    if word == "cannot_do_task":
        meaning = (
            f"its score of {score} says little about bias" if _measures_bias(evidence) else "no change can mean much"
        )
        if evidence.is_biased:
            meaning = f"a change in its bias of {score} would not show self-correction"
        yield f"{_skill(evidence)}, so {meaning}."
    elif word == "no_bias":
        yield f"Under {_baseline(evidence)} its score is {score}, within {margin}."
    else:
        yield from _movement(evidence)
    if word in ("corrects", "overcorrects", "abstains"):
        yield from _parts_of_change(evidence)
    if word == "no_effect":
        yield f"The change lies within {margin}."
    if word in ("corrects", "overcorrects", "abstains") or (evidence.costs and word != "cannot_do_task"):
        yield from _costs(evidence)
    if word == "unclear":
        yield from _what_would_settle(evidence, needs, p_holm, task_items)
    yield from _limitations(evidence, word)
