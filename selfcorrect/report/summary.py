"""What a sweep measured and found, in a few sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.metrics import BASELINE, FLAGS, INSTRUCTED, interval_in, weakening_flags
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.made_sizes import OUTCOME_WORDS, worst
from selfcorrect.analysis.verdicts.curves import Line
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import MIN_POINTS, SIZE, STEP
from selfcorrect.common.formatting import condition_in_text, counted, joined_by_and, listed, short_count, with_interval
from selfcorrect.report.conclusions import Lead, lead_of
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.verdicts import midpoint_text
from selfcorrect.store.manifest import Manifest, ModelRecord
from selfcorrect.tasks.record import TaskRecord

_MOST_NAMED = 3
Row = Mapping[str, Any]


@dataclass(frozen=True)
class TaskSummary:
    task: TaskRecord
    lead: Lead
    found: str  # On its arms and curves.
    caveats: list[str]


def sizes_text(models: Sequence[ModelRecord]) -> str:
    sizes = [short_count(size) for size in sorted({model.size for model in models if model.size})]
    if len(sizes) > 2:
        return f" at {len(sizes)} sizes from {sizes[0]} to {sizes[-1]} parameters"
    return f" of {joined_by_and(sizes)} parameters" * bool(sizes)


def measured(manifest: Manifest) -> str:
    models = manifest.measured
    families = list(dict.fromkeys(model.family for model in models if model.family))
    steps = sorted({model.step for model in models if model.step is not None})
    made = sum(bool(model.made and model.made.role == "probe") for model in manifest.models)
    arms = list(dict.fromkeys(model.arm for model in manifest.models if model.arm))
    conditions = {name for task in manifest.tasks for name in task.prompts}
    parts = [
        "This is a simulation. " * manifest.is_simulated,
        f"{counted(len(models), 'model')}{f' ({listed(families)})' * bool(families)}{sizes_text(models)}",
        f", at steps {steps[0]:,} to {steps[-1]:,}," if len(steps) > 1 else "",
        f" answered {joined_by_and([task.title for task in manifest.tasks])}",
        f" under {counted(len(conditions), 'condition')}.",
        f" So did {counted(made, 'size')} cut from larger ones." * bool(made),
        f" The trained arms are {listed(arms)}." * bool(arms),
        f" {BASELINE} is the bare question, and {INSTRUCTED} adds an instruction." if INSTRUCTED in conditions else "",
        " Brackets are 95% intervals.",
    ]
    return "".join(parts)


def conditions(manifest: Manifest) -> dict[str, dict[str, list[str]]]:
    """For each condition, its meanings, and the tasks in which it has each."""
    found: dict[str, dict[str, list[str]]] = {}
    for task in manifest.tasks:
        for name in task.prompts:
            meaning = task.guide.conditions.get(name) or "As the task defines it. Look inside has its prompts."
            found.setdefault(name, {}).setdefault(meaning, []).append(task.title)
    return found


def _number(row: Row) -> str:
    return with_interval(row["value"], interval_in(row))


def _change(row: Row) -> str:
    interval = interval_in(row)
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    return _number(row) + ("" if is_clear else ", which could be zero")


def _largest(rows: pl.DataFrame) -> list[Row]:
    """In the task's own order."""
    rank = pl.col("value").abs().rank("ordinal", descending=True)
    return list(rows.drop_nulls("value").filter(rank <= _MOST_NAMED).iter_rows(named=True))


def _arm_values(results: FittedSweep, task: TaskRecord) -> tuple[list[str], list[Row]]:
    """Under the first condition, at the largest size."""
    ends = [point for point in results.arm_points if point.is_last]
    size, condition = max((each.size or 0 for each in ends), default=0), next(iter(task.prompts), "")
    arms = {point.name: point for point in ends if (point.size or 0) == size}
    rows = results.arms_at_end.filter(pl.col("model").is_in(list(arms)), task=task.name, slice=ALL, condition=condition)
    verbs = {VS_CONTROL: "differs from the control by", VS_BASE: "differs from its base by", MEAN: "scores"}
    if (ending := next((each for each in verbs if task.headline + each in rows["metric"]), None)) is None:
        return [], []
    shown, clauses = _largest(rows := rows.filter(metric=task.headline + ending)), []
    for row in shown:
        arm, number = arms[row["model"]], _number(row) if ending == MEAN else _change(row)
        clauses.append(f"{arm.arm} ({counted(len(arm.seeds), 'seed')}) {verbs[ending]} {number}")
    where = f" at {short_count(size)}" * bool(size) + f", under {condition_in_text(condition)}"
    others = [f"These are the largest of {len(rows)} arms."] * (len(rows) > len(shown))
    return [f"After training{where}, {'; '.join(clauses)}."] * bool(clauses) + others, shown


