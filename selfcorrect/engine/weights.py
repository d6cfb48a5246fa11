"""Reads a checkpoint's text model, or one shard of it, and makes sure that every weight arrived."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.import_utils import is_accelerate_available

from selfcorrect.engine.architectures import MULTIMODAL, can_be_split, text_config
from selfcorrect.engine.shards import Shard, shard_class
from selfcorrect.errors import ModelError

# Where multimodal checkpoints keep the text model's weights, and what it calls them itself.
TEXT_MODEL_NAMES = {
    r"^(?:model\.)?language_model\.(?:model\.|(?!lm_head))": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


def read_model(folder: Path, dtype: torch.dtype, shard: Shard, device: torch.device) -> Any:
    """With transformers' own attention, so that it can serve as the reference."""
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config, is_multimodal = text_config(whole), whole.model_type in MULTIMODAL
    if is_multimodal:
        # Either configuration may be the one that says so. A head that the files do hold is left untied.
        config.tie_word_embeddings = config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)
        config.eos_token_id = getattr(whole, "eos_token_id", None) or config.eos_token_id
    loader: Any = AutoModelForCausalLM
    if shard.count > 1:
        if not can_be_split(config):
            raise ModelError(f"the {config.model_type} architecture cannot be split into shards")
        loader = shard_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], shard, dtype)
    model, report = loader.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        # Without accelerate, the weights pass through the host's memory.
        device_map=device if device.type == "cuda" and is_accelerate_available() else None,
        # transformers' default attention refuses capped attention logits.
        attn_implementation="eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None,
        key_mapping=TEXT_MODEL_NAMES if is_multimodal else None,
        output_loading_info=True,
    )
    # transformers fills missing weights with random ones, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    if getattr(config, "quantization_config", None):
        for weight in model.parameters():  # They are unpacked into bfloat16, whatever was asked for.
            weight.data = weight.data.to(dtype)
    return model.to(device).eval()


def over_same_weights(model: Any) -> Any:
    """Adapters and fast paths change a model's modules, so each gets its own, over the same tensors."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})
