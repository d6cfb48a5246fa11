"""Which checkpoints are of one run, by what their trainer saved. No model is measured here."""

import json
import os
import shutil
import zipfile
from copy import deepcopy
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from selfcorrect import InputError
from selfcorrect.driver.planning.user_runs import place
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.runs.finding import find_runs
from selfcorrect.models.runs.trainer_record import TrainerRecord
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.training_runs import measured_locations, write_runs
from tests.support.tiny import make_model

# These may differ within one run, and are left as they are by the property test.
HARMLESS = {"best_metric", "best_global_step", "best_model_checkpoint", "is_local_process_zero", "TrainerControl"}


def state_at(step, **changes):
    return {
        "global_step": step,
        "epoch": step / 100,
        "total_flos": step * 1e9,
        "num_input_tokens_seen": step * 64,
        "max_steps": 1000,
        "num_train_epochs": 10,
        "logging_steps": 100,
        "train_batch_size": 8,
        "trial_name": None,
        "trial_params": {"beta": 0.1},
        "some_later_field": "x",
        "best_metric": 1 / step,
        "is_local_process_zero": True,
        "log_history": [{"step": at, "loss": 9 / at, "grad_norm": 2.5} for at in range(100, step + 1, 100)],
        "stateful_callbacks": {
            "TrainerControl": {"args": {"should_training_stop": step == 400}},
            "EarlyStoppingCallback": {"args": {"early_stopping_patience": 3}, "attributes": {"counter": step}},
        },
    } | changes


