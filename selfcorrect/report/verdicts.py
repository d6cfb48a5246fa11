"""Turns verdicts into the records of verdicts.json, and into the phrases that the page and the terminal share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from selfcorrect.analysis.verdicts.caveats import Caveat
from selfcorrect.analysis.verdicts.made_sizes import worst
from selfcorrect.analysis.verdicts.next_probe import next_point, times_the_items
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding, Neighbours
from selfcorrect.analysis.verdicts.verdict import MIN_POINTS, SIZE, Axis, Range, Verdict
from selfcorrect.common.formatting import listed, with_interval
from selfcorrect.store.manifest import Manifest

TABLE_KEYS = (
    "verdict",
    "reason",
    *(f"{name}{end}" for name in ("midpoint", "width") for end in ("", "_low", "_high")),
    "next_size",
)
_VERDICT_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(["task", "condition", "metric", "axis", "family"], pl.String),
    "mixes_families": pl.Boolean,
    "size": pl.Int64,
    **dict.fromkeys(["data", *TABLE_KEYS[:2]], pl.String),
    **dict.fromkeys([*TABLE_KEYS[2:], "next_step", "scatter"], pl.Float64),
    "pattern": pl.String,
    **dict.fromkeys(["bracket_low", "bracket_high"], pl.Float64),
    **dict.fromkeys(["made_by", "anchor_check"], pl.String),
    **dict.fromkeys(["times_the_items", "next_items", "times_the_wordings"], pl.Int64),
    **dict.fromkeys(["caveats", "caveat_reasons", "notes", "models"], pl.List(pl.String)),
    "neighbours": pl.List(
        pl.Struct({"from": pl.String, "to": pl.String, **dict.fromkeys(["change", "ci_low", "ci_high"], pl.Float64)})
    ),
    "parity": pl.Struct(
        {"reason": pl.String, "overshot": pl.Boolean, **dict.fromkeys(["step", "step_low", "step_high"], pl.Float64)}
    ),
}


def _rounded(number: float | None) -> float | None:
    """Round to six digits, since further ones differ between machines."""
    return None if number is None else float(f"{number:.6g}")


def _ends(name: str, ends: Range | None) -> dict[str, float | None]:
    low, median, high = map(_rounded, ends or (None, None, None))
    return {name: median, f"{name}_low": low, f"{name}_high": high}


def verdict_record(
    verdict: Verdict, axis: Axis = SIZE, caveats: Sequence[Caveat] = (), taken: Sequence[float] = ()
) -> dict[str, Any]:
    advice, (low, high) = next_point(verdict, axis, taken), verdict.bracket or (None, None)
    return {
        "verdict": verdict.word,
        "reason": verdict.reason,
        **_ends("midpoint", verdict.midpoint),
        **_ends("width", verdict.width),
        f"next_{axis.name}": _rounded(advice[0] if advice else None),
        "pattern": verdict.pattern,
        "bracket_low": low,
        "bracket_high": high,
        "times_the_items": times_the_items(verdict),
        "caveats": [each.code for each in caveats],
        "caveat_reasons": [each.sentence for each in caveats],
    }


def finding_record(finding: Finding, data: str) -> dict[str, Any]:
    curve, parity, posterior = finding.curve, finding.parity, finding.verdict.posterior
    record: dict[str, Any] = {
        "task": curve.task,
        "condition": curve.condition,
        "metric": curve.metric,
        "axis": curve.line.axis.name,
        "family": curve.line.family,
        "mixes_families": curve.line.family is None,
        "size": curve.line.size,
        "made_by": curve.line.method,
        "anchor_check": None,
        "data": data,
        **verdict_record(finding.verdict, curve.line.axis, finding.caveats, finding.left_out),
        "times_the_items": (times := None if finding.needs_wordings else times_the_items(finding.verdict)),
        "next_items": (times or 0) * (finding.items or 0) or None,
        "times_the_wordings": times_the_items(finding.verdict) if finding.needs_wordings else None,
        "scatter": _rounded(posterior.scatter if posterior else None),
        "notes": [note.text for note in finding.notes],
        "models": [point.model for point in curve.fitted],
        "neighbours": [
            {"from": pair.first.model, "to": pair.second.model, "change": _rounded(pair.change.value)}
            | dict(zip(("ci_low", "ci_high"), map(_rounded, pair.change.interval or (None, None)), strict=True))
            for pair in finding.neighbours
        ],
    }
    if finding.checks:
        advice = None if curve.line.method else next_point(finding.to_probe, SIZE, finding.tried)
        record |= {"anchor_check": worst([each.outcome for each in finding.checks])}
        record |= {"next_size": _rounded(advice[0] if advice else None)}
    if parity:
        record["parity"] = {"reason": parity.sentence, "overshot": parity.overshot, **_ends("step", parity.step)}
    return record


def verdict_frame(records: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    """Return the records as a table, which has the same columns even if it is empty."""
    return pl.DataFrame(list(records), schema=_VERDICT_SCHEMA)


def too_few_sizes_text(verdicts: Sequence[Verdict]) -> str:
    most = max(verdict.ladder.usable for verdict in verdicts)
    return f"No verdict over size: one needs {MIN_POINTS} usable sizes, and the longest curve has {most}."


def midpoint_text(verdict: Verdict, axis: Axis) -> str:
    if verdict.midpoint is None:
        return ""
    low, median, high = ("open" if each is None else axis.show(each) for each in verdict.midpoint)
    return f"{median} [{low.removeprefix('step ')}, {high.removeprefix('step ')}]"


def width_text(verdict: Verdict) -> str:
    if verdict.width is None:
        return ""
    low, median, high = ("open" if each is None else f"{each:.2f}" for each in verdict.width)
    return f"{median} [{low}, {high}]"


def location_text(verdict: Verdict, axis: Axis) -> str:
    return f"Midpoint {midpoint_text(verdict, axis)}, width {width_text(verdict)} decades." if verdict.midpoint else ""


def word_text(verdict: Verdict) -> str:
    """Return the verdict's word, followed by its pattern unless the word implies that."""
    is_implied = verdict.pattern is None or verdict.word == "none" or verdict.word == "sharp"
    return verdict.word if is_implied else f"{verdict.word}, {verdict.pattern}"


