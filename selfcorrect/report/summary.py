"""Summarises in a few sentences what a sweep measured and found, for the page and the paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.metrics import BASELINE, FLAGS, INSTRUCTED, interval_in, weakening_flags
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import ALL, HELD_OUT, TRAINED
from selfcorrect.analysis.verdicts.curves import Line
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.common.formatting import condition_in_text, counted, joined_by_and, listed, short_count, with_interval
from selfcorrect.report.conclusions import Lead, lead_of
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import check_summary, made_probes
from selfcorrect.report.verdicts import midpoint_text, too_few_sizes_text
from selfcorrect.store.manifest import Manifest, ModelRecord
from selfcorrect.tasks.record import TaskRecord

_MOST_NAMED = 3
Row = Mapping[str, Any]


@dataclass(frozen=True)
class TaskSummary:
    task: TaskRecord
    lead: Lead
    found: str  # Sentences on its arms and curves.
    caveats: list[str]


def sizes_text(models: Sequence[ModelRecord]) -> str:
    """Return a phrase on the models' sizes that follows a count of them, or "" if no size is known."""
    sizes = [short_count(size) for size in sorted({model.size for model in models if model.size})]
    if len(sizes) > 2:
        return f" at {len(sizes)} sizes from {sizes[0]} to {sizes[-1]} parameters"
    return f" of {joined_by_and(sizes)} parameters" if sizes else ""


def measured(manifest: Manifest) -> str:
    """Return the sentences that say which models answered which tasks."""
    models = manifest.measured
    families = list(dict.fromkeys(model.family for model in models if model.family))
    steps = sorted({model.step for model in models if model.step is not None})
    made = len(made_probes(manifest))
    arms = list(dict.fromkeys(model.arm for model in manifest.models if model.arm))
    conditions = {name for task in manifest.tasks for name in task.prompts}
    subject = counted(len(models), "model")
    if families:
        subject += f" ({listed(families)})"
    subject += sizes_text(models)
    if len(steps) > 1:
        subject += f", at steps {steps[0]:,} to {steps[-1]:,},"
    tasks = joined_by_and([task.title for task in manifest.tasks])
    sentences = ["This is a simulation."] if manifest.is_simulated else []
    sentences.append(f"{subject} answered {tasks} under {counted(len(conditions), 'condition')}.")
    if made:
        sentences.append(f"So did {counted(made, 'size')} cut from larger ones.")
    if arms:
        sentences.append(f"The trained arms are {listed(arms)}.")
    if INSTRUCTED in conditions:
        sentences.append(f"{BASELINE} is the bare question, and {INSTRUCTED} adds an instruction.")
    return " ".join([*sentences, "Brackets are 95% confidence intervals."])


def conditions(manifest: Manifest) -> dict[str, dict[str, list[str]]]:
    """Return each condition's meanings, with the titles of the tasks in which it has each one."""
    found: dict[str, dict[str, list[str]]] = {}
    for task in manifest.tasks:
        for name in task.prompts:
            meaning = task.guide.conditions.get(name) or "Defined by the task. See its prompts under Look inside."
            found.setdefault(name, {}).setdefault(meaning, []).append(task.title)
    return found


def _number(row: Row) -> str:
    return with_interval(row["value"], interval_in(row))


def _change(row: Row) -> str:
    interval = interval_in(row)
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    return _number(row) + ("" if is_clear else ", which could be zero")


def _largest(rows: pl.DataFrame) -> list[Row]:
    """Return the rows with the largest absolute values, in their original order."""
    rank = pl.col("value").abs().rank("ordinal", descending=True)
    return list(rows.drop_nulls("value").filter(rank <= _MOST_NAMED).iter_rows(named=True))


def _arm_values(results: FittedSweep, task: TaskRecord) -> tuple[list[str], list[Row]]:
    """Return sentences on the arms, overall and on each side of any held-out slices, and the rows that they quote."""
    parts = {ALL: "After training", TRAINED: "In the trained slices", HELD_OUT: "In the held-out slices"}
    said = [_arm_values_in(results, task, part, opening) for part, opening in parts.items()]
    return [sentence for sentences, _ in said for sentence in sentences], [row for _, rows in said for row in rows]


