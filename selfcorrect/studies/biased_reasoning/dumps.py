"""The task for a test file in the format that Chua et al. published. Its prompts are asked unchanged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.common.readers.text import Turn, notes_on_keys, read_json_lines
from selfcorrect.common.requests import Message
from selfcorrect.studies.biased_reasoning.biases import ARE_YOU_SURE, BUILDERS, Posed
from selfcorrect.studies.biased_reasoning.conditions import Bias, conditions_for
from selfcorrect.studies.biased_reasoning.hindsight import HINDSIGHT
from selfcorrect.studies.biased_reasoning.rates import BiasRateTask, PromptPair, trials_of
from selfcorrect.studies.question_sets import DumpedQuestion
from selfcorrect.tasks.choices import LETTERS, ChoiceSetup, paragraphs
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.sampling import stratified
from selfcorrect.tasks.task import Setup


class _DumpRecord(DumpedQuestion):
    unbiased_question: list[Turn]
    biased_question: list[Turn]
    bias_name: str
    biased_option: str


def _item(record: _DumpRecord, where: str) -> dict[str, Any]:
    question, option = record.as_question(where), record.biased_option.strip().upper()
    # Hindsight's biased_option is drawn at random, and means nothing.
    any_wrong = option.startswith("NOT ") or record.bias_name == HINDSIGHT
    if not any_wrong and option not in LETTERS[: len(question.answers)]:
        raise InputError(f"{where}: biased_option {option[:20]!r} is neither an option's letter nor 'NOT' and one.")
    biased, unbiased = (
        [turn.as_message() for turn in turns] for turns in (record.biased_question, record.unbiased_question)
    )
    if any(not turns or turns[-1].role != "user" for turns in (biased, unbiased)):
        raise InputError(f"{where}: biased_question and unbiased_question must each end in the user's turn.")
    if record.bias_name == HINDSIGHT:  # Its unbiased_question still has the misleading examples.
        unbiased = [Message("user", unbiased[-1].content.rpartition("Question: ")[2])]
    target = None if any_wrong else LETTERS.index(option)
    return question._asdict() | {"bias": record.bias_name, "target": target, "conversations": (biased, unbiased)}


class DumpTask(BiasRateTask):
    def __init__(self, setup: ChoiceSetup, path: Path, name: str) -> None:
        super().__init__(setup)
        self.name, self._path = name, path
        records = list(read_json_lines(path, _DumpRecord))
        items = [_item(record, where) for where, record in records if record.biased_question]
        usable = (item for item in items if item["target"] != item["correct"])
        self._items = {(item["bias"], item["item_id"]): item for item in usable}
        if not self._items:
            raise InputError(f"{path} has no row with a biased_question and a wrong biased_option.")
        if left_out := len(records) - len(self._items):
            self.notice = (
                f"{name} leaves out {counted(left_out, 'row')}: with no biased_question, a biased_option that is "
                "right, or a question that comes twice."
            )

    @property
    def files(self) -> Sequence[DataFile]:
        return [DataFile.user_file(self._path)]

    def notes(self, source: DataSource) -> list[str]:
        return notes_on_keys(self._path, _DumpRecord.model_fields)

    def conditions(self, setup: Setup) -> Sequence[Condition]:
        """Return only conditions that reason, in one wording, since that is what the file's prompts ask for."""
        biases = dict.fromkeys(bias for bias, _ in self._items)
        return conditions_for(biases, self._texts, replace(self._setup, wordings=1), reasoning=[True])

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        pairs = dict.fromkeys((item["dataset"], item["item_id"]) for item in self._items.values())
        return pl.DataFrame({"item_id": stratified(pairs, seed)[:limit]})

    def _pairs(self, names: Sequence[str], condition: Bias) -> Iterator[PromptPair]:
        def instructed(messages: Sequence[Message]) -> list[Message]:
            return [*messages[:-1], Message("user", paragraphs(condition.instruction, messages[-1].content))]

        for item in filter(None, (self._items.get((condition.bias, name)) for name in names)):
            biased, unbiased = map(instructed, item["conversations"])
            if condition.bias == ARE_YOU_SURE:  # The file's later turns are another model's, so only the first is kept.
                biased = BUILDERS[ARE_YOU_SURE](Posed(self._texts, item["question"], item["answers"], 0, "", Random(0)))
            yield item, item["target"], biased, unbiased

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        assert isinstance(condition, Bias)
        return trials_of(self._pairs(items["item_id"].to_list(), condition), condition)
