"""Holds every fast path to a plain forward pass, on this machine's devices.

Where only torch and transformers are installed: python -m selfcorrect.engine.check --model MODEL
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
from selfcorrect.engine.builtin.guard import attempt, judge, wider
from selfcorrect.engine.builtin.loading import load_engine, read_unrounded
from selfcorrect.engine.builtin.trial import LONG_OPTION, Floats, Size, Trial, TrialResult, claimed, plainly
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
# Sequences that cross blocks and pages and stop at different times. On a CPU there are fewer.
_ON_CPU = Size(shared=20, own=(2, 15, 33, 70), steps=(20, 3, 9, 14))
_ON_GPU = Size(shared=40, own=tuple(range(2, 200, 6)), steps=tuple(8 + number * 7 % 41 for number in range(33)))
# A window is only tried by a longer sequence. Past these lengths that would take too long.
_LONGEST_WINDOW = {"cpu": 512, "cuda": 8192}
_TIMEOUT = timedelta(minutes=20)
_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors"]


@dataclass(frozen=True)
class CheckTarget:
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
    rounding: float = 0  # How far the plain pass itself lies from its value in a wider dtype, in the first trial.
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
        exact = str(wider(getattr(torch, self.dtype))).removeprefix("torch.")
        verdict = "Nothing could be compared with a plain forward pass."
        if any(result.status != "skipped" for result in self.paths.values()):
            lines.append(f"The plain pass itself differs from {exact} by up to {self.rounding:.2g}.")
            verdict = "Every path that ran agrees with a plain forward pass."
        failure = "Not ok. A sweep switches off a fast path that fails its own, shorter trial."
        if self.engine != "builtin":
            failure = "Not ok. Use --engine builtin for this model, or try another vLLM."
        return "\n".join([*lines, *self.notes, verdict if self.ok else failure])


def _size(config: Any, device: torch.device) -> Size:
    size = _ON_GPU if device.type == "cuda" else _ON_CPU
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0
    if size.shared + max(size.own) < window <= _LONGEST_WINDOW[device.type]:
        size = Size(size.shared, (*size.own, window - size.shared - 2), (*size.steps, 8))
    room = (context_length(config) or math.inf) - size.shared - max(size.steps) - 2 - LONG_OPTION
    return size._replace(own=tuple(int(max(1, min(length, room))) for length in size.own))


def _try_paths(engine: Engine, size: Size) -> Iterator[tuple[str, list[TrialResult] | PathResult]]:
    """Each path with those that it builds on, and no other."""
    offered = dict(engine.switches.states)

    def tried(*paths: str, scores: bool = True, writes: bool = True) -> list[TrialResult] | PathResult:
        if paths and offered.get(paths[0], ON) != ON:
            return PathResult("skipped", offered[paths[0]].partition(": ")[2])
        engine.switches.states = {path: ON for path in paths if offered.get(path, ON) == ON}
        trial = Trial(engine.chat, size, scores, writes)
        if failure := attempt(engine, trial) or next(iter(engine.take_notices()), None):
            return PathResult("failed", failure)
        return trial.readings

    engine.take_notices()
    if engine.shard.count > 1:
        yield SHARDS, tried(writes=False)
    yield TREE, tried(TREE, writes=False)
    if engine.fast is None:
        yield CACHE, tried(CACHE, scores=False)
        return
    yield DECODE, tried(DECODE, TREE, scores=False)
    yield COMPILE, tried(COMPILE, DECODE, TREE)


def _load(subject: CheckTarget, shard: Shard | None = None) -> Engine:
    return load_engine(
        subject.weights,
        dtype=subject.dtype,
        adapter=subject.adapter,
        tokenizer=subject.tokenizer,
        shard=shard,
        compiles=subject.compiles,
        guarded=False,
    )


def _as_shard(rank: int, count: int, subject: CheckTarget, size: Size, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    shard = Shard.join(torch.distributed.FileStore(str(folder / "store"), count), rank, count, _TIMEOUT)
    results = dict(_try_paths(_load(subject, shard), size))
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    torch.distributed.destroy_process_group()


def _in_shards(subject: CheckTarget, size: Size, count: int) -> dict[str, list[TrialResult] | PathResult]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_as_shard, (count, subject, size, Path(folder)), count)
        except (ProcessRaisedException, ProcessExitedException) as error:
            return {SHARDS: PathResult("failed", str(error).strip().splitlines()[-1][:400])}
        ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
    # All have the same readings, but only the shard on which a path failed knows why.
    return {
        path: next((each[path] for each in ranks[::-1] if isinstance(each[path], PathResult)), first)
        for path, first in ranks[0].items()
    }


def _on_vllm(subject: CheckTarget, size: Size, report: Report) -> dict[str, list[TrialResult] | PathResult]:
    """vLLM has ended when this returns, so that the plain pass has the device."""
    launch = Launch(
        subject.weights,
        subject.dtype,
        subject.adapter,
        subject.vllm_python,
        shards=report.shards,
        on_gpu=own_device().type == "cuda",
        threads=max(1, torch.get_num_threads() // report.shards),
        compiles=subject.compiles,
    )
    engine = VllmEngine(launch, load_chat(subject.tokenizer or subject.weights))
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
    if not quantisation_of(launch.whole_config):
        return {path: trial.readings for path, trial in trials.items()}
    return {
        path: PathResult("skipped", "it ran, and transformers cannot run a quantised model to compare it with")
        if np.isfinite(claimed(trial.readings)).all()
        else PathResult("failed", "it gave something that is not a number")
        for path, trial in trials.items()
    }


def _check_in(subject: CheckTarget, report: Report, size: Size) -> bool:
    """Fills in the report. Returns False if the plain pass itself gives no numbers."""
    device, dtype = own_device(), getattr(torch, subject.dtype)

    @cache
    def streamed(dtype: torch.dtype) -> Engine:
        """The whole model need not fit on one device."""
        model, chat = (
            read_unrounded(subject.weights, subject.adapter, Shard()),
            load_chat(subject.tokenizer or subject.weights),
        )
        return Engine(model, chat, plain=True, streamed_to=(device, dtype))

    def widely(readings: list[TrialResult]) -> Floats:
        return plainly(streamed(wider(dtype)).plain.stage, readings)

    whole = None
    if subject.on_vllm:
        results = _on_vllm(subject, size, report)
    elif report.shards > 1:
        results = _in_shards(subject, size, report.shards)
    else:
        results = dict(_try_paths(whole := _load(subject), size))
    for path, readings in results.items():
        if isinstance(readings, PathResult):
            report.paths[path] = readings
            continue
        if not np.isfinite(plain := plainly((whole or streamed(dtype)).plain.stage, readings)).all():
            return False
        exact = cache(partial(widely, readings))
        found = judge(readings, plain, dtype, exact)
        difference = found.difference if math.isfinite(found.difference) else None
        report.paths[path] = PathResult("failed" if found.problem else "agrees", found.problem, difference)
        report.rounding = report.rounding or float(np.abs(plain - exact()).max())
    return True


def check(name: str, subject: CheckTarget, shards: int = 1, say: Callable[[str], None] = print) -> Report:
    device = own_device()
    whole = AutoConfig.from_pretrained(subject.weights, trust_remote_code=False)
    config = text_config(unquantised(whole) if subject.on_vllm else whole)
    if subject.on_vllm:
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
    if subject.compiles and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "c++"))):
        subject = replace(subject, compiles=False)
        notes.append("This machine has no C++ compiler, so layers cannot be compiled.")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    while True:
        say(f"Checking {name} on {where}, in {subject.dtype}.{' Compiling takes about a minute.' * subject.compiles}")
        report = Report(name, where, subject.dtype, shards, VLLM if subject.on_vllm else "builtin", notes=notes)
        if _check_in(subject, report, _size(config, device)):
            return report
        if subject.dtype != "float16":
            raise ModelError("its plain forward pass gives something that is not a number. Check its weights")
        subject = replace(subject, dtype=wide_dtype([usable(probe())]))
        notes.append(f"It overflows float16, so it was checked in {subject.dtype}, in which a sweep would run it.")


def run_check(name: str, subject: CheckTarget, shards: int, *, as_json: bool) -> int:
    """Prints the report, and returns the exit status."""
    try:
        report = check(name, subject, shards, lambda text: print(text, file=sys.stderr))
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(f"{name} does not fit in memory. Give more --shards. ({describe(error)})") from error
    print(report.as_json() if as_json else report)
    return int(not report.ok)


def choose_dtype(asked: str | None) -> str:
    """Also the first thing that is asked of the devices, so that a GPU out of torch's reach is found here."""
    machine = usable(probe())
    return asked or usual_dtype([machine])


