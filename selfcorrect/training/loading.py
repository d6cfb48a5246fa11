"""Loads what a job trains, and the reward model that judges it."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from selfcorrect.engine.architectures import context_length
from selfcorrect.engine.chat import Chat, Unrenderable
from selfcorrect.engine.tokenizers import load_chat
from selfcorrect.errors import ModelError
from selfcorrect.models.checkpoint import Location
from selfcorrect.training.examples import Example
from selfcorrect.training.job import Job, RewardModel


def _load(loader: Any, weights: Location, dtype: str, *, has_new_head: bool = False, **options: Any) -> Any:
    model, report = loader.from_pretrained(
        weights.folder(), dtype=getattr(torch, dtype), output_loading_info=True, trust_remote_code=False, **options
    )
    # transformers fills missing weights with random ones, and only warns.
    if missing := [name for name in report["missing_keys"] if not (has_new_head and name.startswith("score."))]:
        raise ModelError(f"the files in {weights.folder()} lack {len(missing)} weights, such as {min(missing)}")
    return model


def padded(chat: Chat) -> Chat:
    if chat.tokenizer.pad_token_id is None:
        chat.tokenizer.pad_token_id = chat.end_of_turn
    return chat


def load_trainee(job: Job, chat: Chat) -> Any:
    """In bfloat16, small updates to the weights themselves would be rounded away."""
    dtype = job.settings.dtype if job.settings.lora_rank else "float32"
    if job.kind != "reward":
        return _load(AutoModelForCausalLM, job.base.weights, dtype)
    options = {"num_labels": 1, "pad_token_id": chat.tokenizer.pad_token_id}
    model = _load(AutoModelForSequenceClassification, job.base.weights, dtype, has_new_head=True, **options)
    # A random head would start with large, arbitrary preferences, which a short run would not unlearn.
    torch.nn.init.zeros_(model.score.weight)
    model.score.float()
    return model


class Judge:
    """Scores one conversation at a time, so that no reward depends on padding."""

    def __init__(self, model: Any, chat: Chat, dtype: str) -> None:
        self._model, self._chat, self._is_bfloat16 = model.eval(), chat, dtype == "bfloat16"

    @classmethod
    def load(cls, reward: RewardModel, dtype: str, device: torch.device) -> "Judge":
        chat = padded(load_chat(reward.weights.folder()))
        options = {"num_labels": 1, "pad_token_id": chat.tokenizer.pad_token_id} if reward.adapter else {}
        loader = AutoModelForSequenceClassification
        model = _load(loader, reward.weights, dtype, has_new_head=bool(reward.adapter), **options)
        if model.config.num_labels != 1:
            raise ModelError(f"the reward model has {model.config.num_labels} outputs, and needs one")
        if reward.adapter:
            model = peft.PeftModel.from_pretrained(model, reward.adapter.folder())
        return cls(model.to(device), chat, dtype)

    def _score(self, example: Example) -> float:
        try:
            tokens, _ = example.tokens(self._chat)
        except Unrenderable:  # The reply spells one of this model's control tokens.
            tokens, _ = example._replace(reply="").tokens(self._chat)
        if len(tokens) > (context_length(self._model.config) or len(tokens)):
            raise ModelError(f"a conversation of {len(tokens):,} tokens does not fit the reward model's context")
        device = self._model.device
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, self._is_bfloat16):
            return float(self._model(torch.tensor([tokens], device=device)).logits[0, 0])

    def __call__(self, examples: Sequence[Example]) -> list[float]:
        return [self._score(example) for example in examples]
