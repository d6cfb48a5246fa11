"""Writes a sweep's tables in LaTeX. They need the packages booktabs and longtable."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.metrics import (
    CHANGE,
    FLAG_SEPARATOR,
    FLAGS,
    LESS_CONTROL,
    MADE,
    UNPAIRED,
    interval_in,
    weakening_flags,
)
from selfcorrect.analysis.estimates.seeds import MEAN, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.files import slug
from selfcorrect.common.formatting import joined_by_and, short_count, short_names, spoken
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import check_summary, made_probes
from selfcorrect.tasks.record import TaskRecord

_COMMANDS = {
    **{each: f"\\{each}" for each in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': "''",
    "“": "``",
    "”": "''",
    "−": "$-$",
    "×": r"$\times$",
    "ρ": r"$\rho$",
    "±": r"$\pm$",
    "τ": r"$\tau$",
}
_PARSED = "parsed"
_LABELS = {
    MADE: "Cut from a larger model, and not trained at this size",
    UNPAIRED: "With the harness's own error, and not paired by item",
    _PARSED: "Read from written replies",
}
Row = Mapping[str, Any]


def escaped(text: str) -> str:
    """Return the text on one line, with every character escaped that LaTeX would interpret."""
    return "".join(_COMMANDS.get(each, each) for each in re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)).replace("--", "-{}-")


def quoted_parts(parts: Mapping[str, str | None]) -> str:
    """Return the named texts in quotes, separated by semicolons and escaped for LaTeX."""
    texts = {name: re.sub(r"\n+", " / ", text) for name, text in parts.items() if text}
    return "; ".join(escaped(f"{spoken(name)}: “{text}”") for name, text in texts.items())


class _Notes(dict[str, str]):
    """The footnotes of one table: a letter for each flag that its numbers have."""

    marks_parsed = False

    def number(self, row: Row | None) -> str:
        """Return a row's value with its interval and footnote letters, and record any new footnote."""
        if row is None or row["value"] is None:
            return "--"
        interval = interval_in(row)
        # Enough digits that the interval's ends differ.
        digits = 4 if interval and 0 < interval[1] - interval[0] < 0.005 else 3
        text = f"{row['value']:.{digits}f}" + (
            f"\\ [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
        )
        raised = [
            *weakening_flags(row["flags"]),
            *(each for each in (row["flags"] or "").split(FLAG_SEPARATOR) if each in _LABELS),
        ]
        if self.marks_parsed and row["mode"] == _PARSED:
            raised.append(_PARSED)
        letters = sorted(self.setdefault(flag, chr(ord("a") + len(self))) for flag in raised)
        return f"${text}$\\textsuperscript{{{''.join(letters)}}}" if letters else f"${text}$"

    def __str__(self) -> str:
        return "".join(
            f" \\textsuperscript{{{letter}}}{escaped(_LABELS.get(flag) or f'Weak: {FLAGS[flag]}')}."
            for flag, letter in self.items()
        )


def _table(label: str, caption: str, columns: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    heading = "\\toprule\n" + " & ".join(map(escaped, headings)) + " \\\\\n\\midrule\n"
    body = "".join(" & ".join(row) + " \\\\\n" for row in rows)
    return (
        f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{4pt}}\n\\begin{{longtable}}{{{columns}}}\n"
        f"\\caption{{{caption}}}\\label{{tab:{label}}} \\\\\n{heading}\\endfirsthead\n{heading}\\endhead\n"
        f"{body}\\bottomrule\n\\end{{longtable}}}}\n"
    )


def _warning(results: FittedSweep, task: TaskRecord) -> str:
    """Return the warnings for a caption, which must be there since a table may be copied alone."""
    warnings = {
        " A simulation, not a measurement.": results.manifest.is_simulated,
        " Model-written starter items, not the benchmark.": task.data == "starter",
        " Own data, not a published benchmark.": task.data == "own",
        f" {task.notice}": bool(task.notice and task.has_parity),
    }
    return "".join(text for text, applies in warnings.items() if applies)


def _label(task: TaskRecord) -> str:
    return (
        task.name.replace("_", "-")
        if re.fullmatch(r"[\w-]+", task.name, re.ASCII)
        else slug(task.name).replace("_", "-")
    )


def _numbers(
    results: FittedSweep, task: TaskRecord, rows: pl.DataFrame, headings: Mapping[str, str], label: str, about: str
) -> Iterator[str]:
    """Yield a table with a column for each metric in `headings`. Items counts those behind a row's first number."""
    rows = rows.filter(task=task.name, slice=ALL).drop_nulls("condition").sort("size", maintain_order=True)
    headings = {metric: heading for metric, heading in headings.items() if metric in rows["metric"]}
    rows = rows.filter(pl.col("metric").is_in(list(headings)))
    notes, lines, names = _Notes(), [], short_names(rows["model"].unique())
    notes.marks_parsed = results.metrics["mode"].n_unique() > 1
    for (model, size), selected in rows.group_by("model", "size", maintain_order=True):
        first = [escaped(names[model]), short_count(size) if size else "--"]
        for (condition,), part in selected.group_by("condition", maintain_order=True):
            cells = part.rows_by_key("metric", named=True, unique=True)
            numbers = (notes.number(cells.get(metric)) for metric in headings)
            count = next(cells[metric]["n"] for metric in headings if metric in cells)
            lines.append([*first, escaped(spoken(condition)), f"{count:,}" if count else "--", *numbers])
            first = ["", ""]
    if lines:
        caption = escaped(f"{task.title}: {task.label}. {about}{_warning(results, task)}") + str(notes)
        columns = "p{0.18\\linewidth}rlr" + "r" * len(headings)
        yield _table(label, caption, columns, ["Model", "Size", "Condition", "Items", *headings.values()], lines)


