"""The classes with which a sweep names its models. This module imports no heavy library."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from selfcorrect.common.requests import Request
from selfcorrect.common.values import convert_fields, plain_name

Script = Callable[[Request], Sequence[float] | str]


@dataclass(frozen=True)
class Model:
    """A causal language model or a LoRA adapter, named by a hub id, `ID@REVISION` or a folder.

    Args:
        id: The hub id or folder. It is also the model's name in the results.
        step: Its training step. By default this is read from its name, or else from its trainer_state.json.
        family: Models of one family form one curve. By default this is a hub model's name up to its size,
            or a folder's architecture.
        size: Its approximate number of parameters. It is used to choose among candidates without looking them up, and
            by `selfcorrect plan` if the model cannot be found. Results always use the size counted from the weights.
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
        known_steps: The branches that `selfcorrect plan` assumes if it cannot list them. A run never uses these.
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
        script: A callable that returns the probability of each of a request's options, or a reply if it has none.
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
        url: The server's address, such as `http://localhost:8000/v1`.
        size: Its number of parameters.
        revision: A label of your choice. Stored answers are reused while it and the server's description of the model
            stay the same, and the server reproduces a few of them. Change it if the weights change only slightly.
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


def absolute_if_folder(name: str) -> str:
    """Return a folder's name as an absolute path, since a later run may start elsewhere. A hub id stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name and path.is_dir() else name


def name_of(model: OneModel) -> str:
    return absolute_if_folder(model) if isinstance(model, str) else model.id
