"""Estimates the tokens of some requests. Text is counted in bytes, since a model's tokenizer may be out of reach."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from os.path import commonprefix

from selfcorrect.common.requests import Request
from selfcorrect.models.checkpoint import Checkpoint

_USUAL_BYTES_PER_TOKEN = 4.2
_SAMPLED = 32  # The number of requests that are tokenised to measure bytes per token.
# A workload is estimated from about _STRETCHES runs of neighbouring requests, each _STRETCH long.
_STRETCHES = 24
_STRETCH = 128
_TURN = b"\0" * 24  # This stands for a chat template's marks between two turns.
_FRAME_TOKENS = 20  # The tokens that a chat template puts before the first turn.
_ONE_TOKEN_BYTES = 8
# Reasoning is taken to fill a short budget, and this share of the rest. That lies between SmolLM2-135M-Instruct, which
# writes 144 of 256 tokens, and a model that never stops.
_SHORT_BUDGET = 64
_USED_SHARE = 0.65


@dataclass(frozen=True)
class Workload:
    """The tokens that a model would process for some requests."""

    requests: float = 0
    merged_tokens: float = 0  # Prompt tokens, with each shared prefix counted once.
    separate_tokens: float = 0  # Prompt tokens, for a model that cannot share prefixes.
    writers: float = 0  # The requests that have the model write.
    written_tokens: float = 0
    context_tokens: float = 0  # The tokens that each written token attends to, summed.
    rechecked_tokens: float = 0

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


def bytes_per_token(checkpoint: Checkpoint | None, requests: Sequence[Request]) -> float:
    texts = [message.content for each in requests[:: 1 + len(requests) // _SAMPLED] for message in each.messages]
    if checkpoint is None or not any(texts):
        return _USUAL_BYTES_PER_TOKEN
    return len("".join(texts).encode()) / sum(map(len, checkpoint.shared_chat().encode(texts)))


def _prompt(request: Request) -> bytes:
    turns = [message.content for message in request.messages]
    if request.reasoning:
        turns.append(request.reasoning.opener)
        if request.options:
            turns.append(request.reasoning.follow_up)
    # An option's last token is only ever predicted.
    options = b"".join(option.encode()[:-_ONE_TOKEN_BYTES] for option in request.options)
    return _TURN.join(turn.encode() for turn in [*turns, request.prefill]) + options


def _written(request: Request) -> float:
    budget = request.reasoning.max_tokens if request.reasoning else 0
    return budget if request.thinks else min(budget, _SHORT_BUDGET + _USED_SHARE * (budget - _SHORT_BUDGET))


def _sampled_workload(requests: Sequence[Request], token_bytes: float, rechecked_share: float) -> Workload:
    """Estimate a workload from evenly spaced runs of requests, since only neighbours share their prefixes."""
    spacing = max(_STRETCH, len(requests) // _STRETCHES)
    numbers = [number for number in range(len(requests)) if number % spacing < _STRETCH]

    def scaled(tokens: float) -> float:
        return tokens * len(requests) / len(numbers)

    merged = separate = written = context = rechecked = 0.0
    for number in numbers:
        request = requests[number]
        prompt = _prompt(request)
        shared = len(commonprefix([prompt, _prompt(requests[number - 1])])) if number else 0  # noqa: RUF071
        if request.reasoning:  # Nothing after the generated text can be shared.
            shared = min(shared, sum(len(message.content.encode()) for message in request.messages))
        prompt_tokens = _FRAME_TOKENS + len(prompt) / token_bytes
        reply_tokens = _written(request)
        merged += scaled((len(prompt) - shared) / token_bytes)
        separate += scaled(prompt_tokens)
        written += scaled(reply_tokens)
        context += scaled(reply_tokens * (prompt_tokens + reply_tokens / 2))
        if request.options:
            rechecked += scaled((prompt_tokens + reply_tokens) * rechecked_share)
    writers = len(requests) if written else 0
    return Workload(len(requests), merged, separate, writers, written, context, rechecked)


def count_tokens(requests: Sequence[Request], token_bytes: float, rechecked_share: float) -> Workload:
    """Estimate the workload of `requests`, which are in the order in which they would run."""
    scored = [request for request in requests if not request.reasoning]
    reasoned = [request for request in requests if request.reasoning]
    scoring = _sampled_workload(scored, token_bytes, rechecked_share)
    reasoning = _sampled_workload(reasoned, token_bytes, rechecked_share)
    return scoring + reasoning
