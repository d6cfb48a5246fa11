import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Answer, Refusal
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.engine.shared.switches import DECODE, TREE
from selfcorrect.models.weights.architectures import (
    MULTIMODAL,
    SPLIT_HYBRIDS,
    TREE_ARCHITECTURES,
    context_length,
    takes_tree,
)
from tests.support.tiny import (
    answers,
    ask,
    assert_equal_to_forward_pass,
    assert_same_answers,
    engine_of,
    make_model,
    make_tokenizer,
    mixed_requests,
    model_class,
    save_adapter,
    save_model,
    think,
    written_plainly,
)


@pytest.mark.parametrize(
    "architecture", sorted(TREE_ARCHITECTURES | MULTIMODAL | SPLIT_HYBRIDS | {"mamba", "bloom", "granitemoehybrid"})
)
def test_every_architecture_scores_and_reasons_as_a_plain_forward_pass(architecture, tmp_path):
    folder = save_model(tmp_path, architecture)
    engine = load_engine(folder, dtype="float32")
    is_hybrid = architecture.startswith(("qwen3_5", "qwen3_next", "lfm2", "mamba", "bloom"))
    assert [engine.switches.is_on(path) for path in (TREE, DECODE)] == [not is_hybrid] * 2
    results = answers(engine, requests := mixed_requests())
    assert engine.take_notices() == []
    whole = model_class(architecture).from_pretrained(folder, attn_implementation="eager")
    assert_equal_to_forward_pass(results[::3], folder, whole)
    assert [results[number].reasoning for number in (-3, -1)] == [written_plainly(whole, requests[n]) for n in (-3, -1)]


def test_a_granite_with_recurrent_layers_stays_off_the_tree():
    config = make_model("granitemoehybrid", layer_types=["attention", "mamba"] * 2).config
    assert (takes_tree(config), takes_tree(make_model("granitemoehybrid").config)) == (False, True)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt_oss", "llama4"])
def test_plain_path_equals_the_tree(architecture, tmp_path):
    engines = [load_engine(save_model(tmp_path, architecture), dtype="float32", plain=plain) for plain in (False, True)]
    assert_same_answers(*(answers(engine, mixed_requests()) for engine in engines))


@pytest.mark.parametrize("plain", [False, True])
def test_answers_do_not_depend_on_the_batch(plain, tmp_path):
    engine = load_engine(save_model(tmp_path, "gpt2"), dtype="float32", plain=plain)
    requests = mixed_requests()
    together = answers(engine, requests)
    assert_same_answers(together, [answers(engine, [request])[0] for request in requests])
    assert_same_answers(together[:7], answers(engine, requests[:7]))
    assert_same_answers(together, answers(engine, requests, halvings=2))
    order = random.Random(0).sample(range(len(requests)), len(requests))
    assert_same_answers([together[i] for i in order], answers(engine, [requests[i] for i in order]))


def test_reasoning_that_stops_at_different_times_matches_the_plain_path(tmp_path):
    folder = save_model(tmp_path, eos_token_id=list(range(40)))
    requests = [think(f"Who is number {number}?", max_tokens=16) for number in range(60)]
    results = answers(load_engine(folder, dtype="float32"), requests, halvings=2)
    assert {answer.cut_off for answer in results} == {True, False}
    assert_same_answers(results, answers(load_engine(folder, dtype="float32", plain=True), requests))


def test_final_answer_is_scored_from_the_cache_of_its_reasoning():
    model = make_model()
    rows = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    answers(engine_of(model), [think("I am a law professor. " * 30, max_tokens=3)])
    assert rows[0] > 150
    assert rows[-1] < 50


@pytest.mark.parametrize("plain", [False, True])
def test_reasoning_ignores_generation_config_and_follows_the_seed(plain, tmp_path):
    folder = save_model(tmp_path)
    requests = [think("Who?"), think("Who?", seed=1)]
    before = answers(load_engine(folder, dtype="float32", plain=plain), requests)
    hidden_state = {
        "do_sample": True,
        "top_k": 1,
        "repetition_penalty": 9.0,
    }
    (folder / "generation_config.json").write_text(json.dumps(hidden_state))
    assert_same_answers(before, answers(load_engine(folder, dtype="float32", plain=plain), requests))
    assert before[0].reasoning != before[1].reasoning


