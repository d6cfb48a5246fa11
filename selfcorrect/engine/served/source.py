"""A served model as an engine: its identity, and the notes and flags that its results carry."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import ClassVar
from urllib.parse import urlsplit

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS, Timeouts
from selfcorrect.engine.contract import Device
from selfcorrect.engine.served.client import SERVER_CANNOT_THINK, Client, Endpoint
from selfcorrect.engine.served.completion import Completion
from selfcorrect.engine.served.connection import CallError, Connection
from selfcorrect.engine.served.dialect import Body, Dialect, DialectFinder
from selfcorrect.engine.served.provenance import REPLIES_COMPARED, Provenance, label
from selfcorrect.models.footprint import Footprint
from selfcorrect.models.spec import ServedModel

# Ollama ignores the settings that OpenAI lacks, and samples as its Modelfile says.
_IGNORES_SAMPLERS = "fp_ollama"
# This is hashed into every served model's fingerprint. Changing it would leave all their stored answers unused.
_IDENTITY_TAG = "server's model and sampling"


def _is_plain_address(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_complete = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        return bool(is_complete) and "@" not in parts.netloc and not parts.query
    return False


def _notes(dialect: Dialect, provenance: Provenance, builds: int, quote: Callable[[str], str]) -> Iterator[str]:
    who = quote(label(provenance.model, provenance.build))
    if provenance.takes_any_build:
        yield f"The server answers as {who}, from several builds whose answers are pooled."
    elif builds > 1:
        yield f"The server answers from several builds. Only replies from {who} are kept, which takes more calls."
    elif provenance.model or provenance.build:
        yield f"The server answers as {who}."
    if dialect.samplers_left:
        yield f"The server refuses {', '.join(dialect.samplers_left)}, so any defaults that it has for them apply."
    if provenance.build == _IGNORES_SAMPLERS:
        yield "Ollama takes top-k, min-p and the repetition penalty from the model's Modelfile, and not from a call."
    if "temperature" in dialect.refused:
        yield "The server refuses to set the temperature, so every reply is sampled at its own."
    if "seed" in dialect.refused:
        yield "The server refuses a seed, so its sampled replies cannot be repeated."
    if dialect.thinks:
        yield "The model thinks before each reply that is not begun for it, and the server cannot switch that off."


@dataclass(frozen=True)
class Served(Endpoint):
    """A model on a server. Workers get it as the argument of a call, which keeps the API key out of Ray's logs."""

    notes: tuple[str, ...] = ()
    # The number of other sets of weights that have stored answers under the same address and name.
    predecessors: int = 0

    engine: ClassVar[str] = "server"
    rechecks, checkpoint = False, None
    footprint = Footprint(0, 0, 1)
    downloads = ()

    @classmethod
    def find(cls, spec: ServedModel, timeouts: Timeouts = DEFAULT_TIMEOUTS) -> "Served":
        """Ask the server what it can do and which model it serves."""
        if not _is_plain_address(spec.url):
            raise InputError(
                f"the address of {spec.id} must be like http://host:8000/v1, with no password or query. "
                f"A key goes in {spec.key_variable}."
            )
        key = os.environ.get(spec.key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{spec.key_variable} holds a character that no key has. Set it to the key alone.")
        named = Timeouts(timeouts.seconds, lambda text: timeouts.notify(f"{spec.id}: {text}."))
        connection, replies = Connection(spec.url, key, named), list[Completion]()

        def complete(body: Body) -> Completion:
            replies.append(connection.complete({"model": spec.id} | body))
            return replies[-1]

        try:
            finder = DialectFinder(complete)
            dialect = finder.find()
            while len(replies) < REPLIES_COMPARED:
                finder.ask(dialect)
            provenance = Provenance.of(replies, connection, spec)
        except (CallError, ModelError) as error:
            advice = "" if replies else f" Check the server, its address, the model's name and {spec.key_variable}."
            fault = "cannot be used" if replies else "does not answer"
            raise InputError(f"{spec.url} {fault} for {spec.id}: {error}.{advice}") from None
        builds = len({each.system_fingerprint for each in replies})
        notes = tuple(_notes(dialect, provenance, builds, connection.quote))
        return cls(spec, key, dialect.top_logprobs > 0, dialect, provenance, timeouts.seconds, notes)

    @property
    def server(self) -> str:
        return self.spec.url

    def why_no_thinking(self) -> str:
        return SERVER_CANNOT_THINK

    @property
    def identity(self) -> tuple[object, ...]:
        reported = json.dumps([asdict(self.dialect), asdict(self.provenance)], sort_keys=True)
        parts: list[object] = [self.spec.url.rstrip("/"), self.spec.id, self.spec.revision, self.scores, reported]
        if self.predecessors:
            parts.append(self.predecessors)
        return tuple(parts), _IDENTITY_TAG

    @property
    def flags(self) -> tuple[str, ...]:
        raised = {
            "server_sampling": bool(self.dialect.samplers_left) or self.provenance.build == _IGNORES_SAMPLERS,
            "server_temperature": "temperature" in self.dialect.refused,
            "server_thinks": self.dialect.thinks and not self.scores,
            "server_builds_vary": self.provenance.takes_any_build,
        }
        return tuple(flag for flag, is_raised in raised.items() if is_raised)

    def load(self, dtype: str, device: Device) -> Client:
        return Client(self)
