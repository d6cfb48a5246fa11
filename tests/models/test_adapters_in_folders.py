import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.engine.contract import Device
from selfcorrect.models.runs.finding import find_runs
from selfcorrect.models.weights.adapters import apply_adapter
from selfcorrect.models.weights.loading import read_model
from selfcorrect.models.weights.shards import Shard
from tests.models.measuring import assert_runs_as, found, keeps_answers, saved, small
from tests.support.tiny import CHATML, answers, ask, assert_same_answers, edit_json, edit_weights, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base")


def trained(base, folder, rows=None, **settings):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], **settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (True, {}),
        (False, {}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"trainable_token_indices": [512]}),
        (False, {"trainable_token_indices": [512]}),
        (False, {"trainable_token_indices": {"embed_tokens": [512]}, "modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapter_that_adds_a_token(tied, settings, tmp_path):
    base, folder = saved(tmp_path / "base", small(tie_word_embeddings=tied)), tmp_path / "adapter"
    adapted, tokenizer = trained(base, folder, 513, **settings), make_tokenizer()
    tokenizer.add_tokens([*(f"<{number}>" for number in range(512 - len(tokenizer))), "<new>"])
    tokenizer.save_pretrained(folder)
    assert "from 512 tokens to 513" in assert_runs_as(folder, adapted, "Who is <new>?").notes[0]
    first, last = (read_model(base, torch.float32, Shard(rank, 2), torch.device("cpu")) for rank in (0, 1))
    apply_adapter(first, folder, Shard(0, 2))
    apply_adapter(last, folder, Shard(1, 2))
    tokens, hidden = torch.tensor([[7, 512]]), torch.randn(1, 48)
    torch.testing.assert_close(first.get_input_embeddings()(tokens), adapted.get_input_embeddings()(tokens))
    torch.testing.assert_close(last.get_output_embeddings()(hidden), adapted.get_output_embeddings()(hidden))


def test_an_adapter_may_have_wrappers_names_and_a_value_head(base, tmp_path):
    adapted = trained(base, tmp_path / "adapter")
    head = {"v_head.summary.weight": torch.ones(1, 48)}
    edit_weights(
        tmp_path / "adapter/adapter_model.safetensors", lambda name: name.replace(".layers", "._orig_mod.layers"), head
    )
    assert "value head" in assert_runs_as(tmp_path / "adapter", adapted).notes[0]


@pytest.mark.parametrize(
    ("settings", "added", "message"),
    [
        ({"lora_alpha": 0}, {}, "lora_alpha of 0"),
        *(
            ({"init_lora_weights": start}, {}, "path_initial_model_for_weight_conversion")
            for start in ("pissa_niter_4", "corda", "astra", "lora_ga", "one of a later peft")
        ),
        ({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}, {}, "initialised with loftq"),
        ({"r": 8}, {}, "shapes do not fit the base model"),
        ({"layers_to_transform": [0]}, {}, "2 weights of its adapter do not fit"),
        ({"modules_to_save": ["lm_head"]}, {}, "such as base_model.model.lm_head.weight"),
        ({"trainable_token_indices": [512]}, {}, "trains tokens that the base model lacks"),
        ({}, {"base_model.model.score.weight": torch.ones(1, 48)}, "such as base_model.model.score.weight"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(513, 48)}, "resizes only one"),
        ({"base_model_name_or_path": None}, {}, "does not name a base model"),
    ],
)
def test_an_adapter_that_would_not_act_whole_is_refused_in_planning(settings, added, message, base, tmp_path):
    trained(base, folder := tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **settings)
    edit_weights(folder / "adapter_model.safetensors", added=added)
    assert message in found(folder).problem


def test_verls_adapter_folder_is_applied_to_the_weights_beside_it(base):
    before = found(base).fingerprint("float32")
    adapted = trained(base, base / "lora_adapter")
    edit_json(base / "lora_adapter/adapter_config.json", base_model_name_or_path=None)
    model = assert_runs_as(base, adapted)
    assert (model.checkpoint.special_handling, model.fingerprint("float32") != before) == (["adapter folder"], True)
    assert found(base / "lora_adapter").source.identity[0] == model.source.identity[0]
    assert model.fingerprint("float32") == digest(model.checkpoint.identity, "float32", 1, "adapter folder")


def test_a_runs_other_checkpoints_are_no_part_of_its_last_model(base):
    trained(base, base / "checkpoint-5")
    assert (found(base).checkpoint.adapter, found(base).notes) == (None, [])


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_an_adapter_is_never_applied_twice(inside, base, tmp_path):
    merged = trained(base, tmp_path / "both" / inside).merge_and_unload()
    assert keeps_answers(assert_runs_as(saved(tmp_path / "both", merged), merged))
    assert "not those of its base" in found(saved(tmp_path / "both", small(seed=1))).problem
    edit_json(tmp_path / "both" / inside / "adapter_config.json", base_model_name_or_path=None)
    assert "If the adapter is merged into them" in found(tmp_path / "both").problem


def test_an_adapter_may_lie_in_its_bases_own_folder(base):
    assert_runs_as(base, trained(base, base))


def test_merged_weights_beside_an_adapters_configuration(base, tmp_path):
    merged = trained(base, tmp_path / "adapter").merge_and_unload()
    folder = saved(tmp_path / "merged", merged)
    edit_json(
        shutil.copy(tmp_path / "adapter/adapter_config.json", folder / "adapter_config.json"),
        base_model_name_or_path=None,
    )
    assert "taken to be merged in" in assert_runs_as(folder, merged).notes[0]


@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": start} for start in ("pissa", "olora", "eva", "orthogonal", "mica", "nora")),
        {"kasa_config": {"beta": 0.1}},
    ],
    ids=str,
)
def test_an_adapter_that_can_be_rebuilt_runs_as_trained_and_spoils_no_later_model(settings, base, tmp_path):
    adapter = assert_runs_as(tmp_path / "adapter", trained(base, tmp_path / "adapter", **settings))
    device, source = Device(1, 10**9), found(base).source
    before = answers(source.load("float32", device), [ask("Who?")])
    adapter.source.load("float32", device)
    assert_same_answers(answers(source.load("float32", device), [ask("Who?")]), before, 1e-6)


