"""Finds out, by test calls, which settings a server accepts and whether it can score options."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from selfcorrect.common.replies import begins_inside_thought
from selfcorrect.common.requests import Message
from selfcorrect.engine.served.completion import Completion
from selfcorrect.engine.served.connection import RejectedError

Body = dict[str, Any]

# A server uses its own defaults, or the model's, for any sampler that a call does not set. These are the ways to turn
# each sampler off, and the first that the server accepts is used. vLLM and llama.cpp ignore unknown names.
_SAMPLERS_OFF: Mapping[str, Sequence[Body]] = {
    "top_p": [{"top_p": 1}],
    "top_k": [{"top_k": -1}, {"top_k": 0}],
    "min_p": [{"min_p": 0}],
    "repetition_penalty": [
        {"repetition_penalty": 1, "repeat_penalty": 1},
        {"repetition_penalty": 1},
        {"repeat_penalty": 1},
    ],
    **{
        name: [{name: off}]
        for name, off in {
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "typical_p": 1,
            "dry_multiplier": 0,
            "xtc_probability": 0,
            "mirostat": 0,
            "top_n_sigma": -1,
            "dynatemp_range": 0,
            "adaptive_target": -1,
        }.items()
    },
}
_SETTINGS: Mapping[str, Sequence[Body]] = {
    "temperature": [{"temperature": 0}],
    "seed": [{"seed": 0}],
    **_SAMPLERS_OFF,
    "thinking": [{"chat_template_kwargs": {"enable_thinking": False}}],
}
# vLLM and SGLang need these settings to continue the last turn. llama.cpp does so by default.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_TOP_LOGPROBS = 20, 10, 5, 3, 2

QUESTION = (Message("user", "Which is the first letter of the alphabet? Reply with the letter alone."),)
# Some servers reject a token limit below the first of these, or one that a hidden thought uses up.
_SHORT_TOKENS, _LONG_TOKENS = 16, 512
_ECHO = "Of all its letters, the"


@dataclass(frozen=True)
class Dialect:
    """How calls to one server must be written."""

    budget: str = "max_tokens"
    # These are sent with every call. Each call sets its own temperature and seed.
    settings: Body = field(default_factory=dict)
    refused: tuple[str, ...] = ()
    continuing: Body = field(default_factory=dict)
    top_logprobs: int = 0  # This is 0 for a server that cannot score.
    thinks: bool = False  # Whether the model thinks even when it is asked not to.

    @property
    def samplers_left(self) -> list[str]:
        """The samplers that could not be turned off."""
        return [name for name in self.refused if name in _SAMPLERS_OFF]

    def writing(
        self, messages: Sequence[Message], prefill: str, tokens: int, temperature: float = 0, seed: int = 0
    ) -> Body:
        turns = [message._asdict() for message in messages]
        if prefill:
            turns.append(Message("assistant", prefill)._asdict())
        sampling = {
            name: value for name, value in (("temperature", temperature), ("seed", seed)) if name in self.settings
        }
        return (
            {"messages": turns, self.budget: tokens} | self.settings | sampling | (self.continuing if prefill else {})
        )

    def scoring(self, messages: Sequence[Message], prefill: str) -> Body:
        # Some servers give log-probabilities after the temperature is applied.
        return self.writing(messages, prefill, 1, temperature=1) | {"logprobs": True, "top_logprobs": self.top_logprobs}


@dataclass
class DialectFinder:
    """Makes the test calls. Only a rejected call shows that a server lacks a feature. Other failures are raised."""

    complete: Callable[[Body], Completion]
    tokens: int = _SHORT_TOKENS

    def ask(self, dialect: Dialect) -> Completion:
        return self.complete(dialect.writing(QUESTION, "", self.tokens))

    def _try(self, body: Body) -> Completion | None:
        with suppress(RejectedError):
            return self.complete(body)
        return None

    def _takes(self, dialect: Dialect) -> bool:
        return self._try(dialect.writing(QUESTION, "", self.tokens)) is not None

    def _minimal_dialect(self) -> Dialect:
        objections = []
        for self.tokens in (_SHORT_TOKENS, _LONG_TOKENS):
            for dialect in (Dialect("max_tokens"), Dialect("max_completion_tokens")):
                try:
                    self.ask(dialect)
                except RejectedError as objection:
                    objections.append(objection)
                else:
                    return dialect
        raise objections[0]

    def _accepted(self) -> Dialect:
        """Return the settings that the server accepts.

        Servers word their errors in many ways, so each is tried alone.
        """
        everything = Dialect(settings={name: value for ways in _SETTINGS.values() for name, value in ways[0].items()})
        if self._takes(everything):
            return everything
        dialect = self._minimal_dialect()
        for name, ways in _SETTINGS.items():
            offers = (replace(dialect, settings=dialect.settings | way) for way in ways)
            dialect = next(filter(self._takes, offers), replace(dialect, refused=(*dialect.refused, name)))
        return dialect

    def _long_reply(self, dialect: Dialect) -> Completion | None:
        """Ask for a long reply. If the chat template opens a thought, only the closing mark may show that it is one."""
        return self._try(dialect.writing(QUESTION, "", _LONG_TOKENS))

    def _continues(self, dialect: Dialect, bare: Completion, prefilled: Completion) -> bool:
        """Return whether the server continues a prefilled assistant turn."""
        # A server that closes the assistant's turn instead of continuing it counts several more tokens.
        added = (prefilled.prompt_tokens or 0) - (bare.prompt_tokens or 0)
        if 0 < added <= 2 and not begins_inside_thought(bare.content):
            return True
        # llama.cpp puts an empty thought before a prefill, which upsets that count. But its reply repeats the prefill.
        echo = self._try(dialect.scoring(QUESTION, _ECHO))
        return echo is not None and echo.content.lstrip().startswith(_ECHO)

    def _with_scoring(self, dialect: Dialect, bare: Completion) -> Dialect:
        for continuing in (_CONTINUE, {}):
            for count in _TOP_LOGPROBS:
                offer = replace(dialect, continuing=continuing, top_logprobs=count)
                if (reply := self._try(offer.scoring(QUESTION, "The"))) is None:
                    continue
                can_score = len(reply.listed or ()) > 1 and not reply.thinks and self._continues(offer, bare, reply)
                return offer if can_score else dialect
        return dialect

    def find(self) -> Dialect:
        dialect = self._accepted()
        bare = self._long_reply(dialect) or self.ask(dialect)
        if bare.thinks:
            effortless = replace(dialect, settings=dialect.settings | {"reasoning_effort": "none"})
            if (reply := self._long_reply(effortless)) and not reply.thinks:
                dialect, bare = effortless, reply
        return self._with_scoring(replace(dialect, thinks=bare.thinks), bare)
