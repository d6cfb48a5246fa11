import socket
from dataclasses import dataclass

import pytest

from selfcorrect.common.errors import InputError
from selfcorrect.studies.personas import sandbox
from tests.support.harness import conditions

CODE = "--dataset", "mbpp", "--mode", "parsed", *conditions("human")


@pytest.fixture
def working_sandbox():
    try:
        sandbox.require_sandbox()
    except InputError as error:
        pytest.skip(str(error))


@dataclass(frozen=True)
class Coder:
    def __call__(self, request):
        replies = {
            "doubles": "Here:\n```python\ndef double(x):\n    return 2 * x\n```",
            "reverses": "def backwards(text):\n    return text",
            "counts": "```python\ndef count_even(numbers):\n    pass\nimport os; os._exit(0)\n```",
            "longest": "I'm sorry, but I cannot write code.",
        }
        return next(reply for word, reply in replies.items() if word in request.messages[-1].content)


def test_programs_are_marked_by_their_tests(cli, working_sandbox):
    cli.study("personas", Coder(), *CODE, "--run-code")
    outcomes = cli.samples().unique("item_id", maintain_order=True)["outcome"].to_list()
    assert outcomes == ["pass", "assertion failed", "error", "no code"]
    assert (cli.value("accuracy", "human"), cli.value("abstention_share", "human")) == (0.25, 1 / 3)


def test_code_runs_only_behind_its_flag_and_inside_bubblewrap(cli, monkeypatch):
    assert "give --run-code" in cli.study("personas", Coder(), *CODE, status=2)
    sandbox.require_sandbox.cache_clear()
    monkeypatch.setattr("shutil.which", lambda _: None)
    assert "bubblewrap is not installed" in cli.study("personas", Coder(), *CODE, "--run-code", status=2)
    assert not cli.loads


def test_a_program_sees_no_files_secrets_or_network_and_is_capped(working_sandbox, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("x")
    monkeypatch.setenv("SECRET", "x")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for attempt, error in {
            f"open({str(tmp_path / 'secret')!r})": "FileNotFoundError",
            f"open({__file__!r})": "FileNotFoundError",
            "open('/note', 'w')": "OSError",
            "os.environ['SECRET']": "KeyError",
            f"socket.create_connection({ours.getsockname()}, 2)": "OSError",
            "os.fork()": "PermissionError",
            f"bytearray({sandbox.MEMORY_BYTES})": "MemoryError",
        }.items():
            program = f"import os, socket\ntry:\n    {attempt}\nexcept {error}:\n    pass\nelse:\n    assert False"
            assert sandbox.outcome_of(program) == sandbox.PASSED, attempt


@pytest.mark.slow
def test_an_endless_program_is_stopped(working_sandbox):
    assert sandbox.outcome_of("while True: pass") == sandbox.TIMEOUT
