"""A model loaded in vLLM. The built-in engine is its reference for the trial at loading, and runs its rechecks."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import OVERFLOW, Outcome, Refusal, Request, Status
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.guard import QUICK_TRIAL, compare_with_plain, wider_dtype
from selfcorrect.engine.builtin.loading import read_unrounded
from selfcorrect.engine.builtin.trial import Floats, Trial, TrialResult, reference_logprobs, reported_logprobs
from selfcorrect.engine.shared.batch import Batch, Work, split_off_rechecks
from selfcorrect.engine.shared.meter import Meter
from selfcorrect.engine.shared.switches import ON, VLLM
from selfcorrect.engine.vllm.calls import Call, Calls
from selfcorrect.engine.vllm.process import VllmProcess
from selfcorrect.engine.vllm.settings import Launch
from selfcorrect.models.chat.rendering import Chat
from selfcorrect.models.weights.architectures import context_length, end_tokens, quantisation_of
from selfcorrect.models.weights.shards import Shard, own_device

_QUESTIONS_AT_ONCE = 128
_HOTTEST = 2
_TOO_HOT = Refusal(f"vLLM samples at temperatures up to {_HOTTEST}. Lower --temperature, or give --engine builtin")


def _length(call: Call) -> int:
    return len(call.get("tokens", ())) + int(call.get("sampling", {}).get("max_tokens", 1))


class VllmEngine:
    """Answers requests with vLLM. The process starts on demand, so the next batch replaces one that has died."""

    def __init__(self, launch: Launch, chat: Chat, verify_files: Callable[[], object] = lambda: None) -> None:
        self.launch, self.chat, self.meter, self._verify_files = launch, chat, Meter(), verify_files
        self.dtype: torch.dtype = getattr(torch, launch.dtype)
        self.config = launch.full_config.get_text_config()
        self._stop_tokens = chat.stop_tokens | (end_tokens(launch.full_config) or end_tokens(self.config))
        self.process: VllmProcess | None = None
        self.version: str | None = None
        self.overflows = False
        self._length, self._halvings = launch.length_for(), 0

    def stop(self) -> None:
        if self.process:
            self.process.close()
        self.process = None

    def _running(self) -> VllmProcess:
        if self.process is None:
            gc.collect()
            torch.cuda.empty_cache()  # vLLM asks for nearly all of a GPU.
            with self.meter.loading():
                settings = self.launch.settings(self._length, self._halvings)
                self.process = VllmProcess(self.launch.python, self.launch.files, settings)
            self.version = self.process.version
            self._verify_files()
        return self.process

    def _run(self, work: Work) -> Iterator[None]:
        # With an adapter, vLLM fails to give the probabilities of a prompt's own tokens.
        calls = Calls(work, self._stop_tokens, self.meter, reads_within_prompts=self.launch.adapter is None)
        too_long: list[Call] = []
        for draft in work.drafts():
            calls.write(draft)
        questions = work.questions()
        while True:
            # Choices are tokenised a few at a time, while vLLM works on the earlier ones.
            for question in (part := list(islice(questions, _QUESTIONS_AT_ONCE))):
                calls.score(question)
            too_long += [call for call in calls.unsent if _length(call) > self._length]
            fitting, calls.unsent = [call for call in calls.unsent if _length(call) <= self._length], []
            if fitting:
                self._running().send(fitting)
            if calls.num_open > len(too_long):
                process = self._running()
                if process.has_news or not part:
                    step = process.receive()
                    self.meter.tokens += step["tokens"]
                    calls.take(step["readings"])
                    yield
            elif too_long and not part:
                self.stop()
                self._length = self.launch.length_for(max(map(_length, too_long)))
                assert self._length >= max(map(_length, too_long)), "a batch refuses what the context cannot hold"
                calls.unsent, too_long = too_long, []
            elif not part:
                return

    def run(self, work: Work, halvings: int = 0) -> Iterator[None]:
        """Run the work, and yield after each of vLLM's steps."""
        if halvings > self._halvings:
            self.stop()
            self._halvings = halvings
        self.meter.unfinished = 0
        try:
            yield from self._run(work)
        except BaseException:
            self.stop()  # vLLM is dead, or busy with calls that nobody waits for.
            raise

    def reference(self, dtype: torch.dtype, *, plain: bool = True) -> Engine:
        """Stop vLLM to free the device, and return the model on the built-in engine, streamed a layer at a time."""
        self.stop()
        with self.meter.loading():
            model = read_unrounded(self.launch.weights, self.launch.adapter, Shard())
        memory_bytes, where = self.launch.memory_bytes, (own_device(), dtype)
        return Engine(model, self.chat, memory_bytes=memory_bytes, plain=plain, streamed_to=where, meter=self.meter)

    def reference_logprobs(self, trial_results: Sequence[TrialResult], dtype: torch.dtype) -> Floats:
        return reference_logprobs(self.reference(dtype).plain.stage, trial_results)

    def guard(self) -> None:
        """Compare vLLM with a plain forward pass, and raise if they disagree.

        vLLM has its own code for each architecture, and silently ignores the parts of an adapter that it does not know.
        """
        trial = Trial(self.chat, QUICK_TRIAL, writes=False)
        if quantisation_of(self.launch.full_config):  # transformers cannot run it.
            self._running()
            return
        plain = self.reference_logprobs(trial.expected_results(), self.dtype)
        if not np.isfinite(plain).all():
            # In any other dtype this means damaged weights, which each request will report.
            self.overflows = self.dtype == torch.float16
            return
        deque(self.run(trial), maxlen=0)
        trial_results = sorted(trial.results, key=lambda each: each[:2])
        if self.dtype == torch.float16 and not np.isfinite(reported_logprobs(trial_results)).all():
            self.overflows = True
        elif problem := compare_with_plain(
            trial_results, plain, self.dtype, lambda: self.reference_logprobs(trial_results, wider_dtype(self.dtype))
        ).problem:
            self.stop()
            raise ModelError(f"on vLLM {self.version}, {problem}. Give --engine builtin, or try another vLLM")
        self.meter.reset()

    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        if self.overflows:
            yield [(index, OVERFLOW) for index in range(len(requests))]
            return
        ordinary, rechecks = split_off_rechecks(requests)
        for index, request in list(ordinary.items()):
            if request.reasoning and request.reasoning.temperature > _HOTTEST:
                del ordinary[index]
                yield [(index, _TOO_HOT)]
        batch = Batch(ordinary, self.chat, context_length(self.config), is_float16=self.dtype == torch.float16)
        yield from batch.outcomes_during(self.run(batch, halvings))
        if rechecks:
            yield from self.reference(torch.float32, plain=False).answer_numbered(rechecks, halvings)

    def take_status(self) -> Status:
        states = {f"{VLLM} {self.version}": ON} if self.version else None
        return Status(self.meter.take_tokens(), self.meter.unfinished, states, (), self.meter.loading_seconds)
