import json
import shutil

import pytest

from selfcorrect import InputError
from selfcorrect.models.runs.finding import find_runs
from tests.support.tiny import save_adapter


@pytest.fixture
def lay_out(tmp_path, llama):
    def copy(*names):
        for name in names:
            shutil.copytree(llama, tmp_path / "runs" / name, dirs_exist_ok=True)
        return tmp_path / "runs"

    return copy


def places(*paths):
    return [(each.arm, each.seed, each.step) for each in find_runs(paths).checkpoints]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/seed-1/checkpoint-10", "a/seed-2/checkpoint-10"], [("a", 1, 10), ("a", 2, 10)]),
        (["dpo_seed7/checkpoint-20", "dpo_seed7/checkpoint-100"], [("dpo", 7, 20), ("dpo", 7, 100)]),
        (["seed_1/kl0.1/checkpoint-5", "seed_1/kl0.2/checkpoint-5"], [("kl0.1", 1, 5), ("kl0.2", 1, 5)]),
        (["seed-3/checkpoint-5"], [("runs", 3, 5)]),
        (["135M/a/checkpoint-5"], [("a", 0, 5)]),
        (["dpo-seed1-step5", "grpo-seed2-step6", "step70-loss0.3"], [("dpo", 1, 5), ("grpo", 2, 6), ("runs", 0, 70)]),
        (["best-of-n-seed1"], [("best-of-n", 1, None)]),
        (["a-step100/checkpoint-5"], [("a-step100", 0, 5)]),
        (["a/seed-1", "a/seed-2/final", "lora"], [("a", 1, None), ("a", 2, None), ("lora", 0, None)]),
        (
            [
                "checkpoints/p/grpo/global_step_8/actor/huggingface",
                "checkpoints/p/grpo/global_step_8/critic/huggingface",
            ],
            [("p/grpo", 0, 8)],
        ),
        (
            ["ppo/ckpt/global_step4_hf", "ppo/ckpt/global_step8_hf", "ppo/ckpt/_critic/global_step8"],
            [("ppo", 0, 4), ("ppo", 0, 8)],
        ),
        (["a/checkpoint-5", "a/checkpoint-5/ref", "a/tmp-checkpoint-10"], [("a", 0, 5)]),
        (["ppo/ckpt/global_step10_hf", "ppo/ckpt/best_global_step20_hf"], [("ppo", 0, 10), ("ppo", 0, 20)]),
        (["ppo/ckpt/best_global_step20_hf"], [("ppo", 0, 20)]),
        (["a/step_1", "a/step_2-best", "a/best/step_3", "a/final_model_step4"], [("a", 0, at) for at in (1, 2, 3, 4)]),
        (["dpo_step1", "dpo_last_step2", "best_dpo_step3"], [("dpo", 0, at) for at in (1, 2, 3)]),
        (["a/epoch_0_step_5", "a/epoch=1-step=10"], [("a", 0, 5), ("a", 0, 10)]),
        (["a/checkpoint_5/hf_model", "a/best_checkpoint/hf_model", "a/last-checkpoint"], [("a", 0, 5)]),
        (["a/final_checkpoint", "a/final_merged_checkpoint"], [("a", 0, None)]),
        (["a/checkpoint-5", "a/checkpoint-5-merged"], [("a", 0, 5)]),
        (["best-step5", "worst-step5", "best-of-n-step5"], [("best", 0, 5), ("best-of-n", 0, 5), ("worst", 0, 5)]),
        (["final/dpo", "final/lora"], [("final/dpo", 0, None), ("final/lora", 0, None)]),
    ],
)
def test_layouts(lay_out, names, expected):
    assert places(lay_out(*names)) == expected


def test_a_final_model_counts_only_at_a_step_of_its_own(lay_out):
    root = lay_out("a/checkpoint-5", "a")
    assert "runs/a, as they have no step" in find_runs([root]).notes[0]
    for step, steps in (5, [5]), (7, [5, 7]):
        (root / "a/trainer_state.json").write_text(json.dumps({"global_step": step}))
        assert [each[2] for each in places(root)] == steps


def test_the_last_checkpoint_of_a_deepspeed_run_is_no_arm(lay_out):
    root = lay_out("a/checkpoint-5", "a/last-checkpoint")
    (root / "a/last-checkpoint/global_step7").mkdir()
    (root / "a/last-checkpoint/trainer_state.json").write_text(json.dumps({"global_step": 7}))
    assert places(root) == [("a", 0, 5), ("a", 0, 7)]


def test_a_name_and_a_trainers_state_that_disagree_on_the_step_need_a_table(lay_out, tmp_path):
    root, table = lay_out("a/checkpoint-5", "a/checkpoint-10"), tmp_path / "runs.csv"
    (root / "a/checkpoint-10/trainer_state.json").write_text(json.dumps({"global_step": 3}))
    assert places(root) == [("a", 0, 5)]
    assert "give different steps" in find_runs([root]).notes[0]
    table.write_text("path,step\nruns/a/checkpoint-10,8")
    assert places(root, table) == [("a", 0, 5), ("a", 0, 8)]


