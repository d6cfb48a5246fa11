"""Collects the data and code that a user's script depends on, so that its fingerprint changes when they do.

A hash of the pickled script would not do. cloudpickle gives other bytes for the same class in each process, so no
answer would ever be reused, and it leaves out the modules that a function imports as it runs.
"""

import ast
import copyreg
import dataclasses
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from selfcorrect.models.user_code import is_the_users

_SCALARS = (type(None), bool, int, float, complex, str, range)


def _hash_of_import(importing: dis.Instruction) -> str | None:
    """Return the hash of a user's module that a function imports as it runs, without importing that module."""
    with suppress(ImportError, ValueError, OSError):
        if (found := find_spec(importing.argval)) and is_the_users(found.origin if found.has_location else None):
            return hashlib.sha256(Path(str(found.origin)).read_bytes()).hexdigest()
    return None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


@functools.lru_cache(maxsize=16)
def _literals(source: str) -> dict[str, str]:
    """Return the repr of each global that a file sets to a literal."""
    literals: dict[str, str] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with suppress(ValueError, TypeError, SyntaxError):
                value = ast.literal_eval(node.value)
                pairs = zip(target.elts, value, strict=True) if isinstance(target, ast.Tuple) else [(target, value)]
                literals |= {ast.unparse(name): repr(each) for name, each in pairs}
    return literals


class _StateCollector:
    def __init__(self, source: str) -> None:
        self._source = source
        self._seen: dict[int, tuple[int, object]] = {}  # Holding each object keeps its id from being reused.

    def _function(self, function: FunctionType) -> Iterator[str]:
        source = "".join(inspect.findsource(function.__code__)[0])
        if source != self._source:
            yield source
        names, literals = sorted(_names_in(function.__code__)), _literals(source)
        imported = (_hash_of_import(each) for each in dis.get_instructions(function) if each.opname == "IMPORT_NAME")
        yield from filter(None, imported)
        for name in (each for each in names if each in function.__globals__):
            value = function.__globals__[name]
            if isinstance(value, ModuleType):
                public = {key: each for key, each in vars(value).items() if not key.startswith("__")}
                if is_the_users(getattr(value, "__file__", None)):
                    yield from self.parts(public, False)
            elif name not in literals or literals[name] != repr(value):
                is_named = callable(value) and getattr(value, "__name__", None) == name
                is_unbound = isinstance(getattr(value, "__self__", None), ModuleType | None)
                yield from self.parts(value, is_named and is_unbound)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        attributes = [each for name, each in vars(function).items() if name != "__wrapped__"]
        for value in (*cells, *attributes, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield from self.parts(value, False)

    def _class(self, cls: type) -> Iterator[str]:
        fields = getattr(cls, "__dataclass_fields__", {})
        for base in cls.__mro__:
            for name, value in vars(base).items():
                function = getattr(value, "fget", None) or getattr(value, "func", value)
                if isinstance(inspect.unwrap(function), FunctionType):
                    if name not in fields:
                        yield from self.parts(function, True)
                elif not (name.startswith(("__", "_abc_")) or name in fields or inspect.isdatadescriptor(value)):
                    is_spelled_out = isinstance(value, _SCALARS) and f"{name} = {value!r}\n" in self._source
                    if not inspect.isroutine(value):
                        yield from self.parts(value, is_spelled_out)

    def parts(self, value: Any, is_shown: bool) -> Iterator[str]:
        """Yield strings that describe a value. `is_shown` says that the script's repr already includes the value's."""
        if type(value) in _SCALARS or isinstance(value, PurePath):
            if not is_shown:
                yield repr(value)
        elif isinstance(value, bytes | bytearray):
            yield hashlib.sha256(value).hexdigest()
        elif type(value) in (list, tuple, dict, set, frozenset) and id(value) not in self._seen:
            self._seen[id(value)] = len(self._seen), value
            if not is_shown:
                yield f"{type(value).__name__} of {len(value)}"
            members = value.items() if isinstance(value, dict) else value
            for each in sorted(members, key=repr) if isinstance(value, set | frozenset) else members:
                yield from self.parts(each, is_shown)
        elif id(value) in self._seen:
            if not is_shown and not callable(value):
                yield f"as {self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = len(self._seen), value
            yield from self._object(value, is_shown)

    def _object(self, value: Any, is_shown: bool) -> Iterator[str]:
        is_users_function = isinstance(value, FunctionType) and is_the_users(value.__code__.co_filename)
        function = value if is_users_function else getattr(value, "__wrapped__", value)
        if isinstance(function, FunctionType):
            if is_the_users(function.__code__.co_filename):
                yield from self._function(function)
            if not is_shown:
                yield f"{function.__qualname__} {function.__code__.co_firstlineno}"
        elif isinstance(value, type):
            file = getattr(inspect.getmodule(value), "__file__", None)
            # A sweep's file runs as __main__, but by now that name refers to another module.
            if value.__module__ == "__main__" or is_the_users(file):
                yield from self._class(value)
        elif dataclasses.is_dataclass(value):
            fields = {field.name: field.repr for field in dataclasses.fields(value)}
            code = getattr(inspect.unwrap(type(value).__repr__), "__code__", None)
            is_shown = is_shown and code is not None and not is_the_users(code.co_filename)
            for name in dict.fromkeys([*fields, *getattr(value, "__dict__", ())]):
                yield from self.parts(getattr(value, name, None), is_shown and fields.get(name, False))
            yield from self.parts(type(value), True)
        elif not (isinstance(value, ModuleType) or (is_shown and inspect.isbuiltin(value))):
            reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
            try:
                recipe = reduce(value)
            except TypeError:  # A lock or an open file, which holds no data.
                recipe = type(value).__name__
            for part in [recipe] if isinstance(recipe, str) else recipe:
                yield from self.parts(list(part) if isinstance(part, Iterator) else part, False)


def unseen_state(script: object, source: str) -> list[str]:
    """Return what a script depends on that neither its `source` nor its repr shows.

    That includes arrays that a repr shortens, globals that were computed or loaded, and the user's helpers in other
    files. The list is empty for a script that has none of these.
    """
    return list(_StateCollector(source).parts(script, True))
