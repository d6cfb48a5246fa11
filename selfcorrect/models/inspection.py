"""Builds a model from its files' headers alone, to learn its size and to refuse one that would not load completely."""

import copy
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from transformers.modeling_utils import str_to_torch_dtype

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.common.files import digest
from selfcorrect.models import hub_headers
from selfcorrect.models.footprint import Footprint
from selfcorrect.models.hub import HubFiles
from selfcorrect.models.layout import Location
from selfcorrect.models.weights.adapters import adapter_weights, fit_adapter, lora_config
from selfcorrect.models.weights.architectures import (
    MULTIMODAL,
    cache_values_per_token,
    can_be_split,
    context_length,
    end_tokens,
    quantisation_of,
    takes_tree,
    text_config,
    unquantised,
)
from selfcorrect.models.weights.files import ADAPTER_FILES, weight_sets
from selfcorrect.models.weights.loading import META, build_model, reading_files, running_config
from selfcorrect.models.weights.shards import Shard, layer_list
from selfcorrect.models.weights.tensors import VALUE_HEAD, Stored, StoredTensor, open_adapter, open_weights, unwrapped
from selfcorrect.models.weights.vllm_support import obstacle_in_adapter, obstacle_in_weights, tensor_splits

# The checkpoints of one run have the same configuration and shapes, so their model is built only once.
_blanks: dict[str, Any] = {}
_vocabularies: dict[str, int] = {}
_OVERFLOWING, _QWEN2_OVERFLOWS_FROM = ("gemma2", "gemma3", "gemma3_text", "glm4", "gpt_oss"), 70e9


@dataclass(frozen=True)
class Architecture:
    """What a checkpoint's configuration and tensor shapes say about it."""

    name: str
    footprint: Footprint
    context: int | None
    takes_tree: bool
    vocabulary: int | None
    classes: tuple[str, ...] = ()  # The `architectures` in its config.json.
    end_tokens: frozenset[int] = frozenset()  # The engines read these from its config.json themselves.
    is_multimodal: bool = False
    quantisation: str | None = None
    tensor_splits: tuple[int, ...] = (1,)
    vllm_obstacle: str | None = None  # Why vLLM would misread its files, if it would.

    @property
    def overflows_float16(self) -> bool:
        """Whether this architecture is known to overflow float16. vLLM refuses most of these in float16."""
        return self.name in _OVERFLOWING or (self.name == "qwen2" and self.footprint.parameters > _QWEN2_OVERFLOWS_FROM)

    def dtype_for(self, asked: str, wide: Callable[[], str]) -> str:
        """Return the dtype that was asked for, unless the model cannot run in it.

        `wide` gives float16's replacement.
        """
        if asked == "float32" and self.quantisation:
            return "bfloat16"  # vLLM's code for quantised weights computes in 16 bits.
        return wide() if asked == "float16" and self.overflows_float16 else asked


def _from_hub(location: HubFiles, names: list[str]) -> Stored | None:
    def stored(tensor: hub_headers.RemoteTensor) -> StoredTensor:
        def first_bytes() -> torch.Tensor:
            return torch.tensor(list(tensor.first_bytes()), dtype=torch.uint8)

        return StoredTensor(tensor.name, tensor.shape, str_to_torch_dtype[tensor.dtype], first_bytes)

    tensors = hub_headers.tensors_in(location, names)
    return None if tensors is None else unwrapped(map(stored, tensors))


def _stored_weights(location: Location) -> Stored | None:
    """Return the tensors in the weight files, or None if they cannot be listed without downloading them."""
    if isinstance(location, HubFiles) and location.missing():
        sets = weight_sets(location.names, location.path_of)
        return _from_hub(location, sets[0]) if sets else None
    return open_weights(location.folder(), mapped=False)


def _stored_adapter(location: Location) -> Stored | None:
    if isinstance(location, HubFiles) and location.missing():
        return _from_hub(location, [name for name in ADAPTER_FILES if name in location.names][:1])
    return open_adapter(location.folder())


def _cannot_build(error: Exception) -> ModelError:
    return ModelError(
        f"transformers {transformers.__version__} cannot build a causal language model from its "
        f"config.json ({describe(error, 160)})"
    )


def _configuration(text: bytes) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        settings = json.loads(text)
        full_config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config(unquantised(full_config)))]
        quantisation_of(full_config)
    except ModelError:
        raise
    except Exception as error:  # A configuration is checked by code that raises many types.
        raise _cannot_build(error) from error
    return full_config


