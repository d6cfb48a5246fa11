"""What the engine needs to know about a model's configuration."""

import copy
import re
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from selfcorrect.common.errors import ModelError

# Architectures in which tokens interact only inside transformers' attention interface, so that a mask can keep the
# branches of a token tree apart. They are listed because a wrong guess from the configuration would give wrong numbers,
# while a missing entry only costs speed. The tests compare each with the plain path.
TREE_ARCHITECTURES = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gemma4_unified_text",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "llama",
        "llama4_text",
        "ministral",
        "ministral3",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)
# Hybrids, whose recurrent layers would let branches see each other, and which can still be split by layers.
SPLIT_HYBRIDS = frozenset({"lfm2", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"})
# Checkpoints that hold a text model beside encoders of images or sound, which no request uses.
MULTIMODAL = frozenset({"gemma3", "gemma4", "gemma4_unified", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"})
# transformers gives these a causal model's head, but they attend in both directions unless configured as decoders.
_ENCODERS = frozenset({*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation", "cpmant", "xlnet"})
_NOT_CAUSAL_CLASS = re.compile("MaskedLM|Bidirectional|Diffusion")


def _scheme(config: Any) -> Any:
    own = getattr(config, "quantization_config", None) or getattr(config, "quantization", None)
    return own or getattr(config.get_text_config(), "quantization_config", None)


def quantisation_of(config: Any) -> str | None:
    """Return the quantisation method, if the model needs vLLM for it. gpt-oss's MXFP4 unpacks exactly to 16 bits."""
    if not (scheme := _scheme(config)):
        return None
    if not (method := scheme.get("quant_method") if isinstance(scheme, dict) else None):
        raise ModelError(
            "it is quantised in a way that its config.json does not name. Give the checkpoint that it was made from, "
            "or put it behind a server and use --served"
        )
    return None if (method, config.get_text_config().model_type) == ("mxfp4", "gpt_oss") else str(method)


def needs_vllm(method: str) -> str:
    return f"it is quantised ({method}), which only vLLM can run. Give --engine vllm, or the original checkpoint"


def unquantised(config: Any) -> Any:
    """Return the configuration of the model that a quantised one was made from."""
    config = copy.deepcopy(config)
    for part in config, config.get_text_config():
        vars(part).pop("quantization_config", None)
    return config


def _why_not_causal(config: Any) -> str | None:
    text = config.get_text_config()
    if name := next(filter(_NOT_CAUSAL_CLASS.search, config.architectures or ()), None):
        return f"its config.json names the class {name}"
    if getattr(config, "is_encoder_decoder", False):
        return "it has an encoder and a decoder"
    is_decoder = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    if text.model_type in _ENCODERS and not (is_decoder or getattr(text, "attn_type", None) == "uni"):
        return f"it is a {text.model_type} that is not configured as a decoder"
    # Where only images are seen in both directions, text is still causal.
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    if is_bidirectional or getattr(text, "is_causal", True) is False:
        return "its tokens attend in both directions"
    if any(getattr(part, "prefix_lm", False) for part in (text, getattr(text, "attn_config", None))):
        return "the tokens of its prompt attend in both directions"
    return None


def text_config(config: Any) -> Any:
    """Return the configuration of the text model that will run. Raise if it shows that the model cannot run."""
    if why := _why_not_causal(config):
        raise ModelError(f"it is not a causal language model: {why}. Give a model that predicts the next token")
    if method := quantisation_of(config):
        raise ModelError(needs_vllm(method))
    text = copy.deepcopy(config.get_text_config() if config.model_type in MULTIMODAL else config)
    if scheme := _scheme(config):
        text.quantization_config = scheme | {"dequantize": True}
    return text


def _has_recurrent_layers(config: Any) -> bool:
    return not set(config.layer_types) <= {"attention", "full_attention"}


def takes_tree(config: Any) -> bool:
    # Granite 4 names some models hybrids that have attention in every layer.
    is_only_attention = config.model_type == "granitemoehybrid" and not _has_recurrent_layers(config)
    return config.model_type in TREE_ARCHITECTURES or is_only_attention


def can_be_split(config: Any) -> bool:
    return takes_tree(config) or config.model_type in SPLIT_HYBRIDS


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def context_length(config: Any) -> int | None:
    """Return the most tokens that a conversation may have, or None if the model states no limit."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length LongRoPE changes its frequencies for the whole batch, short prompts included.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def end_tokens(config: Any) -> set[int]:
    ends = getattr(config, "eos_token_id", None)
    return set([ends] if isinstance(ends, int) else ends or [])


def key_shape(config: Any, layer: int) -> tuple[int, int]:
    """Return the number of key heads in one layer, and their size."""
    settings = config.per_layer_config[layer]
    heads = settings.num_attention_heads
    key_heads = getattr(settings, "num_key_value_heads", None) or heads
    return key_heads, getattr(settings, "head_dim", None) or settings.hidden_size // heads


def cache_values_per_token(config: Any, layers: range | None = None) -> int:
    """Return how many numbers these layers, by default all, cache for one token."""
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    caching = [n for n in layers or range(len(kinds)) if kinds[n] not in ("linear_attention", "conv")]
    return sum(2 * heads * size for heads, size in (key_shape(config, number) for number in caching))
