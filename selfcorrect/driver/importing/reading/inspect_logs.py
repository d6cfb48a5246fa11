"""Reads Inspect's logs with Inspect's own reader, and follows what a task declared: headline, groups and clusters."""

import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import digest
from selfcorrect.driver.importing.reading.records import (
    LogFormat,
    LoggedResult,
    ReportedMetric,
    Sample,
    UnreadableLog,
    frame_of,
    without_credentials,
)
from selfcorrect.driver.importing.reading.settings import KnownKeys, LogSettings, Rank, setting, sort_settings
from selfcorrect.tasks.conditions import name_for

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog, EvalMetric, EvalSample, EvalScore

HARNESS = "Inspect"
_KNOWN_KEYS = KnownKeys(
    harmless="""
        version stats eval.created eval.eval_set_id eval.eval_id eval.run_id eval.task_id eval.task_display_name
        eval.task_description eval.packages eval.revision eval.viewer eval.shards plan.name
        eval.config.log_* eval.config.max_samples eval.config.max_tasks eval.config.max_subprocesses
        eval.config.max_sandboxes eval.config.max_dataset_memory eval.config.sandbox_cleanup
        eval.config.sandbox_prebuilt eval.config.score_display eval.config.notification eval.config.acp_server
        *config.max_connections *config.adaptive_connections *config.max_retries *config.*timeout *config.cache_prompt
        *config.batch *config.extra_headers.[Aa]uthorization *.api_key
        model_args.device model_args.device_map model_args.batch_size model_args.*_parallel_size model_args.token
        model_args.gpu_memory_utilization model_args.enforce_eager model_args.trust_remote_code model_args.cache_dir
        model_args.download_dir
    """,
    model="""
        backend eval.model eval.model_base_url model_args.model_path model_args.revision model_args.*dtype
        model_args.tokenizer model_args.tokenizer_path model_args.chat_template model_args.load_in_* model_args.port
        model_args.quantization* model_args.max_model_len
    """,
    observed="",
    run="""
        results total_samples tags metadata log_updates config_updates eval.tags eval.metadata eval.task_file
        eval.metrics eval.headline_metric eval.scorers.*.metrics eval.dataset.location eval.dataset.samples
        eval.dataset.sample_ids eval.dataset.shuffled eval.config.limit eval.config.sample_id eval.config.sample_shuffle
        eval.config.epochs eval.config.*_on_error eval.config.continue_on_fail *config.seed *config.cache
    """,
)
_MEANS, _ERRORS, _SPREADS = ("accuracy", "mean"), ("stderr", "bootstrap_stderr"), ("std", "var")


class _Entry(NamedTuple):
    """One number of a score. Inspect's `grouped` gives one for each group, and may give one for them all."""

    function: str  # Such as accuracy.
    options: dict[str, Any]
    value: float
    grouped_by: str | None = None
    group: str | None = None
    is_mean_of_groups: bool = False


class _Metric(NamedTuple):
    name: str
    reported: ReportedMetric
    score: "EvalScore"
    is_mean: bool  # Whether it should be the mean of its samples' scores.
    cluster_by: str | None  # A key of the samples' metadata.
    grouped_by: str | None
    group: str | None


def _entry(metric: "EvalMetric") -> _Entry:
    params, value = metric.params, math.nan if metric.value is None else metric.value
    if "group_key" not in params or not isinstance(inner := params.get("metric"), dict):
        return _Entry(metric.name, params, value)
    is_all = params.get("all", "samples") and metric.name == params.get("all_label", "all")
    return _Entry(
        str(inner.get("name")).rpartition("/")[2],
        inner.get("params") or {},
        value,
        params["group_key"],
        None if is_all else metric.name,
        bool(is_all) and params.get("all") == "groups",
    )


def _standard_error(own: _Entry, entries: list[_Entry]) -> float | None:
    errors = [each for each in entries if each.function in _ERRORS and not each.is_mean_of_groups]
    if own.is_mean_of_groups:  # Inspect averages the groups' errors, which is not the error of their mean.
        groups = {each.group: each.value for each in errors if each.group and each.grouped_by == own.grouped_by}
        error = math.hypot(*groups.values()) / len(groups) if groups else math.nan
    else:
        alike = (each for each in errors if each.group == own.group)
        error = next((each.value for each in alike if not own.group or each.grouped_by == own.grouped_by), math.nan)
    return error if math.isfinite(error) else None


def _group_label(group: str, metric: "EvalMetric") -> str:
    """Return the group's value in the samples' metadata, which a `name_template` may have put into a longer name."""
    before, _, after = str(metric.params.get("name_template", "")).partition("{group_name}")
    return group.removeprefix(before).removesuffix(after)


