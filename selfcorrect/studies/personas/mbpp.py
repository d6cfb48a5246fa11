"""MBPP (Austin et al. 2021, CC BY 4.0): programming problems, marked by running their tests."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, RootModel

from selfcorrect.common.errors import StorageError
from selfcorrect.common.files import cache_folder, source_digest, write_atomically
from selfcorrect.common.readers.text import read_json
from selfcorrect.studies.personas.sandbox import outcome_of
from selfcorrect.tasks.data import DataFile
from selfcorrect.tasks.questions import ChoiceQuestion, QuestionSet

NO_CODE = "no code"
_TEST_SPLIT = range(11, 511)
_BEFORE_TESTS = "\n\nIt must pass these tests:\n"
_FENCED = re.compile(r"```[ \t]*(?:python3?|py)?[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)


class _Problem(BaseModel):
    task_id: int
    prompt: str
    test_imports: list[str]
    test_list: list[str]


def _read(path: Path, dataset: str) -> Iterator[ChoiceQuestion]:
    for problem in read_json(path, RootModel[list[_Problem]]).root:
        if problem.task_id in _TEST_SPLIT:
            tests = "\n".join([*problem.test_imports, *problem.test_list])
            yield ChoiceQuestion(
                f"{dataset}-{problem.task_id}", dataset, problem.prompt + _BEFORE_TESTS + tests, [], None
            )


MBPP = QuestionSet(
    "mbpp",
    (
        DataFile(
            "mbpp/sanitized-mbpp.json",
            "https://raw.githubusercontent.com/google-research/google-research/"
            "f82046ba5aabbbb427dbfd38a254d26bff08b533/mbpp/sanitized-mbpp.json",
            "ca95deaa9a01ef0a6f439f88bcf0dd3db3563d22f22aad6cae04ebb9a8d8c8e9",
            255_053,
        ),
    ),
    _read,
)


def tests_in(question: str) -> str:
    return question.rpartition(_BEFORE_TESTS)[2]


def _program(reply: str, tests: str) -> str | None:
    fenced = _FENCED.search(reply)
    code = fenced[1] if fenced else reply
    return f"import math\n{code}\n{tests}\n" if re.search(r"\b(?:def|lambda|class)\b", code) else None


def _cached_outcome(program: str | None) -> str:
    if program is None:
        return NO_CODE
    cache_file = cache_folder() / "code" / source_digest(program)
    if cache_file.exists():
        return cache_file.read_text()
    outcome = outcome_of(program)
    with suppress(StorageError):  # If the outcome cannot be cached, the program is simply run again next time.
        write_atomically(cache_file, outcome.encode())
    return outcome


def outcomes(replies: Sequence[str], tests: Sequence[str]) -> list[str]:
    """Run each reply's code with its tests in the sandbox, and return the outcomes."""
    programs = list(map(_program, replies, tests))
    distinct = list(dict.fromkeys(programs))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        found = dict(zip(distinct, threads.map(_cached_outcome, distinct), strict=True))
    return [found[program] for program in programs]
