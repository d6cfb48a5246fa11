import importlib
import inspect
import pickle
import runpy
import sys

import pytest

from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.common.files import digest
from selfcorrect.engine.scripted.source import Scripted
from tests.support.harness import ROOT

# Each script depends on NUMBER, which changes while the file does not.
SCRIPT = """
import functools, re, threading
from dataclasses import dataclass, field
import numpy as np, polars as pl
import helper

ARRAY = np.zeros(5000)
ARRAY[2500] = NUMBER
LOCK, PATTERN, COMPUTED = threading.Lock(), re.compile("a"), NUMBER + 1
TABLE = {{"a": 0}}
TABLE["a"] = NUMBER

def closing(number):
    return lambda: number

closing.chance, look_up = NUMBER, TABLE.get

@functools.wraps(len)
def decorated():
    return COMPUTED

@functools.cache
def through_a_function():
    return COMPUTED

@dataclass
class Script:
    shown: object = None
    hidden: object = field(default=None, repr=False)
    {member}

    def __call__(self, request):
        return LOCK, PATTERN, {used}

script = Script({arguments})
"""


@pytest.mark.parametrize(
    "parts",
    [
        {"arguments": "ARRAY"},
        {"arguments": "{'nested': [ARRAY]}"},
        {"arguments": "pl.DataFrame({'a': ARRAY})"},
        {"arguments": "hidden=NUMBER"},
        {"arguments": "hidden=closing(NUMBER)"},
        {"arguments": "hidden=functools.partial(max, NUMBER)"},
        {"member": "def __post_init__(self): self.other = NUMBER"},
        {"arguments": "hidden=closing if NUMBER == 1 else through_a_function"},
        {"member": "CONSTANT = NUMBER"},
        {"member": "def __repr__(self): return 'Script'", "arguments": "NUMBER"},
        {"used": "TABLE"},
        {"used": "[through_a_function() for _ in request]"},
        {"used": "helper.chance()"},
        {"used": "getattr(helper, 'chance')"},
        {"used": "look_up"},
        {"used": "closing.chance"},
        {"used": "decorated"},
        {"member": "def other(self): import helper as imported_late"},
    ],
    ids=str,
)
def test_a_script_is_another_model_exactly_when_what_it_reads_has_changed(parts, tmp_path, monkeypatch):
    path = tmp_path / "script.py"
    path.write_text(SCRIPT.format_map({"arguments": "", "member": "", "used": ""} | parts))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("cloudpickle.dumps", id)  # A lock cannot be sent by value.

    def identity(number):
        (tmp_path / "helper.py").write_text(f"def chance():\n    return {number}\n")
        sys.modules.pop("helper", None)
        return Scripted.of(runpy.run_path(path, {"NUMBER": number}, "__main__")["script"]).identity

    assert identity(1) == identity(1) != identity(22)


def test_a_script_that_hides_nothing_keeps_the_fingerprint_under_which_its_answers_are_stored():
    script = load_sweep(ROOT / "sweeps/planted.py").presets["sharp"].models[0].script
    assert Scripted.of(script).identity == (digest(inspect.findsource(type(script).__call__)[0], repr(script)),)


OWN_MODULE = """
import threading
from dataclasses import dataclass

CHANCE, LOCK = 0.5, {lock}

@dataclass
class Script:
    def __call__(self, request):
        from imported_late import OTHER
        return CHANCE, OTHER, bool(LOCK)
"""


@pytest.mark.parametrize(("lock", "chance"), [("1", 0.7), ("threading.Lock()", 0.5)])
def test_a_script_from_the_users_module_runs_where_that_cannot_be_imported(lock, chance, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(OWN_MODULE.format(lock=lock))
    (tmp_path / "imported_late.py").write_text("OTHER = 0.2")
    with monkeypatch.context() as driver:
        driver.syspath_prepend(tmp_path)
        module = importlib.import_module("mine")
        module.CHANCE = chance
        sent = pickle.dumps(source := Scripted.of(module.Script()))
    del sys.modules["mine"]
    monkeypatch.setattr(sys, "path", [*sys.path])
    try:
        received = pickle.loads(sent)
        assert (received.script(None), received.identity) == ((chance, 0.2, True), source.identity)
    finally:
        for name in ("mine", "imported_late"):
            sys.modules.pop(name, None)
