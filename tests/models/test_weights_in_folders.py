import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.engine.builtin.loading import read_unrounded
from selfcorrect.models.layout import locate
from selfcorrect.models.weights.loading import read_model
from selfcorrect.models.weights.shards import Shard
from selfcorrect.training.job import RewardModel
from selfcorrect.training.loading import RewardScorer
from tests.models.measuring import assert_runs_as, found, keeps_answers, notes, saved, small
from tests.support.tiny import edit_json, edit_weights

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("built", "stated", "message"),
    [
        ({"mlp_bias": True}, {"mlp_bias": False}, "6 of its weights would go unused, such as model.layers.0.mlp.down"),
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, "would go unused, such as model.layers.2."),
        ({}, {"num_hidden_layers": 3}, "lack 9 of its weights"),
        ({}, {"tie_word_embeddings": False}, "set tie_word_embeddings to true"),
        ({"vocab_size": 513}, {"vocab_size": 512}, "embed_tokens.weight is [513, 48], and should be [512, 48]"),
    ],
)
def test_weights_that_do_not_fit_are_refused_in_planning_and_on_every_path(built, stated, message, tmp_path):
    edit_json(saved(tmp_path, small(**built)) / "config.json", **stated)
    assert message in found(tmp_path).problem
    with pytest.raises(ModelError) as streamed:
        read_unrounded(tmp_path, None, Shard())
    assert message in str(streamed.value)
    with pytest.raises(ModelError, match="of its weights"):
        read_model(tmp_path, torch.float32, Shard(1, 2), CPU)


def test_unused_weights_are_named_in_a_dry_run_and_by_check(cli, tmp_path):
    edit_json(saved(tmp_path / "m", small(mlp_bias=True)) / "config.json", mlp_bias=False)
    assert "would go unused" in cli("check", "--model", "m", status=2).output
    assert "would go unused" in cli.run("--model", "m", "--task", "winogender", "--dry-run", status=1)


def test_a_reward_model_is_no_policy_and_is_held_to_its_weights_too(tmp_path):
    saved(tmp_path, AutoModelForSequenceClassification.from_config(small(num_labels=1, mlp_bias=True).config))
    assert "it is a reward model" in found(tmp_path).problem
    edit_json(tmp_path / "config.json", mlp_bias=False)
    with pytest.raises(ModelError, match="would go unused"):
        RewardScorer.load(RewardModel(locate(str(tmp_path))), "float32", CPU)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "pretrained_model.{}".format,
        lambda name: "_fsdp_wrapped_module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.module."),
    ],
)
def test_wrappers_names_and_a_value_head_change_nothing(rename, tmp_path):
    edit_weights(saved(tmp_path) / "model.safetensors", rename, {"v_head.summary.weight": torch.ones(1, 48)})
    model = assert_runs_as(tmp_path, small())
    assert (model.size, "value head" in model.notes[0]) == (small().num_parameters(), True)
    last = read_model(tmp_path, torch.float32, Shard(1, 2), CPU).model.layers[1]
    assert torch.equal(last.mlp.up_proj.weight, small().model.layers[1].mlp.up_proj.weight)


def test_a_head_of_its_own_is_counted_and_a_copy_of_the_embeddings_is_not(tmp_path):
    untied = small(tie_word_embeddings=False)
    edit_json(saved(tmp_path / "own", untied) / "config.json", tie_word_embeddings=True)
    model = assert_runs_as(tmp_path / "own", untied)
    assert (model.size, keeps_answers(model)) == (untied.num_parameters(), True)
    edit_weights(saved(tmp_path / "copy") / "model.safetensors", added={"lm_head.weight": small().lm_head.weight.data})
    assert (found(tmp_path / "copy").size, notes(tmp_path / "copy")) == (small().num_parameters(), "")


def test_of_tied_weights_the_head_may_be_the_one_saved(tmp_path):
    edit_weights(saved(tmp_path) / "model.safetensors", lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert assert_runs_as(tmp_path, small()).size == small().num_parameters()
    first = read_model(tmp_path, torch.float32, Shard(0, 2), CPU)
    assert torch.equal(first.get_input_embeddings().weight, small().lm_head.weight)


def _as_parts(folder, model, size="100KB"):
    for path in saved(folder / "parts", model, max_shard_size=size).glob("model*"):
        shutil.move(path, folder / path.name)


def _as_pickle(folder, model):
    torch.save(model.bfloat16().state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("add", [_as_parts, _as_pickle])
def test_two_sets_of_weights_must_agree(add, tmp_path):
    add(saved(tmp_path), small())
    assert keeps_answers(assert_runs_as(tmp_path, small()))
    add(tmp_path, small(seed=1))
    assert "it holds two models: model.safetensors and" in found(tmp_path).problem


def test_parts_that_no_index_lists_are_refused_if_whole_and_else_named(tmp_path):
    _as_parts(tmp_path, small(seed=1), "50KB")
    stale = sorted(tmp_path.glob("model-*"))
    _as_parts(tmp_path, small())
    for path in (tmp_path / "parts").iterdir():
        shutil.move(path, tmp_path)
    assert "it holds two models" in found(tmp_path).problem
    stale[0].unlink()
    assert stale[1].name in assert_runs_as(tmp_path, small()).notes[0]


def test_a_stale_index_and_a_publishers_copy_are_harmless_beside_whole_weights(tmp_path):
    index = {"weight_map": dict.fromkeys(load_file(saved(tmp_path) / "model.safetensors"), "model-1.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "consolidated.safetensors")
    assert assert_runs_as(tmp_path, small()).notes == []
    (tmp_path / "model.safetensors").rename(tmp_path / "model-2.safetensors")
    assert "lists model-1.safetensors, which is not there" in found(tmp_path).problem


@pytest.mark.parametrize(
    ("files", "given", "advice"),
    [
        ("actor/model_world_size_2_rank_0.pt actor/huggingface/config.json", "actor/huggingface", "verl.model_merger"),
        ("actor/model_world_size_2_rank_0.pt actor/huggingface/config.json", "actor", "verl.model_merger"),
        ("config.json global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", "", "zero_to_fp32.py"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "", "accelerate merge-weights"),
        ("config.json consolidated.safetensors", "", "Mistral's or Meta's own format"),
        ("checkpoint-5/config.json checkpoint-5/model.safetensors", "", "inside it, such as .*checkpoint-5"),
    ],
)
def test_a_folder_without_whole_weights_is_told_how_to_get_them(files, given, advice, tmp_path):
    for path in map(tmp_path.joinpath, files.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    with pytest.raises(InputError, match=advice):
        found(tmp_path / given)
