"""A user's own function for making a size, given with --maker."""

import inspect
import pickle
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType

import cloudpickle

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import pick
from selfcorrect.engine.scripted.state import unseen_state
from selfcorrect.models.user_code import Parcel


def _load(path: Path, name: str) -> object:
    if not path.is_file():
        raise InputError(f"--maker takes FILE.py:FUNCTION, and there is no file {path}.")
    sys.path.insert(0, str(path.parent))
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path}: {describe(error)}") from error
    return names[pick(name, [name for name, each in names.items() if isinstance(each, FunctionType)], "function")]


@dataclass(frozen=True)
class OwnMaker:
    function: FunctionType
    name: str
    fingerprint: str  # A hash of its code and of the data that it holds.
    address: str  # FILE:FUNCTION, or only its name if it was given from Python.

    def __reduce__(self) -> tuple[type, tuple[Parcel, str, str, str]]:
        return OwnMaker, (Parcel(self.function), self.name, self.fingerprint, self.address)

    @classmethod
    def of(cls, given: object) -> "OwnMaker":
        function, address = given, None
        if isinstance(given, str):
            file, _, name = given.rpartition(":")
            function, address = _load(path := Path(file or name).resolve(), name), f"{path}:{name}"
        if not isinstance(function, FunctionType):
            raise InputError(f"--maker takes a function, and was given {given!r:.60}.")
        try:
            inspect.signature(function).bind(parent=None, size=None, out=None, seed=None)
            cloudpickle.dumps(function)
            fingerprint = digest(function.__qualname__, function.__code__.co_firstlineno, unseen_state(function, ""))
        except (pickle.PicklingError, TypeError, OSError) as error:
            raise InputError(
                f"a maker must take parent, size, out and seed, be defined in a file, and be picklable "
                f"({describe(error)})."
            ) from error
        return cls(function, function.__name__, fingerprint, address or function.__name__)
