"""RLOO (Ahmadian et al. 2024, arXiv 2402.14740): REINFORCE, with a prompt's other replies as the baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from pydantic import TypeAdapter

from selfcorrect.analysis.estimates.statistics import Floats
from selfcorrect.common.files import digest, write_atomically
from selfcorrect.common.requests import writing
from selfcorrect.engine.builtin.sampling import NOISE_KEY, NUM_SAMPLED, TEMPERATURE, sample
from selfcorrect.training.examples import Example
from selfcorrect.training.gains import REPLIES, Reply, gain_of, spread_of
from selfcorrect.training.heartbeat import beat
from selfcorrect.training.job import TrainingJob, TrainingProgress
from selfcorrect.training.loading import RewardScorer
from selfcorrect.training.objectives import batch_at, encode
from selfcorrect.training.trainee import Encoded, PlacedModel

_REPLIES = TypeAdapter(list[Reply])


def advantages(returns: Floats) -> Floats:
    """Subtract from each return the mean of its prompt's others. `returns` has the shape [prompts, replies]."""
    others = (returns.sum(axis=1, keepdims=True) - returns) / (returns.shape[1] - 1)
    return np.asarray(returns - others)


@torch.no_grad()
def write(policy: PlacedModel, prompts: Sequence[list[int]], keys: Sequence[int], most: int) -> list[list[int]]:
    """Sample replies at temperature 1. Each one's noise comes from its key, so any number of devices agree."""
    inputs, replies = policy.padded(prompts, "left"), [list[int]() for _ in prompts]
    mask, tokens, cache = inputs["attention_mask"], inputs["input_ids"], None
    positions, state = (mask.cumsum(-1) - 1).clamp(min=0), mask.new_zeros(len(prompts), 3)
    state[:, NOISE_KEY], state[:, TEMPERATURE] = mask.new_tensor(keys), int(np.float64(1).view(np.int64))
    going, stops = set(range(len(prompts))), policy.chat.stop_tokens
    for count in range(most):
        beat()
        given = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, "cache": cache}
        output = policy(**given, use_cache=True, logits_to_keep=1)
        state[:, NUM_SAMPLED] = count
        # Logits that are not numbers give no token. The loss then shows that the run has diverged.
        tokens, cache = sample(output.logits[:, -1].float(), state).clamp(min=0)[:, None], output.cache
        for number, token in enumerate(tokens[:, 0].tolist()):
            if number in going:
                replies[number].append(token)
            if token in stops:
                going.discard(number)
        if not policy.workers.total(len(going)):
            break
        mask, positions = torch.cat([mask, torch.ones_like(tokens)], 1), positions[:, -1:] + 1
    return replies


class RLOO:
    """The RL objective. Without a `reference` model, the policy with its adapter scaled to zero serves as one."""

    def __init__(
        self, job: TrainingJob, policy: PlacedModel, reference: PlacedModel | None, reward_model: RewardScorer
    ) -> None:
        self._job, self._policy, self._reference, self._reward_model = job, policy, reference, reward_model
        self.encoded = encode(job, policy.chat, [*job.examples, *job.held_out])
        self._before: list[Reply] = []

    @contextmanager
    def _base(self) -> Iterator[PlacedModel]:
        layers = (
            [] if self._reference else [each for each in self._policy.model.modules() if isinstance(each, LoraLayer)]
        )
        # peft's own switch also resets which weights are trained, on copies that FSDP then throws away.
        for layer in layers:
            layer.set_scale("default", 0)
        yield self._reference or self._policy
        for layer in layers:
            layer.set_scale("default", 1)

    @torch.no_grad()
    def _logprobs(self, model: PlacedModel, batch: Sequence[Encoded]) -> Floats:
        return np.array(
            [each for part in model.workers.passes(len(batch)) for each in model.reply_logprobs(batch[part]).tolist()]
        )

    def _sampled(
        self, prompts: Sequence[tuple[int, Example]], count: int, name: object
    ) -> tuple[list[Encoded], list[Reply]]:
        chat, settings = self._policy.chat, self._job.settings
        asked = [(place, prompt, number) for place, prompt in prompts for number in range(count)]
        openings = [chat.opening(writing(prompt.messages, 0)) for _, prompt, _ in asked]
        keys = [int(digest(settings.seed, name, place, number)[:15], 16) for place, _, number in asked]
        written = write(self._policy, openings, keys, settings.reply_tokens)
        batch = [Encoded(opening + reply, len(opening)) for opening, reply in zip(openings, written, strict=True)]
        examples = [
            Example(prompt.messages, chat.text_after(reply, 0).strip())
            for (_, prompt, _), reply in zip(asked, written, strict=True)
        ]
        with self._base() as base:
            base_logprobs = self._logprobs(base, batch)
        parts = examples, written, self._reward_model(examples), self._logprobs(self._policy, batch) - base_logprobs
        return batch, [
            Reply(prompt=example.messages[-1].content, text=example.reply, tokens=len(reply), reward=reward, kl=kl)
            for example, reply, reward, kl in zip(*parts, strict=True)
        ]

    def learn(self, step: int) -> dict[str, float]:
        """Compute one update from fresh replies. It is on-policy, so it needs no importance ratio."""
        workers, settings = self._policy.workers, self._job.settings
        assert settings.batch_size % workers.size == 0, "padding would be trained on"
        local, _ = workers.share(
            [(place, self._job.examples[each]) for place, each in enumerate(batch_at(step, self._job))]
        )
        batch, replies = self._sampled(local, settings.samples, step)
        spread, total = spread_of(self._before), settings.batch_size * settings.samples
        returns = np.array([each.reward / spread - settings.kl_penalty * each.kl for each in replies])
        weights = torch.tensor(
            advantages(returns.reshape(-1, settings.samples)).ravel() / total, device=workers.device
        ).float()
        with self._policy.learning():
            for part in workers.passes(len(batch)):
                workers.backward(-(self._policy.reply_logprobs(batch[part]) * weights[part]).sum())
        reward, kl, tokens = (
            workers.total(sum(getattr(each, name) for each in replies)) for name in ("reward", "kl", "tokens")
        )
        return {"reward": reward / total, "kl": kl / tokens, "reply_tokens": tokens / total}

    def _held_out_replies(self) -> list[Reply]:
        """Sample replies to the held-out prompts, with the same noise at every step, so only the models differ."""
        workers, size = self._policy.workers, self._job.settings.batch_size * self._job.settings.samples
        prompts, replies = list(enumerate(self._job.held_out)), list[Reply]()
        for start in range(0, len(prompts), size):
            local, num_real = workers.share(prompts[start : start + size])
            _, local_replies = self._sampled(local, REPLIES, "held out")
            by_prompt = [local_replies[REPLIES * number : REPLIES * (number + 1)] for number in range(num_real)]
            replies += (reply for group in workers.joined(by_prompt) for reply in group)
        return replies

    def assess(self, step: int, progress: TrainingProgress) -> None:
        replies = self._held_out_replies()
        if self._policy.workers.is_first:
            write_atomically(self._job.folder / f"replies/step_{step}.json", _REPLIES.dump_json(replies, indent=1))
        if step:
            progress.gains[step] = gain_of(self._before, replies)
        else:
            self._before = replies
