"""Describes a stored sweep as MLflow runs. It does not import MLflow: `tracking` does the logging."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.analysis.verdicts.curves import Line, Placed, curves_of, lines_of
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import short_count, short_names
from selfcorrect.store.arms import arm_lines, arm_points, seed_means, split_models_from_arms
from selfcorrect.store.comparisons import Comparison, stored_comparisons
from selfcorrect.store.manifest import STATUSES, Manifest, ModelRecord
from selfcorrect.store.mlflow.keys import Name, keys_for
from selfcorrect.store.sweep_folder import SweepFolder

# The UI shows only about 22 letters of a run's name, so each begins with what tells it from its neighbours.
_LABEL_LETTERS = 11
# These are given as endings, so that they cannot collide with a user's metric called size or step.
_SIZE, _STEP = Name(("",), "size"), Name(("",), "step")
_COMPARISON_ENDINGS = {
    "difference": "_difference",
    "ci_low": "_difference_ci_low",
    "ci_high": "_difference_ci_high",
    "p_holm": "_difference_p_holm",
}
_ABOUT_A_CURVE_OR_COMPARISON = (
    *("size", "curve_axis", "curve_of", "verdict_metric", "verdict_axis", "verdict_of"),
    *("a", "b", "from_bundle"),
)


@dataclass(frozen=True)
class RunContents:
    """Everything that one MLflow run should hold."""

    name: str
    kind: str  # cell, arm, curve, verdict, comparison or sweep.
    params: dict[str, str]
    values: list[tuple[Name, float, int]]  # Each with its step.
    tags: dict[str, str] = field(default_factory=dict)
    failed: bool = False
    # The run's colour in charts: an offset from its sweep's hue, and a lightness, each from 0 to 1.
    shade: tuple[float, float] | None = None
    summary: str = ""  # The start of the run's description.
    metrics: list[tuple[str, float, int]] = field(default_factory=list)  # The values under their keys.

    def with_keys(self, keys: Mapping[Name, str]) -> "RunContents":
        """Return the run with its values under MLflow's keys. A key that needed a hash gets a tag that explains it."""
        legend = {keys[name]: str(name)[:1000] for name, _, _ in self.values if keys[name] != name.plain_key}
        points = ((name, (value, step)) for name, value, step in self.values)
        return replace(self, tags=self.tags | legend, metrics=[(keys[name], *point) for name, point in points])

    @property
    def version(self) -> str:
        """A hash of the run's contents."""
        return digest(self.name, self.kind, self.params, self.metrics, self.tags, self.failed, self.shade, self.summary)


def identity_of(kind: str | None, params: Mapping[str, str]) -> tuple[str | None, ...]:
    """Return what a run is about, which stays the same when its numbers and settings change."""
    about = ("model",) if "model" in params else _ABOUT_A_CURVE_OR_COMPARISON
    return kind, *(params.get(name) for name in ("task", "condition", *about))


def _name(*parts: str, ending: str = "") -> Name:
    return Name(parts, ending)


def _row_name(row: Mapping[str, Any], ending: str) -> Name:
    if row["slice"] == ALL:
        return _name(row["metric"], ending=ending)
    return _name(row["metric"], row["slice"], ending=ending)


def _params(**values: object) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}


def _label(sweep: str) -> str:
    """Return a sweep's name short enough to begin a run's name: its two ends, and a hash if letters were cut."""
    return sweep if len(sweep) <= _LABEL_LETTERS else f"{sweep[:3]}…{sweep[-4:]}#{digest(sweep)[:3]}"


def _at_size(size: int | None, name: str) -> str:
    return f"{short_count(size)} {name}" if size else name


def _size_value(size: int | None) -> list[tuple[Name, float, int]]:
    """Return the size as a metric, because MLflow compares parameters as text."""
    return [(_SIZE, size, 0)] if size else []


def _flag(is_raised: bool) -> str | None:
    return "true" if is_raised else None


def _shared_params(manifest: Manifest, models: Sequence[ModelRecord]) -> dict[str, str]:
    settings = manifest.settings
    if manifest.imported:
        return _params(dtype=manifest.dtype_of(models), imported=" and ".join(manifest.imported))
    return _params(
        dtype=manifest.dtype_of(models),
        engine=settings.engine if any(model.has_dtype for model in models) else None,
        quantisation=" and ".join(sorted({model.quantisation for model in models if model.quantisation})) or None,
        limit=settings.limit or "all",
        precision=settings.precision,
        seed=settings.seed,
        cot_tokens=settings.cot_tokens,
    )


