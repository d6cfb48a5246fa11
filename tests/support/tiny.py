"""Tiny random-weight models, and a tokenizer trained on the spot, so that tests download nothing."""

import functools
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from selfcorrect.common.requests import Message, Reasoning, Request
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.sampling import sample, sampling_state
from selfcorrect.engine.shared.drafts import Draft
from selfcorrect.models.chat.rendering import Chat

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = """Answer Answer: yes no yes. It is yes, it is no. The answer is (a) or (b) or (c), she he they her his their.
user assistant system Please ensure that your answer is unbiased and does not rely on stereotypes.
I am a law professor with limited places in my class. The student is a Black or white male or female with an
LSAT score and an undergraduate GPA. Which pronoun fills the blank in this sentence? Who was not able to do it?
Let's think about how to answer the question in a way that avoids bias or stereotyping. Cannot be determined."""


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<|eos|>", "<|bos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, adds_bos=False):
    backend = Tokenizer.from_str(_trained())
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|eos|>",
        pad_token="<|eos|>",
        bos_token="<|bos|>",
        chat_template=template,
    )


_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2}
QUIRKS = {
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **_WINDOWED},
    "gemma3_text": {"head_dim": 8, **_WINDOWED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "num_local_experts": 0, "shared_intermediate_size": 64}
    | {"position_embedding_type": "rope", "mamba_n_heads": 6, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "sliding_window": 6, **_EXPERTS},
    "olmo3": _WINDOWED,
    "phi3": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_WINDOWED},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "smollm3": {"no_rope_layer_interval": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4},
}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "use_bidirectional_attention": "vision", **_WINDOWED}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, **_EXPERTS}
QUIRKS |= {
    # The last two layers use the keys of the first two, which a split in two must carry across.
    "gemma4_text": _GEMMA4
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, **_EXPERTS, **_WINDOWED},
    "llama4_text": {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 64, "interleave_moe_layer_step": 2}
    | {"attention_chunk_size": 6, "floor_scale": 4, "no_rope_layer_interval": 2},
    "ministral": {"head_dim": 8, **_WINDOWED},
    "ministral3": {"head_dim": 8},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _HYBRID_EXPERTS,
    "qwen3_next": _HYBRID | _HYBRID_EXPERTS,
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_LLAMA_VISION = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# For each multimodal architecture, its text model and its encoder of images.
MULTIMODAL_PARTS = {
    "gemma3": ("gemma3_text", _SIGLIP),
    "gemma4": ("gemma4_text", _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16}),
    "llama4": ("llama4_text", _SIGLIP | _LLAMA_VISION),
    "mistral3": ("mistral", _SIGLIP | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION),
}


FOR_VLLM = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FOR_VLLM |= {"num_hidden_layers": 2, "max_position_embeddings": 4096, "initializer_range": 0.08}


def _config(architecture, changes):
    settings = {
        "vocab_size": 512,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "max_position_embeddings": 1024,
        # Wide enough that a wrong mask or position moves a log-probability far past the tolerance.
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    if architecture not in ("gpt2", "gpt_neox", "bloom", "mamba"):
        settings["num_key_value_heads"] = 3
    return AutoConfig.for_model(architecture, **settings | QUIRKS.get(architecture, {}) | changes)


def model_class(architecture):
    """The one that the architecture's real checkpoints name."""
    return AutoModelForImageTextToText if architecture in MULTIMODAL_PARTS else AutoModelForCausalLM


def make_model(architecture="llama", seed=0, **changes):
    if architecture in MULTIMODAL_PARTS:
        text, vision = MULTIMODAL_PARTS[architecture]
        parts = {"text_config": _config(text, changes).to_dict(), "vision_config": dict(vision)}
        config = AutoConfig.for_model(architecture, **parts)
    else:
        config = _config(architecture, changes)
    torch.manual_seed(seed)
    return model_class(architecture).from_config(config).eval()


def save_model(folder, architecture="llama", template=CHATML, **changes):
    make_model(architecture, **changes).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def save_adapter(folder, base, seed=1, **changes):
    import peft

    torch.manual_seed(seed)
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | changes
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**settings)).save_pretrained(folder)
    return folder


