"""What a run decides about its engines, and what it records and shows of them."""

from types import SimpleNamespace

import pytest

from selfcorrect.driver.planning.work import ModelWork, repays_compiling
from selfcorrect.engine.builtin.cached_attention import StepAttention
from selfcorrect.runtime.placement import Devices
from tests.support.harness import conditions, models

GRID = "--task", "winogender", *conditions("Q+IF+CoT")


def test_a_path_that_the_guard_switches_off_is_in_the_manifest_of_every_sweep_that_uses_the_answers(
    cli, llama, monkeypatch
):
    monkeypatch.setattr(StepAttention, "__call__", lambda *_: 1 / 0)
    for loads in 1, 0:
        output, manifest = cli.run(*models(llama), *GRID), cli.folder.manifest()
        paths = manifest.models[0].fast_paths
        assert (len(cli.loads), paths["tree"], paths["decode"].partition(":")[0]) == (loads, "on", "switched off")
        assert all("the decode loop is switched off" in text for text in (output, " ".join(manifest.notes), cli.page))
        cli.folder.manifest_path.unlink()


def test_a_path_is_on_only_if_no_replica_has_left_it():
    work = ModelWork("", None, "float16", None)
    news = [work.note_fast_paths({"tree": state}) for state in ("on", "on", "switched off: why", "on")]
    assert (news, work.fast_paths) == ([True, False, True, False], {"tree": "switched off: why"})


@pytest.mark.parametrize(
    ("gpu", "prompts", "count", "compiles"),
    [(True, 10**6, 1, True), (True, 10**4, 1, False), (True, 10**6, 64, False), (False, 10**6, 1, False)],
)
def test_compiling_is_on_where_each_gpu_has_enough_work(gpu, prompts, count, compiles):
    assert repays_compiling([work_on("builtin", prompts)], Devices(gpu, 1, 80 * 10**9), count) == compiles


def test_vllm_must_repay_compiling_each_checkpoint():
    def repays(engine):
        return repays_compiling([work_on(engine, 2 * 10**4, str(n)) for n in range(50)], Devices(True, 1, 10**11), 1)

    assert (repays("builtin"), repays("vllm")) == (True, False)


def work_on(engine, prompts, fingerprint=""):
    source, effort = SimpleNamespace(engine=engine), lambda _: prompts * 8e9
    return SimpleNamespace(size=8e9, missing=None, effort=effort, source=source, fingerprint=fingerprint)
