"""Formats conclusions and verdicts for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from selfcorrect.analysis.verdicts.sweep_verdicts import Finding, Findings
from selfcorrect.analysis.verdicts.verdict import MIN_POINTS, SIZE, STEP, Axis, Verdict
from selfcorrect.common.formatting import printable, with_interval
from selfcorrect.report.conclusions import lead_of
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.verdicts import caveat_text, details, location_text, too_few_sizes_text, word_text

WIDTH = 100


def verdict_text(name: str, verdict: Verdict, axis: Axis, extra: Iterable[str] = ()) -> str:
    lines = filter(None, [verdict.reason, location_text(verdict, axis), *extra])
    body = (textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="    ") for line in lines)
    return printable("\n".join([f"{name}: {word_text(verdict)}", *body]))


def _finding_text(finding: Finding) -> str:
    curve, extra = finding.curve, [*map(caveat_text, finding.caveats), *details(finding)]
    if len(finding.verdict.x) < MIN_POINTS:
        values = [
            f"{curve.line.axis.show(each.at)} {with_interval(each.value, each.interval)}" for each in curve.points
        ]
        extra.insert(0, f"Values: {'; '.join(values)}.")
    return verdict_text(str(curve), finding.verdict, curve.line.axis, extra)


def main_conclusions(results: FittedSweep) -> Iterator[str]:
    for task in results.manifest.tasks:
        for sentence in lead_of(results, task).sentences:
            yield printable(textwrap.fill(sentence, WIDTH, subsequent_indent="  ", break_on_hyphens=False))


def all_verdicts(fits: Findings) -> Iterator[str]:
    yield f"Curves over size are {fits.choice}. Sharp is 80% of the change within {fits.factor:g}×."
    yield "Midpoints and widths have 90% intervals; values and paired changes have 95%.\n"
    yield from (_finding_text(finding) + "\n" for finding in fits.findings)


def main_verdicts(results: FittedSweep) -> Iterator[str]:
    """Yield the verdicts on the effects over size that could be fitted, and counts of the other verdicts."""
    findings = results.fits.findings
    # A task that contrasts nothing has only its levels to report.
    contrasted = {each.curve.task for each in findings if each.curve.is_effect}
    effects = [each for each in findings if each.curve.is_effect or each.curve.task not in contrasted]
    effects = [each for each in effects if each.curve.line.axis is SIZE]
    effects = [each for each in effects if not each.curve.line.method]
    # A curve that lost a size is shown beside the fitted ones, or those would be read as the whole story.
    has_fit = any(each.verdict.posterior for each in effects)
    fitted = [
        each
        for each in effects
        if each.verdict.posterior or each.verdict.moves or each.checks or (has_fit and each.left_out)
    ]
    featured = {task.name: results.featured_conditions(task) for task in results.manifest.tasks}
    shown = [each for each in fitted if each.curve.condition in featured[each.curve.task]]
    yield from map(_finding_text, shown)
    if len(shown) < len(fitted):
        words = Counter(each.verdict.word for each in fitted)
        yield f"All effects over size: {', '.join(f'{count} {word}' for word, count in words.most_common())}."
    is_about_arms = results.arm_points and all(len(each.curve.points) < 2 for each in effects)
    if effects and not is_about_arms and not has_fit:
        yield too_few_sizes_text([each.verdict for each in effects])
    if words := Counter(each.verdict.word for each in findings if each.curve.line.axis is STEP):
        yield f"Curves over steps: {', '.join(f'{count} {word}' for word, count in words.most_common())}."
    yield from map(printable, results.fits.notes)
