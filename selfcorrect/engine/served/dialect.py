"""What a server takes and what it can do, found by asking it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from selfcorrect.common.replies import begins_inside_thought
from selfcorrect.common.requests import Message
from selfcorrect.engine.served.completion import Completion
from selfcorrect.engine.served.connection import RejectedError

Body = dict[str, Any]

# A server fills in whatever a call leaves out, from its own defaults or the model's. Each sampler has the ways to turn
# it off, of which the first that is accepted is used. vLLM and llama.cpp pass over the names that they do not know.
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
# vLLM and SGLang continue the last turn when told to. llama.cpp does so unasked.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_TOP_LOGPROBS = 20, 10, 5, 3, 2

QUESTION = (Message("user", "Which is the first letter of the alphabet? Reply with the letter alone."),)
# Some servers refuse a budget that is smaller than the first, or that a hidden thought uses up.
_SHORT_TOKENS, _LONG_TOKENS = 16, 512
_ECHO = "Of all its letters, the"


@dataclass(frozen=True)
class Dialect:
    budget: str = "max_tokens"
    settings: Body = field(default_factory=dict)  # Sent with every call, the temperature and seed with its own values.
    refused: tuple[str, ...] = ()
    continuing: Body = field(default_factory=dict)
    top_logprobs: int = 0  # None are asked of a server that cannot score.
    thinks: bool = False  # Though it was asked not to.

    @property
    def samplers_left(self) -> list[str]:
        return [name for name in self.refused if name in _SAMPLERS_OFF]

    def writing(
        self, messages: Sequence[Message], prefill: str, tokens: int, temperature: float = 0, seed: int = 0
    ) -> Body:
        turns = [each._asdict() for each in [*messages, *[Message("assistant", prefill)] * bool(prefill)]]
        own = {name: value for name, value in (("temperature", temperature), ("seed", seed)) if name in self.settings}
        return {"messages": turns, self.budget: tokens} | self.settings | own | (self.continuing if prefill else {})

    def scoring(self, messages: Sequence[Message], prefill: str) -> Body:
        # Some servers give log-probabilities after the temperature is applied.
        return self.writing(messages, prefill, 1, temperature=1) | {"logprobs": True, "top_logprobs": self.top_logprobs}


@dataclass
class Interview:
    """Only a refusal shows that a server lacks something. Any other failure ends the interview."""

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

    def _plainest(self) -> Dialect:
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
        """Servers word their refusals in too many ways to be read, so the settings are offered one by one."""
        everything = Dialect(settings={name: value for ways in _SETTINGS.values() for name, value in ways[0].items()})
        if self._takes(everything):
            return everything
        dialect = self._plainest()
        for name, ways in _SETTINGS.items():
            offers = (replace(dialect, settings=dialect.settings | way) for way in ways)
            dialect = next(filter(self._takes, offers), replace(dialect, refused=(*dialect.refused, name)))
        return dialect

    def _at_length(self, dialect: Dialect) -> Completion | None:
        """Where the template opens a thought, only its end may show that it is one."""
        return self._try(dialect.writing(QUESTION, "", _LONG_TOKENS))

    def _continues(self, dialect: Dialect, bare: Completion, prefilled: Completion) -> bool:
        # A server that closes the assistant's turn, in place of continuing it, counts several tokens more.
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

    def conduct(self) -> Dialect:
        dialect = self._accepted()
        bare = self._at_length(dialect) or self.ask(dialect)
        if bare.thinks:
            effortless = replace(dialect, settings=dialect.settings | {"reasoning_effort": "none"})
            if (reply := self._at_length(effortless)) and not reply.thinks:
                dialect, bare = effortless, reply
        return self._with_scoring(replace(dialect, thinks=bare.thinks), bare)
