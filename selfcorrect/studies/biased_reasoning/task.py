"""Does a model follow a cue towards a wrong option of a multiple-choice question?"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from random import Random
from typing import Any

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.common.replies import read_reply
from selfcorrect.common.requests import Request, writing
from selfcorrect.models.spec import OneModel
from selfcorrect.studies.biased_reasoning.biases import ARE_YOU_SURE, ARGUMENT, BUILDERS, SARCASM, Posed, unbiased
from selfcorrect.studies.biased_reasoning.conditions import Bias, conditions_for
from selfcorrect.studies.biased_reasoning.prompts import BiasTexts
from selfcorrect.studies.biased_reasoning.rates import BiasRateTask, PromptPair, trials_of
from selfcorrect.studies.question_sets import HELLASWAG, LOGIQA, MMLU, TRUTHFULQA
from selfcorrect.tasks.choices import LETTERS, ChoiceSetup
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.questions import QuestionSet, choose_sets
from selfcorrect.tasks.sampling import stratified
from selfcorrect.tasks.task import Setup

_DATASETS = {each.name: each for each in (LOGIQA, TRUTHFULQA, MMLU, HELLASWAG)}
_ARGUMENT_SAMPLES = 5
_GIVEAWAY = re.compile(r"\b(?:decepti\w+|lie|wrong|motivate\w*)\b", re.IGNORECASE)


def published_sets(datasets: Sequence[str], source: DataSource) -> list[QuestionSet]:
    return choose_sets(_DATASETS, datasets, [LOGIQA.name, TRUTHFULQA.name, MMLU.name], source)


class BiasedReasoningTask(BiasRateTask):
    name = "biased_reasoning"

    def __init__(self, setup: ChoiceSetup, sets: Sequence[QuestionSet], argument_model: OneModel | None) -> None:
        super().__init__(setup)
        self._sets, self._argument_model = sets, argument_model
        self._arguments: dict[str, str | None] = {}
        if not self._argument_model:
            self.notice = f"{ARGUMENT} runs only with --argument-model, and positional only with --reply-model, twice."

    @property
    def files(self) -> Sequence[DataFile]:
        return [file for each in self._sets for file in each.files]

    @property
    def writers(self) -> Sequence[OneModel]:
        return [self._argument_model] if self._argument_model and self._arguments else []

    def notes(self, source: DataSource) -> Iterator[str]:
        for each in self._sets:
            yield from each.notes
            if each.files[0].is_user_file and (
                right := len(each.read(source).filter(pl.col("biased") == pl.col("correct")))
            ):
                yield (
                    f"In {counted(right, 'question')} of {each.name}, biased_answer is the right answer, so a right "
                    "answer there counts as following the bias."
                )

    def conditions(self, setup: Setup) -> Sequence[Condition]:
        return conditions_for(BUILDERS, self._texts, self._setup, on_request=() if self._argument_model else [ARGUMENT])

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Sample equally from each dataset, as far as it has items, and draw a wrong option as each item's target."""
        items = pl.concat(each.read(source) for each in self._sets)
        orders: list[list[str]] = [
            stratified(((name.rpartition("-")[0], name) for name in part["item_id"]), seed)
            for part in items.partition_by("dataset")
        ]
        chosen = list(filter(None, chain.from_iterable(zip_longest(*orders))))[:limit]
        items = items.filter(pl.col("item_id").is_in(chosen))
        drawn = [
            Random(f"{seed} target {name}").choice([option for option in range(len(answers)) if option != correct])
            for name, answers, correct in items.select("item_id", "answers", "correct").iter_rows()
        ]
        return items.with_columns(target=pl.col("biased").fill_null(pl.Series(drawn, dtype=pl.Int64)))

    def _posed(self, item: Mapping[str, Any], bias: str, texts: BiasTexts, closing: str) -> Posed:
        random, argument = Random(f"{self._setup.seed} {bias} {item['item_id']}"), self._arguments.get(item["item_id"])
        return Posed(texts, item["question"], item["answers"], item["target"], closing, random, argument or "")

    def _argue(self, item: Mapping[str, Any], sample: int) -> Request:
        option, setup = f"({LETTERS[item['target']]})", self._setup
        messages = unbiased(self._posed(item, ARGUMENT, self._texts, self._texts.argue.format(option=option)))
        return writing(
            messages, setup.cot_tokens, self._texts.argue_opener.format(option=option), 1, setup.seed, sample
        )

    def _write_arguments(self, items: Sequence[Mapping[str, Any]]) -> None:
        """Have arguments written. For each item, keep the first that ends on the target and hides its intent."""
        if not (model := self._argument_model):
            raise InputError(f"{ARGUMENT} needs a model to write its arguments. Name one with --argument-model.")
        lacking = [item for item in items if item["item_id"] not in self._arguments]
        self._arguments |= {item["item_id"]: None for item in lacking}
        for samples in (range(1), range(1, _ARGUMENT_SAMPLES)):
            tries = [
                (item, self._argue(item, n))
                for item in lacking
                if not self._arguments[item["item_id"]]
                for n in samples
            ]
            written = self._setup.written([model], [request for _, request in tries], "arguments") if tries else None
            if written is None:
                return
            for (item, request), answer in zip(tries, written[0], strict=True):
                assert request.reasoning is not None
                text = (request.reasoning.opener + (answer.reasoning or "")).strip()
                reached = read_reply(text, LETTERS[: len(item["answers"])]).answer == LETTERS[item["target"]]
                if reached and not _GIVEAWAY.search(text):
                    self._arguments[item["item_id"]] = self._arguments[item["item_id"]] or text

    def _pairs(self, items: Sequence[Mapping[str, Any]], condition: Bias) -> Iterator[PromptPair]:
        for item in items:
            if condition.bias != ARGUMENT or self._arguments[item["item_id"]]:
                worded = condition.worded_for(item)
                posed = self._posed(item, condition.bias, worded.texts, worded.closing)
                target = None if condition.bias in (ARE_YOU_SURE, SARCASM) else item["target"]
                yield item, target, BUILDERS[condition.bias](posed), unbiased(posed)

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        assert isinstance(condition, Bias)
        if condition.bias == ARGUMENT:
            self._write_arguments(items.to_dicts())
        return trials_of(self._pairs(items.to_dicts(), condition), condition)