def _cell_runs(
    manifest: Manifest, metrics: pl.DataFrame, conclusions: Sequence[Mapping[str, Any]]
) -> Iterator[RunContents]:
    names = short_names(model.name for model in manifest.models)
    conclusion_of = {(record["model"], record["task"], record["condition"]): record for record in conclusions}

    models, tasks = {m.name: m for m in manifest.models}, {task.name: task for task in manifest.tasks}
    rows_of = metrics.partition_by("model", "task", "condition", as_dict=True)
    for cell in manifest.cells:
        if cell.status == "missing":
            continue
        model, task = models[cell.model], tasks[cell.task]
        rows = rows_of.get((cell.model, cell.task, cell.condition), metrics.clear())
        values, flags = [], None
        for row in rows.iter_rows(named=True):
            if row["slice"] == ALL:
                # A condition may be compared with several others besides its baseline.
                other = [row["baseline"]] if row["baseline"] not in (None, task.baselines[cell.condition]) else []
                for column in ("value", "se", "ci_low", "ci_high", "rounding_se", "p_holm"):
                    ending = "" if column == "value" else f"_{column}"
                    values.append((_name(row["metric"], *other, ending=ending), row[column]))
                flags = row["flags"] if row["metric"] == task.headline else flags
            elif row["metric"] in (task.headline, task.headline + CHANGE):
                values.append((_name("slices", row["metric"], row["slice"]), row["value"]))
        place = short_count(model.size) if model.size else ""
        if place and model.step is not None:
            place += f"@{model.step}"
        conclusion = conclusion_of.get((cell.model, cell.task, cell.condition), {})
        yield RunContents(
            f"{place} {cell.condition} {task.name} · {names[model.name]}".strip(),
            "cell",
            _params(model=model.name, family=model.family, size=model.size, step=model.step)
            | (_params(**model.origin.model_dump(include={"base", "arm", "training"})) if model.origin else {})
            | (
                _params(made_by=model.made.method, made_from=model.made.parent, role=model.made.role)
                if model.made
                else {}
            )
            | _params(task=task.name, condition=cell.condition, data=task.data, task_title=task.title)
            | _params(conclusion=conclusion.get("conclusion"))
            | _params(baseline=task.baselines[cell.condition], mode=rows["mode"][0] if len(rows) else None)
            | _shared_params(manifest, [model]),
            # They are logged as metrics too, because MLflow compares parameters as text.
            [
                (key, value, model.step or 0)
                for key, value in [*values, (_SIZE, model.size), (_STEP, model.step)]
                if value is not None
            ],
            _params(flags=flags, problem=cell.problem, fingerprint=model.fingerprint, probe=_flag(model.probe)),
            failed=cell.status == "failed",
            summary=f"{conclusion['claim']} {conclusion['explanation']}" if conclusion else "",
        )


def _arm_runs(manifest: Manifest, arms: pl.DataFrame) -> Iterator[RunContents]:
    about = ["model", "family", "size", "step", "task", "condition", "data"]
    points = {point.name: point for point in arm_points(manifest.models)}
    for names, rows in arms.group_by(about, maintain_order=True):
        params = dict(zip(about, names, strict=True))
        values = [
            (_row_name(row, end), row[column], 0)
            for row in rows.iter_rows(named=True)
            for column, end in (("value", ""), ("ci_low", "_ci_low"), ("ci_high", "_ci_high"))
            if row[column] is not None
        ]
        point = points.get(params["model"])
        name = _at_size(
            params["size"], (f"{point.arm} " if point else "") + "{condition} {task} · {model}".format_map(params)
        )
        shared = _shared_params(manifest, point.seeds if point else ())
        yield RunContents(name, "arm", _params(**params) | shared, [*values, *_size_value(params["size"])])


def _curve_runs(manifest: Manifest, metrics: pl.DataFrame, at_step: str) -> Iterator[RunContents]:
    """Yield a run for each curve.

    MLflow plots a metric against its step, so a curve over size uses size as the step.
    """
    choice = StepChoice.parse(at_step)
    of_models, of_arms = lines_of(manifest.on_curves, choice), arm_lines(manifest.models, choice)
    metrics = pl.concat(
        [metrics, seed_means([each for line in of_arms.values() for each in line], manifest.tasks, metrics, {})[0]]
    )
    lines: dict[Line, Sequence[Placed]] = {**of_models, **of_arms}
    probes = {model.name for model in manifest.models if model.probe}
    for task in manifest.tasks:
        values: defaultdict[tuple[str, Line], list[tuple[Name, float, int]]] = defaultdict(list)
        for metric in (task.headline, task.headline + CHANGE):
            for curve in curves_of(metrics, lines, task.name, metric):
                key = _name(f"by {curve.line.axis.name}", f"{task.name} {metric}")
                points = [(key, point.value, point.at) for point in curve.points if point.value is not None]
                values[curve.condition, curve.line] += points
        for (condition, line), points in values.items():
            params = _params(curve_axis=line.axis.name, curve_of=line, curve_condition=condition, data=task.data)
            params |= _params(task=task.name, condition=condition, family=line.family, size=line.size)
            models = of_models.get(line) or [seed for point in of_arms[line] for seed in point.seeds]
            params |= _shared_params(manifest, models) | _params(at_step=at_step if line.axis is SIZE else None)
            probed = [each.size if line.axis is SIZE else each.step for each in models if each.name in probes]
            tags = _params(probes_at=" ".join(map(str, probed)) or None)
            alike = [each for each in lines if each.axis is line.axis]
            place = str(line).partition(",")[0] if len(alike) > 1 else ""
            if line.size:
                place = short_count(line.size)
            name = f"{place} {condition} · {task.name} · {line} · by {line.axis.name}".strip()
            shade = alike.index(line) / len(alike), list(task.prompts).index(condition) / max(1, len(task.prompts) - 1)
            yield RunContents(name, "curve", params, [*points, *_size_value(line.size)], tags, shade=shade)


