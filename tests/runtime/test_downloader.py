"""Each downloader here stands for a node, and all share one cache unless a test says otherwise."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from selfcorrect.common.errors import StorageError
from selfcorrect.models.layout import locate
from selfcorrect.runtime import downloader, ledger
from selfcorrect.runtime.downloader import WeightDownloader
from selfcorrect.training import launch
from tests.support.harness import ROOT

SIZE, AMPLE = 1000, 10**9
QUOTA = os.strerror(errno.EDQUOT)


@pytest.fixture
def models(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(downloader, "_PAUSE_SECONDS", 0)
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    for number in range(8):
        (folder / "model.safetensors").write_text(str(number) * SIZE)
        hub.publish_model(f"lab/{number}", folder)
    return [locate(f"lab/{number}") for number in range(8)]


def held():
    return sorted(int(path.parts[-4][-1]) for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/*.safetensors"))


def use(node, model):
    node.fetch([model])
    node.release([model])


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, "in another language"),
        RuntimeError("Data processing error: IO Error: Disk quota exceeded (os error 122)"),
        RuntimeError("Data processing error: IO Error: No space left on device (os error 28)"),
    ],
)
def test_room_for_three_serves_eight_and_is_filled_only_once(error, models, monkeypatch):
    download, refusals = huggingface_hub.snapshot_download, []

    def limited(repo, **options):
        if len(held()) == 3:
            refusals.append(repo)
            raise error
        return download(repo, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", limited)
    node = WeightDownloader("s", None, None)
    for model in models:
        use(node, model)
    assert (refusals, held()) == (["lab/3"], [6, 7])


def test_room_is_made_when_not_even_the_ledger_can_be_written(models, monkeypatch):
    node, write = WeightDownloader("s", None, None), ledger.write_atomically
    use(node, models[0])

    def limited(path, content):
        if held():
            raise StorageError(f"cannot write in {path.parent}: {QUOTA}")
        write(path, content)

    monkeypatch.setattr(ledger, "write_atomically", limited)
    node.fetch(models[1:2])
    assert held() == [1]


@pytest.mark.parametrize("other_sweep", ["s", "another"])
def test_weights_stay_until_their_last_user_is_done(other_sweep, models):
    first, second = WeightDownloader("s", 0, None), WeightDownloader(other_sweep, 0, None)
    first.fetch(models[:1])
    second.fetch(models[:1])
    first.hand_over()
    assert held() == [0]
    second.hand_over()
    first.hand_over()
    assert held() == []


def test_a_training_job_keeps_its_base_in_use(models, tmp_path, monkeypatch):
    seen, node = [], WeightDownloader("s", 0, None)
    monkeypatch.setattr(launch, "_run", lambda *_: seen.append((use(node, models[0]), held())[1]))
    (tmp_path / "job.json").touch()
    job = SimpleNamespace(folder=tmp_path, base=SimpleNamespace(weights=models[0]), reward=None)
    assert launch.attempt(job, launch.JobLaunch(SimpleNamespace(cpus=1), 1, "s", 600), None) is None
    node.hand_over()
    assert (seen, held()) == ([[0]], [])


def test_a_killed_process_keeps_nothing_in_use(models):
    node = WeightDownloader("s", 0, None)
    node.fetch(models[:1])
    program = (
        "import sys; from selfcorrect.runtime.ledger import Ledger; "
        "(ledger := Ledger('s')).mark(tuple(sys.argv[1:])); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, models[0].repo, models[0].commit]
    environment, pipe = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE}, subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        node.release(models[:1])
        assert held() == [0]
        other.kill()
    node.hand_over()
    assert (held(), list(Path(constants.HF_HUB_CACHE).rglob("*.in-use"))) == ([], [])


def test_nodes_that_download_at_once_lose_no_entry(models):
    nodes = [WeightDownloader("s", AMPLE, None) for _ in models]
    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(use, nodes, models))
    assert (len(held()), huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings) == (8, [])
    WeightDownloader("s", 0, None).hand_over()
    assert held() == []


def test_a_node_with_its_own_cache_keeps_what_was_there_before(models, tmp_path, monkeypatch):
    """The nodes share a home folder, and only the first had to download the model."""
    use(WeightDownloader("s", AMPLE, None), models[0])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "local"))
    models[0].fetch(models[0].missing())
    use(WeightDownloader("s", 0, None), models[0])
    assert held() == [0]


def test_what_was_handed_over_is_never_removed(models):
    (node := WeightDownloader("s", AMPLE, None)).fetch(models[:1])
    node.hand_over()
    use(WeightDownloader("s", 0, None), models[1])
    assert held() == [0]


def test_a_cache_that_takes_no_ledger_still_serves_its_weights(models):
    models[0].fetch(models[0].missing())
    (locks := Path(constants.HF_HUB_CACHE, ".locks")).rename(locks.parent.with_name("moved"))
    locks.touch()  # Permissions would not stop root.
    use(WeightDownloader("s", 0, None), models[0])
    assert held() == [0]
