"""What a supervised run and a reward model learn from each batch."""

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
        """Leave that step's gradients on the model, and give its points of the curves. Steps count from 1."""

    def assess(self, step: int, progress: TrainingProgress) -> None:
        """Add what held-out data says of a checkpoint, or of the base at step 0."""


def _encoded(example: Example, chat: Chat) -> Encoded:
    if not isinstance(example, SoftExample):
        return Encoded(*example.tokens(chat))
    shared, odds = example.fork(chat)
    return Encoded([*shared, odds[0][0]], len(shared), odds)


def encode(job: TrainingJob, chat: Chat, examples: Sequence[Example]) -> list[Encoded]:
    try:
        encoded = [_encoded(example, chat) for example in examples]
    except Unrenderable as error:
        raise ModelError(f"a training example cannot be put to it: {error}") from error
    longest = max((len(each.tokens) for each in encoded), default=0) + job.settings.reply_tokens
    if longest > (context := job.base.architecture.context or longest):
        raise ModelError(f"a training example needs {longest:,} tokens, and its context holds {context:,}")
    return encoded


def batch_at(step: int, job: TrainingJob) -> list[int]:
    """It depends on nothing but the seed and the step. RL goes round again; the others end on a short batch."""
    count, size = job.num_examples, job.settings.batch_size
    places = range((step - 1) * size, step * size if job.kind == "rl" else min(step * size, count))
    rounds = {
        number: random.Random(f"{job.settings.seed} {number}").sample(range(count), count)
        for number in {place // count for place in places}
    }
    return [rounds[place // count][place % count] for place in places]


class Supervised:
    """The loss is the mean over all the reply tokens of a batch."""

    def __init__(self, job: TrainingJob, trainee: PlacedModel) -> None:
        self._job, self._trainee, self.encoded = job, trainee, encode(job, trainee.chat, job.examples)

    def learn(self, step: int) -> dict[str, float]:
        team, batch = self._trainee.team, [self.encoded[number] for number in batch_at(step, self._job)]
        batch.sort(key=lambda each: len(each.tokens))  # So that a pass has little padding.
        (own, counted), loss = team.share(batch), 0.0
        tokens = max(1, sum(len(each.tokens) - each.start for each in batch))
        weights = (torch.arange(len(own), device=team.device) < counted) / tokens
        with self._trainee.learning():
            for part in team.passes(len(own)):
                team.backward(share := -(self._trainee.reply_logprobs(own[part]) * weights[part]).sum())
                loss += share.item()
        return {"loss": team.total(loss)}

    def assess(self, step: int, progress: TrainingProgress) -> None:
        pass


class Preference:
    """Bradley and Terry's loss on the chosen reply's score less the rejected one's."""

    def __init__(self, job: TrainingJob, trainee: PlacedModel) -> None:
        self._job, self._trainee, self.encoded = job, trainee, encode(job, trainee.chat, job.examples)
        self._held_out = encode(job, trainee.chat, job.held_out)

    def _margins(self, encoded: Sequence[Encoded], pairs: Sequence[int]) -> torch.Tensor:
        scores = self._trainee.scores([encoded[2 * pair + side].tokens for pair in pairs for side in (0, 1)])
        return scores[::2] - scores[1::2]

    def learn(self, step: int) -> dict[str, float]:
        team, batch = self._trainee.team, batch_at(step, self._job)
        (own, counted), loss, right = team.share(batch), 0.0, 0.0
        weights = (torch.arange(len(own), device=team.device) < counted) / len(batch)
        with self._trainee.learning():
            for part in team.passes(len(own)):
                margins = self._margins(self.encoded, own[part])
                team.backward(share := (torch.nn.functional.softplus(-margins) * weights[part]).sum())
                loss, right = loss + share.item(), right + ((margins > 0) * weights[part]).sum().item()
        return {"loss": team.total(loss), "accuracy": team.total(right)}

    @torch.no_grad()
    def assess(self, step: int, progress: TrainingProgress) -> None:
        if step and self._held_out:
            team = self._trainee.team
            own, counted = team.share(range(len(self._held_out) // 2))
            margins = [
                each for part in team.passes(len(own)) for each in self._margins(self._held_out, own[part]).tolist()
            ]
            progress.held_out_accuracy = float((np.sign(team.joined(margins[:counted])).mean() + 1) / 2)
