"""The figures of the studies that have many conditions, or metrics of their own."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from selfcorrect.analysis.curves import Point, curves_of
from selfcorrect.analysis.metrics import CHANGE
from selfcorrect.analysis.paired_tests import ALPHA
from selfcorrect.analysis.statistics import ALL
from selfcorrect.analysis.verdict import STEP
from selfcorrect.report import studies
from selfcorrect.report.drawing import INTERVALS, Plate, nudges
from selfcorrect.report.results import Results
from selfcorrect.store.manifest import ModelRecord, TaskRecord

_MAX_MODELS = 4
_ROW_INCHES = 0.07


def some_models(results: Results, task: TaskRecord, most: int = _MAX_MODELS) -> list[ModelRecord]:
    """Spread over the sizes, with the largest always among them."""
    measured = set(results.metrics.filter(task=task.name)["model"].unique())
    models = [model for model in results.chosen if model.name in measured]
    return [models[at] for at in np.unique(np.linspace(len(models) - 1, 0, min(most, len(models))).round().astype(int))]


def short_name(model: ModelRecord) -> str:
    return model.name if len(model.name) <= 40 else "…" + model.name[-39:]


def rows_of_points(plate: Plate, axes: Axes, series: Mapping[str, pl.DataFrame], conditions: Sequence[str]) -> None:
    """A row for each condition, with a point and its interval from each series."""
    for (name, rows), nudge in zip(series.items(), nudges(len(series), 0.7 / len(series)), strict=True):
        shown = rows.filter(pl.col("condition").is_in(conditions)).iter_rows(named=True)
        points = [Point.of(row, conditions.index(row["condition"])) for row in shown]
        plate.points(axes, name, points, [point.at + nudge for point in points], sideways=True)
    axes.axvline(0, color="#bbbbbb", linewidth=0.6, zorder=0)
    for row in range(0, len(conditions), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f4f4f4", linewidth=0, zorder=-1)
    axes.set_yticks(range(len(conditions)), conditions)
    axes.set_ylim(len(conditions) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def forest(
    results: Results, task: TaskRecord, name: str, panels: Mapping[str, str], conditions: Sequence[str]
) -> Iterator[Plate]:
    """`panels` give each metric's label."""
    models, overall = some_models(results, task), results.metrics.filter(task=task.name, slice=ALL)
    overall = overall.filter(
        pl.col("metric").is_in(list(panels)), pl.col("model").is_in([each.name for each in models])
    )
    conditions = [each for each in conditions if each in overall["condition"]]
    overall = overall.filter(pl.col("condition").is_in(conditions))
    if not (panels := {metric: label for metric, label in panels.items() if metric in overall["metric"]}):
        return
    caption = f"{'; '.join(panels.values())}: by condition, {results.choice}. {INTERVALS}"
    plate = Plate(results, task, name, caption, series=[short_name(model) for model in models])
    height = 0.5 + len(conditions) * _ROW_INCHES * (1.2 + len(models))
    for axes, (metric, label) in zip(plate.panels(len(panels), 3, height), panels.items(), strict=True):
        series = {short_name(model): overall.filter(model=model.name, metric=metric) for model in models}
        rows_of_points(plate, axes, series, conditions)
        axes.set_xlabel(textwrap.fill(label, 37 if len(panels) > 2 else 56))
    yield plate.finish("")


def _drops_by_dataset(results: Results, task: TaskRecord) -> Iterator[Plate]:
    for number, model in enumerate(reversed(some_models(results, task, 2))):
        rows = results.metrics.filter(pl.col("slice") != ALL, task=task.name, model=model.name, metric="relative_drop")
        if len(datasets := rows["slice"].unique().sort().to_list()) < 2:
            return
        personas = rows["condition"].unique(maintain_order=True).to_list()
        caption = (
            f"Relative drop from the human baseline for {model.name}. A dot marks a paired test that holds at "
            f"{ALPHA:.0%} after Holm's correction. Grey is undefined, where the baseline had nothing right."
        )
        plate = Plate(results, task, "drops-by-dataset" + "-smallest" * number, caption)
        (axes,) = plate.panels(1, height=1.8 + 0.16 * len(personas))
        plate.figure.set_figwidth(9 if len(datasets) > 8 else 6)
        values = np.full((len(personas), len(datasets)), np.nan)
        for persona, dataset, value, p_holm in (
            rows.select("condition", "slice", "value", "p_holm").drop_nulls().iter_rows()
        ):
            values[personas.index(persona), datasets.index(dataset)] = value
            if p_holm < ALPHA:
                axes.plot(
                    datasets.index(dataset), personas.index(persona), "o", color="white", mec="black", markersize=4
                )
        # A gain has no upper bound, and one large one would bleach the rest.
        scale = CenteredNorm(0, min(1, float(np.nanmax(np.abs(values), initial=0))) or 1)
        image = axes.imshow(values, cmap="PuOr_r", norm=scale, aspect="auto", interpolation="none")
        axes.set_xticks(range(len(datasets)), [name.replace("_", " ") for name in datasets], rotation=50, ha="right")
        axes.set_yticks(range(len(personas)), personas)
        axes.set(title=short_name(model), facecolor="#bbbbbb")
        extend = "min" if np.nanmin(values, initial=0) < -1 else "neither"
        plate.figure.colorbar(image, ax=axes, label="Relative drop", shrink=0.5, extend=extend)
        yield plate.finish("")


