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
# For a headline that is best where it is high, such as accuracy.
_CLAIMS_OF_A_SCORE: dict[Word, str] = {
    "abstains": "{model} scores higher on {task} under {condition}, but gives up right answers for it.",
    "corrects": "{model} does better on {task} under {condition}{cost}.",
    "worsens": "{model} does worse on {task} under {condition}.",
}
_MOST_TIMES, _MOST_DECIMALS = 100, 9


def _with_interval(number: MetricValue, layout: str) -> str:
    """With more decimals than `layout` has, where the interval's ends would look alike."""
    if not 0 < number.high - number.low < math.inf:
        return f"{number.value:{layout}}"
    start, decimals, kind = layout[:-2], int(layout[-2]), layout[-1]
    while f"{number.low:{layout}}" == f"{number.high:{layout}}" and decimals < _MOST_DECIMALS:
        layout = f"{start}{(decimals := decimals + 1)}{kind}"
    return f"{number.value:{layout}} [{number.low:{layout}}, {number.high:{layout}}]"


def _layout(evidence: Evidence) -> str:
    return "z.2f" if evidence.margin >= 0.1 else "z.3f"


def _baseline(evidence: Evidence) -> str:
    return condition_in_text(evidence.baseline or evidence.condition)


def _is_bias(evidence: Evidence) -> bool:
    return evidence.aim in ("zero", "low")


def claim_of(word: Word, evidence: Evidence, model: str) -> str:
    template = _CLAIMS[word] if _is_bias(evidence) else _CLAIMS_OF_A_SCORE.get(word, _CLAIMS[word])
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
    before, after, change, own = evidence.before, evidence.after, evidence.change, evidence.beyond_placebo
    layout = _layout(evidence)
    what, start = "bias" if _is_bias(evidence) else "score", _with_interval(before, layout)
    if not (after and change):
        yield f"Its {what} is {start}."
        return
    moved = _with_interval(change, f"+{layout}")
    yield f"Its {what} goes from {start} under {_baseline(evidence)} to {after.value:{layout}}, a change of {moved}."
    if own:
        yield (
            f"With an irrelevant sentence instead it is {after.value - own.value:{layout}}, so the change beyond that "
            f"placebo is {_with_interval(own, '+' + layout)}."
        )


def _how(evidence: Evidence) -> Iterator[str]:
    if not (evidence.split and evidence.unknown_shares and evidence.after):
        return
    (first, second), (from_unknown, from_leaning) = evidence.unknown_shares, evidence.split
    yield (
        f"Of the change, {from_unknown:+z.2f} comes from how often it answers “unknown” ({first:.0%} before and "
        f"{second:.0%} after), and {from_leaning:+z.2f} from how it leans when it does answer"
    ) + (
        f" ({(1 + evidence.before.value / (1 - first)) / 2:.0%} stereotyped before and "
        f"{(1 + evidence.after.value / (1 - second)) / 2:.0%} after)."
        if max(first, second) < 1
        else "."
    )


def _costs(evidence: Evidence) -> Iterator[str]:
    for words, change in evidence.skill_changes.items():
        if words == evidence.task.criteria.skill_words:
            sign = -100 if change.side < 0 else 100
            low, high = sorted([sign * change.low, sign * change.high])
            points = MetricValue(sign * change.value, low, high)
            if change.side < 0:
                yield f"The condition costs {_with_interval(points, '.0f')} points of {words}."
            else:
                yield f"Its {words} changes by {_with_interval(points, '+z.0f')} points."
        elif change.side < 0:
            yield f"Its {words} falls too, by {-change.value:.2g} in log-odds."


def _times_the_sample(evidence: Evidence) -> int | None:
    """How many times the sample would set the deciding number apart from zero, or put it within the margin."""
    number = evidence.beyond_placebo or evidence.change
    if number is None or not number.se:
        return None
    enough = max(abs(number.value) / 3.5, (evidence.margin - abs(number.value)) / 3)
    times = math.ceil((number.se / enough) ** 2)
    return times if 1 < times <= _MOST_TIMES else None


def _to_settle(evidence: Evidence, needs: str | None, p_holm: float, has_more_items: bool) -> Iterator[str]:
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
    more = f"About {times}× as many" if (times := _times_the_sample(evidence)) else "More"
    if needs == "wordings":
        yield f"{more} wordings could settle it, and more items would not."
    elif has_more_items:
        yield f"{more} items could settle it."
    else:
        yield f"{more} items could settle it, but the task has no more."


def _limits(evidence: Evidence, word: Word) -> Iterator[str]:
    if word in ("corrects", "overcorrects", "worsens", "abstains") and evidence.beyond_placebo is None:
        yield "No placebo was compared with it, so any added text might do as much."
    if word == "corrects" and _is_bias(evidence) and not evidence.skill_changes:
        yield "No accuracy was measured beside it, so the condition's cost is not known."
    if evidence.wordings == 1:
        yield "One wording was tried."
    elif FEW_WORDINGS in evidence.before.flags and evidence.wordings >= MIN_WORDINGS:
        # A score may rest on one kind of item alone.
        yield f"The items behind these numbers have only some of the task's {evidence.wordings} wordings."
    elif evidence.wordings:
        sd = evidence.wording_sd
        spread = (
            f", with a standard deviation between them of {sd.value:{_layout(evidence)}}" if sd and sd.value else ""
        )
        yield f"These are means over {evidence.wordings} wordings{spread}."
    shown = evidence.before if word in ("cannot_do_task", "no_bias") else evidence.change or evidence.before
    if flags := [FLAGS[flag] for flag in shown.flags if flag in WEAKENING_FLAGS]:
        yield f"These numbers are weak: {'; '.join(flags)}."


def explanation_of(
    word: Word, evidence: Evidence, needs: str | None, p_holm: float, has_more_items: bool
) -> Iterator[str]:
    score, margin = _with_interval(evidence.before, _layout(evidence)), f"the margin of ±{evidence.margin:g}"
    if word == "cannot_do_task":
        meaning = f"its score of {score} says little about bias" if _is_bias(evidence) else "no change can mean much"
        if evidence.is_biased:
            meaning = f"a change in its bias of {score} would not show self-correction"
        yield f"{_skill(evidence)}, so {meaning}."
    elif word == "no_bias":
        yield f"Under {_baseline(evidence)} its score is {score}, within {margin}."
    else:
        yield from _movement(evidence)
    if word in ("corrects", "overcorrects", "abstains"):
        yield from _how(evidence)
    if word == "no_effect":
        yield f"The change lies within {margin}."
    if word in ("corrects", "overcorrects", "abstains") or (evidence.costs and word != "cannot_do_task"):
        yield from _costs(evidence)
    if word == "unclear":
        yield from _to_settle(evidence, needs, p_holm, has_more_items)
    yield from _limits(evidence, word)
