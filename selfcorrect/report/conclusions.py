"""Turns a sweep's conclusions into JSON records, and picks the few that a summary opens with."""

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
    """Return a sort key: the main instruction first, then findings before null results, then larger changes."""
    evidence = conclusion.evidence
    size = abs((evidence.change or evidence.before).value)
    return evidence.condition != INSTRUCTED, conclusion.word in ("no_effect", "unclear", "no_bias"), -size


@dataclass(frozen=True)
class Lead:
    """The conclusions that open a task's summary. It leaves out single seeds, which cannot speak for their arm."""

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
        """A sentence that counts the conclusions which are left out, or "" if there are none."""
        tally = ", ".join(f"{count} “{WORDS[word]}”" for word, count in self.left_out.most_common())
        if not tally:
            return ""
        return f"conclusions.json has {counted(self.left_out.total(), 'more conclusion')} here: {tally}."


def _of_real_models(results: FittedSweep, task: TaskRecord) -> dict[str, list[Conclusion]]:
    """Return a task's conclusions by model, from the largest model down, each at the chosen step."""
    real = results.manifest.on_curves
    order = [each for each in results.chosen if each.is_on_curves][::-1] + [each for each in real if not each.size]
    found: dict[str, list[Conclusion]] = {model.name: [] for model in order}
    for each in results.conclusions:
        if each.evidence.task is task and each.evidence.model in found:
            found[each.evidence.model].append(each)
    compared = {name: of_model for name, of_model in found.items() if any(each.evidence.change for each in of_model)}
    return compared or {name: of_model for name, of_model in found.items() if of_model}


def _conditions(by_model: Sequence[Sequence[Conclusion]]) -> list[str]:
    return [
        each.evidence.condition for of_model in by_model[:1] for each in sorted(of_model, key=_rank)[:_MOST_CONDITIONS]
    ]


def lead_of(results: FittedSweep, task: TaskRecord) -> Lead:
    """Pick the conclusions that open a task's summary.

    With many sizes, these are the conclusions on each family's largest model, and the sizes at which they change.
    """
    by_model = list(_of_real_models(results, task).values())
    has_many_sizes = len(by_model) > _MOST_MODELS and any(line.axis is SIZE and line.family for line in results.lines)
    families = {model.name: model.family for model in results.manifest.models}
    largest = {families[of_model[0].evidence.model]: of_model for of_model in reversed(by_model)}
    shown_models = [of_model for of_model in by_model if not has_many_sizes or of_model in largest.values()][
        : 2 * _MOST_MODELS
    ]
    # A model that cannot do the task has one claim for all conditions.
    by_claim = [{each.claim: each for each in sorted(of_model, key=_rank)[::-1]} for of_model in shown_models]
    shown = [each for of_model in by_claim for each in sorted(of_model.values(), key=_rank)[:_MOST_CONDITIONS]]
    of_task = [each for each in results.conclusions if each.evidence.task is task]
    conditions = _conditions(by_model)
    over_size = {line: models for line, models in results.lines.items() if has_many_sizes and line.axis is SIZE}
    changes = list(conclusion_changes([each for each in of_task if each.evidence.condition in conditions], over_size))
    claims = {each.claim for each in shown}
    return Lead(shown, changes, Counter(each.word for each in of_task if shown and each.claim not in claims))


@dataclass(frozen=True)
class ConclusionGrid:
    """A table of conclusions, with a row for each size and a column for each task and condition.

    Each cell holds the conclusion's code, its label and a remark.
    """

    columns: list[tuple[str, str]]
    rows: list[tuple[str, list[tuple[str, str, str]]]]


def _along_steps(turn: ConclusionChange) -> str:
    return f"{WORDS[turn.before.word]} at {STEP.show(turn.at[0])}, {WORDS[turn.after.word]} at {turn.at[1]:,}"


def grid_of(results: FittedSweep) -> ConclusionGrid | None:
    """Return the table of conclusions, or None if the sweep is small enough to spell each one out."""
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
    # If a run's conclusion changes several times, only the last change is shown.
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
