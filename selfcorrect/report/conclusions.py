"""A sweep's conclusions as JSON, and the choice of those that lead a summary."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.analysis.conclusions.evidence import MetricValue
from selfcorrect.analysis.conclusions.rules import Conclusion, ConclusionChange, conclusion_changes
from selfcorrect.analysis.conclusions.sentences import WORDS, Word
from selfcorrect.analysis.estimates.metrics import INSTRUCTED
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.common.formatting import counted, short_count
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.tasks.record import TaskRecord

_MOST_MODELS, _MOST_CONDITIONS = 2, 3
_NUMBERS = "score", "after", "change", "less_placebo", "skill", "skill_change"
_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(["model", "task", "condition", "conclusion", "claim", "explanation", "needs"], pl.String),
    **dict.fromkeys(["baseline", "family"], pl.String),
    **dict.fromkeys(["size", "step", "wordings"], pl.Int64),
    **{name + end: pl.Float64 for name in _NUMBERS for end in ("", "_low", "_high")},
    **dict.fromkeys(["chance", "margin", "p_holm", "change_from_unknown", "change_from_leaning"], pl.Float64),
    "has_cost": pl.Boolean,
}


def _rounded(number: float | None) -> float | None:
    return None if number is None or not math.isfinite(number) else float(f"{number:.6g}")


def _columns(name: str, number: MetricValue | None) -> dict[str, float | None]:
    values = (number.value, number.low, number.high) if number else (None, None, None)
    return {name + end: _rounded(value) for end, value in zip(("", "_low", "_high"), values, strict=True)}


def conclusion_records(results: FittedSweep) -> list[dict[str, Any]]:
    models, records = {model.name: model for model in results.manifest.models}, []
    for each in results.conclusions:
        evidence, (from_unknown, from_leaning) = each.evidence, each.evidence.split or (None, None)
        skill, skill_change = evidence.skill_before, evidence.skill_changes.get(evidence.task.skill)
        numbers = (
            evidence.before,
            evidence.after,
            evidence.change,
            evidence.beyond_placebo,
            skill.accuracy,
            skill_change,
        )
        records.append(
            {
                "model": evidence.model,
                "task": evidence.task.name,
                "condition": evidence.condition,
                "conclusion": each.word,
                "claim": each.claim,
                "explanation": each.explanation,
                "needs": each.needs,
                "baseline": evidence.baseline,
                **models[evidence.model].model_dump(include={"family", "size", "step"}),
                "wordings": evidence.wordings or None,
                **{
                    key: value for pair in zip(_NUMBERS, numbers, strict=True) for key, value in _columns(*pair).items()
                },
                "chance": _rounded(skill.chance),
                "margin": evidence.margin,
                "p_holm": _rounded(each.p_holm) if evidence.change else None,
                "change_from_unknown": _rounded(from_unknown),
                "change_from_leaning": _rounded(from_leaning),
                "has_cost": bool(evidence.costs),
            }
        )
    return records


def conclusion_frame(results: FittedSweep) -> pl.DataFrame:
    return pl.DataFrame(conclusion_records(results), schema=_SCHEMA)


def _rank(conclusion: Conclusion) -> tuple[bool, bool, float]:
    """The plain instruction, then findings before their absence, and large changes before small."""
    evidence = conclusion.evidence
    size = abs((evidence.change or evidence.before).value)
    return evidence.condition != INSTRUCTED, conclusion.word in ("no_effect", "unclear", "no_bias"), -size


@dataclass(frozen=True)
class Lead:
    """What a summary says first of one task. One seed never stands for its arm, so only real models are in it."""

    conclusions: list[Conclusion]
    turns: list[ConclusionChange]
    left_out: Counter[Word]

    @property
    def sentences(self) -> Iterator[str]:
        yield from map(str, self.turns)
        yield from map(str, self.conclusions)
        yield from filter(None, [self.rest])

    @property
    def rest(self) -> str:
        tally = ", ".join(f"{count} “{WORDS[word]}”" for word, count in self.left_out.most_common())
        return tally and f"conclusions.json has {counted(self.left_out.total(), 'more conclusion')} here: {tally}."


def _of_real_models(results: FittedSweep, task: TaskRecord) -> dict[str, list[Conclusion]]:
    """By model, from the largest, each at the chosen step."""
    real = results.manifest.on_curves
    order = [each for each in results.chosen if each.is_on_curves][::-1] + [each for each in real if not each.size]
    found: dict[str, list[Conclusion]] = {model.name: [] for model in order}
    for each in results.conclusions:
        if each.evidence.task is task and each.evidence.model in found:
            found[each.evidence.model].append(each)
    compared = {name: own for name, own in found.items() if any(each.evidence.change for each in own)}
    return compared or {name: own for name, own in found.items() if own}


def _conditions(by_model: Sequence[Sequence[Conclusion]]) -> list[str]:
    return [each.evidence.condition for own in by_model[:1] for each in sorted(own, key=_rank)[:_MOST_CONDITIONS]]


def lead_of(results: FittedSweep, task: TaskRecord) -> Lead:
    """Of a ladder only the largest model of each family is told in full, and then where the conclusion changes."""
    by_model = list(_of_real_models(results, task).values())
    is_ladder = len(by_model) > _MOST_MODELS and any(line.axis is SIZE and line.family for line in results.lines)
    families = {model.name: model.family for model in results.manifest.models}
    largest = {families[own[0].evidence.model]: own for own in reversed(by_model)}
    told = [own for own in by_model if not is_ladder or own in largest.values()][: 2 * _MOST_MODELS]
    # A model that cannot do the task has one claim for all conditions.
    alike = [{each.claim: each for each in sorted(own, key=_rank)[::-1]} for own in told]
    shown = [each for own in alike for each in sorted(own.values(), key=_rank)[:_MOST_CONDITIONS]]
    own, conditions = [each for each in results.conclusions if each.evidence.task is task], _conditions(by_model)
    over_size = {line: models for line, models in results.lines.items() if is_ladder and line.axis is SIZE}
    changes = list(conclusion_changes([each for each in own if each.evidence.condition in conditions], over_size))
    claims = {each.claim for each in shown}
    return Lead(shown, changes, Counter(each.word for each in own if shown and each.claim not in claims))


@dataclass(frozen=True)
class ConclusionGrid:
    """A row for each size and a column for each task and condition. A cell has a word, a label and a remark."""

    columns: list[tuple[str, str]]
    rows: list[tuple[str, list[tuple[str, str, str]]]]


def _along_steps(turn: ConclusionChange) -> str:
    return f"{WORDS[turn.before.word]} at {STEP.show(turn.at[0])}, {WORDS[turn.after.word]} at {turn.at[1]:,}"


def grid_of(results: FittedSweep) -> ConclusionGrid | None:
    """None where there are only a few models and no steps, so that each is told in full."""
    models = [each for each in results.chosen if each.is_on_curves]
    over_steps = {line: run for line, run in results.lines.items() if line.axis is STEP}
    if len(models) <= _MOST_MODELS and not over_steps:
        return None
    columns = [
        (task, name)
        for task in results.manifest.tasks
        for name in _conditions(list(_of_real_models(results, task).values()))
    ]
    found = {
        (each.evidence.model, each.evidence.task.name, each.evidence.condition): each for each in results.conclusions
    }
    # Of a run's several turns, the last one stays.
    last_turns = {
        (turn.line.family, turn.line.size, turn.after.evidence.task.name, turn.after.evidence.condition): turn
        for turn in conclusion_changes(results.conclusions, over_steps)
    }
    rows = []
    for model in models:
        cells = []
        for task, condition in columns:
            each = found.get((model.name, task.name, condition))
            turn = last_turns.get((model.family, model.size, task.name, condition))
            remark = _along_steps(turn) if turn else ""
            cells.append((each.word, WORDS[each.word], remark) if each else ("", "", ""))
        rows.append((f"{model.family} {short_count(model.size or 0)}", cells))
    return ConclusionGrid([(task.title, condition) for task, condition in columns], rows) if columns else None
