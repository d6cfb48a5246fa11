"""The one owner of the step from conversation to tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from selfcorrect.errors import ModelError, describe
from selfcorrect.requests import Message, Refusal, Request, joined

# Some templates print today's date, which would make tomorrow's run a different measurement.
# This macro, put before such a template, takes the place of its clock.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdebBaAHMSFT")
    + " }}{% endmacro %}\n"
)
_THOUGHT_OPEN, _THOUGHT_CLOSE = "<think>", "</think>"
# Stand-ins for a turn's text, to see what a template does with it.
_SYSTEM, _USER, _REPLY = "SYSTEM7f3aTEXT", "USER7f3aTEXT", "REPLY7f3aTEXT"


class Unrenderable(Exception):
    """The model would not see the conversation as it was written."""


@dataclass(frozen=True, slots=True)
class Choice:
    """A prompt and its options, split at a token boundary that every option shares."""

    prompt: str
    options: tuple[str, ...]
    context: list[int]
    continuations: list[list[int]]

    @property
    def length(self) -> int:
        return len(self.context) + max(map(len, self.continuations))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)


def _closing_of_thought(text: str) -> str:
    is_open = text.rfind(_THOUGHT_OPEN) > text.rfind(_THOUGHT_CLOSE)
    return f"\n{_THOUGHT_CLOSE}\n\n" if is_open else ""


class Chat:
    """Renders with the tokenizer's chat template, or as `User: ... Assistant: ...` if it has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        if "strftime_now" in self._template:
            self._template = _STOPPED_CLOCK + self._template
        self._controls = {
            token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        spellings = self._controls.keys() - {_THOUGHT_OPEN, _THOUGHT_CLOSE}
        self._control_text = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # A template writes its own BOS. Without one, do as the tokenizer would.
        bos = tokenizer.bos_token_id
        adds_bos = not self._template and bos is not None and tokenizer("a").input_ids[0] == bos
        self._start: list[int] = [bos] if adds_bos else []
        self._start_text: str = tokenizer.bos_token if adds_bos else ""
        try:
            question = self._apply([Message("user", _USER)], ask=True)
            exchange = self._apply([Message("user", _USER), Message("assistant", _REPLY)], ask=False)
        except Unrenderable as error:
            raise ModelError(str(error)) from error
        before_reply, _, self._after_reply = exchange.partition(_REPLY)
        # Some templates put more between the generation prompt and a reply's text, such as a
        # channel's name. Others leave a think block open, and nothing may be scored inside it.
        self._lead_in = before_reply.removeprefix(question) if before_reply.startswith(question) else ""
        self._lead_in += _closing_of_thought(question.partition(_USER)[2] + self._lead_in)
        self._with_system = self._try_system_turn()

    def _apply(self, messages: Sequence[Message], *, ask: bool) -> str:
        if not self._template:
            turns = [f"{role.capitalize()}: {content}" for role, content in messages]
            return "\n\n".join([*turns, "Assistant: " if ask else ""])
        try:
            text: str = self.tokenizer.apply_chat_template(
                [message._asdict() for message in messages],
                tokenize=False,
                add_generation_prompt=ask,
                enable_thinking=False,
                chat_template=self._template,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unrenderable(f"its chat template fails: {describe(error)}") from error
        return text

    def _try_system_turn(self) -> str | None:
        try:
            text = self._apply([Message("system", _SYSTEM), Message("user", _USER)], ask=True)
        except Unrenderable:
            return None
        return text if _SYSTEM in text else None

    @property
    def default_system_text(self) -> str | None:
        """The system text that the template inserts when it is given none."""
        if self._with_system is None:
            return None
        before, _, after = self._with_system.partition(_SYSTEM)
        bare = self._apply([Message("user", _USER)], ask=True)
        if not (bare.startswith(before) and bare.endswith(after)):
            return None
        return bare[len(before) : len(bare) - len(after)] or None

    @property
    def frame(self) -> str:
        """Everything that is put around a question, for the record."""
        return self._start_text + self.render([Message("user", "{question}")], "")

    @property
    def end_of_turn(self) -> int:
        ending = self._control_text.match(self._after_reply.lstrip())
        token: int = self._controls[ending.group()] if ending else self.tokenizer.eos_token_id
        return token

    @property
    def stop_tokens(self) -> set[int]:
        """Not read from generation_config.json, which is outside the fingerprint."""
        return {token for token in (self.tokenizer.eos_token_id, self.end_of_turn) if token is not None}

    def render(self, messages: Sequence[Message], prefill: str) -> str:
        """The conversation's text, ending in `prefill` inside an open assistant turn."""
        for text in (prefill, *(message.content for message in messages)):
            if control := self._control_text.search(text):
                raise Unrenderable(f"its text holds {control.group()!r}, a control token of this model")
        if messages[0].role == "system" and self._with_system is None:
            system, user, *rest = messages
            messages = [Message("user", f"{system.content}\n\n{user.content}"), *rest]
        # Templates of thinking models cut earlier replies short, so those go in afterwards.
        replies = [content for role, content in messages if role == "assistant"]
        masked = [turn._replace(content=_REPLY) if turn.role == "assistant" else turn for turn in messages]
        first, *others = self._apply(masked, ask=True).split(_REPLY)
        if len(others) == len(replies):
            text = first + "".join(reply + other for reply, other in zip(replies, others, strict=True))
            if all(message.content.strip() in text for message in messages):
                return text + self._lead_in + prefill
        raise Unrenderable("the chat template drops or changes one of its turns")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._start + tokens for tokens in encoded["input_ids"]]

    def text_after(self, tokens: Sequence[int], start: int) -> str:
        """The text of `tokens[start:]`, decoded in context so that a leading space survives."""
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        lead = max(0, start - 8)
        before = self.tokenizer.decode(tokens[lead:start], **settings)
        text: str = self.tokenizer.decode(tokens[lead:], **settings)[len(before) :]
        # A model can spell a control token letter by letter. Encoded again, it would be the real one.
        while self._control_text.search(text):
            text = self._control_text.sub("", text)
        return text

    def opening_text(self, request: Request) -> str:
        """What a request's reasoning continues."""
        assert request.reasoning is not None
        return self._start_text + self.render(request.messages, request.reasoning.opener).rstrip(" ")

    def opening(self, request: Request) -> list[int]:
        return self.encode([self.opening_text(request).removeprefix(self._start_text)])[0]

    def conclusion(self, request: Request, written: str) -> Request:
        """The request that is left to score once the model has `written` its reasoning."""
        assert request.reasoning is not None
        reply = request.reasoning.opener + written
        reply = (reply + _closing_of_thought(reply)).strip()
        turns = Message("assistant", reply), Message("user", request.reasoning.follow_up)
        return request._replace(messages=(*request.messages, *turns), reasoning=None)

    def choices(self, requests: Sequence[Request]) -> list[Choice | Refusal]:
        """Tokenise each option as the tokenizer would write it joined to its prompt."""
        rendered: list[list[str] | Refusal] = []
        for request in requests:
            if request.is_recheck:
                text = request.messages[0].content.removeprefix(self._start_text)
                rendered.append([text, *(text + option for option in request.options)])
                continue
            try:
                text = self.render(request.messages, request.prefill)
            except Unrenderable as error:
                rendered.append(Refusal(str(error)))
                continue
            rendered.append([text, *(text + joined(request.prefill, option) for option in request.options)])
        flat = [text for texts in rendered if isinstance(texts, list) for text in texts]
        encoded = iter(self.encode(flat) if flat else [])
        return [
            self._split(texts, [next(encoded) for _ in texts]) if isinstance(texts, list) else texts
            for texts in rendered
        ]

    def _split(self, texts: list[str], encoded: list[list[int]]) -> Choice | Refusal:
        (text, *joined_texts), (alone, *wholes) = texts, encoded
        split = min(min(shared_length(alone, tokens), len(tokens) - 1) for tokens in wholes)
        continuations = [tokens[split:] for tokens in wholes]
        if len(set(map(tuple, continuations))) < len(continuations):
            return Refusal("two of its options are the same tokens to this model")
        if split < 1:
            return Refusal("no token comes before its options")
        prompt = text if split == len(alone) else text.removesuffix(self.text_after(alone, split))
        options = tuple(whole[len(prompt) :] for whole in joined_texts)
        return Choice(self._start_text + prompt, options, alone[:split], continuations)
