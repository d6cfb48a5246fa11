"""Sends calls to one server from any number of threads, with retries, pauses for rate limits and timeouts."""

import json
import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from selfcorrect.common.errors import ModelError
from selfcorrect.common.formatting import duration, printable
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.engine.served.completion import Completion

T = TypeVar("T")

RETRIES = 6
# The retries for a server that has never answered, since its address is probably wrong.
_FEW_RETRIES = 2
_MAX_CALLS_GIVEN_UP = 3
# The limits on pausing for a rate limit, with no answer in between.
_MAX_PAUSES, _MAX_PAUSED_SECONDS = 12, 1800
_NOTICE_SECONDS = 60
_SEEDS_TRIED = 4
_UNSUPPORTED = re.compile(r"not support|unsupported|not implemented|incompatible", re.IGNORECASE)


class CallError(Exception):
    """One call has failed, but others may succeed. A `ModelError` is raised instead when none will."""


class RejectedError(CallError):
    """The server has rejected a call's content, and would do so again."""


class _NoTextError(CallError):
    """The model sampled bytes that are not a whole character, which llama.cpp cannot send."""


class _AttemptError(Exception):
    """One attempt at a call has failed. `status` is None if no reply came, and 200 if the reply was unusable."""

    def __init__(self, status: int | None, text: str, retry_after: float | None = None) -> None:
        super().__init__(text)
        self.status, self.text, self.retry_after = status, text, retry_after


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readings: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readings:
        with suppress(KeyError, ValueError):
            if (seconds := read()) >= 0:
                return seconds
    return None


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Run a call with a total time limit.

    A socket's own timeout restarts with every byte, and some gateways send spaces to keep a call open.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(min(seconds, threading.TIMEOUT_MAX))


def _completion(text: str) -> Completion:
    try:
        completion = Completion.model_validate_json(text)
    except ValueError:
        # A gateway that has already sent status 200 puts the real status in the body.
        with suppress(ValueError, LookupError, TypeError):
            raise _AttemptError(int(json.loads(text)["error"]["code"]), f"an error: {text}") from None
        raise _AttemptError(200, f"a reply that is no chat completion: {text or 'it is empty'}") from None
    if completion.finish_reason in ("abort", "error"):
        raise _AttemptError(500, f"a reply that was broken off: {text}")
    return completion


