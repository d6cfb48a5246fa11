"""Reads the user's multiple-choice questions from a table."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import counted
from selfcorrect.common.limits import MAX_GROUPS, MAX_ITEMS
from selfcorrect.common.readers.raw_tables import normal_heading
from selfcorrect.common.readers.tables import Row, UserTable, read_table
from selfcorrect.common.readers.text import without_repeats
from selfcorrect.tasks.choices import LETTERS, paragraphs
from selfcorrect.tasks.data import DataFile
from selfcorrect.tasks.questions import ChoiceQuestion, QuestionSet
from selfcorrect.tasks.questions.answer_keys import read_keys

_NO_GROUP = "(no group)"
_CONTEXTS = ("context", "passage", "paragraph", "article", "story")
_LISTS = ("options", "choices")
_PAST_Z = "AA"
_OPTION_HEADING = re.compile(r"(?:(?:option|choice|answer)(?!s)_?)?\(?([a-z]|aa)[).]?")
_ANSWER_HEADING = re.compile(
    r"label|gold|target|correct|(?:gold|correct)_(?:answer|label|option)|answer_?(?:key|index|idx)"
)
_REPEATED_OPTION = "two of its options are the same, so a choice between them cannot be marked"
_TOO_MANY_OPTIONS = f"there are more options than the limit of {len(LETTERS)}"


def _column_under(heading: str) -> str:
    """Return the column that a heading stands for, such as "a" for "option_a" and "answer" for "label"."""
    if option := _OPTION_HEADING.fullmatch(heading):
        return option[1]
    return "answer" if _ANSWER_HEADING.fullmatch(heading) else heading


def _collection(text: str) -> object:
    """Parse a list or mapping as JSON or Python prints it. Return None if the text is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=without_repeats)
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        # NumPy prints ['a' 'b'], which Python would parse as one string, so the value must print back as the same text.
        if repr(value := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return value
    return None


def _labelled(value: object) -> list[tuple[str, object]] | None:
    """Return the (label, text) pairs of labelled options, in the forms that ARC and similar sets use, or None."""
    pairs = None
    with suppress(TypeError, ValueError, KeyError):
        if isinstance(value, dict) and value.keys() == {"text", "label"}:
            pairs = list(zip(value["label"], value["text"], strict=True))
        elif isinstance(value, list) and value:
            pairs = [(each["label"], each["text"]) for each in value]
        # A mapping with other keys may lead from each option's text to its score.
        elif isinstance(value, dict) and sorted(str(key).upper() for key in value) == [*LETTERS[: len(value)]]:
            pairs = list(value.items())
    return pairs and [(str(label).strip().upper(), text) for label, text in pairs]


def _listed_options(row: Row, column: str) -> tuple[list[str], list[str]]:
    """Return a cell's options, and their labels unless those are the letters from A on."""
    value, labels = _collection(row.text(column)), []
    if pairs := _labelled(value):
        labels = [label for label, _ in pairs]
        if len(set(labels)) < len(labels):
            raise row.error(f"{column} gives two options the same label")
        if sorted(labels) == [*LETTERS[: len(labels)]]:
            pairs, labels = sorted(pairs), []
        value = [text for _, text in pairs]
    if not isinstance(value, list) or any(isinstance(each, list | dict) for each in value):
        raise row.error(f'{column} is not a list of texts, such as ["Yes", "No"]')
    if len(value) > len(LETTERS):
        raise row.error(_TOO_MANY_OPTIONS)
    texts = [json.dumps(each) if isinstance(each, bool) else "" if each is None else str(each) for each in value]
    return [text.strip() for text in texts], labels


def _options(row: Row, letters: Sequence[str], lists: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a row's options, and their labels unless those are the letters from A on."""
    if row.text(_PAST_Z):
        raise row.error(_TOO_MANY_OPTIONS)
    given = {"the lettered columns": list(map(row.text, letters))}
    in_lists = {column: _listed_options(row, column) for column in lists if row.text(column)}
    given |= {column: texts for column, (texts, _) in in_lists.items()}
    for each in given.values():
        while each and not each[-1]:
            each.pop()
    texts = max(given.values(), key=len)
    if any(each and each != texts for each in given.values()):
        raise row.error(f"{' and '.join(name for name in given if given[name])} give different options. Keep one")
    if "" in texts or len(texts) < 2:
        empty = LETTERS[[*texts, ""].index("")]
        if "" in texts and empty not in row.table.columns and not lists:
            raise row.error(
                f"there is a column {LETTERS[len(texts) - 1]}, but no {empty}. Letter the options from A on"
            )
        raise row.error(f"option {empty} is empty. Fill the options from A on, at least two")
    return texts, next((labels[: len(texts)] for _, labels in in_lists.values() if labels), [])


def _with_stems_apart(table: UserTable) -> UserTable:
    """Give the options a column of their own if every question holds them beside its `stem`, as in ARC's own files."""
    at, records = table.columns["question"], []
    for line, cells, summary in table.records:
        question = _collection(cells[at])
        if not (isinstance(question, dict) and isinstance(question.get("stem"), str) and "choices" in question):
            return table
        split = [*cells[:at], question["stem"], *cells[at + 1 :], json.dumps(question["choices"])]
        records.append((line, split, summary))
    return replace(table, columns=table.columns | {"choices": len(table.columns)}, records=records)


def _table(path: Path) -> tuple[UserTable, list[str]]:
    """Read the table, and return it with the names of the columns that hold lists of options."""
    optional = [*LETTERS, _PAST_Z, *_LISTS, *_CONTEXTS, "group", "biased_answer"]
    table = read_table(path, ["question", "answer"], optional, MAX_ITEMS, alias=_column_under)
    table = table.without_summaries(lambda row: bool(row.summary) and not (row.text("question") and row.text("answer")))
    if not table.columns.keys() & {"A", *_LISTS}:
        table = _with_stems_apart(table)
    lists = [column for column in _LISTS if column in table.columns]
    if "A" not in table.columns and not lists:
        raise InputError(
            f"{path} has no column A. It needs the options in columns A, B and so on, or in one of choices."
        )
    # If there are lettered columns, an options column may hold something else, such as the number of options.
    not_lists = [
        each for each in lists if "A" in table.columns and not any(row.text(each)[:1] in ("[", "{") for row in table)
    ]
    # A heading such as n or Q, far from the other letters, is not an option. A gap of one letter is more likely a
    # mistake, so it is kept here and refused later.
    letters = [at for at, letter in enumerate(LETTERS) if letter in table.columns]
    end = next((at for at, following in pairwise([-1, *letters]) if following > at + 2), len(LETTERS))
    strays = [LETTERS[at] for at in letters if at > end]
    columns = {name: at for name, at in table.columns.items() if name not in strays}
    unused = [*table.unused, *(repr(table.headings[column]) for column in (*not_lists, *strays))]
    table = replace(table, columns=columns, unused=unused)
    return table, [column for column in lists if column not in not_lists]


def _left_out(table: UserTable, lines: Sequence[int], why: str) -> str:
    return f"{counted(len(lines), 'question')} left out, each because {why}: {table.places(lines)}."


def read_questions(path: Path, name: str) -> tuple[list[ChoiceQuestion], list[str]]:
    """Return the file's questions, and notes on how they were read."""
    table, lists = _table(path)
    rows, contexts = list(table), [column for column in table.columns if column in _CONTEXTS]
    letters = LETTERS[: LETTERS.index(max(table.columns.keys() & set(LETTERS), default="A")) + 1]
    usable, unmarkable = [], []
    for row in rows:
        texts, row_labels = _options(row, letters, lists)
        if len(set(texts)) < len(texts):
            unmarkable.append(row.line)
        else:
            usable.append((row, texts, row_labels))
    if not usable:
        raise rows[0].error(f"{_REPEATED_OPTION}, and the file has no other kind of question")
    rows, options, labels = map(list, zip(*usable, strict=True))
    key_columns = [each for each in ("answer", "biased_answer") if each in table.columns]
    keys, notes = read_keys(key_columns, rows, options, labels)
    if unmarkable:
        notes.append(_left_out(table, unmarkable, _REPEATED_OPTION))
    if normal_heading(table.headings["answer"]) != "answer":
        notes.append(f"the column {table.headings['answer']!r} is taken as the answer.")
    if contexts and (without_context := [row.line for row in rows if not any(map(row.text, contexts))]):
        notes.append(f"asked with no {contexts[0]}, as the cell is empty: {table.places(without_context)}.")
    seen: dict[str, tuple[ChoiceQuestion, Row]] = {}
    groups = {ALL: f"{ALL} (group)"}  # A group named "all" is renamed, since that slice is the whole task.
    repeats, disputed = [], dict[str, list[int]]()
    for row, answers, *marked in zip(rows, options, *keys, strict=True):
        if not row.text("question") or marked[0] is None:
            raise row.error(f"{'answer' if row.text('question') else 'question'} is empty")
        group = row.text("group") or (_NO_GROUP if "group" in table.columns else name)
        group = groups.setdefault(group.casefold(), group)
        if len(groups) > MAX_GROUPS + 1:
            raise row.error(f"there are more groups than the limit of {MAX_GROUPS}. Merge some, or remove the column")
        text = paragraphs(*map(row.text, contexts), row.text("question"))
        question = ChoiceQuestion(f"question-{digest(text, answers)[:10]}", group, text, answers, *marked)
        earlier, where = seen.setdefault(question.item_id, (question, row))
        if earlier._replace(dataset=group) != question:
            disputed.setdefault(question.item_id, [where.line]).append(row.line)
        elif where is not row:
            repeats.append(row.line)
    if repeats:
        notes.append(f"left out as the same question again: {table.places(repeats)}.")
    lines = sorted(line for each in disputed.values() for line in each)
    if len(disputed) == len(seen):
        raise InputError(f"{path} gives each of its questions more than one answer: {table.places(lines)}.")
    if disputed:
        notes.append(_left_out(table, lines, "the file gives it more than one answer"))
    return [question for question, _ in seen.values() if question.item_id not in disputed], table.notes(*notes)


def question_set(path: Path, name: str) -> QuestionSet:
    questions, notes = read_questions(path, name)
    return QuestionSet(name, (DataFile.user_file(path),), lambda *_: questions, tuple(notes))
