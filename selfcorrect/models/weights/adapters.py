"""Applies a LoRA adapter to a model or a shard, and checks that every one of its weights was loaded."""

import copy
import re
from pathlib import Path
from typing import Any

import torch

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.weights.loading import TEXT_MODEL_NAMES
from selfcorrect.models.weights.shards import Shard, held_elsewhere
from selfcorrect.models.weights.tensors import VALUE_HEAD, Stored, open_adapter

PLAIN_INITIALISATIONS = (True, False, "gaussian")
# These initialisations leave the base's weights as they are.
_KEEP_BASE = (*PLAIN_INITIALISATIONS, "eva", "orthogonal", "mica", "nora")
# These subtract a part that follows from the weights alone, so peft subtracts the same part when it loads the adapter.
_REPEATABLE = ("pissa", "olora")
_ROOT = "base_model.model."
_MULTIMODAL_PART = re.compile(r"\.(language_model|vision_tower|vision_model|visual|audio_tower)\.")
_TOKENS = "trainable_tokens_delta"
_SAVE_EMBEDDINGS = "Save the adapter with save_embedding_layers=True, or merge it"


def _for_text_model(config: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename the weights of an adapter that was trained on a multimodal model, so that they fit its text model."""

    def renamed(name: str) -> str:
        for pattern, replacement in TEXT_MODEL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    text_weights = {name.removeprefix(_ROOT): value for name, value in weights.items()}
    text_weights = {
        renamed(name): value for name, value in text_weights.items() if "language_model." in name or "lm_head." in name
    }
    if not text_weights:
        raise ModelError("its adapter changes nothing in the text model")
    config.target_modules = {name.partition(".lora_")[0] for name in text_weights if ".lora_" in name}
    config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {renamed(name): rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {renamed(name): alpha for name, alpha in config.alpha_pattern.items()}
    return {_ROOT + name: value for name, value in text_weights.items()}


def _leave_out(config: Any, modules: list[str]) -> None:
    excluded = config.exclude_modules or []
    # peft takes either one pattern for whole names, or a list of their endings.
    patterns = [excluded] if isinstance(excluded, str) else [rf"(?:.*\.)?{re.escape(end)}" for end in excluded]
    config.exclude_modules = "|".join([*patterns, *map(re.escape, modules)])
    if isinstance(tokens := config.trainable_token_indices, dict):
        held = {name: each for name, each in tokens.items() if not any(other.endswith(name) for other in modules)}
        config.trainable_token_indices = held or None


def _initialisation(config: Any) -> bool | str:
    start = config.init_lora_weights
    return start.lower() if isinstance(start, str) else bool(start)


def lora_config(folder: Path) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, peft.LoraConfig):
        raise ModelError(f"its adapter is of type {config.peft_type}, and only LoRA is supported. Merge it first")
    if config.alora_invocation_tokens:
        raise ModelError("its adapter is an activated LoRA, which acts on part of a prompt only and is not supported")
    if not config.lora_alpha and not config.alpha_pattern:  # verl's merger writes it so.
        raise ModelError(
            "its adapter_config.json has a lora_alpha of 0, so the adapter would do nothing. "
            "Set it to the value that was used in training"
        )
    if _initialisation(config) not in (*_KEEP_BASE, *_REPEATABLE):
        # Fast PiSSA draws a random SVD, CorDA, Astra and LoRA-GA depend on data, and LoftQ on a quantiser.
        raise ModelError(
            f"its adapter was initialised with {config.init_lora_weights}, which changes the base's weights in a way "
            "that cannot be repeated from its files. Where it was trained, save what merge_and_unload() returns or, "
            "except for LoftQ, convert it with save_pretrained(..., path_initial_model_for_weight_conversion=...). If "
            "the changed base was saved, name that in its adapter_config.json, and set init_lora_weights to true"
        )
    return config


def adapter_weights(stored: Stored, *, blank: bool = False) -> dict[str, torch.Tensor]:
    return {
        name: each.blank() if blank else each.read() for name, each in stored.items() if not VALUE_HEAD.search(name)
    }


def leaves_base_alone(folder: Path) -> bool:
    """Return whether applying an adapter leaves the base model's weights unchanged.

    Some adapters overwrite biases or embeddings, and some initialisations subtract from the weights.
    """
    config = lora_config(folder)
    # KaSA cuts the smallest singular values out of the weights, however it is initialised.
    starts_apart = _initialisation(config) in _KEEP_BASE and not getattr(config, "kasa_config", None)
    return starts_apart and all(".lora_" in name or VALUE_HEAD.search(name) for name in open_adapter(folder))


def _saved_copy(model: Any, layer: Any, weights: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """Return an adapter's own copy of the embeddings or the head, if it has one."""
    name = next((name for name, module in model.named_modules() if module is layer), "")
    places = ("", "base_layer.", "token_adapter.base_layer.")
    return next((weights[key] for place in places if (key := f"{_ROOT}{name}.{place}weight") in weights), None)


def _resize_vocabulary(model: Any, config: Any, weights: dict[str, torch.Tensor]) -> None:
    """Resize the vocabulary to its size in training.

    transformers' own method fails on a shard, and adds random rows.
    """
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    saved = [_saved_copy(model, layer, weights) for layer in layers]
    text = model.config.get_text_config()
    rows = next((len(each) for each in saved if each is not None), text.vocab_size)
    tokens = config.trainable_token_indices or []
    if any(token >= rows for each in (tokens.values() if isinstance(tokens, dict) else [tokens]) for token in each):
        raise ModelError(f"its adapter trains tokens that the base model lacks. {_SAVE_EMBEDDINGS}")
    if rows == text.vocab_size:
        return
    is_one_matrix = text.tie_word_embeddings and (config.ensure_weight_tying or not config.modules_to_save)
    if saved[0] is None or (saved[-1] is None and not is_one_matrix):
        raise ModelError(f"its adapter resizes only one of the embeddings and the head. {_SAVE_EMBEDDINGS}")
    resized: dict[torch.Tensor, torch.nn.Parameter] = {}
    for layer in layers:
        for name, old in list(layer.named_parameters(recurse=False)):
            # New rows are NaN, so that one which the adapter does not fill cannot go unnoticed.
            new = torch.cat([old[:rows], old.new_full((max(0, rows - len(old)), *old.shape[1:]), torch.nan)])
            setattr(layer, name, resized.setdefault(old, torch.nn.Parameter(new.detach())))
        setattr(layer, "out_features" if isinstance(layer, torch.nn.Linear) else "num_embeddings", rows)
    text.vocab_size = rows


def with_adapter(model: Any, config: Any, weights: dict[str, torch.Tensor]) -> Any:
    """Return a peft model that wraps `model`, which may be one shard."""
    import peft

    _resize_vocabulary(model, config, weights)
    if elsewhere := held_elsewhere(model):
        weights = {name: value for name, value in weights.items() if not any(f".{each}." in name for each in elsewhere)}
        if not weights:
            return model
        _leave_out(config, elsewhere)
        if isinstance(config.trainable_token_indices, list) and not any(_TOKENS in name for name in weights):
            config.trainable_token_indices = None
    config.base_model_name_or_path = None  # peft would warn that the model at hand has another name.
    adapted = peft.get_peft_model(model, config)
    # peft silently skips weights that do not match, which would give the base model's answers.
    wrong = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - weights.keys()
    fix = "Check the base model and the settings in its adapter_config.json"
    try:
        report: Any = None if wrong else peft.set_peft_model_state_dict(adapted, dict(weights))
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ModelError(f"its adapter's shapes do not fit the base model ({describe(error)}). {fix}") from error
    if wrong := wrong or {name for name in report.unexpected_keys if not _is_second_copy(name, weights)}:
        raise ModelError(f"{len(wrong)} weights of its adapter do not fit the base model, such as {min(wrong)}. {fix}")
    return adapted


def _is_second_copy(name: str, weights: dict[str, torch.Tensor]) -> bool:
    """Return whether this is one of the copies that peft saves with resized embeddings, and never reads."""
    if not (name.endswith(_TOKENS) or ".modules_to_save." in name) or (value := weights.get(name)) is None:
        return False
    others = (each for other, each in weights.items() if other != name and each.shape == value.shape)
    return any(value.is_meta or torch.equal(value, each) for each in others)


def fit_adapter(model: Any, config: Any, weights: dict[str, torch.Tensor]) -> None:
    if not hasattr(model.config, "text_config") and any(_MULTIMODAL_PART.search(name) for name in weights):
        weights = _for_text_model(config, weights)
    with_adapter(model, config, weights)


def apply_adapter(model: Any, folder: Path, shard: Shard) -> None:
    """Apply an adapter without merging it. Merged into bfloat16 weights, a small update would be rounded away."""
    weights = adapter_weights(open_adapter(folder))
    # The first shard has a copy of a tied head, which would not see the adapter replace it.
    head, in_first_shard = model.get_output_embeddings(), None
    config = lora_config(folder)
    has_head_apart = "lm_head" in (config.modules_to_save or ())
    if shard.rank > 0 and model.config.tie_word_embeddings and not has_head_apart:
        saved = _saved_copy(model, model.get_input_embeddings(), weights)
        in_first_shard = head.weight.clone() if saved is None else saved.to(head.weight)
    fit_adapter(model, config, weights)
    if in_first_shard is not None and not torch.equal(head.weight, in_first_shard):
        raise ModelError("its adapter replaces tied embeddings, so it cannot be split into shards. Merge it first")
    head = model.get_output_embeddings()
    if shard.is_last and type(head) is not torch.nn.Linear:
        # Single rows of an adapted head cannot be computed in float32, so the whole head is.
        model.set_output_embeddings(copy.deepcopy(head).float())
