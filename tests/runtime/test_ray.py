import json
import os
import shutil
import signal
import sys
import time
import urllib.error
import urllib.request

import pytest

from tests.support.harness import FEW, ROOT, assert_same_samples, models, read_samples
from tests.support.processes import WITH_SHORTCUTS, Watch, until
from tests.support.tiny import save_model

pytestmark = pytest.mark.slow


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_embedded_ray_fills_the_grid_on_loopback_and_contacts_nothing(shell, ladder, cli):
    watch, ladder = Watch(shell), [*ladder[:2], *ladder[3:5]]
    command = "selfcorrect", "run", *FEW, *models(*ladder)
    driver, workers = shell.start(*command), set()
    while driver.popen.poll() is None:
        watch.look(driver)
        workers |= set(driver.living("ray::Worker"))
        time.sleep(0.5)
    output = driver.finish()
    watch.assert_loopback_only()
    assert "requests, 0/4 models" in output
    assert "mlflow ui" in output
    assert 1 <= len(workers) <= max(1, os.cpu_count() // 8)
    cli.run(*models(*ladder))
    through_ray, direct = read_samples(shell.folder / "mlruns/grid"), cli.samples()
    assert_same_samples(through_ray, direct)
    again = shell.fork("-m", *command)
    assert "Computed 0 requests" in again.finish()
    assert len(again.family) < 4 < len(driver.family)


def test_a_program_runs_sweeps_on_private_rays_and_then_on_its_own_and_is_left_as_it_was(shell):
    watch = Watch(shell)
    program = shell.start(sys.executable, ROOT / "tests/runtime/calling_program.py")
    program.until(lambda: watch.look(program) or (shell.folder / "leftovers.json").exists())
    program.finish()
    watch.assert_loopback_only()
    *private, joined = json.loads((shell.folder / "runs.json").read_text())
    assert private == [{"items": items, "changed": [], "ray is up": False} for items in (2, 4)]
    assert joined == {"items": 6, "changed": [], "ray is up": True}
    leftovers = json.loads((shell.folder / "leftovers.json").read_text())
    assert leftovers == {"actors": ["DEAD"], "placement groups": ["REMOVED"], "a task on every core": "ran"}


def test_jobs_run_on_a_local_head_and_results_land_beside_it(shell, llama):
    watch = Watch(shell)
    clone = shell.folder / "clone"
    for name in ("cluster", "sweeps"):
        shutil.copytree(ROOT / name, clone / name)
    head = shell.head(script=clone / "cluster/start-local.sh", takes_jobs=True)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{head.dashboard}/api/jobs/")
    submit = "ray", "job", "submit", "--address", head.dashboard
    options = *FEW, *models(llama), "--task", "winogender"
    shell.start(*submit, "sweeps/grid.py", "--", *options, cwd=clone).finish()
    copied = "--working-dir", ".", "--", "python", "sweeps/grid.py", *options, "--name", "copied"
    assert str(clone / "mlruns/copied") in shell.start(*submit, *copied, cwd=clone).finish()
    assert (manifest(clone / "mlruns/grid")["computed"], manifest(clone / "mlruns/copied")["reused"]) == (240, 240)
    watch.look(head.process)
    head.process.popen.send_signal(signal.SIGTERM)
    head.process.finish()
    watch.assert_loopback_only()


def test_models_are_placed_on_logical_gpus_by_their_size(shell, ladder, cli, tmp_path):
    large = save_model(tmp_path / "large", num_hidden_layers=8)
    huge = save_model(tmp_path / "huge", num_hidden_layers=40)
    head = shell.head("--num-cpus", 0, "--num-gpus", 3)
    grid = *models(ladder[0], large), "--task", "winogender"
    options = *FEW, *grid, *models(huge), "--gpu-memory", 0.0006
    driver = shell.fork(*WITH_SHORTCUTS, "run", *options, **head.joined, **shell.forked_workers)
    driver.until(lambda: len(head.process.living("ray::Worker")) == 3)
    output = driver.finish(1)
    assert f"Shards: {large} in 2." in output
    assert "of weights do not fit on 3 GPUs with 600 kB each" in output
    cli.run(*grid)
    assert_same_samples(read_samples(shell.folder / "mlruns/grid"), cli.samples())
    until(lambda: not head.process.living("ray::Worker"), 20)