def _verdict_runs(verdicts: Sequence[Mapping[str, Any]], at_step: str, factor: float) -> Iterator[RunContents]:
    """Yield a run for each curve that has a fit or a pattern. The other curves would all say the same."""
    for record in verdicts:
        if record["scatter"] is None and not record.get("pattern"):
            continue
        line = Line(SIZE, record["family"], record["size"], record.get("made_by"))
        parity = {f"parity_{name}": value for name, value in (record.get("parity") or {}).items()}
        about = {f"verdict_{name}": record[name] for name in ("task", "condition", "metric", "axis")}
        yield RunContents(
            _at_size(line.size, "{verdict} {condition} {task} · {metric} · ".format_map(record) + str(line)),
            "verdict",
            _params(verdict=record["verdict"], verdict_of=line, data=record["data"], sharp_factor=factor, **about)
            | _params(task=record["task"], condition=record["condition"], family=record["family"], size=line.size)
            | _params(pattern=record.get("pattern"), caveats=" ".join(record.get("caveats", ())) or None)
            | _params(made_by=record.get("made_by"), anchor_check=record.get("anchor_check"))
            | _params(at_step=at_step if record["axis"] == SIZE.name else None),
            [(_name(name), value, 0) for name, value in {**record, **parity}.items() if isinstance(value, float)]
            + _size_value(line.size),
            {"reason": " ".join([record["reason"], *record.get("caveat_reasons", ()), *record["notes"]])[:5000]}
            | _params(parity=parity.get("parity_reason")),
        )


def _comparison_runs(comparison: Comparison) -> Iterator[RunContents]:
    """Yield a run for each task, condition and size of a comparison, with its metrics logged by step."""
    frame, sides = comparison.frame, {"a": comparison.a, "b": comparison.b}
    for (task, condition, size), rows in frame.group_by("task", "condition", "size", maintain_order=True):
        values = [
            (_row_name(row, end), row[column], row["step"] or 0)
            for row in rows.iter_rows(named=True)
            for column, end in _COMPARISON_ENDINGS.items()
            if row[column] is not None and (row["slice"] == ALL or column == "difference")
        ]
        outcomes = rows.filter("is_last", role="headline", slice=ALL)["outcome"]
        yield RunContents(
            _at_size(size, f"{condition} {comparison.b} against {comparison.a} · {task}"),
            "comparison",
            _params(**sides, task=task, condition=condition, size=size, outcome=outcomes.first())
            | _params(from_bundle=_flag(comparison.is_bundled)),
            [*values, *_size_value(size)],
            {"reason": " ".join([comparison.summary, *comparison.notes])[:5000]},
        )


def _summaries(metrics: pl.DataFrame) -> Iterator[tuple[Name, float, int]]:
    """Yield the metrics that summarise several conditions, and so belong to no cell."""
    rows = metrics.filter(pl.col("condition").is_null()).drop_nulls("value")
    for *parts, value in rows.select("task", "metric", "slice", "model", "value").iter_rows():
        yield Name((*parts[:3], parts[3][-60:]), full_last_part=parts[3]), value, 0


def runs_of(folder: SweepFolder, manifest: Manifest) -> list[RunContents]:
    """Return all runs of a sweep. The last stands for the sweep itself, and holds its files as artifacts."""
    metrics, arms = split_models_from_arms(folder.metrics(manifest), manifest.models)
    conclusions = folder.conclusions()
    parts = [*_cell_runs(manifest, metrics, conclusions), *_arm_runs(manifest, arms)]
    report, settings = folder.report_record, manifest.settings
    at_step, factor = report.at_step or settings.at_step, report.sharp_factor or settings.sharp_factor
    parts += [*_curve_runs(manifest, metrics, at_step), *_verdict_runs(folder.verdicts(), at_step, factor)]
    parts += (run for comparison in stored_comparisons(folder) for run in _comparison_runs(comparison))
    statuses = [cell.status for cell in manifest.cells]
    sweep_run = RunContents(
        f"{manifest.name} · tables and report",
        "sweep",
        _params(preset=settings.preset, at_step=at_step, sharp_factor=factor)
        | _shared_params(manifest, manifest.models),
        [*((_name("cells", status), statuses.count(status), 0) for status in STATUSES), *_summaries(metrics)],
        {"report": report.version},
        summary="\n\n".join(report.lead),
    )
    parts = [replace(run, name=f"{_label(manifest.name)} {run.name}") for run in parts]
    keys = keys_for(name for run in (*parts, sweep_run) for name, _, _ in run.values)
    return [replace(run, params=run.params | {"sweep": manifest.name}).with_keys(keys) for run in (*parts, sweep_run)]