def _arm_values_in(results: FittedSweep, task: TaskRecord, part: str, opening: str) -> tuple[list[str], list[Row]]:
    """Return sentences on the arms at the largest size under the first condition, and the rows that they quote."""
    ends = [point for point in results.arm_points if point.is_last]
    size, condition = max((each.size or 0 for each in ends), default=0), next(iter(task.prompts), "")
    arms = {point.name: point for point in ends if (point.size or 0) == size}
    rows = results.arms_at_end.filter(
        pl.col("model").is_in(list(arms)), task=task.name, slice=part, condition=condition
    )
    verbs = {VS_CONTROL: "differs from the control by", VS_BASE: "differs from its base by", MEAN: "scores"}
    if (ending := next((each for each in verbs if task.headline + each in rows["metric"]), None)) is None:
        return [], []
    rows = rows.filter(metric=task.headline + ending)
    shown, clauses = _largest(rows), []
    for row in shown:
        arm, number = arms[row["model"]], _number(row) if ending == MEAN else _change(row)
        clauses.append(f"{arm.arm} ({counted(len(arm.seeds), 'seed')}) {verbs[ending]} {number}")
    at_size = f" at {short_count(size)}" if size else ""
    sentences = []
    if clauses:
        sentences.append(f"{opening}{at_size}, under {condition_in_text(condition)}, {'; '.join(clauses)}.")
    if len(rows) > len(shown):
        sentences.append(f"These are the largest of {len(rows)} arms.")
    return sentences, shown


def _main_line(findings: Sequence[Finding]) -> Line:
    """Return the line to report.

    It prefers, in this order, a line that moves, a single family's, the longest, and the largest model's.
    """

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
        around = f", around {midpoint_text(verdict, axis)} (90%)" if verdict.midpoint else ""
        return f"changes gradually{around}"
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
        f"{first} {shape} (as for {joined_by_and(rest)})" if rest else f"{first} {shape}"
        for shape, (first, *rest) in alike.items()
    ]
    return f"Over {'size' if line.axis is SIZE else 'the steps'} for {line}, {'; '.join(clauses)}."


def _along(findings: Sequence[Finding]) -> tuple[list[str], list[str]]:
    """Return the sentences and the caveats on the curves along one axis."""
    judged = [each for each in findings if each.verdict.posterior or each.verdict.bracket]
    judged = [each for each in judged if each.curve.is_effect] or judged
    if not judged:
        return [], []
    line = _main_line(judged)
    shown = [each for each in judged if each.curve.line == line]
    sentences = [_verdicts(shown, line)]
    for each in (each for each in findings if each.curve.line == line):
        if each.parity and (each.parity.step or each.parity.overshot):
            sentence = each.parity.sentence
            sentences.append(f"Under {each.curve.condition}, {sentence[0].lower()}{sentence[1:]}")
    if others := len({each.curve.line for each in judged}) - 1:
        sentences.append(
            f"See Verdicts for {counted(others, 'other size curve' if line.axis is SIZE else 'other run')}."
        )
    doubts = ((each, text) for each in shown for text in each.doubts)
    return sentences, [f"For {condition_in_text(each.curve.condition)}: {text}" for each, text in doubts]


def _task_summary(results: FittedSweep, task: TaskRecord) -> TaskSummary:
    lead, (sentences, used) = lead_of(results, task), _arm_values(results, task)
    flags = dict.fromkeys(flag for row in used for flag in weakening_flags(row["flags"]))
    caveats = [f"These numbers are weak: {'; '.join(FLAGS[flag] for flag in flags)}."] if flags else []
    named = {row["condition"] for row in used} | {each.evidence.condition for each in lead.conclusions}
    named, subject = named | {task.baselines.get(each) for each in named}, (task.name, task.headline)
    of_task = [each for each in results.fits.findings if (each.curve.task, each.curve.level_metric) == subject]
    for axis in SIZE, STEP:
        real = (each for each in of_task if each.curve.line.axis is axis and not each.curve.line.method)
        axis_sentences, axis_caveats = _along([each for each in real if each.curve.condition in named])
        sentences, caveats = sentences + axis_sentences, caveats + axis_caveats
    if check := check_summary(of_task):
        caveats.append(f"A cut can fake a threshold, and the made sizes' {check}.")
    found = " ".join(sentences) or ("" if lead.conclusions else "It has no numbers yet.")
    return TaskSummary(task, lead, found, list(dict.fromkeys(caveats)))


def task_summaries(results: FittedSweep) -> list[TaskSummary]:
    return [_task_summary(results, task) for task in results.manifest.tasks]


def too_few_sizes(results: FittedSweep) -> str | None:
    """Return a sentence if no curve over size has enough points for a verdict."""
    real = (each for each in results.fits.findings if not each.curve.line.method)
    curves = [each.verdict for each in real if each.curve.line.axis is SIZE]
    if not curves or any(each.posterior for each in curves):
        return None
    return too_few_sizes_text(curves)
