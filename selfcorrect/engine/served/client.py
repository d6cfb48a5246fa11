"""Answers requests by calling a server."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from selfcorrect.common.replies import read_reply
from selfcorrect.common.requests import Answer, Message, Outcome, Refusal, Request, Status, joined
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS, Timeouts
from selfcorrect.engine.served.completion import Completion
from selfcorrect.engine.served.connection import RETRIES, CallError, Connection, RejectedError
from selfcorrect.engine.served.dialect import Body, Dialect
from selfcorrect.engine.served.probabilities import option_logprobs
from selfcorrect.engine.served.provenance import Provenance, describe_weights, label
from selfcorrect.models.spec import ServedModel

SERVER_CANNOT_THINK = "a server does not show its chat template, so no answer can be scored after a thought"
_ANSWER_TOKENS, _THOUGHT_TOKENS = 48, 4096
# After this many replies in a row from another build of the server, the original build is taken to be gone.
_MAX_STRAY_REPLIES = 64
_REPORT_SECONDS = 1


@dataclass(frozen=True)
class Endpoint:
    """What a client must know to call one served model."""

    spec: ServedModel
    key: str = field(repr=False)
    scores: bool = False
    dialect: Dialect = field(default_factory=Dialect)
    provenance: Provenance = field(default_factory=Provenance)
    timeout_seconds: float = DEFAULT_TIMEOUTS.seconds


class _NoAnswerError(Exception):
    """A reply contains nothing that could be stored as the model's answer."""


def _transcript(messages: Sequence[Message], prefill: str) -> str:
    """Return the conversation as plain text for the record, since a server does not show how it renders it."""
    return "\n\n".join(f"{role}: {content}" for role, content in [*messages, Message("assistant", prefill)])


def _with_thought(completion: Completion, reply: str) -> str:
    """Join the thought and the reply. The thought's marks are left out, or a chat template would remove it later."""
    return "\n\n".join(filter(str.strip, [completion.thought, reply])) if completion.thinks else reply


