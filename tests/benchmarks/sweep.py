"""A whole sweep's time outside the engine, beside its libraries' start-up, and its memory at ten times the items."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# What no sweep can do without: Ray, one worker that imports a model's code, and MLflow's tables.
FLOOR = """
from selfcorrect.engine.hardware import Machine
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.store.mlflow import tracking
from selfcorrect.store.root import Root
from pathlib import Path

def load():
    from transformers import LlamaForCausalLM

cluster = Cluster(print, joined=False)
cluster._this_machine = Machine(0, 0)
loaded = cluster._ray.remote(load).remote()
tracking._client(Root(Path.cwd()), print).search_experiments()
cluster._ray.get(loaded)
cluster.close()
"""


def run(folder, options):
    """Seconds, and the peak memory of all the sweep's processes, with shared pages counted once."""
    began, peak = time.monotonic(), 0
    driver = psutil.Popen(
        [sys.executable, "-m", "selfcorrect", "run", *map(str, options)], cwd=folder, stdout=subprocess.DEVNULL
    )
    while driver.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [driver, *driver.children(recursive=True)]))
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            driver.wait(3)
    assert driver.returncode == 0
    return time.monotonic() - began, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=240)
    arguments = parser.parse_args()
    common = ["--model", arguments.model, "--cot-tokens", 24, "--name", "s", "--wordings", 1, "--dtype", "bfloat16"]
    common += [part for name in ("Q", "Q+IF", "Q+IF+CoT", "Q+MatchStats") for part in ("--condition", name)]
    common += ["--data", arguments.data.resolve()] if arguments.data else []
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", FLOOR], cwd=folder, check=True)
        print(f"Ray, a worker's imports and MLflow's tables alone: {time.monotonic() - began:.0f} s\n")
    print("| Items | Whole command | Outside the engine | Rechecks | Peak memory |\n|---|---|---|---|---|")
    for limit in arguments.limit // 10, arguments.limit:
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = run(folder, [*common, "--limit", limit])
            manifest = json.loads(Path(folder, "mlruns/s/manifest.json").read_text())
        outside, rechecks = seconds - manifest["device_seconds"], manifest["recheck_seconds"] / seconds
        print(f"| {limit} | {seconds:.0f} s | {outside:.0f} s | {rechecks:.0%} | {peak / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