def _blank_model(full_config: Any, stored: Stored | None) -> Any:
    if quantisation_of(full_config):  # A quantised model's size is that of the model it was made from.
        full_config, stored = unquantised(full_config), None
    config = running_config(full_config, stored or {})
    # Packed weights can be checked against the model only when they are unpacked.
    if stored is not None and not getattr(config, "quantization_config", None):
        with reading_files():
            return build_model(full_config, stored, torch.float32, Shard(), META)
    try:
        with META:
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise _cannot_build(error) from error


def _shapes(stored: Stored | None) -> object:
    return stored and {name: tensor.shape for name, tensor in stored.items()}


def _vocabulary_with(adapter: Location, stored: Stored | None, blank: Any, blank_key: str) -> int | None:
    with reading_files():
        config = lora_config(adapter.folder())
    if stored is None:
        return None
    key = digest(blank_key, _shapes(stored), (adapter.folder() / "adapter_config.json").read_text("utf-8"))
    if key not in _vocabularies:
        config.init_lora_weights = True  # Other initialisations need the base model's values.
        with reading_files(), warnings.catch_warnings(action="ignore"):  # peft warns of copying into meta tensors.
            fit_adapter(model := copy.deepcopy(blank), config, adapter_weights(stored, blank=True))
        _vocabularies[key] = model.config.get_text_config().vocab_size
    return _vocabularies[key]


def _footprint(model: Any) -> Footprint:
    parameters = model.num_parameters()
    if not can_be_split(model.config):
        return Footprint(parameters, 0, 1)
    layers = layer_list(model)
    outside_layers = parameters - sum(each.numel() for each in layers.parameters())
    return Footprint(parameters, outside_layers, len(layers), cache_values_per_token(model.config))


def blank_model(weights: Location) -> Any:
    """Return the checkpoint's text model on the meta device, with shapes and no values."""
    return _blank_model(_configuration((weights.folder() / "config.json").read_bytes()), _stored_weights(weights))


def inspect(weights: Location, adapter: Location | None) -> tuple[Architecture, list[str]]:
    """Return a checkpoint's architecture, and the notes on its weights that its results should carry."""
    text = (weights.folder() / "config.json").read_bytes()
    full_config, stored = _configuration(text), _stored_weights(weights)
    stated, running = (
        getattr(running_config(unquantised(full_config), each), "tie_word_embeddings", False)
        for each in ({}, stored or {})
    )
    if (key := digest(text.hex(), _shapes(stored), running)) not in _blanks:
        _blanks[key] = _blank_model(full_config, stored)
    model, names, notes = _blanks[key], list(stored or ()), []
    in_adapter = _stored_adapter(adapter) if adapter else None
    if stated != running:
        notes.append("Its config.json ties the head to the embeddings, but it has its own, which runs and is counted.")
    vocabulary = own_vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    if adapter:
        names += in_adapter or ()
        vocabulary = _vocabulary_with(adapter, in_adapter, model, key)
        if vocabulary not in (None, own_vocabulary):
            notes.append(
                f"Its adapter takes the vocabulary from {own_vocabulary:,} tokens to {vocabulary:,}. "
                "Its size is given as its base's."
            )
    if any(map(VALUE_HEAD.search, names)):
        notes.append("Its value head plays no part in answers, and is neither loaded nor counted.")
    config = model.config
    kind = json.loads(text)["model_type"]
    footprint = _footprint(model)
    if method := quantisation_of(full_config):
        used = weight_sets(weights.names, weights.folder().joinpath)[0]
        footprint = replace(
            footprint, quantised_bytes=sum(each.num_bytes for each in weights.files if each.name in used)
        )
        notes.append(
            f"It is quantised ({method}), and is measured as it runs. Its size is that of the model it was made from, "
            "and its intervals leave out rounding."
        )
    architecture = Architecture(
        kind,
        footprint,
        context_length(config),
        takes_tree(config),
        vocabulary,
        classes=tuple(full_config.architectures or ()),
        end_tokens=frozenset(end_tokens(config.get_text_config())),
        is_multimodal=kind in MULTIMODAL,
        quantisation=method,
        tensor_splits=tensor_splits(config),
        vllm_obstacle=obstacle_in_weights(stored or {})
        or (obstacle_in_adapter(adapter.folder(), in_adapter or {}, full_config) if adapter else None),
    )
    return architecture, notes