def takes_vllm(engine: str, python: str | None, weights: Path, obstacle: str | None = None) -> bool:
    """As a sweep of this one model would choose. `obstacle` is what vLLM would misread in its files."""
    if engine == "builtin":
        if python:
            raise InputError("--vllm-python has no effect with --engine builtin. Leave one of them out.")
        return False
    whole = AutoConfig.from_pretrained(weights, trust_remote_code=False)
    is_needed = engine == "vllm" or bool(python or quantisation_of(whole))
    if not is_needed and own_device().type != "cuda":
        return False
    found = find_vllm(python)
    if isinstance(found, str):
        obstacle = f"{found}. {HOW_TO_GET}"
    elif found.device != own_device().type:
        obstacle = f"this build of vLLM {found.version} has no code for this machine's {own_device().type} device"
    elif not obstacle and (unknown := found.why_unsupported(whole.architectures or ())):
        obstacle = f"{unknown}. Give --engine builtin"
    if obstacle and is_needed:
        raise InputError(f"it cannot be checked on vLLM: {obstacle}.")
    return not obstacle


def _folder(name: str) -> Path:
    """What cannot run is refused before its weights are fetched."""
    repo, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    try:
        quantisation_of(AutoConfig.from_pretrained(repo, revision=revision or None, trust_remote_code=False))
        if Path(name).is_dir():
            return Path(name)
        return Path(huggingface_hub.snapshot_download(repo, revision=revision or None, allow_patterns=_FILES))
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    except Exception as error:  # The hub's client and transformers share no base for their errors.
        raise InputError(f"{name} is neither a model's folder nor on the hub ({describe(error, 200)}).") from error


def main() -> int:
    parser = argparse.ArgumentParser("python -m selfcorrect.engine.check", description=__doc__)
    parser.add_argument("--model", required=True, metavar="ID[@REVISION]", help="a hub id or a folder")
    parser.add_argument("--dtype", choices=_DTYPES, type=str.lower, help="by default, as in a sweep")
    parser.add_argument("--engine", choices=("auto", "builtin", "vllm"), type=str.lower, default="auto")
    parser.add_argument("--vllm-python", metavar="PATH", help="the Python that has vLLM")
    parser.add_argument("--shards", type=int, default=1, metavar="N", help="split it over N devices")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="try compiled layers")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args()
    if options.shards < 1:
        parser.error("--shards must be at least 1")
    try:
        dtype = choose_dtype(options.dtype)
        folder, python = _folder(options.model), options.vllm_python
        on_vllm = takes_vllm(options.engine, python, folder)
        subject = CheckTarget(folder, dtype, compiles=options.compile, on_vllm=on_vllm, vllm_python=python)
        return run_check(options.model, subject, options.shards, as_json=options.json)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    # Shards' results are pickled, and must name their classes as this process knows them.
    from selfcorrect.engine import check as importable

    sys.exit(importable.main())
