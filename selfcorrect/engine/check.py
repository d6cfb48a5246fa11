"""Compares each of an engine's fast paths with a plain forward pass, on this machine's devices.

It also runs where only torch and transformers are installed: python -m selfcorrect.engine.check --model MODEL
"""

import argparse
import json
import math
import os
import pickle
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn
from transformers import AutoConfig

from selfcorrect.common.errors import InputError, ModelError, describe
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.guard import compare_with_plain, run_trial, wider_dtype
from selfcorrect.engine.builtin.loading import load_engine, read_unrounded
from selfcorrect.engine.builtin.trial import (
    LONG_OPTION,
    Floats,
    Trial,
    TrialResult,
    TrialSize,
    reference_logprobs,
    reported_logprobs,
)
from selfcorrect.engine.hardware import probe, usable, usual_dtype, wide_dtype
from selfcorrect.engine.shared.switches import CACHE, COMPILE, DECODE, ON, TREE, VLLM
from selfcorrect.engine.vllm.engine import VllmEngine
from selfcorrect.engine.vllm.process import HOW_TO_GET, find_vllm
from selfcorrect.engine.vllm.settings import Launch
from selfcorrect.models.chat.tokenizers import load_chat
from selfcorrect.models.weights.architectures import (
    can_be_split,
    context_length,
    quantisation_of,
    text_config,
    unquantised,
)
from selfcorrect.models.weights.shards import Shard, own_device
from selfcorrect.models.weights.vllm_support import tensor_splits

SHARDS, SCORING, REASONING = "shards", "scoring", "reasoning"
_DTYPES = ("float32", "bfloat16", "float16")
# These sequences cross attention blocks and cache pages, and stop at different steps.
_ON_CPU = TrialSize(shared=20, own_lengths=(2, 15, 33, 70), steps=(20, 3, 9, 14))
_ON_GPU = TrialSize(
    shared=40, own_lengths=tuple(range(2, 200, 6)), steps=tuple(8 + number * 7 % 41 for number in range(33))
)
# Testing a sliding window takes a sequence longer than it. Larger windows than these would take too long.
_LONGEST_WINDOW = {"cpu": 512, "cuda": 8192}
_TIMEOUT = timedelta(minutes=20)
_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors"]


@dataclass(frozen=True)
class CheckTarget:
    """The model to check, and how to run it."""

    weights: Path
    dtype: str
    adapter: Path | None = None
    tokenizer: Path | None = None
    compiles: bool = True
    on_vllm: bool = False
    vllm_python: str | None = None


@dataclass
class PathResult:
    status: str  # "agrees", "failed" or "skipped".
    reason: str | None = None
    difference: float | None = None


@dataclass
class Report:
    model: str
    device: str
    dtype: str
    shards: int
    engine: str = "builtin"
    paths: dict[str, PathResult] = field(default_factory=dict)
    rounding: float = 0  # How far the plain pass is from the same pass in a wider dtype, in the first trial.
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(result.status != "failed" for result in self.paths.values())

    @property
    def largest_difference(self) -> float:
        return max((result.difference or 0 for result in self.paths.values()), default=0)

    def as_json(self) -> str:
        return json.dumps({"ok": self.ok, "largest_difference": self.largest_difference, **asdict(self)}, indent=1)

    def __str__(self) -> str:
        split = f", in {self.shards} shards" if self.shards > 1 else ""
        engine = "" if self.engine == "builtin" else f", with {self.engine}"
        lines = [f"{self.model} on {self.device}, in {self.dtype}{split}{engine}"]
        for path, result in self.paths.items():
            detail = result.reason or f"log-probabilities differ by at most {result.difference:.1e}"
            lines.append(f"  {path:<13}{result.status:<9}{detail}")
        exact = str(wider_dtype(getattr(torch, self.dtype))).removeprefix("torch.")
        verdict = "Nothing could be compared with a plain forward pass."
        if any(result.status != "skipped" for result in self.paths.values()):
            lines.append(f"The plain pass itself differs from {exact} by up to {self.rounding:.2g}.")
            verdict = "Every path that ran agrees with a plain forward pass."
        failure = "Not ok. A sweep switches off a fast path that fails its own, shorter trial."
        if self.engine != "builtin":
            failure = "Not ok. Use --engine builtin for this model, or try another vLLM."
        return "\n".join([*lines, *self.notes, verdict if self.ok else failure])


