"""Suggests what to do after a run."""

import shlex
from collections.abc import Sequence

from selfcorrect.analysis.verdicts.verdict import MIN_POINTS_FOR_A_PATTERN
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Manifest


def _on_the_benchmarks(manifest: Manifest, arguments: Sequence[str]) -> str:
    """Return the `plan` command for the same models on the real benchmarks. Without a preset, those are the default."""
    words = list(arguments)
    if "--preset" in words:
        at = words.index("--preset")
        del words[at : at + 2]
    if not {"--model", "--served", "--runs"} & set(words):
        words += [part for each in manifest.on_curves if not each.origin for part in ("--model", each.name)]
    if "--limit" not in words:
        words += ["--limit", "200"]
    return shlex.join(["selfcorrect", "plan", *words])


def next_step(results: FittedSweep) -> tuple[str, str]:
    """Return a sentence and a command that works from any folder."""
    manifest, folder, arguments = results.manifest, results.folder, results.manifest.arguments
    was_run_here = not (manifest.imported or manifest.from_bundle)
    if was_run_here and any(cell.status != "done" for cell in manifest.cells):
        again = "Run it again, which computes only what is missing"
        if arguments is None:
            return f"{again}. To see what that is:", folder.command("status", anywhere=True)
        return f"{again}:", folder.command("run", *arguments, anywhere=True)
    if was_run_here and arguments and manifest.is_trial:
        return "See what the real benchmarks would cost:", _on_the_benchmarks(manifest, arguments)
    if first := next((each for each in results.comparisons if each.is_current), None):
        return "Read the comparison in full:", folder.command("compare", first.a, first.b, anywhere=True)
    findings = [each for each in results.fits.findings if each.curve.is_effect] or results.fits.findings
    unresolved = [each for each in findings if each.verdict.word == "unresolved"]
    # With one or two models, a verdict is several models away, so no probe is suggested.
    unresolved = [each for each in unresolved if len(each.curve.points) >= MIN_POINTS_FOR_A_PATTERN]
    # An imported sweep has no candidates, so advice on probes needs a fitted curve.
    if unresolved and (was_run_here or (manifest.imported and any(each.verdict.posterior for each in unresolved))):
        return "Find the model that would best resolve the open verdicts:", folder.command("probe", anywhere=True)
    if len(manifest.models) < MIN_POINTS_FOR_A_PATTERN and any(each.curve.is_effect for each in findings):
        return "Read the items whose answers changed:", folder.command("show", "--flipped", anywhere=True)
    return "Write the tables, methods and references for a paper:", folder.command("export", anywhere=True)