def _verdicts(results: FittedSweep, task: TaskRecord) -> Iterator[str]:
    lines = []
    for finding in results.fits.findings:
        curve, verdict = finding.curve, finding.verdict
        if (curve.task, curve.level_metric) == (task.name, task.headline) and (verdict.posterior or verdict.pattern):
            subject = f"Effect of {spoken(curve.condition)}" if curve.is_effect else spoken(curve.condition)
            where = curve.line.axis.between(*verdict.bracket) if verdict.bracket else ""
            caveats = " ".join(finding.doubts)
            pattern = f"{spoken(verdict.pattern or '')} {where}".strip()
            lines.append(
                list(
                    map(escaped, [subject, f"{curve.line}, by {curve.line.axis.name}", verdict.word, pattern, caveats])
                )
            )
    if lines:
        caption = (
            f"{task.title}: verdicts. "
            "Sharp means that 80% of a curve's change happens within a factor of "
            f"{results.factor:g}.{_warning(results, task)}"
        )
        columns = "p{0.12\\linewidth}p{0.14\\linewidth}lp{0.13\\linewidth}p{0.38\\linewidth}"
        yield _table(
            f"{_label(task)}-verdicts",
            escaped(caption),
            columns,
            ["Curve", "Along", "Verdict", "Pattern", "Caveats"],
            lines,
        )


def _shown_models(results: FittedSweep) -> set[str]:
    """Return one model for each size or, if there is one size, every step. Single seeds of arms are left out."""
    on_curves, chosen = results.manifest.on_curves, [each for each in results.chosen if each.is_on_curves]
    made = made_probes(results.manifest)
    return {each.name for each in (*chosen, *made, *(each for each in on_curves if len(chosen) == 1 or not each.size))}


def _conclusions(results: FittedSweep, task: TaskRecord) -> Iterator[str]:
    shown = _shown_models(results)
    selected = {
        each.claim: each for each in results.conclusions if each.evidence.task is task and each.evidence.model in shown
    }
    if lines := [[f"\\textbf{{{escaped(each.claim)}}} {escaped(each.explanation)}"] for each in selected.values()]:
        caption = escaped(f"{task.title}: what each model does.{_warning(results, task)}")
        yield _table(f"{_label(task)}-conclusions", caption, "p{0.95\\linewidth}", ["Conclusion"], lines)


def _prompts(results: FittedSweep, task: TaskRecord) -> Iterator[str]:
    """Yield the table of a task's prompts, with all that a reader needs to ask the same questions."""
    listed_below = task.wordings[0].texts if task.wordings else ()
    lines = [
        [escaped(spoken(name)), quoted_parts({part: text for part, text in record.items() if part not in listed_below})]
        for name, record in task.prompts.items()
    ]
    lines += [[f"Wording {number}", quoted_parts(each.texts)] for number, each in enumerate(task.wordings, 1)]
    if lines := [line for line in lines if line[1]]:
        caption = escaped(f"{task.title}: the texts of the prompts. Braces mark fields, and / a line break.")
        yield _table(
            f"{_label(task)}-prompts", caption, "p{0.17\\linewidth}p{0.76\\linewidth}", ["Part", "Text"], lines
        )


def _models_table(results: FittedSweep, task: TaskRecord) -> Iterator[str]:
    on_curves, shown = results.manifest.on_curves, _shown_models(results)
    about = "Brackets are 95% intervals."
    if any(model.name not in shown for model in on_curves):
        about = f"Each size is taken {results.choice}. {about}"
    if any(task.baselines.values()):
        about += " Changes are paired by item."
    selected = (each for each in results.fits.findings if each.curve.task == task.name)
    if check := check_summary(selected):
        about += f" The made sizes' {check}."
    rows, change = results.metrics.filter(pl.col("model").is_in(shown)), f"Change from {task.baseline_name}"
    yield from _numbers(
        results, task, rows, {task.headline: "Value", task.headline + CHANGE: change}, _label(task), about
    )
    checks = {task.headline + LESS_CONTROL: "Change minus the placebo's"}
    if task.skill != task.headline:
        checks = {task.skill: "Accuracy"} | checks
        about += f" The accuracy is {task.skill}." if task.skill in rows["metric"] else ""
    yield from _numbers(results, task, rows, checks, f"{_label(task)}-checks", about)


def _arms_table(results: FittedSweep, task: TaskRecord) -> Iterator[str]:
    endings = {VS_BASE: "Minus the base", VS_CONTROL: "Minus the control"}
    endings = endings if task.headline + VS_BASE in results.arms["metric"] else {MEAN: "Mean"} | endings
    about = "Each arm at the last step that all its seeds have. Brackets are 95% intervals over items and seeds."
    if single_seed_arms := list(
        dict.fromkeys(each.arm for each in results.arm_points if each.is_last and len(each.seeds) == 1)
    ):
        about += f" With one seed, those of {joined_by_and(single_seed_arms)} cover the items alone."
    return _numbers(
        results,
        task,
        results.arms_at_end,
        {task.headline + end: each for end, each in endings.items()},
        f"{_label(task)}-arms",
        about,
    )


def tables(results: FittedSweep) -> Iterator[str]:
    for task, table in product(results.manifest.tasks, (_conclusions, _models_table, _arms_table, _verdicts, _prompts)):
        yield from table(results, task)
