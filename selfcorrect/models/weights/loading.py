"""Loads a checkpoint's text model, or one shard of it, and checks that no weight is missing or unused."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.import_utils import is_accelerate_available

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.weights.architectures import MULTIMODAL, can_be_split, text_config
from selfcorrect.models.weights.files import SINGLE_FILES
from selfcorrect.models.weights.shards import Shard, held_elsewhere, shard_class
from selfcorrect.models.weights.tensors import VALUE_HEAD, Stored, open_weights

# Where multimodal checkpoints keep the text model's weights, and what it calls them itself.
TEXT_MODEL_NAMES = {
    r"^(?:model\.)?language_model\.(?:model\.|(?!lm_head))": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_HARMLESS = re.compile(
    rf"{VALUE_HEAD.pattern}"
    # Encoders of images and sound, and heads that draft tokens ahead.
    r"|^(?:model\.)?(?:vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\."
    # Constants that older libraries saved.
    r"|\.(?:masked_bias|causal_mask|inv_freq|position_ids|_extra_state|(?:attn|attention)\.bias)$"
)
_HEAD = re.compile(r"(?<![^.])(?:lm_head|embed_out)\.weight$")
_EMBEDDINGS = re.compile(r"(?<![^.])(?:embed_tokens|embed_in|wte|word_embeddings|embeddings?)\.weight$")
META = torch.device("meta")


@contextmanager
def reading_files() -> Iterator[None]:
    """Silence transformers, and report any failure to read a model's files as a `ModelError`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Damaged files surface as many types, from several libraries.
        raise ModelError(f"it does not load: {describe(error)}") from error


def _head_and_embeddings(stored: Stored) -> list[str | None]:
    names = [name for name in stored if not _HARMLESS.search(name)]
    return [next(filter(pattern.search, names), None) for pattern in (_HEAD, _EMBEDDINGS)]


def has_own_head(stored: Stored) -> bool:
    """Return whether the files hold a head that differs from the embeddings.

    It is used even if the config ties them.
    """
    head, embeddings = _head_and_embeddings(stored)
    return head is not None and embeddings is not None and not stored[head].equals(stored[embeddings])


def _check_all_loaded(report: dict[str, Any], model: Any, new_head: str | None) -> None:
    """Raise if a weight is missing, unused or of the wrong shape. transformers would only warn."""
    if misfits := sorted(report["mismatched_keys"]):
        name, found, wanted = misfits[0]
        raise ModelError(
            f"{len(misfits)} of its weights do not have the shape that its config.json gives: {name} is "
            f"{list(found)}, and should be {list(wanted)}. Use the config.json that was saved with them, and gather "
            "weights that a trainer has split before saving"
        )
    # Files may leave out the prefix of the model's trunk.
    elsewhere = tuple(f"{name.removeprefix(f'{model.base_model_prefix}.')}." for name in held_elsewhere(model))
    unused = sorted(
        name
        for name in report["unexpected_keys"]
        if not _HARMLESS.search(name)
        and not name.removeprefix(f"{model.base_model_prefix}.").startswith(elsewhere)
        and not (new_head and _HEAD.search(name))
    )
    if any(".lora_" in name for name in unused):
        raise ModelError("its weights have an adapter's mixed in. Save what peft's merge_and_unload() returns")
    if any(name.startswith("score.") for name in unused):
        raise ModelError("it is a reward model or a critic, since its weights hold score.weight. Give the policy")
    if missing := sorted(name for name in report["missing_keys"] if not (new_head and name.startswith(new_head))):
        fix = "Save it again with save_pretrained, beside its own config.json"
        if len(missing) == 1 and _HEAD.search(missing[0]):
            fix = "If its head is tied to its embeddings, set tie_word_embeddings to true in its config.json"
        elif missing == ["score.weight"]:
            fix = "A reward model must be a sequence classifier"
        instead = f", and hold {unused[0]}, which has no place in it" if unused else ""
        raise ModelError(f"its files lack {len(missing)} of its weights, such as {missing[0]}{instead}. {fix}")
    if unused:
        raise ModelError(
            f"{len(unused)} of its weights would go unused, such as {unused[0]}, since its config.json has no place "
            "for them. Correct config.json, or save the model without them"
        )