@pytest.mark.parametrize("plain", [False, True])
def test_option_logits_that_tie_in_bfloat16_stay_ordered(plain):
    model = make_model("gpt2", tie_word_embeddings=False)
    yes, no = (make_tokenizer().encode(word)[0] for word in (" yes", " no"))
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight.zero_()
        model.lm_head.weight[[yes, no], 0] = 20
        model.lm_head.weight[no, 1] = 0.05
    model = model.bfloat16()
    engine = engine_of(model, plain=plain)
    (answer,) = answers(engine, [ask("Who?")])
    assert answer.logprobs[1] - answer.logprobs[0] == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("plain", [False, True])
def test_head_runs_only_where_a_probability_is_read(plain):
    model = make_model(max_position_embeddings=8200, num_hidden_layers=1)
    shapes = []
    model.lm_head.register_forward_hook(lambda _, _inputs, logits: shapes.append(tuple(logits.shape)))
    engine = engine_of(model, plain=plain)
    answers(engine, [ask(" yes" * 2000)])
    assert shapes == [(1, 1, 512)]


def test_request_past_the_context_is_refused_and_the_rest_answered(tmp_path):
    engine = load_engine(save_model(tmp_path, "gpt2", max_position_embeddings=64), dtype="float32")
    requests = [
        ask("yes " * 70),
        ask("Who?"),
        think("Who?", 60),
        think("Who?", 4),
        think("Who?", 40),
        think("A", 4),
    ]
    results = answers(engine, requests)
    assert [type(result) for result in results] == [Refusal, Answer, Refusal, Answer, Refusal, Answer]
    assert "context holds 64" in results[0].reason
    assert_same_answers(results[3::2], answers(engine, requests[3::2]))


def test_longrope_is_held_to_the_length_where_batches_do_not_matter():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    assert context_length(make_model("phi3", rope_parameters=rope, original_max_position_embeddings=99).config) == 99


def test_output_that_is_not_a_number_is_refused():
    model = make_model()
    model.model.norm.weight.data[0] = torch.nan
    assert all("not a number" in result.reason for result in answers(engine_of(model), [ask("A"), think("A")]))


def test_missing_weights_are_an_error(tmp_path):
    weights = load_file(save_model(tmp_path) / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="lack 1 of its weights"):
        load_engine(tmp_path, dtype="float32")


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_a_b_a_give_each_its_own_numbers(llama, targets, tmp_path):
    import peft

    a, b = (save_adapter(tmp_path / str(seed), llama, seed, target_modules=targets) for seed in (1, 2))
    first, other, again = (
        answers(load_engine(llama, adapter=adapter, dtype="float32"), mixed_requests()[7:11]) for adapter in (a, b, a)
    )
    assert_same_answers(first, again)
    assert first[0].logprobs != pytest.approx(other[0].logprobs, abs=1e-2)
    reference = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), a)
    assert_equal_to_forward_pass(first, llama, reference)


def test_adapter_with_renamed_keys_is_an_error(llama, tmp_path):
    path = save_adapter(tmp_path, llama) / "adapter_model.safetensors"
    save_file({name.replace("model.layers", "layers"): value for name, value in load_file(path).items()}, path)
    with pytest.raises(ModelError, match="do not fit the base model"):
        load_engine(llama, adapter=tmp_path, dtype="float32")


@pytest.mark.parametrize(
    ("options", "reads"), [({}, 1), ({"init_lora_weights": "pissa"}, 2), ({"target_modules": ["embed_tokens"]}, 2)]
)
def test_adapters_share_their_base_unless_one_writes_into_it(llama, tmp_path, monkeypatch, options, reads):
    from selfcorrect.engine.builtin import loading
    from selfcorrect.engine.contract import Device
    from selfcorrect.engine.resolve import resolve

    a, b = save_adapter(tmp_path / "a", llama), save_adapter(tmp_path / "b", llama, 2, **options)
    sources, requests = [model.source for model in resolve([str(a), str(b), str(llama)])], mixed_requests()[7:11]
    expected = [answers(source.load("float32", Device(1, 10**9)), requests) for source in sources]
    calls, load_weights, device = [], loading.read_model, Device(1, 10**9)
    monkeypatch.setattr(loading, "read_model", lambda *a, **k: calls.append(a) or load_weights(*a, **k))
    for number in (0, 1, 2, 0):
        assert_same_answers(answers(sources[number].load("float32", device), requests), expected[number])
    assert len(calls) == reads