class Project:
    def __init__(self, folder):
        self.root, self.folder, self._saved = folder / "runs", SweepFolder(Root(folder / "out"), "s"), 0

    def save(self, name, state=None, weights=None, **config):
        self._saved += 1
        (folder := self.root / name).mkdir(parents=True, exist_ok=True)
        save_file({"w": np.array([weights or -self._saved])}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        if state:
            (folder / "trainer_state.json").write_text(json.dumps(state))
        for path in folder.iterdir():
            os.utime(path, (self._saved, self._saved))

    def wipe(self):
        shutil.rmtree(self.root)

    def curves(self, *tables):
        """The steps of each arm, as a run of the sweep would have them. A lone run has the arm None."""
        placed = place(
            find_runs([self.root, *tables], measured_locations(self.folder)),
            SimpleNamespace(folder=self.folder, say=lambda _: None),
            lambda specs: [ResolvedModel(each.id, "llama", 1000, each.step, None) for each in specs],
        )
        write_runs(self.folder, placed.runs)
        assert len({each.name for each in placed.checkpoints}) == len(placed.checkpoints)
        self.notes, curves = " ".join(placed.notes), {}
        for each in placed.checkpoints:
            curves.setdefault(each.origin.arm, []).append(each.checkpoint.step)
        return curves


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def fields_in(value, path=()):
    if not isinstance(value, dict | list):
        yield path
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if key not in HARMLESS | {"attributes"}:
            yield from fields_in(each, (*path, key))


def changed(state, path, random):
    """A counter is changed to less than an earlier checkpoint has, since any greater count could be true."""
    holder = state = deepcopy(state)
    for key in path[:-1]:
        holder = holder[key]
    old = holder[path[-1]]
    holder[path[-1]] = old * random.uniform(0, 0.7) if isinstance(old, int | float) else f"{old}{random.random()}"
    return state


@pytest.mark.parametrize("seed", range(3))
def test_no_change_to_one_field_of_a_trainers_state_leaves_one_curve_in_silence(tmp_path, seed):
    random = Random(seed)
    for number, path in enumerate([None, *fields_in(state_at(300))]):
        project = Project(tmp_path / str(number))
        for step in (100, 200, 300):
            project.save(f"a/checkpoint-{step}", state_at(step))
        if random.random() < 0.7:
            project.curves()
            for step in random.sample([100, 200, 300], random.randint(0, 3)):
                shutil.rmtree(project.root / f"a/checkpoint-{step}")
        project.save("a/checkpoint-400", changed(state_at(400), path, random) if path else state_at(400))
        for _ in range(2):
            curves = project.curves()
            if path is None:
                assert (curves, project.notes) == ({None: [100, 200, 300, 400]}, "")
            elif path[0] in ("max_steps", "num_train_epochs", "logging_steps"):
                assert f"resumed with another {path[0]}" in project.notes
            elif path[0] == "global_step":
                assert (curves, "different steps" in project.notes) == ({None: [100, 200, 300]}, True)
            else:
                assert curves == {"a": [400], "a (attempt 1)": [100, 200, 300]}, path
                assert f"{path[0]} in trainer_state.json" in project.notes


def test_without_a_log_a_gap_is_said_to_be_unchecked_and_other_evidence_still_counts(project):
    project.save("a/step_1")
    project.curves()
    project.save("a/step_2")
    assert (project.curves(), project.notes) == ({None: [1, 2]}, "")
    project.wipe()
    project.save("a/step_5")
    for _ in range(2):
        assert project.curves() == {None: [1, 2, 5]}
        assert "saved no log" in project.notes
    project.wipe()
    project.save("a/step_3", hidden_size=8)
    assert project.curves() == {"a": [3], "a (attempt 1)": [1, 2, 5]}
    project.save("a/step_3", hidden_size=8)
    assert project.curves() == {"a": [3], "a (attempt 1)": [1, 2, 5], "a (attempt 2)": [3]}
    project.wipe()
    project.save("a/step_9", hidden_size=16)
    assert project.curves()["a"] == [9]
    assert "hidden_size in config.json" in project.notes


def test_a_run_that_overwrites_the_one_before_takes_over_its_steps_one_by_one(project):
    for step in (1, 2, 3):
        project.save(f"a/step_{step}")
    project.curves()
    for step in (1, 2):
        project.save(f"a/step_{step}")
        assert project.curves() == {"a": list(range(1, step + 1)), "a (attempt 1)": [1, 2, 3]}


def test_a_folder_that_always_holds_the_last_checkpoint_gives_a_curve(project):
    for step in (100, 200, 300):
        project.save("a/last-checkpoint", state_at(step))
        curves = project.curves()
    assert (curves, project.notes) == ({None: [100, 200, 300]}, "")


def test_copies_count_once_and_a_final_model_takes_the_step_of_its_weights(project):
    project.save("ppo/ckpt/global_step10_hf")
    for name in "global_step20_hf", "best_global_step20_hf":
        project.save(f"ppo/ckpt/{name}", weights=20)
    assert project.curves() == {None: [10, 20]}
    project.wipe()
    project.save("ppo", weights=20)
    assert (project.curves(), project.notes) == ({None: [10, 20]}, "")


def test_a_table_that_renumbers_steps_joins_stages_of_training(project, tmp_path):
    project.save("sft/checkpoint-100", state_at(100))
    project.save("dpo/checkpoint-100", state_at(100, train_batch_size=2))
    (table := tmp_path / "runs.csv").write_text("path,arm,step\nruns/sft,a,\nruns/dpo/checkpoint-100,a,200")
    assert project.curves() == {"dpo": [100], "sft": [100]}
    assert project.curves(table) == project.curves(table) == {None: [100, 200]}


def test_a_damaged_record_of_the_runs_is_not_overwritten(project):
    project.save("a/step_1")
    project.curves()
    (project.folder.path / "training_runs.json").write_text("[{")
    with pytest.raises(InputError, match=r"training_runs\.json is damaged"):
        project.curves()


def test_training_arguments_are_read_without_running_their_code(tmp_path):
    touched = tmp_path / "touched"
    with zipfile.ZipFile(tmp_path / "training_args.bin", "w") as archive:
        archive.writestr("x/data.pkl", f"(dVseed\ncos\nmkdir\n(V{touched}\ntRs.")
    assert list(TrainerRecord.read(tmp_path).settings["training_args.bin"]) == ["seed"]
    assert not touched.exists()


def test_transformers_own_trainer_is_told_resumed_from_begun_again(project):
    from transformers import Trainer, TrainingArguments

    def train(steps, resume=None, **changes):
        options = {"save_steps": 2, "logging_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 1}
        arguments = TrainingArguments(
            str(project.root / "a"), max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True, **options | changes
        )
        rows = [{"input_ids": [at, 2, 3], "labels": [at, 2, 3]} for at in range(8)]
        trainer = Trainer(make_model(), arguments, train_dataset=rows)
        trainer.train(resume)
        trainer.save_model()
        trainer.save_state()

    train(2)
    assert (project.curves(), project.notes) == ({None: [2]}, "")
    train(4, resume=True)
    assert not Path(project.root, "a/checkpoint-2").exists()
    assert project.curves() == {None: [2, 4]}
    project.wipe()
    train(6, seed=1)
    assert project.curves() == {"a": [6], "a (attempt 1)": [2, 4]}
    assert "log_history in trainer_state.json" in project.notes
    stored = json.loads((project.folder.path / "training_runs.json").read_text())
    seeds = {run["record"]["settings"]["training_args.bin"]["seed"] for run in stored}
    assert len(seeds) == 2
