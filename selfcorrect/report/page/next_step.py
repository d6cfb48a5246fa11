"""What to do after a run, as a sentence and a command that works from any folder."""

import shlex
from collections.abc import Sequence

from selfcorrect.analysis.verdicts.verdict import MIN_POINTS_FOR_A_PATTERN
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Manifest


def _on_the_benchmarks(manifest: Manifest, arguments: Sequence[str]) -> str:
    """Named models get the benchmarks where no preset is named."""
    words = list(arguments)
    if "--preset" in words:
        del words[(at := words.index("--preset")) : at + 2]
    if not {"--model", "--served", "--runs"} & set(words):
        words += [part for each in manifest.on_curves if not each.origin for part in ("--model", each.name)]
    return shlex.join(["selfcorrect", "plan", *words, *["--limit", "200"] * ("--limit" not in words)])


def next_step(results: FittedSweep) -> tuple[str, str]:
    manifest, folder, arguments = results.manifest, results.folder, results.manifest.arguments
    is_own = not (manifest.imported or manifest.from_bundle)
    if is_own and any(cell.status != "done" for cell in manifest.cells):
        again = "Run it again, which computes only what is missing"
        if arguments is None:
            return f"{again}. To see what that is:", folder.command("status", anywhere=True)
        return f"{again}:", folder.command("run", *arguments, anywhere=True)
    if is_own and arguments and any(task.data == "starter" for task in manifest.tasks) and not manifest.is_simulated:
        return "See what the real benchmarks would cost:", _on_the_benchmarks(manifest, arguments)
    if first := next((each for each in results.comparisons if each.is_current), None):
        return "Read the comparison in full:", folder.command("compare", first.a, first.b, anywhere=True)
    findings = [each for each in results.fits.findings if each.curve.is_effect] or results.fits.findings
    unsettled = [each for each in findings if each.verdict.word == "unresolved"]
    # An import has no candidates, so its advice needs a curve to go by.
    # With one or two models the question is what each does, and a verdict is several models away.
    unsettled = [each for each in unsettled if len(each.curve.points) >= MIN_POINTS_FOR_A_PATTERN]
    if unsettled and (is_own or (manifest.imported and any(each.verdict.posterior for each in unsettled))):
        return "Ask which model would settle the most:", folder.command("probe", anywhere=True)
    if len(manifest.models) < MIN_POINTS_FOR_A_PATTERN and any(each.curve.is_effect for each in findings):
        return "Read the items whose answers changed:", folder.command("show", "--flipped", anywhere=True)
    return "Write the tables, methods and references for a paper:", folder.command("export", anywhere=True)
