"""Says which sizes can be made from a sweep's real models, and which one would help its verdicts most."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from selfcorrect.analysis.estimates.metrics import MADE
from selfcorrect.analysis.verdicts.curves import Line, at_step
from selfcorrect.analysis.verdicts.made_sizes import MARGIN
from selfcorrect.analysis.verdicts.next_probe import rank
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import listed, pick, short_count
from selfcorrect.driver.planning.probes import has_failed, most_useful, unsettled
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import ModelRecord
from selfcorrect.training.sizes import (
    TOLERANCE,
    Cut,
    read_anatomy,
)

_SIZES_TRIED = 80
# The weight of a size between two models that hardly differ. It is chosen only if no other size would help.
_LAST_RESORT = 1e-3


def real_ladders(records: Sequence[ModelRecord], choice: StepChoice) -> dict[str, list[ModelRecord]]:
    """Return each family's real models whose weights can be read, smallest first."""
    real = at_step([record for record in records if MADE not in record.flags], choice)
    ladders: dict[str, list[ModelRecord]] = {}
    for record in real:
        if record.family and record.locations:
            ladders.setdefault(record.family, []).append(record)
    return ladders


def _sizes_of(ladder: Sequence[ModelRecord]) -> list[int]:
    return [record.size or 0 for record in ladder]


def _model_too_near(ladder: Sequence[ModelRecord], size: int) -> ModelRecord | None:
    """Return a real model that is so near to this size that making it would add nothing, if there is one."""
    return next((record for record in ladder if abs(size / (record.size or 1) - 1) <= TOLERANCE), None)


def _ladder_spanning(ladders: dict[str, list[ModelRecord]], size: int, family: str | None) -> list[ModelRecord]:
    """Return the one ladder that has models on both sides of a size."""
    ladders = {name: ladder for name, ladder in ladders.items() if len(ladder) > 1}
    if not ladders:
        raise InputError("a size is made between two models of one family that have weights, and this sweep has none.")
    if family is not None:
        family = pick(family, ladders, "family")
        ladders = {family: ladders[family]}
    sizes_by_family = {name: _sizes_of(ladder) for name, ladder in ladders.items()}
    spanning = [name for name, sizes in sizes_by_family.items() if sizes[0] < size < sizes[-1]]
    if not spanning:
        spans = [
            f"{name} spans {short_count(sizes[0])} to {short_count(sizes[-1])}"
            for name, sizes in sizes_by_family.items()
        ]
        raise InputError(f"{short_count(size)} is outside the family's range: {listed(spans)}. Add a model with --add.")
    if len(spanning) > 1:
        raise InputError(f"{short_count(size)} could be made from {listed(spanning)}. Choose one with --family.")
    return ladders[spanning[0]]


def siblings_around(
    ladders: dict[str, list[ModelRecord]], size: int, family: str | None
) -> tuple[ModelRecord, ModelRecord]:
    """Return the next smaller and the next larger model around a size, or say why it cannot be made."""
    ladder = _ladder_spanning(ladders, size, family)
    if too_near := _model_too_near(ladder, size):
        raise InputError(f"{too_near.name} is within {TOLERANCE:.0%} of {short_count(size)} already.")
    above = bisect(_sizes_of(ladder), size)
    return ladder[above - 1], ladder[above]


def check_cut(parent: ResolvedModel, size: int, cut: Cut | None) -> Checkpoint:
    """Check, without weights, that a parent can be cut to a size or, with no `cut`, given to a user's maker."""
    try:
        if parent.checkpoint and parent.checkpoint.architecture.quantisation:
            raise ModelError("it is quantised. Give the model that it was made from")
        if not parent.checkpoint or parent.checkpoint.adapter:
            raise ModelError(
                parent.problem or "cutting needs a model's full weights. If it is an adapter, merge it first"
            )
        if cut:
            read_anatomy(parent.checkpoint).cut_to(size, cut)
    except ModelError as error:
        raise InputError(f"{parent.name} cannot be cut to {short_count(size)}: {error}.") from error
    return parent.checkpoint


def why_no_anchor(parent: ResolvedModel, smaller_size: int, cut: Cut) -> str | None:
    """Say why the parent cannot be cut to its smaller sibling's size, as its check needs, or return None if it can.

    That happens when, for example, the parent's embeddings alone outweigh the sibling.
    """
    try:
        check_cut(parent, smaller_size, cut)
    except InputError as error:
        return f"Its anchor check needs the parent at the smaller sibling's size, and {error}"
    return None


class SizeToMake(NamedTuple):
    family: str
    size: int
    why: str


def _check_prospect(finding: Finding, ladder: Sequence[ModelRecord], size: int) -> float:
    """Return a weight for a size's chance of passing its check, which is low if its neighbours hardly differ."""
    above = bisect(_sizes_of(ladder), size)
    outcomes = {check.outcome for check in finding.checks if check.gap.parent == ladder[above].name}
    if outcomes == {"failed"}:
        return 0
    value_of = {point.model: point.value or 0 for point in finding.curve.points}
    values = [value_of.get(record.name, 0) for record in ladder]
    change_in_gap = abs(values[above] - values[above - 1])
    return 1 if change_in_gap >= MARGIN * (max(values) - min(values)) else _LAST_RESORT


def _round_sizes_inside(ladder: Sequence[ModelRecord]) -> list[int]:
    """Return sizes of two significant digits across a ladder's range, without those near a real model."""
    spread = np.geomspace(ladder[0].size or 1, ladder[-1].size or 1, _SIZES_TRIED)
    rounded = {round(float(f"{size:.2g}")) for size in spread[1:-1]}
    return [size for size in sorted(rounded) if not _model_too_near(ladder, size)]


def size_to_make(results: FittedSweep) -> SizeToMake | None:
    """Return the round size, inside a family's range, that would help most over all curves."""
    merits: defaultdict[tuple[str, int], list[tuple[float, str]]] = defaultdict(list)
    for family, ladder in real_ladders(results.manifest.models, results.choice).items():
        sizes = _round_sizes_inside(ladder)
        for finding in unsettled(results):
            if finding.curve.line != Line(SIZE, family) or has_failed(finding):
                continue
            ranking = rank(finding.to_probe, sizes, SIZE, finding.tried)
            for size, merit in zip(sizes, ranking.merits, strict=True):
                weighted = merit * _check_prospect(finding, ladder, size)
                if weighted > 0:
                    merits[family, size].append((weighted, f"for {finding.curve}, {ranking.why}"))
    if not merits:
        return None
    best, why = most_useful(merits)
    return SizeToMake(*best, why)
