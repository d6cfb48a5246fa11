import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from selfcorrect.common.requests import recheck
from selfcorrect.engine.builtin.head import reading
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.engine.builtin.streaming import stream
from selfcorrect.engine.resolve import resolve
from tests.support.tiny import (
    answers,
    assert_equal_to_forward_pass,
    assert_same_answers,
    edit_json,
    make_model,
    make_tokenizer,
    mixed_requests,
    save_adapter,
    save_model,
)

REQUESTS = mixed_requests()[6:11]


@pytest.mark.parametrize("architecture", ["gemma3", "llama4", "mistral3", "qwen3_5"])
def test_a_multimodal_checkpoint_has_the_size_of_its_text_model_and_can_be_split(architecture, tmp_path):
    (model,) = resolve([str(save_model(tmp_path, architecture))])
    loaded = load_engine(tmp_path, dtype="float32", guarded=False).plain.stage.model
    assert model.size == loaded.num_parameters() < make_model(architecture).num_parameters()
    assert model.source.footprint.max_shards == 4


@pytest.mark.parametrize("architecture", ["gemma3", "mistral3", "llama4"])
def test_an_adapter_of_a_whole_multimodal_model_fits_its_text_model(architecture, tmp_path):
    import peft

    base = save_model(tmp_path / "base", architecture)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    results = answers(load_engine(base, adapter=tmp_path / "adapter", dtype="float32"), REQUESTS)
    assert_equal_to_forward_pass(results, base, adapted)


def test_gpt_oss_runs_from_its_published_four_bit_form(tmp_path):
    folder = save_model(tmp_path, "gpt_oss", hidden_size=64, num_attention_heads=6)
    weights, model = load_file(folder / "model.safetensors"), AutoModelForCausalLM.from_pretrained(folder)
    # A sign, two bits of exponent and one of mantissa; two to a byte; a power of two for each 32.
    values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        model.get_parameter(name).data = values[codes.long()].flatten(2).mT.contiguous() / 2**4
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    (resolved,) = resolve([str(folder)])
    assert resolved.size == model.num_parameters()
    results = answers(load_engine(folder, dtype="float32"), REQUESTS)
    assert_equal_to_forward_pass(results, folder, model)
    again = [recheck(answer.prompt, answer.options) for answer in results]
    assert_equal_to_forward_pass(answers(load_engine(folder, dtype="bfloat16"), again), folder, model)


@pytest.mark.parametrize(
    "scheme",
    [
        *({"quantization_config": {"quant_method": name}} for name in ("awq", "gptq", "bitsandbytes", "fp8", "mxfp4")),
        {"quantization_config": {"load_in_4bit": True}},
        {"quantization": {"bits": 4, "group_size": 64}},
    ],
)
def test_the_built_in_engine_refuses_other_quantised_checkpoints_from_their_configuration(scheme, tmp_path):
    edit_json(save_model(tmp_path, num_hidden_layers=1) / "config.json", **scheme)
    (model,) = resolve([str(tmp_path)])
    assert "it is quantised" in (model.problem or model.source.obstacle())


@pytest.mark.parametrize(
    ("architecture", "stored", "running"),
    [
        ("llama", torch.float32, "bfloat16"),
        ("gpt_neox", torch.float16, "bfloat16"),
        ("gemma4", torch.bfloat16, "float16"),
        ("qwen3_5", torch.bfloat16, "bfloat16"),
    ],
)
def test_a_recheck_gives_float32_from_the_files_own_weights(architecture, stored, running, tmp_path):
    model = make_model(architecture).to(stored)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # As published.
            weight.data = weight.data.float() + 0.013
    model.save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    adapter = save_adapter(tmp_path / "adapter", base) if architecture == "llama" else None
    narrow, wide = (load_engine(base, adapter=adapter, dtype=dtype) for dtype in (running, "float32"))
    rounded = answers(narrow, REQUESTS)
    again = [recheck(answer.prompt, answer.options) for answer in rounded]
    *exact, last = answers(narrow, [*again, REQUESTS[0]])
    assert_same_answers(exact, answers(wide, again))
    assert_same_answers(exact[:3], answers(wide, REQUESTS[:3]))
    assert [answer.prompt for answer in exact] == [answer.prompt for answer in rounded]
    assert last.logprobs != pytest.approx(exact[0].logprobs, abs=1e-4)


def test_a_recheck_holds_one_layer_in_float32_at_a_time(tmp_path):
    make_model().bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    exact, widened = load_engine(tmp_path, dtype="bfloat16").widened(torch.float32), []
    layers = exact.fast.stage.model.model.layers
    for layer in layers:
        layer.self_attn.register_forward_hook(
            lambda *_: widened.append([each.self_attn.q_proj.weight.dtype for each in layers].count(torch.float32))
        )
    answers(exact, REQUESTS[:1])
    assert widened == [1] * 4


@pytest.mark.parametrize("architecture", ["llama", "llama4_text"])
def test_a_streamed_model_uses_no_tensor_that_is_off_the_device(architecture):
    """The meta device stands in for a GPU."""
    model, meta, seen = make_model(architecture, tie_word_embeddings=False), torch.device("meta"), []
    stream(model, meta, torch.float16)
    tokens, head = torch.zeros(1, 3, dtype=torch.int64), model.get_output_embeddings()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].device))
    hidden = model.get_input_embeddings()(tokens)
    with reading(model, None, tokens[0].to(meta)):
        assert (head(hidden).device, seen, head.weight.device.type) == (meta, [meta], "cpu")
