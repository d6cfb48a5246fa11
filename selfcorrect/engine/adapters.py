"""Puts a LoRA adapter on a model or a shard, and makes sure that all of it took."""

import copy
import re
from pathlib import Path
from typing import Any

import torch

from selfcorrect.engine.shards import Shard, held_elsewhere
from selfcorrect.engine.weights import TEXT_MODEL_NAMES
from selfcorrect.errors import ModelError

_PLAIN_STARTS = (True, False, "gaussian")
_ROOT = "base_model.model."
_MULTIMODAL_PART = re.compile(r"\.(language_model|vision_tower|vision_model|visual|audio_tower)\.")


def _for_text_model(config: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An adapter that was trained on a whole multimodal model, under the names of its text model."""

    def renamed(name: str) -> str:
        for pattern, replacement in TEXT_MODEL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    own = {name.removeprefix(_ROOT): value for name, value in weights.items()}
    own = {renamed(name): value for name, value in own.items() if "language_model." in name or "lm_head." in name}
    if not own:
        raise ModelError("its adapter changes nothing in the text model")
    config.target_modules = {name.partition(".lora_")[0] for name in own if ".lora_" in name}
    config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {renamed(name): rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {renamed(name): alpha for name, alpha in config.alpha_pattern.items()}
    return {_ROOT + name: value for name, value in own.items()}


def _leave_out(config: Any, modules: list[str]) -> None:
    excluded = config.exclude_modules or []
    # peft takes either one pattern for whole names, or a list of their endings.
    patterns = [excluded] if isinstance(excluded, str) else [rf"(?:.*\.)?{re.escape(end)}" for end in excluded]
    config.exclude_modules = "|".join([*patterns, *map(re.escape, modules)])


def leaves_base_alone(folder: Path) -> bool:
    """Some adapters overwrite biases or embeddings, and some ways to start one subtract it from the weights."""
    import peft

    starts_apart = getattr(peft.PeftConfig.from_pretrained(str(folder)), "init_lora_weights", None) in _PLAIN_STARTS
    return starts_apart and all(".lora_" in name for name in peft.load_peft_weights(str(folder), device="cpu"))


def apply_adapter(model: Any, folder: Path, shard: Shard) -> None:
    """The adapter stays beside the weights. Merged into bfloat16 ones, a small update would vanish."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, peft.LoraConfig):
        raise ModelError(f"its adapter is of type {config.peft_type}, and only LoRA is supported")
    weights = peft.load_peft_weights(str(folder), device="cpu")
    if not hasattr(model.config, "text_config") and any(_MULTIMODAL_PART.search(name) for name in weights):
        weights = _for_text_model(config, weights)
    if elsewhere := held_elsewhere(model):
        weights = {name: value for name, value in weights.items() if not any(f".{each}." in name for each in elsewhere)}
        if not weights:
            return
        _leave_out(config, elsewhere)
    # The first shard has a copy of a tied head, which would not see the adapter replace it.
    tied = model.get_output_embeddings().weight if shard.rank > 0 and model.config.tie_word_embeddings else None
    before = None if tied is None else tied.clone()
    adapted = peft.get_peft_model(model, config)
    # peft loads what matches and says nothing of the rest, which leaves the base model's numbers.
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    report: Any = peft.set_peft_model_state_dict(adapted, dict(weights))
    if wrong := sorted({*(expected - weights.keys()), *report.unexpected_keys}):
        raise ModelError(f"{len(wrong)} weights of its adapter do not fit the base model, such as {wrong[0]}")
    if tied is not None and before is not None and not torch.equal(tied, before):
        raise ModelError("its adapter replaces tied embeddings, so it cannot be split into shards. Merge it first")
    head = model.get_output_embeddings()
    if shard.is_last and type(head) is not torch.nn.Linear:
        # Single rows of an adapted head cannot be worked out in float32, so all of it is.
        model.set_output_embeddings(copy.deepcopy(head).float())