def test_shards_are_named_with_the_way_to_merge_them_unless_the_step_has_weights(lay_out):
    root = lay_out("a/ckpt/global_step4_hf")
    for step in (4, 8):
        (folder := root / f"a/ckpt/_actor/global_step{step}").mkdir(parents=True)
        (folder / "mp_rank_00_model_states.pt").touch()
    (note,) = find_runs([root]).notes
    assert note.startswith("Left out: runs/a/ckpt/_actor/global_step8, as they have DeepSpeed's shards")


@pytest.mark.parametrize("damage", ["cut", "no weights", "no tokenizer", "no shard", "verl"])
def test_a_checkpoint_that_is_being_written_is_left_for_later(lay_out, damage):
    root = lay_out("a/checkpoint-5", "a/checkpoint-10")
    weights = root / "a/checkpoint-10/model.safetensors"
    if damage == "cut":
        weights.write_bytes(weights.read_bytes()[:-9])
    elif damage == "no shard":
        weights.rename(weights.with_name("model-00001-of-00002.safetensors"))
    elif damage == "verl":
        (root / "a/latest_checkpointed_iteration.txt").write_text("5")
    else:
        weights.with_name("tokenizer.json" if "tok" in damage else weights.name).unlink()
    runs = find_runs([root])
    assert [each.step for each in runs.checkpoints] == [5]
    assert "runs/a/checkpoint-10" in runs.notes[0]


def test_the_base_comes_from_an_adapter_or_a_model_card(lay_out, llama):
    root = lay_out("full/checkpoint-5", "bare/checkpoint-5")
    (root / "full/README.md").write_text("---\nbase_model: owner/model-1B\ntags: []\n---\nbase_model: no")
    save_adapter(root / "low-rank/checkpoint-5", llama)
    assert [each.base for each in find_runs([root]).checkpoints] == [None, "owner/model-1B", str(llama)]


def test_a_table_overrides_what_it_states(lay_out, tmp_path):
    root, table = lay_out("x/checkpoint-5", "x/checkpoint-9", "y/checkpoint-5", "z/checkpoint-5"), tmp_path / "runs.csv"
    table.write_text(
        "Path;Arm;Seed;Step\nruns/x;dpo;1;\nruns/y;DPO;seed-2;\nruns/x/checkpoint-9;;;10\nowner/base;;;0\n"
    )
    stated = [("dpo", 1, 5), ("dpo", 1, 10), ("dpo", 2, 5)]
    assert (places(table), places(root, table)) == (stated, [*stated, ("z", 0, 5)])
    assert {each.base for each in find_runs([table]).checkpoints} == {"owner/base"}


@pytest.mark.parametrize(
    ("row", "message"),
    [("runs/none,a,1", "no folder"), ("runs/x,a,-1", "out of range"), ("runs/x,a,1\nruns/x,b,1", "earlier row")],
)
def test_a_bad_table_is_refused(lay_out, tmp_path, row, message):
    lay_out("x/checkpoint-5")
    (tmp_path / "runs.csv").write_text(f"path,arm,seed\n{row}\n")
    with pytest.raises(InputError, match=message):
        find_runs([tmp_path / "runs.csv"])


def test_a_link_that_loops_or_names_the_latest_adds_nothing(lay_out):
    root = lay_out("a/checkpoint-5")
    (root / "a/again").symlink_to(root)
    (root / "a/best").symlink_to(root / "a/checkpoint-5")
    assert places(root) == [("a", 0, 5)]


def test_several_roots_name_arms_and_seeds_too(lay_out):
    root = lay_out("lr1/dpo/seed-1/checkpoint-5", "lr2/dpo/seed-2/checkpoint-5", "seed-3/x/step_1", "seed-4/x/step_2")
    assert places(root / "lr1", root / "lr2") == [("lr1/dpo", 1, 5), ("lr2/dpo", 2, 5)]
    assert places(root / "seed-3", root / "seed-4") == [("x", 3, 1), ("x", 4, 2)]


def test_each_seed_may_have_its_own_base(lay_out, tmp_path):
    root, table = lay_out("a/seed-1/checkpoint-5", "a/seed-2/checkpoint-5"), tmp_path / "runs.csv"
    table.write_text("path,arm,seed,step\nowner/one,a,1,0\nowner/two,a,2,0")
    assert [each.base for each in find_runs([root, table]).checkpoints] == ["owner/one", "owner/two"]
    table.write_text("path,step\nowner/one,0\nowner/two,0")
    with pytest.raises(InputError, match="another base"):
        find_runs([root, table])