def test_fast_pissa_runs_once_it_is_converted_as_the_refusal_says(base, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa_niter_4")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "initial")
    edit_json(tmp_path / "initial/adapter_config.json", init_lora_weights=True)
    for weight in (each for each in adapted.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_runs_as(tmp_path / "converted", adapted)


@pytest.mark.parametrize("given", ["", "tuned"])
def test_the_trained_one_of_a_checkpoints_named_adapters_runs_with_its_step_and_template(given, base, tmp_path):
    checkpoint = tmp_path / "run/checkpoint-20"
    trained(base, checkpoint / "reference")
    adapted = trained(base, checkpoint / "tuned")
    make_tokenizer("Trained." + CHATML).save_pretrained(checkpoint)
    model = assert_runs_as(checkpoint / given, adapted)
    assert (model.step, model.checkpoint.chat().frame[:8]) == (20, "Trained.")
    assert "The adapters in reference are not used" in model.notes[0]


def test_no_choice_is_made_between_two_trained_adapters(base, tmp_path):
    for name in ("one", "other", "reference"):
        trained(base, tmp_path / "checkpoint-20" / name)
    with pytest.raises(InputError, match=r"adapters in one, other.* Give the folder of the one"):
        found(tmp_path / "checkpoint-20")


def test_a_run_of_named_adapters_is_found(base, tmp_path):
    for folder in ("checkpoint-10/tuned", "checkpoint-10/reference", "checkpoint-20/tuned", "checkpoint-20/reference"):
        trained(base, tmp_path / "dpo" / folder)
    checkpoints = find_runs([tmp_path / "dpo"]).checkpoints
    assert [(each.step, each.model.name) for each in checkpoints] == [(10, "tuned"), (20, "tuned")]
