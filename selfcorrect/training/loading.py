"""Loads the model that a job trains, and the reward model that scores its replies."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from transformers import AutoConfig, GenerationConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
)

from selfcorrect.common.errors import ModelError
from selfcorrect.models.chat.rendering import Chat, Unrenderable
from selfcorrect.models.chat.tokenizers import load_chat
from selfcorrect.models.layout import Location, adapters_inside
from selfcorrect.models.weights.adapters import adapter_weights, lora_config, with_adapter
from selfcorrect.models.weights.architectures import context_length
from selfcorrect.models.weights.loading import has_own_head, load_all
from selfcorrect.models.weights.tensors import open_adapter, open_weights
from selfcorrect.training.examples import Example
from selfcorrect.training.job import RewardModel, TrainingJob
from selfcorrect.training.trainee import PlacedModel
from selfcorrect.training.workers import WorkerGroup

_CLASSIFIERS = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def _load(classes: Any, weights: Location, dtype: str, *, has_new_head: bool = False, **settings: Any) -> Any:
    folder = weights.folder()
    config, stored = AutoConfig.from_pretrained(folder, trust_remote_code=False, **settings), open_weights(folder)
    if getattr(config, "tie_word_embeddings", False) and has_own_head(stored):
        config.tie_word_embeddings = False
    new_head = "score." if has_new_head else None
    model = load_all(classes[type(config)], config, stored, dtype=getattr(torch, dtype), new_head=new_head)
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def padded(chat: Chat) -> Chat:
    if chat.tokenizer.pad_token_id is None:
        chat.tokenizer.pad_token_id = chat.end_of_turn
    return chat


def load_base(job: TrainingJob, workers: WorkerGroup) -> PlacedModel:
    """Load the frozen reference model, against which RL measures its KL penalty."""
    model = _load(MODEL_FOR_CAUSAL_LM_MAPPING, job.base.weights, "float32").requires_grad_(False)
    return PlacedModel(workers.place(model.eval()), padded(job.base.chat()), job.settings.dtype, workers)


def load_trainee(job: TrainingJob, workers: WorkerGroup) -> PlacedModel:
    """Load the model to train. Full fine-tuning uses float32, since bfloat16 would round small updates away."""
    chat, rank = padded(job.base.chat()), job.settings.lora_rank
    dtype = job.settings.dtype if rank else "float32"
    if job.kind == "reward":
        options = {"num_labels": 1, "pad_token_id": chat.tokenizer.pad_token_id}
        model = _load(_CLASSIFIERS, job.base.weights, dtype, has_new_head=True, **options)
        # A random head would start with large, arbitrary preferences, which a short run would not unlearn.
        torch.nn.init.zeros_(model.score.weight)
        model.score.float()
    else:
        model = _load(MODEL_FOR_CAUSAL_LM_MAPPING, job.base.weights, dtype)
    if workers.device.type == "cuda":
        model.activation_checkpointing_enable({"use_reentrant": False})
    for dropout in (each for each in model.modules() if isinstance(each, torch.nn.Dropout)):
        dropout.p = 0
    if rank:
        torch.manual_seed(job.settings.seed % 2**32)
        task = "SEQ_CLS" if job.kind == "reward" else "CAUSAL_LM"
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task)
        )
    return PlacedModel(workers.place(model.eval()), chat, job.settings.dtype, workers)


class RewardScorer:
    def __init__(self, reward_model: PlacedModel) -> None:
        self._reward_model = reward_model

    @classmethod
    def load(cls, reward: RewardModel, dtype: str, workers: WorkerGroup) -> "RewardScorer":
        chat = padded(load_chat(reward.weights.folder()))
        options = {"num_labels": 1, "pad_token_id": chat.tokenizer.pad_token_id} if reward.adapter else {}
        if not reward.adapter and (inside := adapters_inside(reward.weights)):
            raise ModelError(f"the reward model has an adapter in {inside[0]}. Give that folder, or merge it")
        model = _load(_CLASSIFIERS, reward.weights, dtype, has_new_head=bool(reward.adapter), **options)
        if model.config.num_labels != 1:
            raise ModelError(f"the reward model has {model.config.num_labels} outputs, and needs one")
        if reward.adapter:
            folder = reward.adapter.folder()
            config, weights = lora_config(folder), adapter_weights(open_adapter(folder))
            if not any("score." in name for name in [*weights, *open_weights(reward.weights.folder())]):
                raise ModelError("neither the reward model's adapter nor its base has a head. Train it as SEQ_CLS")
            model = with_adapter(model, config, weights)
        if model.config.get_text_config().pad_token_id is None:  # Without it, a batch is refused.
            model.config.get_text_config().pad_token_id = chat.tokenizer.pad_token_id
        chat.tokenizer.pad_token_id = model.config.get_text_config().pad_token_id
        return cls(PlacedModel(workers.place(model.requires_grad_(False).eval()), chat, dtype, workers))

    def _tokens(self, example: Example) -> list[int]:
        try:
            tokens, _ = example.tokens(self._reward_model.chat)
        except Unrenderable:  # The reply spells one of this model's control tokens.
            tokens, _ = example._replace(reply="").tokens(self._reward_model.chat)
        if len(tokens) > (context_length(self._reward_model.model.config) or len(tokens)):
            raise ModelError(f"a conversation of {len(tokens):,} tokens does not fit the reward model's context")
        return tokens

    @torch.no_grad()
    def __call__(self, examples: Sequence[Example]) -> list[float]:
        tokens = list(map(self._tokens, examples))
        return [
            each
            for part in self._reward_model.workers.passes(len(tokens))
            for each in self._reward_model.scores(tokens[part]).tolist()
        ]
