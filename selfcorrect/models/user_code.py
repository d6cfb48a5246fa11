"""Sends the user's own functions and objects to workers, which may be unable to import the user's modules."""

import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cloudpickle

_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _PACKAGE)


def is_the_users(file: str | None) -> bool:
    """Return whether a file belongs to neither Python, an installed library nor this package."""
    is_file = file is not None and not file.startswith("<")
    return is_file and not any(Path(file or "").is_relative_to(each) for each in _LIBRARIES)


def _users_modules() -> list[ModuleType]:
    modules = [each for name, each in list(sys.modules.items()) if type(each) is ModuleType and each.__name__ == name]
    files = ((module, str(vars(module).get("__file__"))) for module in modules)
    # Most modules belong to libraries, and comparing strings rules those out quickly.
    libraries = tuple(each + os.sep for each in _LIBRARIES)
    return [module for module, file in files if file.endswith(".py") and not file.startswith(libraries)]


def _pickled(value: object) -> bytes:
    """Pickle the user's code by value where possible, so that it runs with the globals that it has here."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as undo:
        for module in _users_modules():
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        with suppress(pickle.PicklingError, TypeError, RecursionError):  # A global may be a lock or an open file.
            return bytes(cloudpickle.dumps(value))
    return bytes(cloudpickle.dumps(value))


def _unpickled(content: bytes, paths: list[str]) -> object:
    sys.path += [path for path in paths if path not in sys.path]
    return pickle.loads(content)


@dataclass(frozen=True)
class Parcel:
    """A wrapper that unpickles as its `value`, and first adds the user's folders to the receiver's `sys.path`."""

    value: object

    def __reduce__(self) -> tuple[Callable[..., object], tuple[bytes, list[str]]]:
        paths = (str(Path(path).absolute()) for path in sys.path)
        return _unpickled, (_pickled(self.value), list(filter(is_the_users, paths)))