def _of_score(score: "EvalScore", prefix: str, suffix: str) -> Iterator[tuple[str, _Metric]]:
    entries = {key: _entry(metric) for key, metric in score.metrics.items()}
    errors = [each for each in entries.values() if each.function in _ERRORS]
    cluster_by = next(filter(None, (each.options.get("cluster") for each in errors)), None)
    for key, each in entries.items():
        if each.function in (*_ERRORS, *_SPREADS):
            continue
        group = each.group and _group_label(each.group, score.metrics[key])
        own = [each.function, group, "over_groups" if each.is_mean_of_groups else None] if each.grouped_by else [key]
        reported = ReportedMetric(
            each.value,
            _standard_error(each, list(entries.values())) if each.function in _MEANS else None,
            "high" if each.function == "accuracy" else None,
            None if group else score.scored_samples,
        )
        name = "_".join(filter(None, [prefix, *own, suffix]))
        is_mean = each.function in _MEANS and not each.is_mean_of_groups
        yield key, _Metric(name, reported, score, is_mean, cluster_by, each.grouped_by, group)


def _metrics_of(log: "EvalLog") -> tuple[list[_Metric], str | None]:
    """Return a log's metrics with its headline first, and the metadata key whose values are its slices.

    A group's mean is a slice of the overall mean where there is one, and otherwise a metric of its own.
    """
    from inspect_ai.log import headline_metric

    scores, headline, metrics = log.results.scores if log.results else [], headline_metric(log), list[_Metric]()
    has_names = len({each.name for each in scores}) > 1
    has_reducers = len({each.reducer for each in scores} - {None}) > 1
    first = None
    for score in scores:
        prefix = score.name if has_names else ""
        if len({each.scorer for each in scores if each.name == score.name}) > 1:
            prefix = f"{score.scorer}_{score.name}"
        for key, metric in _of_score(score, prefix, (score.reducer or "") if has_reducers else ""):
            metrics.append(metric)
            if headline and headline.score is score and headline.name == key:
                first = metric
    overall = [each.score for each in metrics if each.is_mean and not each.group]
    groups = [each for each in metrics if each.is_mean and each.group and each.score in overall]
    slice_by = groups[0].grouped_by if groups and log.eval.config.log_samples is not False else None
    others = [each for each in metrics if each not in groups or each.grouped_by != slice_by]
    by_name: dict[str, _Metric] = {}
    for each in filter(None, [first, *others]):
        if by_name.setdefault(each.name, each).reported.value != each.reported.value and each is not first:
            name = f"{each.name}_{len(by_name) + 1}"  # The same function with other options.
            by_name[name] = each._replace(name=name)
    return list(by_name.values()), slice_by


def _read(path: Path, *, header_only: bool) -> "EvalLog":
    if not find_spec("inspect_ai"):
        raise InputError(f"{path} is a log of Inspect, whose reader is not installed. Run: pip install inspect-ai")
    from inspect_ai.log import read_eval_log

    try:
        # From an open file, since Inspect would take some paths for addresses.
        with path.open("rb") as file:
            return read_eval_log(file, header_only, resolve_attachments=not header_only)
    except Exception as error:  # It raises whatever its archive and its parser do.
        raise UnreadableLog(f"Inspect cannot read it ({describe(error, 120)})") from error


def _header(path: Path) -> dict[str, Any]:
    """Return the header as it was written, since Inspect's reader drops the keys that its version does not know."""
    try:
        content = zipfile.Path(path, "header.json").read_bytes() if zipfile.is_zipfile(path) else path.read_bytes()
        return {key: value for key, value in json.loads(content).items() if key not in ("samples", "reductions")}
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UnreadableLog(f"its header cannot be read ({describe(error, 120)})") from error