def load_all(
    loader: Any, config: Any, stored: Stored, *, blank: bool = False, new_head: str | None = None, **options: Any
) -> Any:
    """Call `from_pretrained`, and raise if a weight is missing or unused. A `blank` model gets shapes and no values.

    The weights whose names begin with `new_head` replace the language model's head, and may be missing.
    """
    if (named := getattr(config, "transformers_weights", None)) and not named.startswith(SINGLE_FILES[0]):
        raise ModelError(f"its config.json has its weights in {named}. Rename that file to {SINGLE_FILES[0]}")
    if loader.config_class is config.sub_configs.get("text_config"):  # transformers' Auto classes do the same.
        config = config.get_text_config()
    tensors = {name: each.blank() if blank else each.read() for name, each in stored.items()}
    if blank:
        options |= {"device_map": META, "use_kernels": False}
    model, report = loader.from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    _check_all_loaded(report, model, new_head)
    if blank:  # Without values to compare, transformers leaves a weight and its saved copy apart.
        model.tie_weights()
    elif apart := model.get_expanded_tied_weights_keys(all_submodels=True).keys() - model.all_tied_weights_keys.keys():
        raise ModelError(
            f"its config.json ties {min(apart)} to another weight, and they differ. Set tie_word_embeddings to false"
        )
    return model


def running_config(full_config: Any, stored: Stored) -> Any:
    """Return the configuration of the text model, with its head untied if the weights have a separate one."""
    config = text_config(full_config)
    if full_config.model_type in MULTIMODAL:
        # Either configuration may be the one that says so.
        config.tie_word_embeddings = config.tie_word_embeddings or getattr(full_config, "tie_word_embeddings", False)
        config.eos_token_id = getattr(full_config, "eos_token_id", None) or config.eos_token_id
    if getattr(config, "tie_word_embeddings", False) and has_own_head(stored):
        config.tie_word_embeddings = False
    return config


def build_model(full_config: Any, stored: Stored, dtype: torch.dtype, shard: Shard, device: torch.device) -> Any:
    """Build a model, or one shard, from stored tensors. On the meta device, this needs only the files' headers."""
    config = running_config(full_config, stored)
    loader: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if shard.count > 1:
        if not can_be_split(config):
            raise ModelError(f"the {config.model_type} architecture cannot be split into shards")
        loader = shard_class(loader, shard, dtype)
        head, embeddings = _head_and_embeddings(stored)
        if head and not embeddings and config.tie_word_embeddings:  # Either of two tied weights may be the one saved.
            with META:
                blank = AutoModelForCausalLM.from_config(copy.deepcopy(config))
            stored = stored | dict.fromkeys(blank.all_tied_weights_keys.values(), stored[head])
    return load_all(
        loader,
        config,
        stored,
        blank=device == META,
        dtype=dtype,
        # Without accelerate, the weights pass through the host's memory.
        device_map=device if device.type == "cuda" and is_accelerate_available() else None,
        # transformers' default attention refuses capped attention logits.
        attn_implementation="eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None,
        key_mapping=TEXT_MODEL_NAMES if full_config.model_type in MULTIMODAL else None,
    )


def read_model(folder: Path, dtype: torch.dtype, shard: Shard, device: torch.device) -> Any:
    """Load a model with transformers' own attention, so that it can serve as the reference."""
    full_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = build_model(full_config, open_weights(folder), dtype, shard, device)
    if getattr(text_config(full_config), "quantization_config", None):
        for weight in model.parameters():  # They are unpacked into bfloat16, whatever was asked for.
            weight.data = weight.data.to(dtype)
    return model.to(device).eval()


def over_same_weights(model: Any) -> Any:
    """Return a copy of a model that shares its tensors, so that an adapter or a fast path can change its modules."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})
