"""Checks that a model can be asked a plan's requests, using its tokenizer and none of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.requests import Refusal, Request
from selfcorrect.driver.planning.request_plan import RequestPlan
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from selfcorrect.models.chat.rendering import Chat

_COUNTED_EXACTLY = 2000
_TOKENISED_AT_ONCE = 1000
_TRIED_IN_EACH_CELL = 3
# The cap on reasoning tokens for a model that states no context length.
_LONGEST_REASONING = 2**20


def _num_bytes(request: Request) -> int:
    texts = [
        request.prefill,
        max(request.options, key=len, default=""),
        *(message.content for message in request.messages),
    ]
    if request.reasoning:
        texts += [request.reasoning.opener, request.reasoning.follow_up]
    return len("".join(texts).encode())


def _reasoning_tokens(request: Request) -> int:
    return request.reasoning.max_tokens if request.reasoning else 0


def _lengths(chat: "Chat", requests: Sequence[Request]) -> list[int | Refusal]:
    """Return the number of tokens in each request, without the reasoning that the model has yet to write."""
    # A reply that is not scored takes as much room as one option would.
    requests = [
        each if each.options else Request(each.messages, each.reasoning.opener if each.reasoning else "", ("A",))
        for each in requests
    ]
    choices = chat.choices([chat.conclusion(request, "") if request.reasoning else request for request in requests])
    return [choice if isinstance(choice, Refusal) else choice.length for choice in choices]


@dataclass
class Preflight:
    """Checks that requests fit a model's chat template and context. Models with one tokenizer share one check."""

    plan: RequestPlan
    _passed: set[object] = field(default_factory=set)

    def _check_reasoning(self, name: str, context: int | None, *, can_think: bool) -> None:
        """Refuse a reasoning budget that alone would fill the context. This needs no tokenising."""
        asked = max(
            (_reasoning_tokens(request) for request in self.plan.requests if can_think or not request.thinks), default=0
        )
        if asked >= (context or _LONGEST_REASONING):
            limit = f"the context of {name} holds {context:,}" if context else f"the most is {_LONGEST_REASONING - 1:,}"
            raise InputError(f"{asked:,} tokens of reasoning are asked for, and {limit}. Lower --cot-tokens.")

    def check(self, name: str, checkpoint: Checkpoint) -> None:
        """Raise a `ModelError` if this model cannot be asked, or an `InputError` if a request is too long for it."""
        context, vocabulary = checkpoint.architecture.context, checkpoint.architecture.vocabulary
        if (checkpoint.tokenizer_hashes, context, vocabulary) in self._passed:
            return
        chat, plan = checkpoint.shared_chat(), self.plan
        self._check_reasoning(name, context, can_think=chat.can_think)
        if vocabulary and (highest := max(chat.encode([chat.frame])[0])) >= vocabulary:
            raise ModelError(
                f"its chat template writes {chat.tokenizer.decode([highest])!r}, token {highest:,}, and its weights "
                f"know only {vocabulary:,} tokens. Use the tokenizer that it was trained with"
            )
        tried = [key for cell in plan.cells for key in cell.trials["key"].head(_TRIED_IN_EACH_CELL)]
        numbers: list[int] = plan.numbered.filter(plan.numbered["key"].is_in(tried))["number"].to_list()
        if context is not None:
            # No text has more tokens than bytes, so only those near the limit need to be tokenised.
            # A request has at most three turns, and the template adds at most one frame to each.
            room = context - 3 * max(map(len, chat.encode([chat.frame, chat.thinking_frame or ""])))
            spare = np.array([room - _num_bytes(request) - _reasoning_tokens(request) for request in plan.requests])
            numbers = np.argsort(spare)[: (spare < 0).sum()].tolist() + numbers
        if not chat.can_think:  # The engine refuses these, which fails their cells and leaves the others.
            numbers = [number for number in numbers if not plan.requests[number].thinks]
        for start in range(0, len(numbers), _TOKENISED_AT_ONCE):
            part = numbers[start : start + _TOKENISED_AT_ONCE]
            for number, length in zip(part, _lengths(chat, [plan.requests[n] for n in part]), strict=True):
                if isinstance(length, Refusal):
                    raise ModelError(f"it cannot be asked {plan.name_of(number)}: {length.reason}")
                reasoning = _reasoning_tokens(plan.requests[number])
                if context is not None and length + reasoning > context:
                    extra = f" and {reasoning:,} of reasoning" if reasoning else ""
                    fix = "Lower --cot-tokens, shorten" if reasoning and length < context else "Shorten"
                    raise InputError(
                        f"{plan.name_of(number)} needs {length:,} tokens{extra}, and the context of {name} holds "
                        f"{context:,}. Nothing is ever truncated. {fix} the prompt, or leave the model out."
                    )
        self._passed.add((checkpoint.tokenizer_hashes, context, vocabulary))

    def check_thinking(self, models: Sequence[ResolvedModel]) -> list[str]:
        """Return a warning for each model that cannot run the thinking conditions. If none can, raise an error."""
        asked = " and ".join(dict.fromkeys(cell.condition.name for cell in self.plan.cells if cell.condition.thinks))
        if not asked:
            return []
        usable = {model.name: model.source for model in models if model.source}
        reasons = [(name, reason) for name, source in usable.items() if (reason := source.why_no_thinking())]
        if reasons and len(reasons) == len(usable):
            name, reason = reasons[0]
            raise InputError(
                f"no model here can run {asked} ({name}: {reason}). Add one that thinks, such as "
                "HuggingFaceTB/SmolLM3-3B, or leave that out."
            )
        return [f"{name} will have no numbers under {asked}: {reason}." for name, reason in reasons]

    def tokens_per_request(self, checkpoint: Checkpoint) -> float:
        """Return the mean length of the prompts in tokens, from an even sample if there are many."""
        requests = self.plan.requests[:: 1 + len(self.plan.requests) // _COUNTED_EXACTLY]
        lengths = _lengths(checkpoint.shared_chat(), requests)
        return float(np.mean([length for length in lengths if isinstance(length, int)] or 0))
