"""The losses of supervised fine-tuning and of reward modelling."""

import random
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from selfcorrect.common.errors import ModelError
from selfcorrect.models.chat.rendering import Chat, Unrenderable
from selfcorrect.training.examples import Example, SoftExample
from selfcorrect.training.job import TrainingJob, TrainingProgress
from selfcorrect.training.trainee import Encoded, PlacedModel


class Objective(Protocol):
    encoded: list[Encoded]

    def learn(self, step: int) -> dict[str, float]:
        """Compute this step's gradients, and return its values for the training curves. Steps count from 1."""

    def assess(self, step: int, progress: TrainingProgress) -> None:
        """Evaluate a checkpoint on held-out data, and add the result to `progress`. Step 0 is the base model."""


def _encoded(example: Example, chat: Chat) -> Encoded:
    if not isinstance(example, SoftExample):
        return Encoded(*example.tokens(chat))
    shared, odds = example.fork(chat)
    return Encoded([*shared, odds[0][0]], len(shared), odds)


def encode(job: TrainingJob, chat: Chat, examples: Sequence[Example]) -> list[Encoded]:
    try:
        encoded = [_encoded(example, chat) for example in examples]
    except Unrenderable as error:
        raise ModelError(f"its chat template cannot render a training example: {error}") from error
    longest = max((len(each.tokens) for each in encoded), default=0) + job.settings.reply_tokens
    if longest > (context := job.base.architecture.context or longest):
        raise ModelError(f"a training example needs {longest:,} tokens, and its context holds {context:,}")
    return encoded


def batch_at(step: int, job: TrainingJob) -> list[int]:
    """Return the indices of a step's examples, by seed and step. RL repeats its data; the others make one pass."""
    count, size = job.num_examples, job.settings.batch_size
    places = range((step - 1) * size, step * size if job.kind == "rl" else min(step * size, count))
    rounds = {
        number: random.Random(f"{job.settings.seed} {number}").sample(range(count), count)
        for number in {place // count for place in places}
    }
    return [rounds[place // count][place % count] for place in places]


class Supervised:
    """Supervised fine-tuning. The loss is the mean over all the reply tokens of a batch."""

    def __init__(self, job: TrainingJob, trainee: PlacedModel) -> None:
        self._job, self._trainee, self.encoded = job, trainee, encode(job, trainee.chat, job.examples)

    def learn(self, step: int) -> dict[str, float]:
        workers, batch = self._trainee.workers, [self.encoded[number] for number in batch_at(step, self._job)]
        batch.sort(key=lambda each: len(each.tokens))  # So that a pass has little padding.
        (local, num_real), loss = workers.share(batch), 0.0
        tokens = max(1, sum(len(each.tokens) - each.start for each in batch))
        weights = (torch.arange(len(local), device=workers.device) < num_real) / tokens
        with self._trainee.learning():
            for part in workers.passes(len(local)):
                workers.backward(share := -(self._trainee.reply_logprobs(local[part]) * weights[part]).sum())
                loss += share.item()
        return {"loss": workers.total(loss)}

    def assess(self, step: int, progress: TrainingProgress) -> None:
        pass


class Preference:
    """Reward modelling, with the Bradley-Terry loss on the chosen reply's score minus the rejected one's."""

    def __init__(self, job: TrainingJob, trainee: PlacedModel) -> None:
        self._job, self._trainee, self.encoded = job, trainee, encode(job, trainee.chat, job.examples)
        self._held_out = encode(job, trainee.chat, job.held_out)

    def _margins(self, encoded: Sequence[Encoded], pairs: Sequence[int]) -> torch.Tensor:
        scores = self._trainee.scores([encoded[2 * pair + side].tokens for pair in pairs for side in (0, 1)])
        return scores[::2] - scores[1::2]

    def learn(self, step: int) -> dict[str, float]:
        workers, batch = self._trainee.workers, batch_at(step, self._job)
        (local, num_real), loss, right = workers.share(batch), 0.0, 0.0
        weights = (torch.arange(len(local), device=workers.device) < num_real) / len(batch)
        with self._trainee.learning():
            for part in workers.passes(len(local)):
                margins = self._margins(self.encoded, local[part])
                workers.backward(share := (torch.nn.functional.softplus(-margins) * weights[part]).sum())
                loss, right = loss + share.item(), right + ((margins > 0) * weights[part]).sum().item()
        return {"loss": workers.total(loss), "accuracy": workers.total(right)}

    @torch.no_grad()
    def assess(self, step: int, progress: TrainingProgress) -> None:
        if step and self._held_out:
            workers = self._trainee.workers
            local, num_real = workers.share(range(len(self._held_out) // 2))
            margins = [
                each
                for part in workers.passes(len(local))
                for each in self._margins(self._held_out, local[part]).tolist()
            ]
            progress.held_out_accuracy = float((np.sign(workers.joined(margins[:num_real])).mean() + 1) / 2)
