"""A sweep's arms: the seeds of each at each step, and the curves of their means."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate, Resamples
from selfcorrect.analysis.estimates.metrics import FLAG_SEPARATOR
from selfcorrect.analysis.estimates.seeds import over_seeds
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Line, at_step, runs_of
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import SIZE, STEP
from selfcorrect.common.formatting import counted, joined_by_and, listed, short_count
from selfcorrect.store.manifest import LeftOut, ModelRecord, arm_name
from selfcorrect.store.tables import METRICS_SCHEMA
from selfcorrect.tasks.record import TaskRecord


@dataclass(frozen=True)
class ArmPoint:
    """One arm's seeds at one step. Its name stands where a model's would, in the rows that sum them up."""

    name: str
    base: str
    arm: str
    family: str | None
    size: int | None
    step: int | None
    seeds: Sequence[ModelRecord]
    is_last: bool


def _runs(models: Sequence[ModelRecord]) -> dict[tuple[str, str], list[list[ModelRecord]]]:
    """By base and arm, each seed's checkpoints."""
    runs: defaultdict[tuple[str, str], dict[int, list[ModelRecord]]] = defaultdict(dict)
    for model in models:
        if model.origin and model.origin.arm:
            runs[model.origin.base, model.origin.arm].setdefault(model.origin.seed, []).append(model)
    return {key: [seeds[seed] for seed in sorted(seeds)] for key, seeds in runs.items()}


def _at_shared_steps(seeds: Sequence[Sequence[ModelRecord]]) -> list[list[ModelRecord]]:
    """A mean over whichever seeds have got so far would move when they change. Final models go together."""
    if all(len(run) == 1 for run in seeds):
        return [[model for run in seeds for model in run]]
    steps = set.intersection(*({model.step for model in run} for run in seeds))
    return [
        [model for run in seeds for model in run if model.step == step] for step in sorted(steps, key=lambda s: s or 0)
    ]


def arm_points(models: Sequence[ModelRecord]) -> list[ArmPoint]:
    points = []
    for (base, arm), runs in _runs(models).items():
        for seeds in (shared := _at_shared_steps(runs)):
            step = seeds[0].step if len({each.step for each in seeds}) == 1 else None
            name = arm_name(base, arm) + f" step {step}" * (len(shared) > 1)
            size = max(each.size or 0 for each in seeds) or None
            points.append(ArmPoint(name, base, arm, seeds[0].family, size, step, seeds, seeds is shared[-1]))
    return points


def split_models_from_arms(metrics: pl.DataFrame, models: Sequence[ModelRecord]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of single models, and the rows that summarise an arm's seeds."""
    is_model = pl.col("model").is_in([model.name for model in models])
    return metrics.filter(is_model), metrics.filter(~is_model)


def checkpoints_in_words(checkpoints: Sequence[ModelRecord | LeftOut]) -> str:
    """Count the checkpoints and name every one, those of an arm by their seed and step."""
    steps, names = defaultdict(list), []
    count, has_steps = len(checkpoints), any(each.step is not None for each in checkpoints)
    for each in checkpoints:
        origin = each if isinstance(each, LeftOut) else each.origin
        if origin and origin.arm and each.step is not None:
            size = short_count(each.size) if isinstance(each, ModelRecord) and each.size else None
            steps[f"{origin.arm}, seed {origin.seed}", size].append(each.step)
        else:
            names.append(each.name)
    has_sizes = len({size for _, size in steps}) > 1
    for (run, size), own in steps.items():
        of_size = f" of {size}" if has_sizes and size else ""
        names.append(f"{run}{of_size}, at {joined_by_and([f'step {step:,}' for step in sorted(own)])}")
    return f"{counted(count, 'checkpoint' if has_steps else 'model')} ({'; '.join(names)})"


def arm_notes(models: Sequence[ModelRecord]) -> Iterator[str]:
    runs, points = _runs(models), arm_points(models)
    if lone := list(dict.fromkeys(arm for (_, arm), seeds in runs.items() if len(seeds) == 1)):
        who = "Each arm was" if all(len(seeds) == 1 for seeds in runs.values()) else f"Of the arms, {listed(lone)} was"
        how = " See --seeds." if any(model.origin and model.origin.training for model in models) else ""
        yield f"{who} trained once, so its intervals leave out the chance in training.{how}"
    used = {seed.name for point in points for seed in point.seeds}
    if apart := [model for model in models if model.arm and model.name not in used]:
        yield f"In no arm's mean, since some of that arm's seeds lack the step: {checkpoints_in_words(apart)}."
    if uneven := [point.name for point in points if len({seed.step for seed in point.seeds}) > 1]:
        yield f"These average seeds that end at different steps: {listed(uneven)}."


def arm_lines(models: Sequence[ModelRecord], choice: StepChoice) -> dict[Line, list[ArmPoint]]:
    """Over steps, from the base where there is one; and over size, for an arm that has several."""
    points, bases = arm_points(models), {model.name: model for model in models}
    lines = {}
    for base, arm in _runs(models):
        if len(own := [each for each in points if (each.base, each.arm) == (base, arm)]) > 1:
            if base in bases and own[0].step:
                own.insert(0, replace(own[0], name=f"{arm_name(base, arm)} step 0", step=0, seeds=[bases[base]]))
            line = Line(STEP, own[0].family, own[0].size)
            lines[replace(line, family=arm_name(base, arm)) if line in lines else line] = own
    chosen = at_step(points, choice)
    for family in dict.fromkeys(each.family for each in chosen):
        if len(runs_of(own := [each for each in chosen if each.family == family])) > 1:
            lines[Line(SIZE, family)] = own
    return lines


def seed_means(
    points: Sequence[ArmPoint], tasks: Sequence[TaskRecord], metrics: pl.DataFrame, resamples: Resamples
) -> tuple[pl.DataFrame, dict[tuple[str, ...], Estimate]]:
    """Rows and draws as if each point were a model. One that lacks a seed gets none: failures need not be random."""
    overall, rows, estimates = (
        metrics.filter(slice=ALL).drop_nulls(["condition", "value"]),
        [],
        dict[tuple[str, ...], Estimate](),
    )
    for point in {each.name: each for each in points}.values():
        names = [seed.name for seed in point.seeds]
        groups = overall.filter(pl.col("model").is_in(names)).group_by(
            "task", "condition", "metric", "baseline", maintain_order=True
        )
        means = groups.agg(
            pl.mean("value"),
            pl.first("slice", "n", "data", "mode"),
            se=(pl.mean("se") ** 2 + pl.var("value").fill_null(0) / len(names)).sqrt(),
            flags=pl.col("flags").drop_nulls().str.join(FLAG_SEPARATOR),
            seeds=pl.len(),
        )
        for row in means.filter(seeds=len(names)).iter_rows(named=True):
            key = row["task"], row["condition"], row["metric"]
            flags = FLAG_SEPARATOR.join(dict.fromkeys(row["flags"].split(FLAG_SEPARATOR))) or None
            row |= {"model": point.name, "family": point.family, "size": point.size, "step": point.step, "flags": flags}
            if all((name, *key) in resamples for name in names):
                bounds = next(task for task in tasks if task.name == row["task"]).bounds_of(row["metric"])
                mean = estimates[point.name, *key] = over_seeds(
                    [resamples[name, *key] for name in names], point.base + point.arm, bounds
                )
                row |= dict(zip(("se", "ci_low", "ci_high"), (mean.se, *(mean.interval or (None, None))), strict=True))
            rows.append(row)
    return pl.DataFrame(rows, schema=METRICS_SCHEMA), estimates
