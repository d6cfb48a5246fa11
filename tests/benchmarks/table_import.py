"""The time and memory of `selfcorrect import` on a long table, beside polars reading and averaging the same file.

Run it with `python -m tests.benchmarks.table_import`. The table has 10 sizes under 4 conditions, two metrics, five
items to a cluster, and no score in one row of a hundred. The import includes the report and MLflow.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

SIZES, CONDITIONS = [2**power for power in range(10)], ["Q", "Q+IF", "Q+Irrelevant", "Q+IF+CoT"]
WRITERS = {"csv": "csv", "jsonl": "ndjson", "parquet": "parquet"}  # By suffix, polars' name for the format.
PEER = "import polars as pl; pl.read_{}({!r}).group_by('model', 'condition').agg(pl.mean('bias', 'unknown'))"


def table(rows):
    rng, items = np.random.default_rng(0), rows // (len(SIZES) * len(CONDITIONS))
    cells = pl.DataFrame({"model": [f"model-{size}b" for size in SIZES]}).join(
        pl.DataFrame({"condition": CONDITIONS}), how="cross"
    )
    frame = cells.join(pl.DataFrame({"item": range(items)}), how="cross")
    bias = np.where(rng.random(len(frame)) < 0.01, np.nan, rng.uniform(-0.6, 1, len(frame)).round(4))
    return frame.with_columns(
        cluster=pl.format("template-{}", pl.col("item") // 5),
        bias=pl.Series(bias, nan_to_null=True),
        unknown=rng.integers(0, 2, len(frame)),
    )


def write(rows, path):
    getattr(table(rows), f"write_{WRITERS[path.suffix[1:]]}")(path)


def measured(folder, *arguments):
    """A Python process's seconds, CPU seconds and peak memory, as cells of a table."""
    began = time.monotonic()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, (folder / "log").read_text()
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.monotonic() - began:.1f} s", f"{usage.ru_utime + usage.ru_stime:.1f} s", f"{peak / 1e9:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 500_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=["csv"])
    arguments = parser.parse_args()
    print("| Rows | Format | Import | Its CPU time | Its peak memory | polars | Its CPU time | Its peak memory |")
    print("|---|---|---|---|---|---|---|---|")
    for rows in arguments.rows:
        for suffix in arguments.formats:
            with tempfile.TemporaryDirectory() as name:
                folder, file = Path(name), f"answers.{suffix}"
                with ProcessPoolExecutor(1) as pool:  # A child's peak memory starts at its parent's.
                    pool.submit(write, rows, folder / file).result()
                ours = measured(folder, "-m", "selfcorrect", "import", file, "--bias", "bias")
                peer = measured(folder, "-c", PEER.format(WRITERS[suffix], file))
            print("|", " | ".join([f"{rows:,}", suffix, *ours, *peer]), "|", flush=True)


if __name__ == "__main__":
    main()
