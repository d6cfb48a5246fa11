"""Heals a cut model by distillation: it is trained to predict text as its parent did.

Axis suffixes: R rows, T a row's tokens, K the parent's likeliest tokens.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor

from selfcorrect.common.errors import ModelError
from selfcorrect.models.chat.rendering import Chat, Unrenderable
from selfcorrect.models.weights.shards import own_device
from selfcorrect.training.examples import Example
from selfcorrect.training.heartbeat import beat
from selfcorrect.training.sizes.job import LIKELIEST, ROW_TOKENS, SizeJob
from selfcorrect.training.workers import WorkerGroup

_WARM_UP = 0.05


class Rows(NamedTuple):
    """Packed texts. Positions restart with each text, which tells transformers to keep them apart."""

    tokens_RT: Tensor
    positions_RT: Tensor

    def only(self, rows: Sequence[int]) -> "Rows":
        return Rows(*(each[list(rows)] for each in self))

    def inputs(self, row: int) -> dict[str, Any]:
        tokens, positions = (each[row, None].to(own_device()) for each in self)
        return {"input_ids": tokens, "position_ids": positions, "use_cache": False}


class Targets(NamedTuple):
    """The parent's top predictions. Once they are stored, the parent is no longer needed."""

    tokens_RTK: Tensor
    logprobs_RTK: Tensor


def _encoded(examples: Sequence[Example], chat: Chat, seed: str) -> Iterator[list[int]]:
    """Yield the texts' tokens without end, in a new order for each epoch."""
    for number in count():
        texts: list[int] = []
        for example in random.Random(f"{seed} {number}").sample(list(examples), len(examples)):
            with suppress(Unrenderable):
                texts = example.tokens(chat)[0] if example.messages else chat.tokenizer(example.reply).input_ids
                yield texts
        if not texts:
            raise ModelError("its chat template accepts none of the healing texts. Give others with --make-text")


def pack(examples: Sequence[Example], chat: Chat, rows: int, longest: int, seed: str) -> Rows:
    """Pack texts into `rows` rows, truncating each text at `longest` tokens."""
    tokens_RT, positions_RT = torch.zeros(2, rows, ROW_TOKENS, dtype=torch.int64)
    texts = _encoded(examples, chat, seed)
    for row in range(rows):
        start = 0
        while start < ROW_TOKENS:
            text = next(texts)[: min(longest, ROW_TOKENS - start)]
            end = start + len(text)
            tokens_RT[row, start:end], positions_RT[row, start:end] = torch.tensor(text), torch.arange(len(text))
            start = end
    return Rows(tokens_RT, positions_RT)


@torch.no_grad()
def predictions(model: Any, rows: Rows) -> Targets:
    shape = (*rows.tokens_RT.shape, LIKELIEST)
    targets = Targets(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape))
    for row in range(len(rows.tokens_RT)):
        likeliest = model(**rows.inputs(row)).logits[0].float().log_softmax(-1).topk(LIKELIEST)
        targets.tokens_RTK[row], targets.logprobs_RTK[row] = likeliest.indices, likeliest.values
    return targets


def divergence(logits_TV: Tensor, targets: Targets, row: int) -> Tensor:
    """Return the KL divergence from the parent, in nats a token. Tokens outside its top ones count as one."""
    tokens_TK, theirs_TK = (each[row].to(logits_TV.device) for each in targets)
    ours_TK = logits_TV.float().log_softmax(-1).gather(-1, tokens_TK.long())
    our_rest, their_rest = ((1 - each.exp().sum(-1)).clamp(min=1e-6) for each in (ours_TK, theirs_TK))
    return ((theirs_TK.exp() * (theirs_TK - ours_TK)).sum(-1) + their_rest * (their_rest / our_rest).log()).mean()


def _adapted(model: Any, job: SizeJob) -> Any:
    torch.manual_seed(job.settings.seed % 2**32)
    rank = job.settings.lora_rank or 1
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


def merged(model: Any, job: SizeJob, trained: Mapping[str, Tensor]) -> Any:
    """Merge the adapter weights `trained` into `model`, which is as the cut left it."""
    for name, weight in (adapted := _adapted(model, job)).named_parameters():
        if weight.requires_grad:
            weight.data.copy_(trained[name])
    return adapted.merge_and_unload().eval()


class Healer:
    """Trains a LoRA adapter, which needs little more memory than the weights."""

    def __init__(self, model: Any, job: SizeJob, rows: Rows, targets: Targets) -> None:
        self._job, self._rows, self._targets, self._workers = job, rows, targets, WorkerGroup.here()
        if on_gpu := self._workers.device.type == "cuda":
            model.activation_checkpointing_enable({"use_reentrant": False})
        self.model = self._workers.place(_adapted(model, job))
        self.model.train(on_gpu)  # Activation checkpointing works only in training mode.
        self.weights = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values(), betas=(0.9, 0.95), weight_decay=0)

    def take_step(self, step: int) -> float:
        """Take one step, counted from 1, and return the KL divergence from the parent before it."""
        settings, total, mean = self._job.settings, self._job.steps[-1], 0.0
        share = min(step / math.ceil(_WARM_UP * total), (total + 1 - step) / total)
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * share
        local, num_real = self._workers.share(range((step - 1) * settings.batch_size, step * settings.batch_size))
        for place, row in enumerate(local):
            beat()
            logits = self.model(**self._rows.inputs(row)).logits[0]
            self._workers.backward(
                loss := divergence(logits, self._targets, row) * (place < num_real) / settings.batch_size
            )
            mean += loss.item()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self._workers.total(mean)
