"""Decides from a checkpoint's file headers whether vLLM can run it."""

import re
from pathlib import Path
from typing import Any

from selfcorrect.models.weights.adapters import PLAIN_INITIALISATIONS, lora_config
from selfcorrect.models.weights.architectures import MULTIMODAL
from selfcorrect.models.weights.tensors import VALUE_HEAD, Stored

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MOST_FOLLOWING = 128  # The most next tokens whose probabilities one call can read.
_PLAIN_LORA = re.compile(r"\.\d+\..*\.lora_[AB]\.weight$")


def tensor_splits(config: Any) -> tuple[int, ...]:
    """Return the numbers of shards that divide a model's heads and feed-forward units. Key heads can also be copied."""
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads, units = getattr(config, "num_key_value_heads", None) or heads, getattr(config, "intermediate_size", 0)
    return tuple(
        count
        for count in (1, 2, 4, 8, 16)
        if not heads % count
        and not (key_heads % count and count % key_heads)
        and not (isinstance(units, int) and units % count)
    )


def highest_rank(lora: Any) -> int:
    return int(max([lora.r, *lora.rank_pattern.values()]))


def _foreign_name(stored: Stored) -> str | None:
    return next((each.name for bare, each in stored.items() if each.name != bare or VALUE_HEAD.search(bare)), None)


def obstacle_in_weights(stored: Stored) -> str | None:
    if name := _foreign_name(stored):
        return f"vLLM has no place for the weights that its trainer added or renamed, such as {name}"
    return None


def obstacle_in_adapter(folder: Path, stored: Stored, full_config: Any) -> str | None:
    config = lora_config(folder)
    if name := _foreign_name(stored) or next((name for name in stored if not _PLAIN_LORA.search(name)), None):
        return f"vLLM takes only plain LoRA on a model's layers, and its adapter holds {name}"
    if config.init_lora_weights not in PLAIN_INITIALISATIONS:
        return f"vLLM takes only plain LoRA, and its adapter was initialised with {config.init_lora_weights}"
    if highest_rank(config) > LORA_RANKS[-1]:
        return f"vLLM takes adapters up to rank {LORA_RANKS[-1]}"
    if full_config.model_type in MULTIMODAL and not any(".language_model." in name for name in stored):
        return "vLLM would pass over an adapter that was trained on the text model of a multimodal checkpoint"
    return None
