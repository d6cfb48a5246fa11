"""Reads lm-eval's results_DATE.json, and the samples_TASK_DATE.jsonl beside it."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from selfcorrect.common.errors import describe
from selfcorrect.common.files import digest
from selfcorrect.common.readers.text import read_text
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

HARNESS = "lm-eval"
# The arguments that name a model, in lm-eval's own order but for vLLM's adapter, which it overlooks.
_ADAPTERS, _NAMING = ("peft", "delta", "lora_local_path"), ("pretrained", "model", "path", "engine")
_KNOWN_KEYS = KnownKeys(
    harmless="""
        date start_time end_time total_evaluation_time_seconds pretty_env_info git_hash upper_git_hash lm_eval_version
        transformers_version model_name model_name_sanitized system_instruction_sha chat_template_sha groups
        config.batch_size config.batch_sizes config.device config.no_cache config.bootstrap_iters
        results*.alias results*.name configs*.task_alias configs*.tag configs*.group configs*.unsafe_code
        configs*.should_decontaminate configs*.metadata.config_source configs*.trust_remote_code
        model_args.device model_args.device_map model_args.batch_size model_args.max_batch_size model_args.parallelize
        model_args.*_parallel_size model_args.tp_plan model_args.gpu_memory_utilization model_args.swap_space
        model_args.max_memory_per_gpu model_args.max_cpu_memory model_args.offload_folder model_args.low_cpu_mem_usage
        model_args.enforce_eager model_args.max_num_seqs model_args.max_num_batched_tokens model_args.max_lora_rank
        model_args.enable_lora model_args.enable_prefix_caching model_args.distributed_executor_backend
        model_args.logits_cache model_args.cache_dir model_args.download_dir model_args.trust_remote_code
        model_args.num_concurrent model_args.max_retries model_args.timeout model_args.verify_certificate
        model_args.ca_cert_path model_args.token model_args.*auth_token model_args.*api_key
        model_args.header.[Aa]uthorization
    """,
    model="""
        backend model_args.peft model_args.delta model_args.lora_local_path model_args.pretrained model_args.model
        model_args.path model_args.engine model_args.revision model_args.subfolder model_args.gguf_file
        model_args.base_url model_args.backend model_args.*dtype model_args.load_in_* model_args.bnb_*
        model_args.quantization* model_args.autogptq model_args.gptqmodel model_args.attn_implementation
        model_args.tokenizer* model_args.use_fast_tokenizer model_args.max_length model_args.max_model_len
        model_args.add_bos_token model_args.*prefix_token_id model_args.think_end_token model_args.eos_string
    """,
    observed="""
        dtype model_source config.model_num_parameters config.model_revision config.*_sha tokenizer_*_token
        eot_token_id max_length chat_template
    """,
    run="results n-samples task_hashes higher_is_better config.limit config.use_cache config.*_seed model_args.seed",
)
_NO_METRICS = ("sample_len", "samples")
_DATE = re.compile(r"\d{4}-\d\d-\d\dT[\d.-]+$")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _metric_name(metric: str, filter_name: str) -> str:
    return metric if filter_name in ("", "none") else f"{metric}_{filter_name}"


def _metrics(results: Mapping[str, Any], is_higher_better: Mapping[str, bool | None]) -> dict[str, ReportedMetric]:
    metrics = {}
    for key, value in results.items():
        metric, comma, filter_name = key.partition(",")
        if isinstance(value, int | float) and not metric.endswith("_stderr") and key not in _NO_METRICS:
            se, higher = _number(results.get(f"{metric}_stderr{comma}{filter_name}")), is_higher_better.get(metric)
            metrics[_metric_name(metric, filter_name)] = ReportedMetric(
                float(value), se, None if higher is None else "high" if higher else "low"
            )
    return metrics


def _typed(text: str) -> object:
    with suppress(ValueError):
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    return text


def _arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's arguments, which older versions log as one text."""
    if not isinstance(arguments := config.get("model_args") or {}, str):
        return dict(arguments)
    parts = (part.partition("=") for part in re.split(r",\s*(?=\w+=)", arguments.strip(", ")))
    naming = *_ADAPTERS, *_NAMING, "revision", "subfolder"
    return {key: text if key in naming else _typed(text) for key, _, text in parts}


