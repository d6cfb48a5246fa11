"""Finds the marks that a model puts around its thoughts, from its chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

# How a model's thinking is kept out of the conditions that do not ask for it.
Thinking = Literal["none", "switched off", "closed"]
# Stand-ins for a thought and the reply after it, to see what a template puts around them.
THOUGHT, REPLY = "THOUGHT7f3aTEXT", "REPLY7f3aTEXT"
_TAG = re.compile(r"<((?:\w+:)?(?:think|thinking|thought|reasoning))>")


@dataclass(frozen=True)
class Marks:
    """The text around a thought. A turn reads: `start`, `padding`, the thought, `gap`, `end`, `bridge`, the reply."""

    start: str
    end: str
    padding: str = "\n"
    gap: str = "\n"
    bridge: str = "\n\n"

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.start) > text.rfind(self.end)

    def closing_of(self, text: str) -> str:
        return self.gap + self.end + self.bridge if self.is_open_in(text) else ""

    def spaced_as_in(self, turn: str) -> "Marks":
        """Return these marks with the spacing of a `turn` that the template rendered. Its thought may be empty."""
        start, end = re.escape(self.start), re.escape(self.end)
        if whole := re.search(rf"{start}(\s*){THOUGHT}(\s*){end}(.*){REPLY}", turn, re.DOTALL):
            return replace(self, padding=whole[1], gap=whole[2], bridge=whole[3])
        if empty := re.search(rf"{start}\s*{end}(.*){REPLY}", turn, re.DOTALL):
            return replace(self, bridge=empty[1])
        return self


THINK_TAGS = Marks("<think>", "</think>")
# gpt-oss thinks in one message, and answers in another.
ANALYSIS_CHANNEL = Marks(
    "<|channel|>analysis<|message|>", "<|end|>", "", "", "<|start|>assistant<|channel|>final<|message|>"
)
# Gemma 4's first templates never write a thought, and only cut it from earlier replies.
_THOUGHT_CHANNEL = Marks("<|channel>thought", "<channel|>", bridge="")


def find_marks(turns: Sequence[str], template: str) -> Marks | None:
    """Find known marks in `turns`, which a template wrote after a question. The last turn decides their spacing."""
    written = "".join(turns)
    if ANALYSIS_CHANNEL.start in written:
        marks = ANALYSIS_CHANNEL
    elif _THOUGHT_CHANNEL.end in template:
        marks = _THOUGHT_CHANNEL
    elif tag := _TAG.search(written):
        marks = Marks(tag[0], f"</{tag[1]}>")
    else:
        return None
    for turn in turns:
        marks = marks.spaced_as_in(turn)
    return marks


@dataclass(frozen=True)
class ThoughtEnd:
    """Detects a thought's closing mark, which may span several tokens and share them with other text."""

    tokenizer: Any
    mark: str

    @cached_property
    def last_tokens(self) -> frozenset[int]:
        """The tokens that could complete the mark.

        If it ends outside ASCII, whose spelling varies, that is all of them.
        """
        last = self.mark[-1] if self.mark[-1].isascii() else ""
        return frozenset(token for text, token in self.tokenizer.get_vocab().items() if last in text)

    def is_in_last_of(self, tokens: Sequence[int]) -> bool:
        # A mark has no more tokens than bytes.
        return self.mark in self.tokenizer.decode(
            tokens[-len(self.mark.encode()) :], clean_up_tokenization_spaces=False
        )