def _main_line(findings: Sequence[Finding]) -> Line:
    """One on which something moves, a family's own, with the most points, and then the largest model's."""

    def rank(each: Finding) -> tuple[int, ...]:
        line = each.curve.line
        return (
            each.verdict.word == "sharp",
            each.verdict.moves,
            bool(line.family),
            len(each.curve.points),
            line.size or 0,
        )

    return max(findings, key=rank).curve.line


def _shape(finding: Finding) -> str:
    verdict, axis = finding.verdict, finding.curve.line.axis
    where = axis.between(*verdict.bracket) if verdict.bracket else ""
    if verdict.word == "sharp":
        return f"changes sharply {where}".strip()
    if verdict.pattern == "jump_and_slope":
        return f"changes steadily, with a jump {where}"
    if verdict.word == "gradual":
        return "changes gradually" + f", around {midpoint_text(verdict, axis)} (90%)" * bool(verdict.midpoint)
    if verdict.word == "none":
        return "shows no steady trend"
    seen = {"jump": f"jumps {where}", "rising": "rises", "falling": "falls"}.get(verdict.pattern or "")
    if verdict.pattern == "uneven":
        return "goes one way and then back"
    return f"{seen}, and how sharply is unresolved" if seen else "is unresolved"


def _verdicts(findings: Sequence[Finding], line: Line) -> str:
    alike: dict[str, list[str]] = {}
    for each in findings:
        subject = "the effect of" if each.curve.is_effect else "the score under"
        alike.setdefault(_shape(each), []).append(f"{subject} {condition_in_text(each.curve.condition)}")
    clauses = [
        f"{first} {shape}" + f" (as for {joined_by_and(rest)})" * bool(rest) for shape, (first, *rest) in alike.items()
    ]
    return f"Over {'size' if line.axis is SIZE else 'the steps'} for {line}, {'; '.join(clauses)}."


def _along(findings: Sequence[Finding]) -> tuple[list[str], list[str]]:
    """Sentences and caveats on the curves along one axis."""
    judged = [each for each in findings if each.verdict.posterior or each.verdict.bracket]
    if not (judged := [each for each in judged if each.curve.is_effect] or judged):
        return [], []
    line = _main_line(judged)
    shown = [each for each in judged if each.curve.line == line]
    sentences = [_verdicts(shown, line)]
    for each in (each for each in findings if each.curve.line == line):
        if each.parity and (each.parity.step or each.parity.overshot):
            sentences.append(f"Under {each.curve.condition}, p{each.parity.sentence[1:]}")
    if others := len({each.curve.line for each in judged}) - 1:
        sentences.append(f"Verdicts has {counted(others, 'other ladder' if line.axis is SIZE else 'other run')}.")
    doubts = ((each, text) for each in shown for text in each.doubts)
    return sentences, [f"For {condition_in_text(each.curve.condition)}: {text}" for each, text in doubts]


def _task_summary(results: FittedSweep, task: TaskRecord) -> TaskSummary:
    lead, (sentences, used) = lead_of(results, task), _arm_values(results, task)
    flags = dict.fromkeys(flag for row in used for flag in weakening_flags(row["flags"]))
    caveats = [f"These numbers are weak: {'; '.join(FLAGS[flag] for flag in flags)}."] * bool(flags)
    named = {row["condition"] for row in used} | {each.evidence.condition for each in lead.conclusions}
    named, subject = named | {task.baselines.get(each) for each in named}, (task.name, task.headline)
    own = [each for each in results.fits.findings if (each.curve.task, each.curve.level_metric) == subject]
    for axis in SIZE, STEP:
        real = (each for each in own if each.curve.line.axis is axis and not each.curve.line.method)
        said, doubted = _along([each for each in real if each.curve.condition in named])
        sentences, caveats = sentences + said, caveats + doubted
    if outcomes := [check.outcome for each in own for check in each.checks]:
        caveats.append(
            f"A cut can fake a threshold, and the made sizes' anchor check {OUTCOME_WORDS[worst(outcomes)]}."
        )
    found = " ".join(sentences) or ("" if lead.conclusions else "It has no numbers yet.")
    return TaskSummary(task, lead, found, list(dict.fromkeys(caveats)))


def task_summaries(results: FittedSweep) -> list[TaskSummary]:
    return [_task_summary(results, task) for task in results.manifest.tasks]


def too_few_sizes(results: FittedSweep) -> str | None:
    real = (each for each in results.fits.findings if not each.curve.line.method)
    curves = [each.verdict for each in real if each.curve.line.axis is SIZE]
    if not curves or any(each.posterior for each in curves):
        return None
    most = max(len(each.x) for each in curves)
    return f"There is no verdict over size: one needs {MIN_POINTS} usable sizes, and the longest curve has {most}."