def items_text(verdict: Verdict, items: int | None = None) -> str:
    if not (times := times_the_items(verdict)):
        return ""
    count = f" ({times * items:,}, where there are {items:,})" if items else ""
    return f"About {times}× as many independent items{count} would help more than another model."


def more_data_text(finding: Finding) -> str:
    """Return a sentence if more items or more wordings would help more than another model, and otherwise ""."""
    if finding.needs_wordings and (times := times_the_items(finding.verdict)):
        return f"About {times}× as many wordings would help more than another model, and more items would not."
    return items_text(finding.verdict, finding.items)


def caveat_text(caveat: Caveat) -> str:
    return f"Caveat, {caveat.code}: {caveat.sentence}"


def neighbours_text(pair: Neighbours, axis: Axis) -> str:
    change = with_interval(pair.change.value, pair.change.interval)
    return f"{axis.show(pair.first.at)} to {axis.show(pair.second.at)}: {change}"


def details(finding: Finding) -> list[str]:
    """Return the lines that are shown below a verdict's reason and caveats."""
    changes = [neighbours_text(pair, finding.curve.line.axis) for pair in finding.neighbours]
    return [
        *([finding.parity.sentence] if finding.parity else []),
        *([f"Paired change from {'; '.join(changes)}."] if changes else []),
        *filter(None, [more_data_text(finding)]),
        *(note.text for note in finding.notes),
    ]


def mode_text(manifest: Manifest) -> str:
    parsed = "parsed: replies written, then read"
    if manifest.settings.mode == "mixed":
        return "some tasks scored and some parsed, as their figures say"
    writers = [model.name for model in manifest.models if model.only_writes]
    if manifest.settings.mode == "parsed" or len(writers) == len(manifest.models):
        return parsed
    return f"options scored, but for {listed(writers)} {parsed}" if writers else "options scored"


def conversation_text(sample: Mapping[str, Any]) -> str:
    """Return a sample's prompt and written reply. Reasoning before a scored answer is already in the prompt."""
    return str(sample["prompt"] + ("" if sample["options"] else sample["reasoning"] or ""))


def choice_text(sample: Mapping[str, Any]) -> str:
    pairs = list(zip(sample["options"], sample["logprobs"], strict=True))
    # A choice that was read from a server's reply is stored as a certainty, which it is not.
    if set(sample["logprobs"]) == {0, -math.inf}:
        return f"read as: {max(pairs, key=lambda pair: pair[1])[0]}"
    scored = "  ".join(f"{option!r} {math.exp(logprob):.1%}" for option, logprob in pairs)
    unread = "abstained" if sample.get("abstained") else "no answer"
    return scored or f"read as: {sample.get('outcome') or sample.get('answer') or unread}"
