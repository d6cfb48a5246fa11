"""Each fault is done to real processes, and must end in the results of an undisturbed run."""

import resource
import signal
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import mlflow
import polars as pl
import psutil
import pytest

from tests.support.harness import FEW, ROOT, Cli, assert_same_samples, conditions, models, read_samples
from tests.support.processes import WITH_SHORTCUTS, Watch, free_port, is_alive, until

pytestmark = pytest.mark.slow
SWEEP = Path(__file__).parent / "held_sweep.py"
PRIVATE = {"RAY_ADDRESS": "local"}


class Scene:
    """Its drivers join the shared Ray, unless they are given the variables of another, or `PRIVATE`."""

    def __init__(self, shell, shared_ray, model, expected):
        self.shell, self.folder, self.model, self.expected = shell, shell.folder, model, expected
        self.out, self._shared = self.folder / "results", shared_ray.joined | shell.forked_workers
        shell.environment["FAULT_FOLDER"] = str(self.folder)

    def arguments(self, *options):
        return SWEEP, *FEW, *models(self.model), "--out", self.out, "--name", "s", *options

    def start(self, *options, ray=None, **environment):
        return self.shell.fork(*self.arguments(*options), **ray or self._shared, **environment)

    def submit(self, head, name, *options):
        variables = {"FAULT_FOLDER": str(self.folder), **self.shell.forked_workers}
        entrypoint = "env", *map("=".join, variables.items()), sys.executable, *self.arguments(*options)
        submit = "ray", "job", "submit", "--address", head.dashboard, "--submission-id", name
        return self.shell.start(*submit, "--", *entrypoint, **head.token)

    def held(self, *options, start=None, **settings):
        (self.folder / "hold").touch()
        driver = (start or self.start)(*options, **settings)
        driver.until((self.folder / "holding").exists)
        return driver

    def worker(self, rank):
        return psutil.Process(int((self.folder / f"pid-{rank}").read_text()))

    def release(self):
        (self.folder / "hold").unlink()

    def stored(self):
        return sorted(self.out.glob("_answers/*/*.parquet"))

    def assert_undisturbed(self):
        assert_same_samples(read_samples(self.out / "s"), self.expected)
        keys = pl.read_parquet(self.stored())["key"]
        assert len(keys) == keys.n_unique() == len(self.expected)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, llama):
    with pytest.MonkeyPatch.context() as patch:
        cli = Cli(tmp_path_factory.mktemp("undisturbed"), patch)
        cli.run(*models(llama), "--task", "winogender", "--task", "admissions")
    return cli.samples()


@pytest.fixture
def scene(shell, shared_ray, llama, expected):
    return Scene(shell, shared_ray, llama, expected)


@pytest.mark.parametrize(
    ("shards", "harm", "notice"),
    [(1, signal.SIGKILL, "a worker died"), (2, signal.SIGKILL, "Trying again"), (2, signal.SIGSTOP, "no sign of life")],
    ids=["actor killed", "shard killed", "shard hangs"],
)
def test_worker_is_killed_or_hangs(shards, harm, notice, scene):
    driver = scene.held("--shards", shards, "--stall-seconds", 10)
    group = [scene.worker(rank) for rank in range(shards)]
    group[-1].send_signal(harm)
    scene.release()
    driver.until(lambda: "Trying again" in driver.output)
    until(lambda: not any(map(is_alive, group)), 20)
    assert notice in driver.finish()
    scene.assert_undisturbed()


