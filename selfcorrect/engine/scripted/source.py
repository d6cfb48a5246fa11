"""The engine for scripted models. A script needs no loading, so one class is both `Source` and `Backend`."""

import dataclasses
import inspect
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import cloudpickle

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import digest
from selfcorrect.common.requests import Answer, Outcome, Request, Status
from selfcorrect.engine.contract import Device
from selfcorrect.engine.scripted.state import unseen_state
from selfcorrect.models.footprint import Footprint
from selfcorrect.models.spec import Script
from selfcorrect.models.user_code import Parcel


@dataclass(frozen=True)
class Scripted:
    script: Script
    identity: tuple[str]

    engine: ClassVar[str] = "scripted"
    scores, rechecks = True, False
    checkpoint = server = None
    footprint = Footprint(0, 0, 1)
    downloads = notes = flags = ()

    @classmethod
    def of(cls, script: Script) -> "Scripted":
        if not dataclasses.is_dataclass(script):
            raise InputError("a ScriptedModel's script must be an instance of a dataclass with __call__.")
        try:
            cloudpickle.dumps(script)
            source, _ = inspect.findsource(type(script).__call__)  # The whole file: a script may call helpers.
            unseen = unseen_state(script, "".join(source))
        except (pickle.PicklingError, TypeError, OSError) as error:
            raise InputError(
                f"a script must be defined in a file, and must be picklable ({describe(error)})."
            ) from error
        return cls(script, (digest(source, repr(script), *unseen),))

    def __reduce__(self) -> tuple[type, tuple[Parcel, tuple[str]]]:
        return Scripted, (Parcel(self.script), self.identity)

    def why_no_thinking(self) -> None:
        return None

    def load(self, dtype: str, device: Device) -> "Scripted":
        return self

    def take_status(self) -> Status:
        return Status()

    def _answer(self, request: Request) -> Answer:
        probabilities = self.script(request)
        prompt = "\n\n".join([*(message.content for message in request.messages), request.prefill])
        if isinstance(probabilities, str) and not request.options:
            return Answer(prompt, (), (), probabilities, cut_off=False)
        values = [] if isinstance(probabilities, str) else list(probabilities)
        if len(values) != len(request.options) or not any(values) or not all(0 <= each < math.inf for each in values):
            raise ValueError(f"the script gave {probabilities!r} for the options {request.options}")
        logprobs = [math.log(probability) if probability else -math.inf for probability in values]
        if request.reasoning is None:
            return Answer(prompt, request.options, logprobs)
        return Answer(prompt, request.options, logprobs, reasoning="", cut_off=False)

    def answer(self, requests: Sequence[Request], halvings: int = 0) -> Iterator[list[Outcome]]:
        for index, request in enumerate(requests):
            yield [(index, self._answer(request))]