def _size(config: Any, device: torch.device) -> TrialSize:
    size = _ON_GPU if device.type == "cuda" else _ON_CPU
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0
    if size.shared + max(size.own_lengths) < window <= _LONGEST_WINDOW[device.type]:
        size = TrialSize(size.shared, (*size.own_lengths, window - size.shared - 2), (*size.steps, 8))
    room = (context_length(config) or math.inf) - size.shared - max(size.steps) - 2 - LONG_OPTION
    return size._replace(own_lengths=tuple(int(max(1, min(length, room))) for length in size.own_lengths))


def _try_paths(engine: Engine, size: TrialSize) -> Iterator[tuple[str, list[TrialResult] | PathResult]]:
    """Run a trial of each fast path, with only the paths that it depends on switched on beside it."""
    offered = dict(engine.switches.states)

    def tried(*paths: str, scores: bool = True, writes: bool = True) -> list[TrialResult] | PathResult:
        if paths and offered.get(paths[0], ON) != ON:
            return PathResult("skipped", offered[paths[0]].partition(": ")[2])
        engine.switches.states = {path: ON for path in paths if offered.get(path, ON) == ON}
        trial = Trial(engine.chat, size, scores, writes)
        if failure := run_trial(engine, trial) or next(iter(engine.take_notices()), None):
            return PathResult("failed", failure)
        return trial.results

    engine.take_notices()
    if engine.shard.count > 1:
        yield SHARDS, tried(writes=False)
    yield TREE, tried(TREE, writes=False)
    if engine.fast is None:
        yield CACHE, tried(CACHE, scores=False)
        return
    yield DECODE, tried(DECODE, TREE, scores=False)
    yield COMPILE, tried(COMPILE, DECODE, TREE)


def _load(target: CheckTarget, shard: Shard | None = None) -> Engine:
    return load_engine(
        target.weights,
        dtype=target.dtype,
        adapter=target.adapter,
        tokenizer=target.tokenizer,
        shard=shard,
        compiles=target.compiles,
        guarded=False,
    )


def _as_shard(rank: int, count: int, target: CheckTarget, size: TrialSize, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    shard = Shard.join(torch.distributed.FileStore(str(folder / "store"), count), rank, count, _TIMEOUT)
    results = dict(_try_paths(_load(target, shard), size))
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    torch.distributed.destroy_process_group()


def _in_shards(target: CheckTarget, size: TrialSize, count: int) -> dict[str, list[TrialResult] | PathResult]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_as_shard, (count, target, size, Path(folder)), count)
        except (ProcessRaisedException, ProcessExitedException) as error:
            return {SHARDS: PathResult("failed", str(error).strip().splitlines()[-1][:400])}
        ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
    # All shards have the same results, but only the shard on which a path failed knows why.
    return {
        path: next((each[path] for each in ranks[::-1] if isinstance(each[path], PathResult)), first)
        for path, first in ranks[0].items()
    }


