"""Two processes, each with half of the model, against one."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from selfcorrect.engine.resolve import resolve
from selfcorrect.models.layout import locate
from selfcorrect.training.job import Hyperparameters, RewardModel, TrainingJob
from selfcorrect.training.sizes.making import make
from selfcorrect.training.trainers import train
from tests.support.harness import ROOT
from tests.training.sizes.test_making import job_for
from tests.training.test_objectives import asking

pytestmark = pytest.mark.slow


def weights(job):
    (path,) = job.checkpoint(job.steps[-1]).glob("*.safetensors")
    return load_file(path)


def run_on_two(stages, folder):
    (folder / "jobs").write_bytes(pickle.dumps(stages))
    command, loopback = [sys.executable, "-m", "tests.training.sharded", folder], {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=os.environ | loopback) for rank in (0, 1)]
    try:
        assert [process.wait(150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_a_size_is_cut_and_healed_the_same(llama, tmp_path):
    """Three rows a step do not divide between two processes. The first cut takes layers and units."""
    jobs = [
        job_for(llama, tmp_path / "one", share, way, 3 * 3 * 512) for share, way in ((0.64, "width"), (0.8, "depth"))
    ]
    jobs = [replace(job, settings=replace(job.settings, batch_size=3, learning_rate=1e-4)) for job in jobs]
    shared = [replace(job, root=tmp_path / "two") for job in jobs]
    run_on_two([(job, False) for job in shared], tmp_path)
    for one, two in zip(jobs, shared, strict=True):
        make(one)
        torch.testing.assert_close(weights(two), weights(one), atol=2e-5, rtol=0)
        assert dict(two.progress().curves["kl"]) == pytest.approx(dict(one.progress().curves["kl"]), abs=1e-5)


def test_every_kind_of_run_ends_the_same(llama, tmp_path):
    def job(kind, examples, rank=4, dtype="float32", **fields):
        # A small rate, since Adam makes a whole step of a gradient that is only rounding.
        settings = Hyperparameters(1e-4, 4, rank, dtype, 0, *(2, 4, 0.1) * (kind == "rl"))
        base = resolve([str(llama)])[0].checkpoint
        made = TrainingJob(
            name="a",
            kind=kind,
            base_name="a",
            base=base,
            examples=examples,
            settings=settings,
            root=tmp_path / "one",
            **fields,
        )
        train(made, has_room=True)
        return made

    replies, prompts = [asking(n, "yes" if n % 2 else "no no") for n in range(18)], list(map(asking, range(11)))
    reward = job("reward", replies, held_out=replies[:6])
    judge = RewardModel(reward.base.weights, locate(str(reward.checkpoint(3))))
    of_rl = {"held_out": prompts[8:], "rl_steps": [3], "reward": judge}
    jobs = [reward, job("supervised", replies[:9]), job("supervised", replies[:9], None)]
    jobs += [
        job("rl", prompts[:8], **of_rl),
        job("rl", prompts[:8], None, **of_rl),
        job("reward", replies, dtype="bfloat16"),
    ]
    shared = [replace(each, root=tmp_path / "two") for each in jobs]
    # The first RL run stops at step 2, and goes on from its state.
    stages = [
        (replace(shared[3], rl_steps=[2]), False),
        *((each, number % 2 == 1) for number, each in enumerate(shared)),
    ]
    run_on_two(stages, tmp_path)
    for one, two in zip(jobs[:-1], shared, strict=False):
        torch.testing.assert_close(weights(two), weights(one), atol=2e-5, rtol=0)
        for name, points in one.progress().curves.items():
            assert dict(two.progress().curves[name]) == pytest.approx(dict(points), abs=1e-4)
    assert shared[0].progress().held_out_accuracy == reward.progress().held_out_accuracy
    assert shared[3].progress().gains[3].reward == pytest.approx(jobs[3].progress().gains[3].reward, abs=1e-3)
    assert weights(shared[-1]).keys() == weights(jobs[-1]).keys()