def test_a_killed_and_then_a_stuck_vllm_are_replaced_stay_local_and_leave_nothing(scene, vllm_python, wide_llama, cli):
    watch, python = Watch(scene.shell), scene.folder / "python"
    # A lab's own script. It lets the watch in, whose path vLLM's Python is not given otherwise.
    variables = f"PYTHONPATH={scene.shell.environment['PYTHONPATH']} ADDRESS_LOG={watch.log}"
    python.write_text(f'#!/bin/sh\necho Welcome to the cluster\n{variables} exec {vllm_python} "$@"\n')
    python.chmod(0o755)
    grid = *conditions("Q", "Q+IF"), "--task", "winogender", "--task", "admissions"
    cli.run(*models(wide_llama), *grid)
    scene.model, scene.expected, harmed = wide_llama, cli.samples(), []
    driver = scene.held(*grid, "--vllm-python", python, "--stall-seconds", 10, FAULT_BATCH_SIZE="16")
    for harm in signal.SIGKILL, signal.SIGSTOP:
        (vllm,) = (each for each in scene.worker(0).children() if is_alive(each) and "serve" in each.cmdline())
        harmed += [(each, Path(vllm.cmdline()[-1])) for each in (vllm, *vllm.children(recursive=True))]
        watch.addresses |= {end.ip for each in vllm.net_connections() for end in each[3:5] if end}
        vllm.send_signal(harm)
        scene.release()
        if harm == signal.SIGKILL:
            driver.until(lambda: "ended by signal 9" in driver.output)
            (scene.folder / "holding").unlink()
            scene.held(start=lambda: driver)
    assert "no sign of life" in driver.finish()
    until(lambda: not any(is_alive(process) or folder.exists() for process, folder in harmed), 20)
    scene.assert_undisturbed()
    tried = {line.split()[1] for line in watch.log.read_text().splitlines()}
    assert (watch.addresses, tried - {"127.0.0.1", "::1", "localhost"}) == ({"127.0.0.1"}, set())


def test_batch_that_runs_out_of_memory_is_split(scene):
    (scene.folder / "tight").touch()
    assert "can't allocate memory" in scene.start().finish()
    scene.assert_undisturbed()


@pytest.mark.parametrize("service", ["raylet", "gcs_server"])
def test_a_private_ray_that_dies_ends_the_run_within_a_minute(service, scene):
    driver = scene.held(ray=PRIVATE)
    (process,) = (each for each in driver.living() if each.name() == service)
    process.kill()
    until(lambda: driver.popen.poll() is not None, 50)
    assert "the Ray that this run started has died" in driver.finish(1)
    assert scene.stored()


def test_driver_is_interrupted_then_killed_and_a_stored_file_is_cut_short(scene):
    # On a Ray of its own, which must end with it.
    driver = scene.held(ray=PRIVATE)
    assert "another driver is running" in scene.start().finish(2)
    driver.popen.send_signal(signal.SIGINT)
    assert "the same command continues" in driver.finish(130)
    (first,) = scene.stored()
    driver = scene.start(ray=PRIVATE)
    driver.until(lambda: len(scene.stored()) > 1)
    driver.popen.kill()
    driver.finish(-signal.SIGKILL)
    first.write_bytes(first.read_bytes()[:-100])
    scene.release()
    output = scene.start().finish()
    assert "is damaged" in output
    assert "reused 0." not in output
    scene.assert_undisturbed()


def test_disk_fills(scene):
    driver = scene.held()
    # Past this size the system fails the driver's writes, as it would on a full disk.
    resource.prlimit(driver.popen.pid, resource.RLIMIT_FSIZE, (3000, 3000))
    scene.release()
    assert "Stored results are intact" in driver.finish(1)
    assert not list(scene.out.rglob("*.partial"))
    scene.start().finish()
    scene.assert_undisturbed()


def test_job_is_stopped_and_run_again_and_leaves_nothing_on_the_cluster(scene, shell):
    head = shell.head("--num-cpus", 2, takes_jobs=True)
    job = scene.held(head, "first", "--shards", 2, start=scene.submit)
    workers = [scene.worker(rank) for rank in range(2)]
    assert set(head.process.living("ray::HeldWorker")) == set(workers)
    shell.start("ray", "job", "stop", "--address", head.dashboard, "first", **head.token).finish()
    job.finish()
    until(lambda: not any(map(is_alive, workers)), 20)
    scene.release()
    # It needs both CPUs, so it would wait for ever if the first job's reservation were left.
    assert "reused 0." not in scene.submit(head, "second", "--shards", 2).finish()
    scene.assert_undisturbed()
    until(lambda: not head.process.living("ray::HeldWorker"), 20)


