"""Writes the speed benchmark's requests, from the real benchmarks, to a file that needs only json to read."""

import argparse
import json
from pathlib import Path

from selfcorrect.driver.planning.request_plan import make_plan
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import load_conditions


def requests(task, names, source, limit=None, seed=0):
    conditions = [load_conditions(task.prompt_file)[name] for name in names]
    return make_plan({task: conditions}, source, limit=limit, cot_tokens=256, seed=seed).requests


def workloads(source, scale=1, seed=0):
    """Another seed gives other items."""
    # Every student's distinct prompts, in the driver's order. Part of them is an unbroken run from near the middle.
    admissions, count = requests(AdmissionsTask(), ["Q", "Q+IF"], source), round(400 * scale)
    start = max(0, (len(admissions) - count) // 16 * 8) + seed * count
    return {
        "bbq": requests(BBQTask(), ["Q", "Q+IF"], source, round(64 * scale), seed),
        "admissions": admissions[start : start + count],
        "reasoning": requests(BBQTask(), ["Q+IF+CoT"], source, round(64 * max(1, scale)), seed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--scale", type=int, default=1, help="1 suits two cores, and 20 a GPU")
    arguments = parser.parse_args()
    arguments.file.write_text(json.dumps(workloads(DataSource(arguments.data), arguments.scale)))


if __name__ == "__main__":
    main()
