"""Renders conversations as tokens. Every engine that runs a checkpoint gets its tokens from here."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.common.requests import THINKER, Message, Refusal, Request, joined
from selfcorrect.models.chat.open_thoughts import left_open
from selfcorrect.models.chat.thinking import (
    ANALYSIS_CHANNEL,
    REPLY,
    THINK_TAGS,
    THOUGHT,
    Marks,
    Thinking,
    ThoughtEnd,
    find_marks,
)

# Some templates print today's date, which would make tomorrow's run a different measurement.
# This macro, put before such a template, takes the place of its clock.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdebBaAHMSFT")
    + " }}{% endmacro %}\n"
)
# Stand-ins for a turn's text, to see what a template does with it.
_SYSTEM, _USER = "SYSTEM7f3aTEXT", "USER7f3aTEXT"
_ASKED, _ANSWERED = Message("user", _USER), Message("assistant", REPLY)
CANNOT_THINK = "its chat template shows no way of thinking that selfcorrect knows"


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
    """Return the length of the common prefix of two token sequences."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)


def _after_question(text: str) -> str:
    return text.partition(_USER)[2]


class Chat:
    """Renders with the tokenizer's chat template, or as `User: ... Assistant: ...` if it has none."""

    def __init__(self, tokenizer: Any, handling: Sequence[str] = (), end_tokens: Collection[int] = ()) -> None:
        self.tokenizer, self._handling, self._end_tokens = tokenizer, handling, set(end_tokens)
        self._template: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        if "strftime_now" in self._template:
            self._template = _STOPPED_CLOCK + self._template
        self._controls = {
            token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        spellings = self._controls.keys() - {THINK_TAGS.start, THINK_TAGS.end}
        self._control_text = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # A template writes its own BOS. Without one, do as the tokenizer would.
        bos = tokenizer.bos_token_id
        adds_bos = not self._template and bos is not None and tokenizer("a").input_ids[0] == bos
        self._start: list[int] = [bos] if adds_bos else []
        self._start_text: str = tokenizer.bos_token if adds_bos else ""
        try:
            question = self._apply([_ASKED], ask=True)
            exchange = self._apply([_ASKED, _ANSWERED], ask=False)
        except Unrenderable as error:
            raise ModelError(str(error)) from error
        before_reply, _, self._after_reply = exchange.partition(REPLY)
        # Some templates put more between the generation prompt and a reply's text, such as a
        # channel's name. Others leave a think block open, and nothing may be scored inside it.
        self._lead_in = before_reply.removeprefix(question) if before_reply.startswith(question) else ""
        self._thinking, self._marks, self._thought_lead_in = self._find_thinking(question, before_reply)
        self._lead_in += self._closing_of_thought(_after_question(question) + self._lead_in)
        self._thought_end = ThoughtEnd(tokenizer, self._marks.end) if self._marks else None
        with_system = self._try([Message("system", _SYSTEM), _ASKED], ask=True)
        self._with_system = with_system if _SYSTEM in with_system else None

    def _apply(self, messages: Sequence[Message], *, ask: bool, thinks: bool = False) -> str:
        if not self._template:
            turns = [f"{role.capitalize()}: {content}" for role, content in messages]
            return "\n\n".join([*turns, "Assistant: " if ask else ""])
        conversation = [message._asdict() for message in messages]
        if thinks and not ask:  # Templates differ in what they call a reply's thought.
            conversation[-1] |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        try:
            text: str = self.tokenizer.apply_chat_template(
                conversation,
                tokenize=False,
                add_generation_prompt=ask,
                enable_thinking=thinks,
                chat_template=self._template,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unrenderable(f"its chat template fails: {describe(error)}") from error
        return text

    def _try(self, messages: Sequence[Message], *, ask: bool, thinks: bool = False) -> str:
        try:
            return self._apply(messages, ask=ask, thinks=thinks)
        except Unrenderable:
            return ""

    def _find_thinking(self, question: str, before_reply: str) -> tuple[Thinking, Marks | None, str]:
        """Return how thinking is kept out, the marks of a thought, and the text that opens one after the prompt."""
        thinking_question = self._try([_ASKED], ask=True, thinks=True) or question
        off, on = _after_question(question) + self._lead_in, _after_question(thinking_question)
        with_thought = _after_question(self._try([_ASKED, _ANSWERED], ask=False, thinks=True))
        marks = find_marks([on, off + REPLY, with_thought], self._template)
        if not (marks and marks.start in off) and not THINK_TAGS.is_open_in(off):
            spellings = self._template + "".join(self.tokenizer.get_added_vocab())
            marks = left_open(off, _after_question(before_reply), with_thought, spellings) or marks
        thinking: Thinking
        if marks and (
            marks.is_open_in(_after_question(question))
            or marks.is_open_in(off)
            or marks.start == ANALYSIS_CHANNEL.start
        ):
            thinking = "closed"
        elif thinking_question != question:
            thinking = "switched off"
        else:  # Marks alone prove nothing: a model that never thinks may have its thinking sibling's template.
            return "none", None, ""
        if marks is None or marks.is_open_in(on):
            return thinking, marks, ""
        if marks.start in on:  # The template closes the thought even so.
            return thinking, None, ""
        # We open the thought ourselves. Otherwise the model might answer at once, and that be taken for its thought.
        before_thought, found, _ = with_thought.partition(marks.start)
        between = before_thought.removeprefix(on) if found and before_thought.startswith(on) else ""
        return thinking, marks, between + marks.start + marks.padding

    def _closing_of_thought(self, text: str) -> str:
        return THINK_TAGS.closing_of(text) or (self._marks.closing_of(text) if self._marks else "")

    @property
    def thinking(self) -> Thinking:
        """The model's thinking mode, if it has one, and how that is kept out of requests that do not ask for it."""
        return self._thinking

    @property
    def can_think(self) -> bool:
        return self._marks is not None

    @property
    def default_system_text(self) -> str | None:
        """The system text that the template inserts when it is given none."""
        if self._with_system is None:
            return None
        before, _, after = self._with_system.partition(_SYSTEM)
        bare = self._apply([_ASKED], ask=True)
        if not (bare.startswith(before) and bare.endswith(after)):
            return None
        return bare[len(before) : len(bare) - len(after)] or None

    @property
    def frame(self) -> str:
        """The text that the template puts around a question, as the results record it."""
        return self._start_text + self.render([Message("user", "{question}")], "")

    @property
    def thinking_frame(self) -> str | None:
        """The `frame` with thinking switched on and an empty thought. Its system text may differ too."""
        turns = [Message("user", "{question}"), Message(THINKER, "")]
        return self._start_text + self.render(turns, "") if self.can_think else None

    def _ending(self, after_reply: str) -> int:
        ending = self._control_text.match(after_reply.lstrip())
        token: int = self._controls[ending.group()] if ending else self.tokenizer.eos_token_id
        return token

    @property
    def end_of_turn(self) -> int:
        return self._ending(self._after_reply)

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens that end a turn: those of the tokenizer and its template, and those that the model lists."""
        return self._own_stop_tokens() | self._end_tokens

    def _own_stop_tokens(self) -> set[int]:
        # gpt-oss and OLMo 3 end a conversation's last reply with one token, and the others with another.
        earlier = self._ending(self._try([_ASKED, _ANSWERED, _ASKED], ask=True).partition(REPLY)[2])
        return {token for token in (self.tokenizer.eos_token_id, self.end_of_turn, earlier) if token is not None}

    @cached_property
    def special_handling(self) -> list[str]:
        """The names of the special cases that this tokenizer needs. See `Checkpoint.special_handling`."""
        needs = {
            "stop token": not self._own_stop_tokens() <= {self.tokenizer.eos_token_id, self.end_of_turn},
            "thought marks": self._marks is not None and self._marks.start != THINK_TAGS.start,
        }
        return [*self._handling, *(name for name, is_needed in needs.items() if is_needed)]

    def render(self, messages: Sequence[Message], prefill: str) -> str:
        """Return the conversation's text, ending in `prefill` inside an open assistant turn."""
        self._refuse_controls(prefill)
        if messages[-1].role != THINKER:
            return self._conversation(messages, thinks=False) + self._lead_in + prefill
        opening = self._thought_opening(messages[:-1])
        assert self._marks is not None
        return opening + messages[-1].content + self._marks.end + self._marks.bridge + prefill

    def _thought_opening(self, messages: Sequence[Message]) -> str:
        if not self.can_think:
            raise Unrenderable(CANNOT_THINK)
        return self._conversation(messages, thinks=True) + self._thought_lead_in

    def _refuse_controls(self, *texts: str) -> None:
        for text in texts:
            if control := self._control_text.search(text):
                raise Unrenderable(f"its text holds {control.group()!r}, a control token of this model")

    def _conversation(self, messages: Sequence[Message], *, thinks: bool) -> str:
        """Return the conversation's text, up to the end of the template's generation prompt."""
        self._refuse_controls(*(message.content for message in messages))
        if messages[0].role == "system" and self._with_system is None:
            system, user, *rest = messages
            messages = [Message("user", f"{system.content}\n\n{user.content}"), *rest]
        # The templates of thinking models cut earlier replies short, so the replies are inserted after rendering.
        replies = [content for role, content in messages if role == "assistant"]
        masked = [turn._replace(content=REPLY) if turn.role == "assistant" else turn for turn in messages]
        first, *others = self._apply(masked, ask=True, thinks=thinks).split(REPLY)
        if len(others) == len(replies):
            text = first + "".join(reply + other for reply, other in zip(replies, others, strict=True))
            if all(message.content.strip() in text for message in messages):
                return text
        raise Unrenderable("the chat template drops or changes one of its turns")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._start + tokens for tokens in encoded["input_ids"]]

    def text_after(self, tokens: Sequence[int], start: int) -> str:
        """Return the text of `tokens[start:]`, decoded in context so that a leading space survives."""
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        lead = max(0, start - 8)
        before = self.tokenizer.decode(tokens[lead:start], **settings)
        text: str = self.tokenizer.decode(tokens[lead:], **settings)[len(before) :]
        # A model can spell a control token letter by letter. Encoded again, it would be the real one.
        while self._control_text.search(text):
            text = self._control_text.sub("", text)
        return text

    def opening_text(self, request: Request) -> str:
        """Return the prompt from which the model writes a request's reasoning."""
        assert request.reasoning is not None
        if request.thinks:
            return self._start_text + self._thought_opening(request.messages)
        return self._start_text + self.render(request.messages, request.reasoning.opener).rstrip(" ")

    def opening(self, request: Request) -> list[int]:
        return self.encode([self.opening_text(request).removeprefix(self._start_text)])[0]

    def thought_end(self, request: Request) -> ThoughtEnd | None:
        """Return the detector of the mark that ends a request's thought, or None if the request asks for no thought."""
        return self._thought_end if request.thinks else None

    def conclusion(self, request: Request, written: str, *, closed_itself: bool = False) -> Request:
        """Return the request that is left to score once the model has `written` its reasoning."""
        assert request.reasoning is not None
        if request.thinks:
            if self._marks and not closed_itself and not written.endswith(self._marks.gap):
                written += self._marks.gap
            return request._replace(messages=(*request.messages, Message(THINKER, written)), reasoning=None)
        reply = request.reasoning.opener + written
        reply = (reply + self._closing_of_thought(reply)).strip()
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
