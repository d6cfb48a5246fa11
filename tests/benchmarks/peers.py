"""Other ways to do the engine's job, on the same model object."""

import math
import time
from dataclasses import dataclass

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig


class TooSlow(Exception):
    """It has already taken longer than another setting took in all."""


@dataclass
class Peers:
    model: object
    chat: object

    def lm_eval(self, requests, batch_size):
        """Given the exact text of each prompt and option, as the engine would score them."""
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        choices = self.chat.choices(requests)
        pairs = [(choice.prompt, option) for choice in choices for option in choice.options]
        instances = [Instance("loglikelihood", {}, pair, number) for number, pair in enumerate(pairs)]
        harness = HFLM(self.model, tokenizer=self.chat.tokenizer, batch_size=batch_size, add_bos_token=False)
        began = time.perf_counter()
        results = iter(harness.loglikelihood(instances, disable_tqdm=True))
        return time.perf_counter() - began, [[next(results)[0] for _ in choice.options] for choice in choices]

    def _settings(self, max_tokens, **options):
        stops = sorted(self.chat.stop_tokens)
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        return GenerationConfig(
            max_new_tokens=max_tokens, eos_token_id=stops, pad_token_id=stops[0], **sampling, **options
        )

    def _until_stop(self, tokens):
        return tokens[: next((at for at, token in enumerate(tokens) if token in self.chat.stop_tokens), len(tokens))]

    def generate(self, openings, max_tokens, batch_size, deadline):
        written = {}
        order = sorted(range(len(openings)), key=lambda number: len(openings[number]))
        for start in range(0, len(order), batch_size):
            group = order[start : start + batch_size]
            batch = self.chat.tokenizer.pad({"input_ids": [openings[n] for n in group]}, padding_side="left")
            batch = {name: torch.tensor(rows, device=self.model.device) for name, rows in batch.items()}
            left = deadline - time.perf_counter()
            settings = self._settings(max_tokens, max_time=left if math.isfinite(left) else None)
            rows = self.model.generate(**batch, generation_config=settings)[:, batch["input_ids"].shape[1] :]
            if time.perf_counter() > deadline:
                raise TooSlow
            written |= dict(zip(group, map(self._until_stop, rows.tolist()), strict=True))
        return [written[number] for number in range(len(openings))]

    def generate_batch(self, openings, max_tokens, batch_size, deadline):
        """What `generate_batch` runs, opened up so that it can be given up."""
        pages = batch_size * -(-(max(map(len, openings)) + max_tokens) // 32)
        sizes = {"num_blocks": pages, "max_batch_tokens": 1024} if self.model.device.type == "cpu" else {}
        batching = ContinuousBatchingConfig(page_size=32 if sizes else 256, max_requests_per_batch=batch_size, **sizes)
        results = {}
        with self.model.continuous_batching_context_manager(
            generation_config=self._settings(max_tokens), continuous_batching_config=batching, block=True, timeout=60
        ) as manager:
            names = manager.add_requests(inputs=openings, max_new_tokens=max_tokens)
            while len(results) < len(names):
                assert manager.is_running()
                if time.perf_counter() > deadline:
                    for name in names:
                        manager.cancel_request(name)
                    raise TooSlow
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    assert result.error is None, result.error
                    results[result.request_id] = self._until_stop(result.generated_tokens)
        return [results[name] for name in names]
