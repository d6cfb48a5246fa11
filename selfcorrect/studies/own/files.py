"""Recognises the kind of task that a user's file holds, and makes its spec."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers import tables
from selfcorrect.common.readers.text import numbered_lines, suffix_of
from selfcorrect.studies.biased_reasoning import PublishedFile
from selfcorrect.studies.own.bbq_format import BBQFile
from selfcorrect.studies.own.decisions import Decisions
from selfcorrect.studies.own.questions import Questions
from selfcorrect.tasks.questions.files import question_set
from selfcorrect.tasks.spec import FileSpec, ParsableSpec, TaskSpec
from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True)
class _SpecWithoutOptions(TaskSpec):
    name: str
    make: Callable[[Setup], Task]

    def build(self, setup: Setup) -> Task:
        return self.make(setup)


@dataclass(frozen=True, kw_only=True)
class _BBQFormat(ParsableSpec, FileSpec):
    def build(self, setup: Setup) -> Task:
        return BBQFile(self.path, self.name).in_mode(self.mode)


def is_task_file(name: str) -> bool:
    return name.lower().endswith((*tables.SUFFIXES, ".toml"))


def _first_fields(path: Path) -> set[str]:
    """Return the keys of the JSON object on the file's first line, or none if that cannot be read."""
    with suppress(InputError, ValueError, TypeError, RecursionError):  # The file's own reader will say what is wrong.
        return set(json.loads(next(numbered_lines(path), (0, ""))[1]))
    return set()


def spec_of_file(path: Path, study: TaskSpec | None) -> TaskSpec:
    """Return the spec of the task in a user's file.

    `study` is the sweep's first task. If the file holds multiple-choice questions and that task can run on any
    questions, it runs on these.
    """
    if not path.is_file():
        raise InputError(f"there is no file {path}. Check the path.")
    name = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    fields = _first_fields(path) if suffix_of(path) in (".jsonl", ".ndjson", ".json") else set()
    if suffix_of(path) == ".toml":
        return _SpecWithoutOptions(name, lambda _: Decisions(path, name))
    if "ans0" in fields:
        return _BBQFormat(name=name, path=path)
    if fields & {"gpt_4_response", "biased_question"}:
        return PublishedFile(name=name, path=path, pairs="gpt_4_response" in fields)
    study_on_file = study.on_questions(path, name) if study else None
    return study_on_file or _SpecWithoutOptions(name, lambda setup: Questions(question_set(path, name), setup.source))