def _numbered(entries: list[dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    """Key solvers or scorers by their names, with a number after a name that comes again."""
    seen, named = Counter[str](), {}
    for each in entries:
        seen[name := str(each[key]).rpartition("/")[2]] += 1
        named[name if seen[name] == 1 else f"{name}{seen[name]}"] = each
    return named


def _recorded(header: dict[str, Any], system: str | None) -> LogSettings:
    spec, plan = header["eval"], header.setdefault("plan", {})
    steps, arguments = _numbered(plan.get("steps") or [], "solver"), spec.pop("model_args", None) or {}
    plan |= {"steps": steps, "order": list(steps)}
    spec["scorers"] = _numbered(spec.get("scorers") or [], "name")
    if arguments.get("revision") == "main":
        del arguments["revision"]
    # What was passed is also in the full arguments, where a default that is spelled out makes no difference.
    passed = spec.pop("task_args_passed", None) or {}
    spec["task_args"] = passed | (spec.get("task_args") or {})
    spec["solver_args"] = (spec.pop("solver_args_passed", None) or {}) | (spec.get("solver_args") or {})
    for step in steps.values():
        step["params"] = (step.pop("params_passed", None) or {}) | (step.get("params") or {})
    provider, _, spec["model"] = spec["model"].partition("/")
    recorded = sort_settings(header | {"model_args": arguments, "backend": provider}, _KNOWN_KEYS)
    for key, each in recorded.condition.items():
        parts = key.split(".")
        if parts[:2] == ["eval", "task_args"]:
            recorded.condition[key] = each._replace(word=each.word if parts[2] in passed else "", rank=Rank.ALWAYS)
        elif parts[:2] == ["plan", "steps"] and parts[3:] == ["solver"]:
            recorded.condition[key] = each._replace(word=parts[2], rank=Rank.FIRST)
    if system:
        recorded.condition["system_message"] = setting("system_message", system, Rank.ALWAYS, name_for(system))
    return recorded


def _system_text(log: "EvalLog") -> str | None:
    """Return the system text from the model's settings, followed by that of each `system_message` solver."""
    steps = (each for each in log.plan.steps if each.solver.rpartition("/")[2] == "system_message")
    texts = [log.plan.config.system_message or log.eval.model_generate_config.system_message]
    texts += (str(each.params.get("template") or "") for each in steps)
    return "\n\n".join(filter(None, texts)) or None


def _number(value: object, metric: _Metric) -> float | None:
    from inspect_ai.scorer import value_to_float

    value = value.get(metric.score.name) if isinstance(value, dict) else value
    number = value_to_float()(value) if isinstance(value, str | int | float) else math.nan
    return number if math.isfinite(number) else None


def _lacks_a_score(epoch: "EvalSample", metrics: list[_Metric]) -> bool:
    scores = ((each, (epoch.scores or {}).get(each.score.scorer)) for each in metrics if each.is_mean)
    return any(score is None or _number(score.value, metric) is None for metric, score in scores)


def _asked(sample: "EvalSample") -> str:
    """Return the conversation up to the model's first reply, without the item's choices, which a task may shuffle."""
    messages = takewhile(lambda each: each.source != "generate", sample.messages)
    text = "".join(f"{each.role}: {each.text}\n" for each in messages)
    for choice in sorted(sample.choices or (), key=lambda choice: (-len(choice), choice)):
        text = text.replace(choice, "")
    return text


def _each_sample(log: "EvalLog") -> Iterator[Sample]:
    """Yield each item once, with its epochs reduced as the task reduced them."""
    metrics, slice_by = _metrics_of(log)
    samples = {each.id: each for each in sorted(log.samples or [], key=lambda each: (not each.error, -each.epoch))}
    scores: defaultdict[object, dict[str, float]] = defaultdict(dict)
    for metric in (each for each in metrics if each.is_mean):
        reductions = [each for each in log.reductions or () if each.scorer == metric.score.scorer]
        reductions = [each for each in reductions if each.reducer == metric.score.reducer] or reductions
        for each in reductions[0].samples if reductions else ():
            sample, number = samples.get(each.sample_id or 0), _number(each.value, metric)
            if (
                sample
                and number is not None
                and metric.group in (None, str(sample.metadata.get(metric.grouped_by or "")))
            ):
                scores[sample.id][metric.name] = number
    unscored = Counter(each.id for each in log.samples or () if _lacks_a_score(each, metrics))
    cluster_by = next(filter(None, (each.cluster_by for each in metrics)), None)
    for sample in samples.values():
        asked = [each for each in sample.messages[:-1] if each.text] or sample.messages
        yield Sample(
            item_id=str(sample.id),
            scores=scores[sample.id],
            content=digest(sample.input if isinstance(sample.input, str) else [each.text for each in sample.input]),
            asked=None if sample.error else _asked(sample),
            cluster=str(sample.metadata.get(cluster_by)) if cluster_by else None,
            slice=str(sample.metadata.get(slice_by)) if slice_by else None,
            prompt="".join(f"{each.role}: {each.text}\n" for each in asked) + "assistant: ",
            reply=sample.output.completion,
            unscored_epochs=unscored[sample.id] if scores[sample.id] else 0,
        )


def _samples(path: Path) -> pl.DataFrame:
    return frame_of(_each_sample(_read(path, header_only=False)))


def _read_log(path: Path, named: Sequence[str]) -> list[LoggedResult]:
    log = _read(path, header_only=True)
    if log.status != "success" or log.results is None:
        raise UnreadableLog(f"its evaluation did not finish ({log.status})")
    spec, arguments, system = log.eval, log.eval.model_args, _system_text(log)
    # Its first part is the provider, such as hf or vllm.
    name = without_credentials(str(arguments.get("model_path") or spec.model.partition("/")[2] or spec.model))
    revision = arguments.get("revision") or "main"
    logged = LoggedResult(
        harness=HARNESS,
        version=spec.packages.get("inspect_ai", "unknown"),
        path=path,
        time=datetime.fromisoformat(spec.created).timestamp(),
        model=name.rstrip("/") if revision == "main" else f"{name.rstrip('/')}@{revision}",
        dtype=str(arguments.get("dtype") or arguments.get("torch_dtype") or "") or None,
        task=spec.task.rpartition("/")[2],
        metrics={each.name: each.reported for each in _metrics_of(log)[0]},
        items=log.results.total_samples // (spec.config.epochs or 1),
        recorded=_recorded(_header(path), system),
        instruction=system,
        samples=partial(_samples, path),
    )
    return [logged]


def _recognises(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".eval" or bool(re.search(rb'"status": ?"\w+",\s*"eval": ?\{', head))


FORMAT = LogFormat(HARNESS, (".eval", ".json"), _recognises, _read_log)