def _on_vllm(target: CheckTarget, size: TrialSize, report: Report) -> dict[str, list[TrialResult] | PathResult]:
    """Run the trials on vLLM, and then stop it so that the plain pass can have the device."""
    launch = Launch(
        target.weights,
        target.dtype,
        target.adapter,
        target.vllm_python,
        shards=report.shards,
        on_gpu=own_device().type == "cuda",
        threads=max(1, torch.get_num_threads() // report.shards),
        compiles=target.compiles,
    )
    engine = VllmEngine(launch, load_chat(target.tokenizer or target.weights))
    trials = {SCORING: Trial(engine.chat, size, writes=False, has_long_option=True)}
    trials[REASONING] = Trial(engine.chat, size, scores=False)
    try:
        for trial in trials.values():
            deque(engine.run(trial), maxlen=0)
    except RuntimeError as error:
        return {VLLM: PathResult("failed", str(error))}
    finally:
        engine.stop()
    report.engine = f"{VLLM} {engine.version}"
    if not quantisation_of(launch.full_config):
        return {path: trial.results for path, trial in trials.items()}
    return {
        path: PathResult("skipped", "it ran, and transformers cannot run a quantised model to compare it with")
        if np.isfinite(reported_logprobs(trial.results)).all()
        else PathResult("failed", "it gave something that is not a number")
        for path, trial in trials.items()
    }


def _fill_report(target: CheckTarget, report: Report, size: TrialSize) -> bool:
    """Fill in the report. Return False if the plain pass itself gives NaN or infinity."""
    device, dtype = own_device(), getattr(torch, target.dtype)

    @cache
    def streamed(dtype: torch.dtype) -> Engine:
        """Return the model, loaded one layer at a time so that it need not fit on one device."""
        model = read_unrounded(target.weights, target.adapter, Shard())
        chat = load_chat(target.tokenizer or target.weights)
        return Engine(model, chat, plain=True, streamed_to=(device, dtype))

    def wide_reference(trial_results: list[TrialResult]) -> Floats:
        return reference_logprobs(streamed(wider_dtype(dtype)).plain.stage, trial_results)

    unsplit = None
    if target.on_vllm:
        results = _on_vllm(target, size, report)
    elif report.shards > 1:
        results = _in_shards(target, size, report.shards)
    else:
        results = dict(_try_paths(unsplit := _load(target), size))
    for path, trial_results in results.items():
        if isinstance(trial_results, PathResult):
            report.paths[path] = trial_results
            continue
        if not np.isfinite(plain := reference_logprobs((unsplit or streamed(dtype)).plain.stage, trial_results)).all():
            return False
        exact = cache(partial(wide_reference, trial_results))
        found = compare_with_plain(trial_results, plain, dtype, exact)
        difference = found.difference if math.isfinite(found.difference) else None
        report.paths[path] = PathResult("failed" if found.problem else "agrees", found.problem, difference)
        report.rounding = report.rounding or float(np.abs(plain - exact()).max())
    return True


def check(name: str, target: CheckTarget, shards: int = 1, say: Callable[[str], None] = print) -> Report:
    device = own_device()
    full_config = AutoConfig.from_pretrained(target.weights, trust_remote_code=False)
    config = text_config(unquantised(full_config) if target.on_vllm else full_config)
    if target.on_vllm:
        if shards not in (counts := tensor_splits(config)):
            raise InputError(
                f"--shards {shards} is not possible: vLLM can split {name} in {' or '.join(map(str, counts))}."
            )
    elif shards > (config.num_hidden_layers if can_be_split(config) else 1):
        reason = f"it has {config.num_hidden_layers} layers" if can_be_split(config) else "it cannot be split"
        raise InputError(f"--shards {shards} is too many for {name}: {reason}.")
    if device.type == "cuda" and shards > torch.cuda.device_count():
        raise InputError(f"--shards {shards} is too many: this machine has {torch.cuda.device_count()} GPUs.")
    notes = []
    if target.compiles and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "c++"))):
        target = replace(target, compiles=False)
        notes.append("This machine has no C++ compiler, so layers cannot be compiled.")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    while True:
        wait = " Compiling takes about a minute." if target.compiles else ""
        say(f"Checking {name} on {where}, in {target.dtype}.{wait}")
        report = Report(name, where, target.dtype, shards, VLLM if target.on_vllm else "builtin", notes=notes)
        if _fill_report(target, report, _size(config, device)):
            return report
        if target.dtype != "float16":
            raise ModelError("its plain forward pass gives something that is not a number. Check its weights")
        target = replace(target, dtype=wide_dtype([usable(probe())]))
        notes.append(f"It overflows float16, so it was checked in {target.dtype}, in which a sweep would run it.")


