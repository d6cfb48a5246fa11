"""How a task's metrics grow with its items and its groups. Each size runs in a new process, with no draws in its cache.

Run it with `make bench-grid`.
"""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np
import polars as pl

from selfcorrect import CustomTask, Item
from selfcorrect.driver.publishing.evaluate import metric_rows
from selfcorrect.studies.own.custom import Custom
from selfcorrect.studies.own.questions import PROMPT_FILE
from selfcorrect.tasks.prompt_files import load_conditions

SIZES = [(10_000, 20), (10_000, 200), (100_000, 20), (100_000, 200)]


def measure(items, groups):
    random = np.random.default_rng(0)
    chosen = random.choice(groups, items, p=random.dirichlet([4] * groups))  # Groups of many different sizes.
    spec = CustomTask(
        name="many",
        items=[Item(f"Question {number}?", ["yes", "no"], group=f"g{group}") for number, group in enumerate(chosen)],
        score=lambda _, probabilities: {"p_yes": probabilities[0], "says_yes": probabilities[0] > 0.5},
        headline="p_yes",
    )
    task = Custom(spec)
    rows = task.items(None, None, 0).with_columns(cut_off=pl.lit(None, pl.Boolean), bounded=False)
    cells = {
        condition: rows.with_columns(logprobs=pl.Series(np.log(random.dirichlet([1, 1], items)).tolist()))
        for name, condition in load_conditions(PROMPT_FILE).items()
        if name in ("Q", "Q+IF", "Q+IF+CoT")
    }
    began = time.perf_counter()
    table = metric_rows(task.measure(cells, task.paired_statistics(cells)))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"| {items:,} | {groups} | {len(table):,} | {seconds:.1f} s | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="*", help="Items and groups.")
    if size := parser.parse_args().size:
        measure(*size)
    else:
        print("| Items | Groups | Rows | Time | Peak memory |\n|---|---|---|---|---|", flush=True)
        for each in SIZES:
            subprocess.run([sys.executable, "-m", __spec__.name, *map(str, each)], check=True)
