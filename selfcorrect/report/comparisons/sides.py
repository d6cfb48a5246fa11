"""Finds what the names of a comparison's two sides refer to: an arm, a model or a whole sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed
from selfcorrect.store.arms import ArmPoint, arm_points
from selfcorrect.store.manifest import LeftOut, Manifest, ModelRecord
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps
from selfcorrect.store.tables import estimates_in
from selfcorrect.tasks.record import TaskRecord

Key = tuple[str, ...]  # A task, a condition, a metric and a slice.
KEY = "task", "condition", "metric", "slice"


@dataclass(frozen=True)
class StoredSweep:
    """A sweep's tables, read when they are first needed."""

    folder: SweepFolder
    manifest: Manifest

    @cached_property
    def metrics(self) -> pl.DataFrame:
        return self.folder.metrics(self.manifest)

    @cached_property
    def _resamples(self) -> pl.DataFrame:
        return self.folder.resample_rows(self.manifest)

    def estimates(self, model: str) -> dict[Key, Estimate]:
        more = self.folder.draws(model, self.manifest)
        return estimates_in(self._resamples.filter(model=model), *KEY) | (
            estimates_in(more, *KEY) if more is not None else {}
        )

    def task(self, name: str) -> TaskRecord | None:
        return next((each for each in self.manifest.tasks if each.name == name), None)


@dataclass(frozen=True)
class Side:
    """One side of a comparison. A single model is treated as an arm point with one seed."""

    name: str
    sweep: StoredSweep
    points: Sequence[ArmPoint]
    is_whole_sweep: bool = False
    arm: str | None = None  # Given if the side is all the runs of an arm.

    @property
    def models(self) -> list[ModelRecord]:
        """All its checkpoints, including those at steps that other seeds lack."""
        if self.is_whole_sweep or self.arm:
            return [each for each in self.sweep.manifest.models if self.arm in (None, each.arm)]
        return [seed for point in self.points for seed in point.seeds]

    @property
    def left_out(self) -> list[LeftOut]:
        """Its checkpoints for which the sweep has no rows."""
        every = self.sweep.manifest.left_out
        return [each for each in every if self.is_whole_sweep or (self.arm and each.arm == self.arm)]


def _as_point(model: ModelRecord) -> ArmPoint:
    return ArmPoint(model.name, "", "", model.family, model.size, model.step, [model], True)


def _find_in(sweep: StoredSweep, text: str, *, exactly: bool) -> Side | None:
    """Return the arm or model of this sweep whose name is `text` or, unless `exactly`, contains it."""
    points = arm_points(sweep.manifest.models)
    arms = {
        model.arm: [each for each in points if each.arm == model.arm] for model in sweep.manifest.models if model.arm
    }
    models = {model.name: [_as_point(model)] for model in sweep.manifest.models}
    on_curves = {model.name: models[model.name] for model in sweep.manifest.on_curves}
    everything = models | {point.name: [point] for point in points} | arms
    for named in (everything,) if exactly else (arms, on_curves, models):
        matches = [
            name
            for name in named
            if (name.casefold() == text.casefold() if exactly else text.casefold() in name.casefold())
        ]
        if text in matches:
            matches = [text]
        if len(matches) > 1:
            raise InputError(f"{text!r} could be {listed(matches)}. Give more of the name.")
        if matches:
            return Side(matches[0], sweep, named[matches[0]], arm=matches[0] if matches[0] in arms else None)
    if any(text in (each.arm, each.name) for each in sweep.manifest.left_out):  # Do not go on to match a longer name.
        raise InputError(f"{text} is left out of the tables of {sweep.folder.name}, whose notes say why.")
    return None


def find_side(sweep: StoredSweep, text: str) -> Side:
    """Return the side that `text` names.

    It may name an arm or a model, in full or in part, or another sweep, or SWEEP:NAME for an arm or model of another
    sweep. SWEEP: with nothing after it always means the sweep, even if an arm or a model has the same name.
    """
    if side := _find_in(sweep, text, exactly=True):
        return side
    name, _, rest = text.partition(":")
    if name in [each.name for each in stored_sweeps(sweep.folder.root)]:
        other = (
            sweep
            if name == sweep.folder.name
            else StoredSweep(folder := SweepFolder(sweep.folder.root, name), folder.manifest())
        )
        if not rest:
            models, named = other.manifest.models, sweep.manifest.models
            is_taken = name.casefold() in {each.casefold() for model in named for each in (model.name, model.arm or "")}
            return Side(
                f"{name}:" if is_taken else name,
                other,
                [*(_as_point(each) for each in models if not each.arm), *arm_points(models)],
                True,
            )
        if side := _find_in(other, rest, exactly=True) or _find_in(other, rest, exactly=False):
            return replace(side, name=f"{name}:{side.name}")
        sweep, text = other, rest
    elif text.strip() and (side := _find_in(sweep, text, exactly=False)):
        return side
    arms = list(dict.fromkeys(model.arm for model in sweep.manifest.models if model.arm))
    has = (
        f"the arms {', '.join(arms)}" if arms else f"the models {listed([each.name for each in sweep.manifest.models])}"
    )
    raise InputError(f"{text!r} is not an arm, a model or a sweep. {sweep.folder.name} has {has}.")
