"""What the report says of made sizes, and their held-out losses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from selfcorrect.analysis.verdicts.made_sizes import OUTCOME_WORDS, expected_loss, loss_of, worst
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.common.formatting import short_count
from selfcorrect.store.manifest import MakingSettings, Manifest, ModelRecord


def made_probes(manifest: Manifest) -> list[ModelRecord]:
    """Return the sizes that were made for the curves, without the models that only check them."""
    return [model for model in manifest.models if model.made and model.made.role == "probe"]


def check_summary(findings: Iterable[Finding]) -> str | None:
    """Say how the worst of these findings' anchor checks came out, or return None if they have none."""
    outcomes = [check.outcome for finding in findings for check in finding.checks]
    return f"anchor check {OUTCOME_WORDS[worst(outcomes)]}" if outcomes else None


def making_flags(settings: MakingSettings) -> list[str]:
    """Return the options of `selfcorrect probe --make` that make a further size in the same way."""
    flags = ["--make-tokens", str(settings.tokens)]
    if settings.text:
        flags += ["--make-text", settings.text]
    if settings.maker:
        return [*flags, "--maker", settings.maker]
    return [*flags, "--make-cut", settings.cut]


class Loss(NamedTuple):
    name: str
    size: int
    role: str  # "probe", "anchor" or "twin", or "real" for a published sibling.
    method: str
    loss: float
    expected: float | None


def losses(manifest: Manifest) -> Iterator[Loss]:
    """Yield the held-out losses. A real sibling has one for each method, since their texts may differ."""
    sizes, seen = {model.name: model.size or 1 for model in manifest.models}, set()
    for model in sorted(manifest.models, key=lambda model: model.size or 0):
        if (made := model.made) and model.size and {made.smaller, made.parent} <= sizes.keys():
            expected = expected_loss(made, model.size, sizes[made.smaller], sizes[made.parent])
            yield Loss(model.name, model.size, made.role, made.method, loss_of(made, model.name), expected)
            for name in (each for each in (made.smaller, made.parent) if (each, made.method) not in seen):
                seen.add((name, made.method))
                yield Loss(name, sizes[name], "real", made.method, loss_of(made, name), None)


def loss_lines(manifest: Manifest) -> list[str]:
    lines = (
        f"  {short_count(each.size):>6}  {each.loss:.3f}"
        + (f", where scaling predicts {each.expected:.3f}" if each.expected else "")
        + f": {each.name}"
        for each in sorted(losses(manifest), key=lambda each: (each.size, each.role != "real"))
    )
    return list(dict.fromkeys(lines))