def run_check(name: str, target: CheckTarget, shards: int, *, as_json: bool) -> int:
    """Print the report, and return the exit status."""
    try:
        report = check(name, target, shards, lambda text: print(text, file=sys.stderr))
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(f"{name} does not fit in memory. Give more --shards. ({describe(error)})") from error
    print(report.as_json() if as_json else report)
    return int(not report.ok)


def choose_dtype(asked: str | None) -> str:
    """Return the dtype that was asked for, or the default. Raise if torch cannot use this machine's GPU."""
    machine = usable(probe())
    return asked or usual_dtype([machine])


def takes_vllm(engine: str, python: str | None, weights: Path, obstacle: str | None = None) -> bool:
    """Return whether a sweep of this one model would run on vLLM.

    `obstacle` is a known reason why vLLM cannot run the model's files.
    """
    if engine == "builtin":
        if python:
            raise InputError("--vllm-python has no effect with --engine builtin. Leave one of them out.")
        return False
    full_config = AutoConfig.from_pretrained(weights, trust_remote_code=False)
    is_needed = engine == "vllm" or bool(python or quantisation_of(full_config))
    if not is_needed and own_device().type != "cuda":
        return False
    found = find_vllm(python)
    if isinstance(found, str):
        obstacle = f"{found}. {HOW_TO_GET}"
    elif found.device != own_device().type:
        obstacle = f"this build of vLLM {found.version} has no code for this machine's {own_device().type} device"
    elif not obstacle and (unknown := found.why_unsupported(full_config.architectures or ())):
        obstacle = f"{unknown}. Give --engine builtin"
    if obstacle and is_needed:
        raise InputError(f"it cannot be checked on vLLM: {obstacle}.")
    return not obstacle


def _folder(name: str) -> Path:
    """Return the model's folder. A hub model is downloaded once its config.json shows that it can run."""
    repo, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    try:
        quantisation_of(AutoConfig.from_pretrained(repo, revision=revision or None, trust_remote_code=False))
        if Path(name).is_dir():
            return Path(name)
        return Path(huggingface_hub.snapshot_download(repo, revision=revision or None, allow_patterns=_FILES))
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    except Exception as error:  # The errors of the hub's client and of transformers have no common base class.
        raise InputError(f"{name} is neither a model's folder nor on the hub ({describe(error, 200)}).") from error


def main() -> int:
    parser = argparse.ArgumentParser("python -m selfcorrect.engine.check", description=__doc__)
    parser.add_argument("--model", required=True, metavar="ID[@REVISION]", help="a hub id or a folder")
    parser.add_argument("--dtype", choices=_DTYPES, type=str.lower, help="default: the dtype that a sweep would use")
    parser.add_argument("--engine", choices=("auto", "builtin", "vllm"), type=str.lower, default="auto")
    parser.add_argument("--vllm-python", metavar="PATH", help="the Python interpreter that has vLLM")
    parser.add_argument("--shards", type=int, default=1, metavar="N", help="split the model over N devices")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="also check compiling")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args()
    if options.shards < 1:
        parser.error("--shards must be at least 1")
    try:
        dtype = choose_dtype(options.dtype)
        folder, python = _folder(options.model), options.vllm_python
        on_vllm = takes_vllm(options.engine, python, folder)
        target = CheckTarget(folder, dtype, compiles=options.compile, on_vllm=on_vllm, vllm_python=python)
        return run_check(options.model, target, options.shards, as_json=options.json)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    # Shards' results are pickled, and must name their classes as this process knows them.
    from selfcorrect.engine import check as importable

    sys.exit(importable.main())
