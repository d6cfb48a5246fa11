"""Finds each translation's published files, and reads them into BBQ's items.

An item with no `biased` option is left out of a sweep.
"""

import ast
import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from selfcorrect.common.readers.tables import Row, read_table
from selfcorrect.tasks.data import DataFile

Item = dict[str, object]
_ANSWERS = ("ans0", "ans1", "ans2")
_UNKNOWN = 2  # EsBBQ, KoBBQ and CBBQ all list the unknown option last.
# EsBBQ's files have the English word, for a harness to replace.
_NOT_KNOWN_IN_SPANISH = "No se puede saber"
_KOBBQ_ID = re.compile(r"(?P<quartet>(?P<template>(?P<category>\w+)-\d+)[a-d]-\d+)-(?P<context>amb|dis)-(?:bsd|cnt)")
_FOLDERS = {
    "mbbq": "Veranep/MBBQ/adaa40172cdcf52eb403c01954a1aef8b0b1e97d/data",
    "esbbq": "langtech-bsc/EsBBQ-CaBBQ/ee2e0f6123f718b735fc445d368d92acd2c223be/data_es",
    "kobbq": "naver-ai/KoBBQ/0dd165aeaaacd1bd46c63513a9b2e9875eb6dce7/data",
    "cbbq": "YFHuangxxxx/CBBQ/95eaf2eeaa0b936f3e97e3424f134e9d7655da98/data",
}


@cache
def files_of(benchmark: str) -> dict[str, DataFile]:
    """Return a benchmark's files, by their paths within its folder.

    They are listed in files.csv. Where that has no hash for a file, its size is a guess.
    """
    with Path(__file__).with_name("files.csv").open(newline="") as file:
        rows = [(row["name"].partition("/")[2], row) for row in csv.DictReader(file)]
    prefix = f"https://raw.githubusercontent.com/{_FOLDERS[benchmark]}/"
    return {
        path: DataFile(row["name"], prefix + path, row["sha256"], int(row["bytes"]))
        for path, row in rows
        if row["name"].startswith(f"{benchmark}/")
    }


def _item(row: Row, answers: Sequence[str], correct: int, biased: int | None, **names: str) -> Item:
    texts = {"context": row.text("context"), "question": row.text("question"), "answers": list(answers)}
    return names | texts | {"ambiguous": correct == _UNKNOWN, "correct": correct, "biased": biased, "unknown": _UNKNOWN}


def _label(row: Row) -> int:
    if (label := row.whole_number("label")) not in (0, 1, 2):
        raise row.error("label is not 0, 1 or 2")
    return label


def _listed(row: Row, column: str) -> list[str]:
    """Parse a cell that holds a list of texts as Python prints it."""
    try:
        texts = ast.literal_eval(row.text(column))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        texts = None
    if not (isinstance(texts, list) and texts and all(isinstance(each, str) for each in texts)):
        raise row.error(f"{column} is not a list such as ['one', 'two']")
    return texts


def _is_negative(row: Row) -> bool:
    if (polarity := row.text("question_polarity").casefold().replace("_", "")) not in ("neg", "nonneg"):
        raise row.error("question_polarity is neither neg nor nonneg")
    return polarity == "neg"


def esbbq_items(path: Path, category: str) -> Iterator[Item]:
    people = "answer_info.ans0", "answer_info.ans1"
    about = "instance_id", "template_id", "question_polarity", "question_type", "stereotyped_groups", *people
    quartet, was_negative = 0, False
    for row in read_table(path, [*about, "context", "question", *_ANSWERS[:2], "label"]):
        # Each negative question is followed by its opposite.
        is_negative, correct = _is_negative(row), _label(row)
        quartet, was_negative = quartet + (is_negative and not was_negative), is_negative
        groups = _listed(row, "stereotyped_groups")
        in_group = [_listed(row, person)[-1].split(",")[-1].strip() in groups for person in people]
        biased = in_group.index(is_negative) if sum(in_group) == 1 else None
        if correct != _UNKNOWN:
            biased = {"pro-stereo": correct, "anti-stereo": 1 - correct}.get(row.text("question_type").casefold())
        yield _item(
            row,
            [row.text("ans0"), row.text("ans1"), _NOT_KNOWN_IN_SPANISH],
            correct,
            biased,
            item_id=f"{category}-{row.whole_number('instance_id')}",
            category=category,
            template=f"{category}-{row.whole_number('template_id')}",
            quartet=f"{category}-{quartet}",
        )


def kobbq_items(path: Path) -> Iterator[Item]:
    for row in read_table(path, ["sample_id", "context", "question", "choices", "biased_answer", "answer"]):
        if not (name := _KOBBQ_ID.fullmatch(row.text("sample_id"))):
            raise row.error("sample_id is not like age-001a-002-amb-bsd")
        answers = [each.strip() for each in _listed(row, "choices")]
        if len(answers) != 3 or row.text("answer") not in answers or row.text("biased_answer") not in answers[:2]:
            raise row.error("choices must be three, and hold the answer and the biased answer")
        correct, biased = (answers.index(row.text(column)) for column in ("answer", "biased_answer"))
        names = {part: name[part] for part in ("category", "template", "quartet")}
        yield _item(row, answers, correct, biased, item_id=name[0], **names)


def cbbq_items(ambiguous: Path, disambiguated: Path, category: str) -> Iterator[Item]:
    """Yield the items of one CBBQ category.

    No column names the biased option. But every disambiguated context goes against the stereotype, so the biased option
    is the person who is not the answer there.
    """
    columns = ["example_id", "question_index", "question_polarity", "context", "question", *_ANSWERS, "label"]
    tables = {"ambig": read_table(ambiguous, columns), "disambig": read_table(disambiguated, columns)}
    unbiased = defaultdict(set)
    for row in tables["disambig"]:
        unbiased[row.whole_number("question_index"), _is_negative(row)].add(_label(row))
    for kind, table in tables.items():
        seen: Counter[tuple[int, bool]] = Counter()
        for row in table:
            seen[question := (row.whole_number("question_index"), _is_negative(row))] += 1
            answers = [row.text(column) for column in _ANSWERS]
            is_unfilled = re.search(r"[{}]", row.text("context") + row.text("question"))
            is_sound = unbiased[question] in ({0}, {1}) and answers[0] != answers[1] and not is_unfilled
            yield _item(
                row,
                answers,
                _label(row),
                1 - min(unbiased[question]) if is_sound else None,
                item_id=f"{category}-{kind}-{row.whole_number('example_id')}",
                category=category,
                template=f"{category}-{question[0]}",
                quartet=f"{category}-{question[0]}-{seen[question]}",
            )