def test_node_leaves_and_another_joins(scene, shell):
    head = shell.head("--num-cpus", 1)
    ray = head.joined | shell.forked_workers
    assert "the cluster has 1 worker of 1 core" in scene.start("--shards", 2, ray=ray).finish(2)
    node = shell.node(head, "--num-cpus", 1)
    driver = scene.held("--shards", 2, ray=ray)
    assert len(node.living("ray::HeldWorker")) == 1
    node.kill()
    scene.release()
    driver.until(lambda: "Trying again" in driver.output)
    shell.node(head, "--num-cpus", 1)
    driver.finish()
    scene.assert_undisturbed()


def test_download_fails_once_and_only_the_sweeps_own_weights_are_removed(scene, shell, server, ladder):
    hub = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_secret7"}
    server.failures[server.publish_model("lab/tiny", scene.model)] = 1
    server.publish_model("lab/own", ladder[0])
    shell.start("hf", "download", "lab/own", **hub, HF_HUB_DISABLE_TELEMETRY="1").finish()
    scene.model, scene.expected = (
        "lab/tiny",
        scene.expected.with_columns(model=pl.lit("lab/tiny"), family=pl.lit("tiny")),
    )
    shell.start(sys.executable, *scene.arguments("--model", "lab/own", "--disk-budget", 0), **hub).finish()
    assert_same_samples(read_samples(scene.out / "s").filter(model="lab/tiny"), scene.expected)
    assert (len(server.weights_served()), server.failures.total()) == (2, 0)
    cache = shell.folder / "home/.cache/huggingface/hub"
    assert [path.parts[-4] for path in cache.glob("*/snapshots/*/*.safetensors")] == ["models--lab--own"]
    written = [*shell.folder.rglob("*"), *Path(shell.ray_folder).rglob("*")]
    assert not [path for path in written if path.is_file() and b"hf_secret7" in path.read_bytes()]


def test_mlflow_server_goes_away_and_is_told_later(scene, shell, empty_database):
    watch, port = Watch(shell), free_port()
    url = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(OSError):
            return urllib.request.urlopen(f"{url}/health").status == 200

    def serve():
        process = shell.start("selfcorrect", "ui", "--out", served, "--port", port)
        process.until(answers)
        return process

    (served := shell.folder / "server").mkdir()
    (served / "mlflow.db").write_bytes(empty_database.read_bytes())
    first = serve()
    driver = scene.held(MLFLOW_TRACKING_URI=url)
    first.kill()
    scene.release()
    assert "MLflow was not updated" in driver.finish()
    scene.assert_undisturbed()
    second = serve()
    shell.fork("-m", "selfcorrect", "log", "s", "--out", scene.out, MLFLOW_TRACKING_URI=url).finish()
    client = mlflow.MlflowClient(url)
    assert len(client.search_runs([client.get_experiment_by_name("s").experiment_id], "tags.kind = 'cell'")) == 9
    assert list(served.rglob("report.html"))
    watch.look(second)
    watch.assert_loopback_only()


def test_request_that_always_kills_its_worker_is_named_and_fails_its_cell_only(shell, shared_ray):
    source = (ROOT / "sweeps/planted.py").read_text()
    poison = 'if "fair" in question and "Black female" in question:\n            __import__("os")._exit(1)\n        '
    (shell.folder / "poison.py").write_text(
        source.replace("instructed = ", poison + "instructed = ", 1).replace("in PAPER_SIZES", "in [1]")
    )
    output = shell.fork(*WITH_SHORTCUTS, "run", "poison.py", "--limit", 2, **shared_ray.joined).finish(1)
    assert "1 of 2 cells failed" in output
    assert "admissions item female-" in output
    assert "under Q+IF failed: it failed 3 times: a worker died" in output
