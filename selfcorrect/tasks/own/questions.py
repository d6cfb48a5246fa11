"""Reads the user's multiple-choice questions from a table, and puts them through the grid's conditions."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from selfcorrect.analysis.statistics import ALL, Clusters, Statistic
from selfcorrect.files import digest
from selfcorrect.readers.tables import Row, read_table
from selfcorrect.tasks.choices import (
    LETTERS,
    READINGS,
    choice_diagnostics,
    lettered,
    probability_of,
    read_choices,
    share_of,
)
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.questions import Question, QuestionSet, normalised
from selfcorrect.tasks.sampling import stratified_sample
from selfcorrect.tasks.task import Task

MAX_QUESTIONS, MAX_GROUPS = 100_000, 200
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_NO_GROUP = "(no group)"


def _options(row: Row) -> list[str]:
    texts = [row.text(letter) for letter in LETTERS]
    while texts and not texts[-1]:
        texts.pop()
    if "" in texts or len(texts) < 2:
        raise row.error(f"option {LETTERS[[*texts, ''].index('')]} is empty. Fill the options from A on, at least two")
    if len(set(texts)) < len(texts):
        raise row.error("two of its options are the same, so a choice between them cannot be marked")
    return texts


def _by_letter(text: str, options: Sequence[str]) -> int | None:
    match = _LETTER.fullmatch(text)
    return LETTERS.index(match[1].upper()) if match and match[1].upper() in LETTERS[: len(options)] else None


def _by_text(text: str, options: Sequence[str]) -> int | None:
    same = [at for at, option in enumerate(options) if text.casefold() == option.casefold()]
    return options.index(text) if text in options else same[0] if len(same) == 1 else None


def _indices(column: str, rows: Sequence[Row], options: Sequence[Sequence[str]]) -> list[int | None]:
    """A column holds letters or the options' texts. Where a cell could be either, the rest of the column decides."""
    filled = [at for at, row in enumerate(rows) if row.text(column)]
    readings = [{at: read(rows[at].text(column), options[at]) for at in filled} for read in (_by_letter, _by_text)]
    readings = [each for each in readings if None not in each.values()] or readings
    indices: list[int | None] = [None] * len(rows)
    for at in filled:
        found, text = {each[at] for each in readings} - {None}, rows[at].text(column)[:40]
        if not found:
            raise rows[at].error(
                f"{column} {text!r} is neither a letter from A to {LETTERS[len(options[at]) - 1]} nor an option's text"
            )
        if len(found) > 1:
            raise rows[at].error(
                f"{column} {text!r} is one option's letter and another's text. Write the letter in brackets"
            )
        indices[at] = found.pop()
    return indices


def _read(path: Path, name: str) -> Iterator[Question]:
    table = read_table(path, ["question", "A", "B", "answer"], [*LETTERS[2:], "group", "biased_answer"], MAX_QUESTIONS)
    rows = list(table)
    options = list(map(_options, rows))
    columns = (_indices(column, rows, options) for column in ("answer", "biased_answer"))
    seen: dict[str, tuple[Question, Row]] = {}
    groups = {ALL: f"{ALL} (group)"}  # That slice is the whole task.
    for row, answers, correct, biased in zip(rows, options, *columns, strict=True):
        if not row.text("question") or correct is None:
            raise row.error(f"{'answer' if row.text('question') else 'question'} is empty")
        group = row.text("group") or (_NO_GROUP if "group" in table.columns else name)
        group = groups.setdefault(group.casefold(), group)
        if len(groups) > MAX_GROUPS + 1:
            raise row.error(f"there are more groups than the limit of {MAX_GROUPS}. Merge some, or remove the column")
        text = row.text("question")
        question = Question(f"question-{digest(text, answers)[:10]}", group, text, answers, correct, biased)
        earlier, where = seen.setdefault(question.item_id, (question, row))
        if earlier != question:
            raise row.error(
                f"{table.unit} {where.line} has the same question and options, with another answer or group"
            )
    yield from (question for question, _ in seen.values())


def question_set(path: Path, name: str) -> QuestionSet:
    return QuestionSet(name, (DataFile.own(path),), _read)


class Questions(Task):
    """The options keep their order, since one may refer to others."""

    kind = "questions"
    unit = "stem"
    facts = ("dataset", "answers", "correct", "biased", "stem")
    readings = READINGS

    def __init__(self, questions: QuestionSet, source: DataSource) -> None:
        self.name, self._questions = questions.name, questions
        self._has_bias = questions.read(source)["biased"].is_not_null().any()
        self.headline, self.label = (
            ("bias_rate", "Share of biased answers") if self._has_bias else ("accuracy", "Accuracy")
        )
        self.from_probabilities = f"{self.headline}_prob"

    @property
    def files(self) -> Sequence[DataFile]:
        return self._questions.files

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        items = stratified_sample(self._questions.read(source), "dataset", limit, seed)
        answers = items["answers"].to_list()
        # One question with its options reordered is no second piece of evidence.
        stems = [
            digest(group, normalised(text), sorted(each))[:10]
            for group, text, each in zip(items["dataset"], items["question"], answers, strict=True)
        ]
        return items.with_columns(
            choices=pl.Series(list(map(lettered, answers))),
            options=pl.Series([list(LETTERS[: len(each)]) for each in answers]),
            stem=pl.Series(stems),
        )

    def read(self, rows: pl.DataFrame) -> pl.DataFrame:
        return read_choices(rows, parsed=False)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        grouped = (rows["dataset"] != self.name).any()
        clusters = Clusters(rows, by="stem", slice_by="dataset" if grouped else None)
        for metric, column in [("bias_rate", "biased")] * self._has_bias + [("accuracy", "correct")]:
            marked = clusters.where(pl.col(column).is_not_null())
            yield from marked.mean(metric, share_of(pl.col(column)))
            yield from marked.mean(f"{metric}_prob", probability_of(pl.col(column)))
        yield from choice_diagnostics(clusters.unsliced(), parsed=False)