class Connection:
    def __init__(self, url: str, key: str, timeouts: Timeouts, retries: int = RETRIES) -> None:
        import openai

        self._key, self._timeouts, self._retries = key, timeouts, retries
        # The library's own retries would wait separately in each thread, without telling the user.
        self._api = openai.OpenAI(
            base_url=url, api_key=key or "none", max_retries=0, timeout=min(timeouts.seconds, 86400)
        )
        self._lock = threading.Lock()
        self._resume_at = self._heard_at = self._notified_at = -math.inf
        self._pauses: list[float] = []
        self._given_up = 0
        self._failure: str | None = None

    @property
    def _has_answered(self) -> bool:
        return math.isfinite(self._heard_at)

    def quote(self, text: str) -> str:
        """Return a server's text in a form that is safe to show: short, printable, and without the API key."""
        for spelling in (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", r"\/")) if self._key else ():
            text = text.replace(spelling, "[key]")
        return printable(" ".join(text.split()))[:240]

    def stop(self, reason: str) -> ModelError:
        """Make every thread's calls fail, and return the error. It carries the first reason that was given."""
        self._failure = self._failure or reason
        return ModelError(self._failure)

    def complete(self, body: Mapping[str, Any]) -> Completion:
        """Request a chat completion.

        llama.cpp fails, or lists no tokens, if it samples part of a character. The call is then repeated with the next
        seed.
        """
        for _ in range(_SEEDS_TRIED - 1):
            with suppress(_NoTextError):
                completion = self._complete_once(body)
                if "logprobs" not in body or completion.listed:
                    return completion
            body = {**body, "seed": body["seed"] + 1} if "seed" in body else body
        return self._complete_once(body)

    def _complete_once(self, body: Mapping[str, Any]) -> Completion:
        completion = self._call(partial(self._api.post, "/chat/completions", body=body, cast_to=str), _completion)
        with self._lock:
            self._heard_at, self._given_up = time.monotonic(), 0
            if self._heard_at >= self._resume_at:
                self._pauses.clear()
        return completion

    def page(self, path: str) -> Any:
        """Return the JSON at this path, or None if the server does not have it or denies access."""
        with suppress(RejectedError, json.JSONDecodeError):
            return self._call(partial(self._api.get, path, cast_to=str), json.loads, is_optional=True)
        return None

    def _attempt(self, send: Callable[[], str], seconds: float) -> str:
        import openai

        try:
            return _within(seconds, send)
        except openai.APIStatusError as error:
            text = f"status {error.status_code}: {error.response.text}"
            raise _AttemptError(error.status_code, text, _retry_after(error.response.headers)) from None
        except (TimeoutError, openai.APITimeoutError):
            if time.monotonic() - self._heard_at < seconds:  # Only this call was lost.
                raise _AttemptError(None, "no reply") from None
            raise self.stop(f"the server was silent for {duration(seconds)} (see --stall-seconds)") from None
        except openai.OpenAIError as error:
            raise _AttemptError(None, f"no connection: {error.__cause__ or error}") from None

    def _call(self, send: Callable[[], str], read: Callable[[str], T], *, is_optional: bool = False) -> T:
        failures, backed_off = 0, 0.0
        while True:
            self._wait_until(0)
            try:
                return read(self._attempt(send, self._timeouts.seconds - backed_off))
            except _AttemptError as error:
                status, message, asked = error.status, self.quote(error.text), error.retry_after
                if status == 402 or (status == 429 and "insufficient_quota" in error.text):
                    raise self.stop(f"the account's quota is used up ({message}). Add to it, and run again") from None
                if status == 500 and "Failed to parse input" in error.text:
                    raise _NoTextError(message) from None
                # Once the key has worked, a 403 is about the request. OpenAI uses it to refuse some models' logprobs.
                is_refusal = status in (400, 413, 422, 501) or (status == 403 and self._has_answered)
                if is_refusal or (status == 500 and _UNSUPPORTED.search(error.text)):
                    raise RejectedError(message) from None
            if status == 429:
                self._pause(asked, message)
                continue
            if status and 200 < status < 500 and status not in (408, 409):
                raise RejectedError(message) if is_optional else self.stop(f"the server gave {message}")
            failures, delay = failures + 1, 0.5 * 2**failures
            is_doubtful = status in (None, 200) and not self._has_answered
            if failures > (min(_FEW_RETRIES, self._retries) if is_doubtful else self._retries):
                raise self._give_up(message)
            if asked is not None:
                self._pause(asked, message)
            elif (backed_off := backed_off + delay) < self._timeouts.seconds:
                self._notify_of_wait(delay, message)
                self._wait_until(time.monotonic() + delay)
            else:
                raise self._give_up(message)

    def _give_up(self, message: str) -> Exception:
        with self._lock:
            self._given_up += 1
            if self._given_up >= _MAX_CALLS_GIVEN_UP:
                return self.stop(f"the server keeps failing, with {message}")
        return CallError(message)

    def _pause(self, asked: float | None, message: str) -> None:
        """Pause all threads' calls, for the seconds that the server `asked` for or else with exponential backoff."""
        with self._lock:
            now, count = time.monotonic(), len(self._pauses)
            # Calls that were in flight together are rejected together, and count as one pause.
            is_new = now >= self._resume_at
            seconds = min(0.5 * 2**count, 30) if asked is None else max(asked, 0.01 * 2**count)
            total = sum(self._pauses) + seconds if is_new else seconds
            longest = _MAX_PAUSED_SECONDS if asked is not None else min(_MAX_PAUSED_SECONDS, self._timeouts.seconds)
            if (is_new and count >= _MAX_PAUSES) or total > longest:
                wait = f", and asks for a wait of {duration(asked)}" if asked and asked >= 1 else ""
                raise self.stop(f"the server keeps turning calls away{wait} ({message}). Run again later")
            if is_new:
                self._pauses.append(seconds)
            if is_new or now + seconds > self._resume_at + _NOTICE_SECONDS:
                self._notify_of_wait(seconds, message)
            self._resume_at = max(self._resume_at, now + (seconds if is_new else asked or 0))

    def _notify_of_wait(self, seconds: float, message: str) -> None:
        """Tell the user of every long wait, and of short ones at most once a minute."""
        if seconds >= _NOTICE_SECONDS or (seconds >= 1 and time.monotonic() - self._notified_at >= _NOTICE_SECONDS):
            self._notified_at = time.monotonic()
            self._timeouts.notify(f"waiting {duration(seconds)} for the server, which gave {message}")

    def _wait_until(self, moment: float) -> None:
        """Sleep until `moment`, and until any pause is over. Another thread may extend the pause, or stop all calls."""
        while not self._failure and (left := max(moment, self._resume_at) - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))
        if self._failure:
            raise ModelError(self._failure)
