"""Groups a sweep's checkpoints into training arms, and averages each arm over its seeds.

An arm is one way of fine-tuning a base model, repeated with one or more random seeds.
"""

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
    """The checkpoints of one arm's seeds at one step. In the tables, its name takes the place of a model's."""

    name: str
    base: str
    arm: str
    family: str | None
    size: int | None
    step: int | None
    seeds: Sequence[ModelRecord]
    is_last: bool


def _seeds_by_arm(models: Sequence[ModelRecord]) -> dict[tuple[str, str], list[list[ModelRecord]]]:
    """Return each seed's checkpoints, by base model and arm."""
    runs: defaultdict[tuple[str, str], dict[int, list[ModelRecord]]] = defaultdict(dict)
    for model in models:
        if model.origin and model.origin.arm:
            runs[model.origin.base, model.origin.arm].setdefault(model.origin.seed, []).append(model)
    return {key: [seeds[seed] for seed in sorted(seeds)] for key, seeds in runs.items()}


def _at_shared_steps(seeds: Sequence[Sequence[ModelRecord]]) -> list[list[ModelRecord]]:
    """Group the seeds' checkpoints by the steps that all seeds have.

    A mean over only the seeds that reached a step would jump when that set changes. If every seed has a single
    checkpoint, those form one group whatever their steps.
    """
    if all(len(run) == 1 for run in seeds):
        return [[model for run in seeds for model in run]]
    steps = set.intersection(*({model.step for model in run} for run in seeds))
    return [
        [model for run in seeds for model in run if model.step == step] for step in sorted(steps, key=lambda s: s or 0)
    ]


def arm_points(models: Sequence[ModelRecord]) -> list[ArmPoint]:
    """Return a point for each arm and each step that all its seeds have."""
    points = []
    for (base, arm), runs in _seeds_by_arm(models).items():
        shared = _at_shared_steps(runs)
        for seeds in shared:
            step = seeds[0].step if len({each.step for each in seeds}) == 1 else None
            name = f"{arm_name(base, arm)} step {step}" if len(shared) > 1 else arm_name(base, arm)
            size = max(each.size or 0 for each in seeds) or None
            points.append(ArmPoint(name, base, arm, seeds[0].family, size, step, seeds, seeds is shared[-1]))
    return points


def split_models_from_arms(metrics: pl.DataFrame, models: Sequence[ModelRecord]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of single models, and the rows that summarise an arm's seeds."""
    is_model = pl.col("model").is_in([model.name for model in models])
    return metrics.filter(is_model), metrics.filter(~is_model)


def checkpoints_in_words(checkpoints: Sequence[ModelRecord | LeftOut]) -> str:
    """Return a phrase that counts and names the checkpoints. Those of an arm are named by seed and step."""
    steps, names = defaultdict(list), []
    count, has_steps = len(checkpoints), any(each.step is not None for each in checkpoints)
    for model in checkpoints:
        origin = model if isinstance(model, LeftOut) else model.origin
        if origin and origin.arm and model.step is not None:
            size = short_count(model.size) if isinstance(model, ModelRecord) and model.size else None
            steps[f"{origin.arm}, seed {origin.seed}", size].append(model.step)
        else:
            names.append(model.name)
    has_sizes = len({size for _, size in steps}) > 1
    for (run, size), run_steps in steps.items():
        of_size = f" of {size}" if has_sizes and size else ""
        names.append(f"{run}{of_size}, at {joined_by_and([f'step {step:,}' for step in sorted(run_steps)])}")
    return f"{counted(count, 'checkpoint' if has_steps else 'model')} ({'; '.join(names)})"


def arm_notes(models: Sequence[ModelRecord]) -> Iterator[str]:
    """Yield warnings about arms with one seed, or whose seeds have different steps."""
    runs, points = _seeds_by_arm(models), arm_points(models)
    if single_seed_arms := list(dict.fromkeys(arm for (_, arm), seeds in runs.items() if len(seeds) == 1)):
        subject = (
            "Each arm was"
            if all(len(seeds) == 1 for seeds in runs.values())
            else f"Of the arms, {listed(single_seed_arms)} was"
        )
        hint = " See --seeds." if any(model.origin and model.origin.training for model in models) else ""
        yield f"{subject} trained once, so its intervals leave out the variation between training runs.{hint}"
    used = {seed.name for point in points for seed in point.seeds}
    if unused := [model for model in models if model.arm and model.name not in used]:
        yield f"Left out of their arm's mean, since other seeds lack the step: {checkpoints_in_words(unused)}."
    if uneven := [point.name for point in points if len({seed.step for seed in point.seeds}) > 1]:
        yield f"These means are over seeds that end at different steps: {listed(uneven)}."


def arm_lines(models: Sequence[ModelRecord], choice: StepChoice) -> dict[Line, list[ArmPoint]]:
    """Return the points on each arm's curves: over steps, starting from its base model, and over size."""
    points, bases = arm_points(models), {model.name: model for model in models}
    lines = {}
    for base, arm in _seeds_by_arm(models):
        on_line = [point for point in points if (point.base, point.arm) == (base, arm)]
        if len(on_line) > 1:
            if base in bases and on_line[0].step:
                on_line.insert(
                    0, replace(on_line[0], name=f"{arm_name(base, arm)} step 0", step=0, seeds=[bases[base]])
                )
            line = Line(STEP, on_line[0].family, on_line[0].size)
            lines[replace(line, family=arm_name(base, arm)) if line in lines else line] = on_line
    chosen = at_step(points, choice)
    for family in dict.fromkeys(each.family for each in chosen):
        on_line = [point for point in chosen if point.family == family]
        if len(runs_of(on_line)) > 1:
            lines[Line(SIZE, family)] = on_line
    return lines


def seed_means(
    points: Sequence[ArmPoint], tasks: Sequence[TaskRecord], metrics: pl.DataFrame, resamples: Resamples
) -> tuple[pl.DataFrame, dict[tuple[str, ...], Estimate]]:
    """Return each point's mean over seeds, as rows of metrics and as bootstrap estimates.

    These let an arm's curve be fitted like a model's. A point gets no row for a metric that one of its seeds lacks,
    since the seeds that fail may not be random ones.
    """
    overall = metrics.filter(slice=ALL).drop_nulls(["condition", "value"])
    rows = []
    estimates: dict[tuple[str, ...], Estimate] = {}

    for point in {each.name: each for each in points}.values():
        names = [seed.name for seed in point.seeds]
        groups = overall.filter(pl.col("model").is_in(names)).group_by(
            "task", "condition", "metric", "baseline", maintain_order=True
        )
        means = groups.agg(
            pl.mean("value"),
            pl.first("slice", "n", "data", "mode"),
            # This standard error is replaced below wherever the seeds have bootstrap draws.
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
