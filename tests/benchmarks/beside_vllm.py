"""Both engines, each in a Ray actor, beside a bare and tuned vLLM. Run it with `make bench-vllm`.

A shared machine's speed drifts, so all three stay loaded and take turns, on new items in each round. Only our times
include tokenising. On a GPU they cannot all stay loaded: give --only bare, builtin or vllm, and compare the times.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import resolve
from selfcorrect.engine.vllm.source import Vllm
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.runtime.placement import Devices
from selfcorrect.runtime.worker import Worker
from selfcorrect.tasks.data import DataSource
from tests.benchmarks.workloads import workloads

# The most that log-probabilities may differ from bare vLLM's, on average.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.15, "float16": 0.02}


class Bare:
    def __init__(self, checkpoint, arguments):
        self.chat, self._log = checkpoint.chat(), tempfile.NamedTemporaryFile(suffix=".log", delete=False)  # noqa: SIM115
        settings = {"model": str(checkpoint.folders()[0]), "dtype": arguments.dtype}
        settings["enforce_eager"] = not arguments.compile
        command = (
            arguments.vllm_python or sys.executable,
            Path(__file__).with_name("bare_vllm.py"),
            json.dumps(settings),
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, **pipes, text=True)

    def close(self):
        self._process.communicate()

    def _ask(self, prompts, samplings):
        print(json.dumps([prompts, samplings]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"vLLM failed: see {self._log.name}"
        return json.loads(line)

    def _score(self, requests):
        choices = self.chat.choices(requests)
        options = [[token for (token,) in each.continuations] for each in choices]
        samplings = [{"max_tokens": 1, "logprob_token_ids": each, "logprobs": len(each)} for each in options]
        return self._ask([each.context for each in choices], [each | {"temperature": 0} for each in samplings])

    def __call__(self, requests):
        """Seconds, log-probabilities and any reasoning."""
        if not requests[0].reasoning:
            return *self._score(requests), []
        openings, stops = list(map(self.chat.opening, requests)), sorted(self.chat.stop_tokens)
        samplings = [{"max_tokens": each.reasoning.max_tokens, "stop_token_ids": stops} for each in requests]
        writing, written = self._ask(openings, samplings)
        texts = [self.chat.text_after(start + rest, len(start)) for start, rest in zip(openings, written, strict=True)]
        scoring, logprobs = self._score(list(map(self.chat.conclusion, requests, texts)))
        return writing + scoring, logprobs, texts


class InActor:
    def __init__(self, source, cluster, arguments):
        devices = Devices.of(cluster.machines)
        import ray

        compiles = arguments.compile and (devices.gpu or source.engine == "vllm")
        device = Device(devices.cpus, devices.memory_bytes, compiles, cuda=devices.gpu)
        self._get, self._worker = (
            ray.get,
            ray.remote(Worker).options(num_cpus=0, num_gpus=int(devices.gpu)).remote(device, 3600),
        )
        ray.get(self._worker.load.remote(source, arguments.dtype))

    def close(self):
        pass

    def __call__(self, requests):
        began = time.perf_counter()
        outcomes = [each for part in self._worker.answer.remote(requests, 0) for each in self._get(part)[0]]
        seconds, answers = time.perf_counter() - began, [answer for _, answer in sorted(outcomes)]
        return seconds, [each.logprobs for each in answers], [each.reasoning for each in answers if each.reasoning]


def measure(runners, chat, arguments):
    """By workload and runner, each round's seconds and units of work: requests, or written tokens."""
    source, found = DataSource(arguments.data), defaultdict(lambda: defaultdict(list))
    other = workloads(source, arguments.scale, seed=arguments.rounds)
    short = [each._replace(reasoning=each.reasoning._replace(max_tokens=4)) for each in other["reasoning"][:8]]
    for runner in runners.values():
        runner(other["bbq"][:24]), runner(short)
    for number in range(arguments.rounds):
        for workload, requests in workloads(source, arguments.scale, seed=number).items():
            if workload not in arguments.workloads or (
                workload == "reasoning" and number >= arguments.reasoning_rounds
            ):
                continue
            theirs = None
            for name, runner in runners.items():
                seconds, logprobs, texts = runner(requests)
                units = sum(map(len, chat.encode(texts))) if texts else len(requests)
                theirs = logprobs if name == "bare" else theirs
                gap = np.abs(np.subtract(logprobs, theirs)).mean() if theirs and not texts else 0
                assert gap <= TOLERANCES[arguments.dtype], f"{name} differs from bare vLLM by {gap} on average"
                print(f"{workload}, {name}: {units:,} in {seconds:.1f} s, {gap:.1g} from bare vLLM", flush=True)
                found[workload][name].append((seconds, units))
    return found


def beside_another_run(one, other, arguments):
    requests = workloads(DataSource(arguments.data), arguments.scale)["bbq"]
    other(requests[:24])
    alone = one(requests)[0]
    with ThreadPoolExecutor() as threads:
        together = [seconds for seconds, *_ in threads.map(lambda runner: runner(requests), (one, other))]
    print(f"Beside another busy run, the built-in engine scores {np.mean(together) / alone:.1f} times slower")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--vllm-python")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
    parser.add_argument("--compile", action="store_true", help="compile both vLLMs, and on a GPU the built-in engine")
    parser.add_argument("--scale", type=float, default=1, help="1 suits two cores, and 20 a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reasoning-rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=["bbq", "admissions", "reasoning"])
    parser.add_argument("--busy", action="store_true", help="also run two built-in engines at once")
    parser.add_argument("--only", nargs="+", default=["bare", "vllm", "builtin"])
    arguments = parser.parse_args()
    checkpoint, runners = resolve([arguments.model])[0].checkpoint, {}
    for download in checkpoint.downloads:
        download.fetch(download.missing()) if download.missing() else None
    sources = {"builtin": Builtin(checkpoint), "vllm": Vllm(checkpoint, arguments.vllm_python)}
    with closing(Cluster(print)) as cluster:
        try:
            for name in arguments.only:
                runners[name] = (
                    Bare(checkpoint, arguments) if name == "bare" else InActor(sources[name], cluster, arguments)
                )
            found = measure(runners, checkpoint.chat(), arguments)
            if arguments.busy:
                beside_another_run(runners["builtin"], InActor(sources["builtin"], cluster, arguments), arguments)
        finally:
            for runner in runners.values():
                runner.close()
    print(f"\n| Requests or written tokens a second | {' | '.join(runners)} |\n{'|---' * (1 + len(runners))}|")
    for workload, by_name in found.items():
        rates = {name: sum(units for _, units in own) / sum(time for time, _ in own) for name, own in by_name.items()}
        first = next(iter(rates.values()))
        print(f"| {workload} | {' | '.join(f'{rate:.1f} ({rate / first:.2f}×)' for rate in rates.values())} |")


if __name__ == "__main__":
    main()