class Client:
    def __init__(self, endpoint: Endpoint, retries: int = RETRIES) -> None:
        self._endpoint, self._dialect = endpoint, endpoint.dialect
        self._notices: deque[str] = deque()
        timeouts = Timeouts(endpoint.timeout_seconds, self._notices.append)
        self._connection = Connection(endpoint.spec.url, endpoint.key, timeouts, retries)
        self._strays, self._is_known_to_think = 0, endpoint.dialect.thinks

    def _changed(self, before: str, after: str) -> Exception:
        before, after = (self._connection.quote(each) or "nothing" for each in (before, after))
        return self._connection.stop(
            f"the server's model changed during the run, from {before} to {after}. Their answers are kept apart. "
            "Run again once one model is behind the address"
        )

    def _complete(self, body: Body) -> Completion:
        ours = self._endpoint.provenance
        while not ours.gave(completion := self._connection.complete({"model": self._endpoint.spec.id} | body)):
            self._strays += 1
            if (completion.model or None) != ours.model or self._strays >= _MAX_STRAY_REPLIES:
                theirs = label(completion.model, completion.system_fingerprint)
                raise self._changed(label(ours.model, ours.build), theirs)
        self._strays = 0
        if completion.finish_reason == "content_filter":
            raise _NoAnswerError("the server's content filter withheld the reply")
        return completion

    def _written(
        self, messages: Sequence[Message], opener: str, tokens: int, temperature: float, seed: int, *, reasons: bool
    ) -> Completion:
        """Have the model write.

        If it `reasons`, its thought counts towards `tokens`. Otherwise a thought gets extra room.
        """
        has_thought_room = self._dialect.thinks and not reasons and not opener
        for room in (_THOUGHT_TOKENS,) if has_thought_room else (0, _THOUGHT_TOKENS):
            completion = self._complete(self._dialect.writing(messages, opener, tokens + room, temperature, seed))
            if completion.thinks and not reasons and not self._is_known_to_think:
                self._is_known_to_think = True
                self._notices.append("the model thinks before some replies, though the server was asked to stop that")
            if completion.reply.strip() or (reasons and completion.thought.strip()):
                return completion
            if not completion.thinks:
                # A model may end its turn at once, or write only white space.
                if completion.content or (completion.message.content == "" and not completion.is_cut_off):
                    return completion
                raise _NoAnswerError("the server's reply has no text")
            if not completion.is_cut_off:
                raise _NoAnswerError("the model thought, and gave no reply after it")
        raise _NoAnswerError(f"the model was still thinking after {tokens + _THOUGHT_TOKENS:,} tokens")

    def _score(self, request: Request) -> Answer | Refusal:
        if any(len(option.split()) > 1 for option in request.options):
            return Refusal("a server lists only single tokens, and an option has several words. Letter the options")
        completion = self._complete(self._dialect.scoring(request.messages, request.prefill))
        if completion.thinks:
            return Refusal("the model began to think, and nothing is scored inside a thought")
        options = [joined(request.prefill, option) for option in request.options]
        if isinstance(found := option_logprobs(completion.listed or (), options, self._dialect.top_logprobs), Refusal):
            return found
        return Answer(_transcript(request.messages, request.prefill), options, found[0], bounded=found[1])

    def _parse(self, request: Request) -> Answer:
        """Ask a server that gives no probabilities to name an option, and read that option from its reply."""
        *earlier, last = request.messages
        messages = [
            *earlier,
            Message("user", f"{last.content}\n\nReply with only one of: {', '.join(request.options)}."),
        ]
        completion = self._written(messages, "", _ANSWER_TOKENS, 0, 0, reasons=False)
        transcript = _transcript(messages, _with_thought(completion, completion.reply))
        are_letters = all(len(option) == 1 and option.isalpha() for option in request.options)
        names = list(request.options) if are_letters else [str(number) for number in range(len(request.options))]
        if (chosen := read_reply(completion.reply, names, request.options).answer) is None:
            return Answer(transcript, (), ())
        return Answer(transcript, request.options, [0 if name == chosen else -math.inf for name in names])

    def conclusion(self, request: Request, written: str) -> Request:
        """Return the request that is left to answer once the model has `written` its reasoning."""
        assert request.reasoning is not None
        opener = request.reasoning.opener if self._endpoint.scores else ""
        turns = Message("assistant", (opener + written).strip()), Message("user", request.reasoning.follow_up)
        return request._replace(messages=(*request.messages, *turns), reasoning=None)

    def _answer(self, request: Request) -> Answer | Refusal:
        if request.thinks:
            return Refusal(SERVER_CANNOT_THINK)
        choose = self._score if self._endpoint.scores else self._parse
        if (reasoning := request.reasoning) is None:
            return choose(request)
        opener = reasoning.opener if self._endpoint.scores else ""
        seed = int(request.key[:7], 16)
        completion = self._written(
            request.messages, opener, reasoning.max_tokens, reasoning.temperature, seed, reasons=bool(request.options)
        )
        # llama.cpp repeats the opener.
        reply = completion.reply.removeprefix(opener)
        if not request.options:
            return Answer(_transcript(request.messages, opener), (), (), reply, completion.is_cut_off)
        written = _with_thought(completion, reply).removeprefix(opener)
        answer = choose(self.conclusion(request, written))
        if isinstance(answer, Refusal):
            return answer
        return answer._replace(reasoning=written, cut_off=completion.is_cut_off)

    def _outcome(self, index: int, request: Request) -> Outcome:
        try:
            return index, self._answer(request)
        except _NoAnswerError as error:
            return index, Refusal(str(error))
        except RejectedError as error:
            return index, Refusal(f"the server refused it ({error})")
        except CallError as error:
            return index, Refusal(f"the server kept failing on it ({error})")

    def _check_weights(self) -> None:
        """Raise if other weights are now served under this name.

        Replies may not show that, so answers wait for this.
        """
        if not (before := self._endpoint.provenance.weights):
            return
        try:
            now = describe_weights(self._connection, self._endpoint.spec)
        except CallError as error:
            raise self._connection.stop(f"the server no longer says which model it has ({error})") from None
        if now != before:
            raise self._changed(before, now)

    def take_status(self) -> Status:
        return Status(notices=[self._notices.popleft() for _ in range(len(self._notices))])

    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        """Yield at regular intervals, so that a rate limit does not look like a stall.

        Each call has its own timeout.
        """
        threads, checker = ThreadPoolExecutor(self._endpoint.spec.concurrency), ThreadPoolExecutor(1)
        interval = min(_REPORT_SECONDS, self._endpoint.timeout_seconds / 4)
        pending = {threads.submit(self._outcome, index, request) for index, request in enumerate(requests)}
        try:
            while pending:
                done, pending = wait(pending, interval, FIRST_EXCEPTION)
                if outcomes := [each.result() for each in done if each.exception() is None]:
                    check = checker.submit(self._check_weights)
                    while not wait([check], interval).done:
                        yield []
                    check.result()
                yield outcomes
                for each in done:
                    each.result()
        finally:
            if pending:
                self._connection.stop("its batch was abandoned")
            for each_pool in (threads, checker):
                each_pool.shutdown(wait=False, cancel_futures=True)