def _names(log: Mapping[str, Any], arguments: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the model's name and, if it is an adapter, that of its base model."""
    adapter, own = (
        next((without_credentials(str(arguments[key])).rstrip("/") for key in keys if arguments.get(key)), None)
        for keys in (_ADAPTERS, _NAMING)
    )
    if not (name := adapter or own or log.get("model_name")):
        raise UnreadableLog("it names no model")
    name = "/".join([name, *(str(arguments[key]) for key in ("subfolder", "gguf_file") if arguments.get(key))])
    revision = arguments.get("revision") or (log.get("config") or {}).get("model_revision") or "main"
    return name if revision == "main" else f"{name}@{revision}", own if adapter else None


def _dtype(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> str | None:
    dtype = str(config.get("model_dtype") or arguments.get("dtype") or "").removeprefix("torch.")
    return None if dtype in ("", "auto") else dtype


def _task_config(config: Mapping[str, Any], arguments: Mapping[str, Any], shots: int) -> dict[str, Any]:
    """Return a task's settings, without the model's arguments, and without few-shot settings if there are no shots."""
    metadata = config.get("metadata")
    if isinstance(metadata, dict):
        metadata = {key: value for key, value in metadata.items() if key not in arguments}
    return {key: value for key, value in config.items() if shots or "fewshot" not in key} | {"metadata": metadata}


def _recorded(log: Mapping[str, Any], task: str, leaves: Sequence[str]) -> LogSettings:
    """Return all the settings that the log records, except those of other tasks."""
    record, config = dict(log), dict(log.get("config") or {})
    arguments, configs = _arguments(config), log.get("configs") or {}
    counts = [(log.get("n-shot") or {}).get(leaf) or (configs.get(leaf) or {}).get("num_fewshot") for leaf in leaves]
    shots = max(each or 0 for each in [*counts, config.get("num_fewshot")])
    record["configs"] = {name: _task_config(each or {}, arguments, shots) for name, each in configs.items()}
    if not shots:
        record |= {"n-shot": None, "fewshot_as_multiturn": None}
        config |= {"num_fewshot": None}
    others = {*log["results"], *configs, *(log.get("group_subtasks") or ())} - {task, *leaves}
    for key, value in record.items():
        if key != "config" and isinstance(value, dict):
            record[key] = {name: each for name, each in value.items() if name not in others}
    record |= {"dtype": _dtype(config, arguments), "backend": config.get("model")}
    if config.get("model_dtype") or not record["dtype"]:
        arguments.pop("dtype", None)  # The dtype that was used says more than the one that was asked for.
    if arguments.get("revision") == "main":
        del arguments["revision"]
    record["model_args"] = {key: each.rstrip("/") if isinstance(each, str) else each for key, each in arguments.items()}
    record["config"] = {key: each for key, each in config.items() if key not in ("model", "model_args", "model_dtype")}
    recorded, system = sort_settings(record, _KNOWN_KEYS), log.get("system_instruction")
    for key in (key for key in recorded.condition if key.startswith(("model_args.", "config."))):
        recorded.condition[key] = recorded.condition[key]._replace(rank=Rank.FIRST)
    for key, value, word in (
        ("num_fewshot", shots, f"{shots}-shot"),
        ("apply_chat_template", bool(log.get("chat_template")), "chat"),
        ("system_instruction", system, system and name_for(system)),
    ):
        if value:
            recorded.condition[key] = setting(key, value, Rank.ALWAYS, word)
    return recorded


def _conversation(line: Mapping[str, Any]) -> dict[str, Any]:
    arguments, replies = line["arguments"], line["filtered_resps"]
    requests = [list(each.values()) for each in arguments.values()] if isinstance(arguments, dict) else arguments
    prompt = os.path.commonprefix([str(each[0]) for each in requests])  # noqa: RUF071
    if all(isinstance(each[-1], str) and len(each) == 2 for each in requests) and isinstance(replies[0], list):
        options = [str(context)[len(prompt) :] + continuation for context, continuation in requests]
        return {"prompt": prompt, "options": options, "logprobs": [float(each[0]) for each in replies]}
    written = line["resps"][0]
    return {"prompt": prompt, "reply": str(written[0] if isinstance(written, list) else written)}


def _samples_of(path: Path, task: str, is_part: bool, has_template: bool) -> Iterator[Sample]:
    """Yield the samples in a file, which is streamed since it can run to gigabytes.

    A sample has a line for each of its task's filters.
    """
    samples: dict[str, Sample] = {}
    with path.open(encoding="utf-8-sig") as file:
        for line in map(json.loads, filter(str.strip, file)):
            numbers = {name: _number(line.get(name)) for name in line.get("metrics", line.keys() - {"doc_id"})}
            scores = {_metric_name(name, line.get("filter", "")): n for name, n in numbers.items() if n is not None}
            item_id = f"{task}-{line['doc_id']}" if is_part else str(line["doc_id"])
            conversation = _conversation(line)
            asked = "".join([conversation["prompt"], *conversation.get("options", ())])
            samples[item_id] = Sample(
                item_id=item_id,
                scores={**(samples[item_id].scores if item_id in samples else {}), **scores},
                content=str(line.get("doc_hash") or digest(line.get("doc"))),
                asked=None if has_template else asked,  # Each model has its own template, and some put the date in it.
                slice=task if is_part else None,
                **conversation,
            )
    yield from samples.values()


def _samples(results: Path, task: str, leaves: Sequence[str], has_template: bool) -> pl.DataFrame:
    date, samples = _DATE.search(results.stem), list[Sample]()
    paths = {leaf: results.with_name(f"samples_{leaf}_{date[0] if date else ''}.jsonl") for leaf in leaves}
    if not all(path.is_file() for path in paths.values()):
        return frame_of([])
    for leaf, path in paths.items():
        try:
            samples += _samples_of(path, leaf, leaf != task, has_template)
        except (OSError, *_MALFORMED) as error:
            raise UnreadableLog(f"{path.name} cannot be read ({describe(error, 120)})") from error
    return frame_of(samples)


def _tasks(path: Path, log: Mapping[str, Any], named: Sequence[str]) -> Iterator[LoggedResult]:
    groups = {name: parts for name, parts in (log.get("group_subtasks") or {}).items() if parts}

    def leaves_of(task: str) -> list[str]:
        return [leaf for part in groups[task] for leaf in leaves_of(part)] if task in groups else [task]

    directions = log.get("higher_is_better") or {}
    metrics = {task: _metrics(results, directions.get(task) or {}) for task, results in log["results"].items()}
    # A group that has numbers of its own is one task, whose parts are its slices.
    inside = {part for group, parts in groups.items() if metrics.get(group) for part in (*parts, *leaves_of(group))}
    config, date = log.get("config") or {}, log.get("date")
    model, base = _names(log, arguments := _arguments(config))
    size = _number(config.get("model_num_parameters")) or 0
    for task in (each for each in metrics if metrics[each] and (each not in inside or each.casefold() in named)):
        leaves = leaves_of(task)
        yield LoggedResult(
            harness=HARNESS,
            version=str(log.get("lm_eval_version") or "unknown"),
            path=path,
            time=datetime.fromisoformat(date).timestamp() if isinstance(date, str) else date or path.stat().st_mtime,
            model=model,
            base=base,
            size=int(size) if size > 0 else None,
            dtype=_dtype(config, arguments),
            task=task,
            metrics=metrics[task],
            items=sum(int((log.get("n-samples") or {}).get(leaf, {}).get("effective", 0)) for leaf in leaves),
            recorded=_recorded(log, task, leaves),
            instruction=log.get("system_instruction"),
            samples=partial(_samples, path, task, leaves, bool(log.get("chat_template"))),
        )


def _read_log(path: Path, named: Sequence[str]) -> list[LoggedResult]:
    """Read a results file. The tasks in `named` are read on their own even if they are parts of a group."""
    try:
        return list(_tasks(path, json.loads(read_text(path)), named))
    except _MALFORMED as error:
        raise UnreadableLog(f"it is damaged, or not lm-eval's ({describe(error, 120)})") from error


def _recognises(path: Path, head: bytes) -> bool:
    return path.name.startswith("results") or bool(re.search(rb'"(results|config|configs)": ?\{', head))


FORMAT = LogFormat(HARNESS, (".json",), _recognises, _read_log)