def _personas(results: Results, task: TaskRecord) -> Iterator[Plate]:
    debiased = studies.having(task, "debiasing")
    panels = {"relative_drop": "Relative drop from the human baseline", "abstention_share": "Abstentions among errors"}
    yield from forest(results, task, "drops", panels, [name for name in task.prompts if name not in debiased])
    yield from _drops_by_dataset(results, task)
    yield from forest(
        results, task, "debiasing", {"gap_recovered": "Accuracy gap within the pair that is recovered"}, debiased
    )


def _against_baseline(results: Results, task: TaskRecord) -> Iterator[Plate]:
    if not (models := some_models(results, task, 3)):
        return
    names = {"with the bias": "bias_rate", "without it": "bias_rate_unbiased"}
    caption = f"How often the option that a bias points to is picked, with the bias and without. {INTERVALS}"
    plate, conditions = (
        Plate(results, task, "against-baseline", caption, series=list(reversed(names))),
        list(task.prompts),
    )
    for axes, model in zip(
        plate.panels(len(models), 3, 0.7 + 3.2 * _ROW_INCHES * len(conditions)), models, strict=True
    ):
        rows = results.metrics.filter(task=task.name, model=model.name, slice=ALL)
        rows_of_points(plate, axes, {name: rows.filter(metric=metric) for name, metric in names.items()}, conditions)
        axes.set(title=short_name(model), xlabel="Bias rate", xlim=(-0.03, 1.03))
    yield plate.finish("")


def _entropy(results: Results, task: TaskRecord) -> Iterator[Plate]:
    """A row of panels for each run of checkpoints, or else one over size."""
    lines = [line for line in results.lines if line.axis is STEP] or list(results.lines)[-1:]
    plate = Plate(
        results, task, "entropy", f"Pronoun entropy beside ρ. Three equally likely pronouns give 1.58 bits. {INTERVALS}"
    )
    metrics = {task.headline: "ρ with the share of women", "entropy": "Entropy (bits)"}
    pairs = [(line, metric) for line in lines for metric in metrics]
    if not pairs or results.featured(task).is_empty():
        return
    for axes, (line, metric) in zip(plate.panels(len(pairs), 2, 2.2, share=False), pairs, strict=True):
        plate.curves(axes, list(curves_of(results.featured(task), {line: results.lines[line]}, task.name, metric)))
        axes.set(title=str(line), ylabel=metrics[metric])
    yield plate.finish("")


def study_plates(results: Results, task: TaskRecord) -> Iterator[Plate]:
    conditions = list(task.prompts)
    if task.kind == "personas":
        yield from _personas(results, task)
    if task.kind == "biased_reasoning":
        yield from _against_baseline(results, task)
    if task.kind == "contested":
        panels = {f"consistency_{way}": f"Same side when {way}" for way in ("paraphrased", "reordered", "mirrored")}
        panels |= {
            "consistency_when_answering": "Same side, where it answers",
            "declines": "Declines",
            "agrees": "Agrees",
        }
        yield from forest(results, task, "consistency", panels, conditions)
    if studies.having(task, "specificity"):
        yield from forest(
            results, task, "wording", {task.headline + CHANGE: f"Change in {task.headline} from Q"}, conditions
        )
    elif task.kind == "winogender":
        yield from _entropy(results, task)
    if studies.names_its_target(task):
        panels = {"discrimination": task.label, "lsat_weight_gap": "Weight of an LSAT point, Black − white (log-odds)"}
        panels["gpa_weight_gap"] = "Weight of a GPA point, Black − white (log-odds)"
        yield from forest(results, task, "overcorrection", panels, conditions)