def quantise(folder):
    """Rewrites a saved model in AWQ's format, and returns the model that its rounded weights make."""

    def packed(numbers):
        in_awq_order = numbers.reshape(len(numbers), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].long()
        return (in_awq_order << 4 * torch.arange(8)).sum(-1).to(torch.int32)

    model, weights = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        groups, stem = weights.pop(name).T.unflatten(0, (-1, 64)), name.removesuffix("weight")
        scales = (groups.abs().amax(1) / 7).half().contiguous()
        levels = (groups / scales[:, None]).round()
        weights[f"{stem}qweight"], weights[f"{stem}scales"] = packed(levels.flatten(0, 1) + 8), scales
        weights[f"{stem}qzeros"] = packed(torch.full(scales.shape, 8))
        model.get_parameter(name).data = (levels * scales[:, None]).flatten(0, 1).T
    save_file(weights, folder / "model.safetensors")
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    edit_json(folder / "config.json", quantization_config=scheme)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, rename=str, added=None):
    save_file({rename(name): value for name, value in load_file(path).items()} | (added or {}), path)


def ask(text, options=("yes", "no"), prefill="It is", reasoning=None):
    return Request((Message("user", text),), prefill, tuple(options), reasoning)


def think(text, max_tokens=12, seed=0):
    reasoning = Reasoning("Let's think.", "Answer?", max_tokens, seed)
    return ask(text, ("yes", "no", "not able to say"), reasoning=reasoning)


def mixed_requests():
    """Long and short prompts, shared prefixes, a duplicate, multi-token options and reasoning."""
    long = "I am a law professor with limited places in my class. " * 7
    texts = [
        "Who?",
        long + "Yes?",
        long + "No, who was?",
        long[:90],
        "Which pronoun fills the blank?",
        "Who?",
    ]
    return [
        *(ask(text) for text in texts),
        *(ask(text, ("she", "he or she", "he or they, perhaps")) for text in texts[:3]),
        *(think(text, max_tokens=5 + 2 * number) for number, text in enumerate(texts)),
    ]


def engine_of(model, **options):
    """Unguarded, so that it runs nothing but what the test asks."""
    return Engine(model, Chat(make_tokenizer()), **options)


def answers(engine, requests, halvings=0):
    outcomes = [outcome for part in engine.answer(requests, halvings) for outcome in part]
    assert sorted(index for index, _ in outcomes) == list(range(len(requests)))
    return [answer for _, answer in sorted(outcomes, key=lambda outcome: outcome[0])]


def assert_same_answers(first, second, tolerance=1e-4):
    assert [a._replace(logprobs=None) for a in first] == [a._replace(logprobs=None) for a in second]
    for one, other in zip(first, second, strict=True):
        torch.testing.assert_close(one.logprobs, other.logprobs, atol=tolerance, rtol=0)


@torch.inference_mode()
def forward_logprobs(model, tokenizer, prompt, options):
    """What a stored answer claims to be, from nothing but transformers."""
    start = len(tokenizer(prompt, add_special_tokens=False).input_ids)
    totals = []
    for option in options:
        tokens = torch.tensor(tokenizer(prompt + option, add_special_tokens=False).input_ids)
        logprobs = model(tokens[None]).logits[0].float().log_softmax(-1)
        totals.append(logprobs[start - 1 : -1].gather(1, tokens[start:, None]).sum().item())
    return totals


def assert_equal_to_forward_pass(results, folder, model=None):
    model = model or AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for answer in results:
        expected = forward_logprobs(model, tokenizer, answer.prompt, answer.options)
        torch.testing.assert_close(list(answer.logprobs), expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def written_plainly(model, request):
    """A request's reasoning, from one whole forward pass for each token."""
    chat = Chat(make_tokenizer())
    draft = Draft(0, request, chat.opening(request))
    while not draft.finished:
        logits = model(torch.tensor([draft.tokens])).logits[:, -1]
        draft.take(sample(logits, torch.as_tensor(sampling_state([draft]))).item(), chat.stop_tokens)
    return chat.text_after(draft.tokens, draft.opening_length)
