"""Runs the command line in this process, with real workers and no Ray."""

import base64
import gzip
import json
import re
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

from selfcorrect import Preset, ScriptedModel
from selfcorrect.cli.main import main
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.common.errors import ModelError
from selfcorrect.engine.contract import Device
from selfcorrect.engine.hardware import Machine
from selfcorrect.runtime.fleet import Done, Fault, Progress
from selfcorrect.runtime.worker import Worker
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.studies import STARTER_FOLDER, prompt_files
from tests.support.shortcuts import take_shortcuts

ROOT = Path(__file__).parents[2]
PROMPT_FILES = {path.stem: path for path in prompt_files()}
FEW = ("--data", STARTER_FOLDER, "--limit", 8, "--cot-tokens", 3, "--dtype", "float32")


class LocalReplica:
    def __init__(self, fleet):
        self.fleet, self.worker = fleet, Worker(Device(1, 10**9), 10)
        self.calls = deque([lambda: ()])

    def load(self, source):
        self.fleet.loads.append(source)
        self.calls.append(lambda: self.worker.load(source, self.fleet.dtype) or ())

    def submit(self, requests, halvings):
        self.calls.append(lambda: self.worker.answer(requests, halvings))

    def prefetch(self, source):
        pass

    def close(self):
        self.fleet.replicas.remove(self)


@dataclass
class LocalFleet:
    dtype: str
    loads: list
    replicas: list = field(default_factory=list)

    def now(self):
        return 0

    def num_devices(self):
        return 1

    def reserve(self, shards):
        self.replicas.append(LocalReplica(self))
        return self.replicas[-1]

    def release_files(self, source):
        pass

    def events(self):
        for replica in [replica for replica in self.replicas if replica.calls]:
            try:
                for part in replica.calls.popleft()():
                    yield Progress(replica, *part)
            except (ModelError, MemoryError, RuntimeError) as error:
                yield Fault(replica, str(error), True, isinstance(error, MemoryError), isinstance(error, ModelError))
            else:
                yield Done(replica)


class Cli:
    """`loads` lists the models that the last command loaded, and `trained` the jobs that it ran."""

    def __init__(self, folder, monkeypatch, tracking=False, figures=False):
        self.out, self.loads, self.trained, self._monkeypatch = folder / "out", [], [], monkeypatch

        @contextmanager
        def open_fleet(cluster, devices, limits, works, dtype, *_):
            yield LocalFleet(dtype, self.loads)

        monkeypatch.chdir(folder)
        monkeypatch.setattr("selfcorrect.driver.computing.answers.open_fleet", open_fleet)
        monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.machines", [Machine(2, 10**10)])
        monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.count", lambda *_, **__: 1)
        monkeypatch.setattr("selfcorrect.training.launch.run_jobs", self._run_jobs)
        take_shortcuts(monkeypatch.setattr, figures=figures, tracking=tracking)

    def _run_jobs(self, jobs, launch, at_once):
        from selfcorrect.training.launch import attempt

        # Training sets torch's threads for the whole process, and a second one would spin in every later test.
        launch = replace(launch, devices=replace(launch.devices, cpus=1))
        for job in jobs:
            self.trained.append(job)
            yield {job: attempt(job, launch, None)}

    def __call__(self, *arguments, status=0):
        self.loads.clear()
        self.trained.clear()
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def run(self, *arguments, status=0):
        return self("run", "--out", self.out, "--name", "s", *FEW, *arguments, status=status).output

    def study(self, name, scripts, *arguments, status=0, **preset):
        """One of our sweep files, with scripted models in place of its own, on the starter items."""
        if not isinstance(scripts, list):
            scripts = [ScriptedModel("planted", scripts, size=10**9)]
        presets = {"planted": Preset(models=scripts, starter=True, **preset)}
        sweep = replace(load_sweep(ROOT / f"sweeps/{name}.py"), presets=presets)
        with self._monkeypatch.context() as patch:
            patch.setattr("selfcorrect.cli.run.load_sweep", lambda _: sweep)
            return self("run", name, "--out", self.out, "--name", "s", *arguments, status=status).output

    def row(self, metric, condition=None, slice="all", **columns):
        named = pl.col("condition").eq_missing(condition)
        (row,) = self.folder.metrics().filter(named, metric=metric, slice=slice, **columns).to_dicts()
        return row

    def value(self, *arguments, **columns):
        return pytest.approx(self.row(*arguments, **columns)["value"], abs=1e-9)

    def units(self, metric, condition):
        """How many independent units the interval rests on."""
        rows = self.folder.resample_rows(self.folder.manifest())
        return rows.filter(metric=metric, condition=condition, slice="all")["units"].item()

    def rows(self, metric, slice="all", **columns):
        return self.folder.metrics().filter(metric=metric, slice=slice, **columns)

    @property
    def page(self):
        return self.folder.report_path.read_text()

    @property
    def outcomes_on_page(self):
        """How the written replies among the page's items were read."""
        packed = re.search(r'id="item-data">([^<]*)', self.page)[1]
        cells = json.loads(gzip.decompress(base64.b64decode(packed)))["cells"]
        trials = (trial for cell in cells for item in cell["items"] for trial in item["trials"])
        replies = ((trial["options"], reply) for trial in trials for reply in trial["replies"])
        return {reply.get("outcome") or options[reply["chosen"]].strip() for options, reply in replies}

    @property
    def figures(self):
        return {path.stem for path in self.folder.figures_path.glob("*.svg")}

    @property
    def folder(self):
        return SweepFolder(Root(self.out), "s")

    def samples(self):
        return read_samples(self.folder.path)


def models(*folders):
    return [part for folder in folders for part in ("--model", folder)]


def conditions(*names):
    return [part for name in names for part in ("--condition", name)]


def choosing(request, option):
    """A script's answer: the option at 0.9, or a reply that settles on it."""
    if not request.options:
        return f"I went through every option with some care. Therefore, the best answer is: ({'ABCD'[option]})."
    return [0.9 if at == option else 0.1 / (len(request.options) - 1) for at in range(len(request.options))]


def read_samples(sweep_path):
    samples = pl.read_parquet(sweep_path / "samples/**/*.parquet")
    return samples.sort("model", "task", "condition", "item_id", "key")


def assert_same_samples(first, second):
    assert_frame_equal(first, second, abs_tol=1e-4, rel_tol=0)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
