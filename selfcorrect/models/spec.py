"""How a sweep names its models. Importing this costs nothing."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from selfcorrect.common.requests import Request
from selfcorrect.common.values import convert_fields, plain_name

Script = Callable[[Request], Sequence[float] | str]


@dataclass(frozen=True)
class Model:
    """A hub id, `ID@REVISION`, or a folder, holding a causal language model or a LoRA adapter.

    Args:
        id: Also the model's name in the results.
        step: Its RLHF step. By default, from its name, or else its trainer_state.json.
        family: Models of one family form one curve. By default, a hub model's name up to its size,
            and a folder's architecture.
        size: Roughly its parameters. A candidate is weighed by it without being looked up, and `selfcorrect plan`
            falls back on it. Results always have the size that is counted from the model itself.
    """

    id: str
    _: KW_ONLY
    step: int | None = None
    family: str | None = None
    size: float | None = None

    def __post_init__(self) -> None:
        convert_fields(self, plain_name, "id", "step", "family", "size")


@dataclass(frozen=True)
class Checkpoints:
    """Every `step_N` branch that a hub repository has when the sweep runs.

    Args:
        repo: The repository's id.
        start: The model that the run began from, which is measured as step 0.
        family: As for `Model`.
        size: As for `Model`.
        known_steps: The branches that `selfcorrect plan` assumes if it cannot list them. A run never does.
    """

    repo: str
    _: KW_ONLY
    start: str | None = None
    family: str | None = None
    size: float | None = None
    known_steps: Sequence[int] = ()

    def __post_init__(self) -> None:
        convert_fields(self, plain_name, "repo", "start", "family", "size", "known_steps")


@dataclass(frozen=True)
class ScriptedModel:
    """A stand-in for tests and simulations, whose results are flagged `simulated`.

    Args:
        id: Its name in the results.
        script: Gives the probability of each of a request's options, or the reply to one that has none.
            It must be an instance of a dataclass, because its fields and source are its fingerprint.
        size: The number of parameters that it stands for.
    """

    id: str
    script: Script
    _: KW_ONLY
    size: int
    step: int | None = None
    family: str = "scripted"

    def __post_init__(self) -> None:
        convert_fields(self, plain_name, "id", "size", "step", "family")


@dataclass(frozen=True)
class ServedModel:
    """A model behind an OpenAI-compatible server.

    Args:
        id: The server's name for it, and its name in the results.
        url: Such as `http://localhost:8000/v1`.
        size: Its parameters, as you state them.
        revision: Any text. Answers are reused while this and all that the server says of its model stay the
            same, and the server repeats a few of them. Change it when the weights change only slightly.
        key_variable: The environment variable that holds the key, if the server needs one.
        concurrency: The most requests in flight from one worker.
    """

    id: str
    _: KW_ONLY
    url: str
    size: float
    step: int | None = None
    family: str | None = None
    revision: str = ""
    key_variable: str = "OPENAI_API_KEY"
    concurrency: int = 8

    def __post_init__(self) -> None:
        convert_fields(self, plain_name, "id", "url", "size", "step", "family", "revision", "concurrency")


ModelSpec = str | Model | Checkpoints | ScriptedModel | ServedModel
OneModel = str | Model | ScriptedModel | ServedModel


def lasting_name(name: str) -> str:
    """A name is used again by later runs, which may start in another folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name and path.is_dir() else name


def name_of(model: OneModel) -> str:
    return lasting_name(model) if isinstance(model, str) else model.id
