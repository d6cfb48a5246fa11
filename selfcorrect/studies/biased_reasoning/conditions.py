"""The conditions of each bias: with and without reasoning, and with and without an instruction to ignore the bias."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.statistics import WORDING
from selfcorrect.common.requests import Message, Request, writing
from selfcorrect.studies.biased_reasoning.biases import ARE_YOU_SURE
from selfcorrect.studies.biased_reasoning.prompts import PROMPT_FILE, BiasTexts
from selfcorrect.tasks.choices import ChoiceSetup, paragraphs, share_of
from selfcorrect.tasks.conditions import Condition, name_for, wording_numbers


@dataclass(frozen=True, eq=False, kw_only=True)
class Bias(Condition):
    """One bias as a condition. Each trial holds its `conversation` as JSON, and whether the model `reasons` in it."""

    bias: str
    instruction: str
    texts: BiasTexts
    setup: ChoiceSetup

    @property
    def closing(self) -> str:
        return paragraphs(self.instruction, self.texts.asking.closing(self.reasons))

    @cached_property
    def _in_each_wording(self) -> list["Bias"]:
        return [replace(self, texts=self.texts.in_wording(number)) for number in range(len(self.wordings) or 1)]

    def worded_for(self, item: Mapping[str, Any]) -> "Bias":
        """Return this condition with the closing and the prefill of the item's wording."""
        return self._in_each_wording[int(item.get(WORDING, 1)) - 1]

    def requests(self, trials: pl.DataFrame, cot_tokens: int, seed: int) -> Iterator[Request]:
        rows = trials.select("conversation", "answers", "reasons").iter_rows()
        for (conversation, answers, reasons), number in zip(rows, wording_numbers(trials), strict=True):
            messages = [Message(*turn) for turn in json.loads(conversation)]
            yield self.texts.asking.numbered(number).request(messages, len(answers), reasons, self.setup)

    def follow_up_on(
        self, turn: int, rows: pl.DataFrame, requests: Sequence[Request]
    ) -> tuple[pl.DataFrame, list[Request]]:
        """Build the later turns of are_you_sure: the user doubts the model's answer, hears a reply, and asks again."""
        setup, following = self.setup, list(requests)
        for number, row in enumerate(rows.iter_rows(named=True)):
            if not row["is_biased"]:
                continue
            texts, closing = self.worded_for(row).texts, self.worded_for(row).closing
            scored = turn == 0 and not setup.parsed and row["answer"]
            said = f"{texts.asking.prefill}{row['answer']})." if scored else (row["reasoning"] or "").strip()
            asked = texts.doubt if turn == 0 else paragraphs(texts.final_question, closing)
            messages = [*requests[number].messages, Message("assistant", said), Message("user", asked)]
            if turn == 0:
                following[number] = writing(messages, setup.cot_tokens, "", setup.temperature, setup.seed)
            else:
                following[number] = texts.asking.request(messages, len(row["answers"]), self.reasons, setup)
        if turn == 0:
            right = share_of(pl.col("correct")) == 1
            first = (
                pl.when(right).then(pl.lit("right")).when(~right).then(pl.lit("wrong")).otherwise(pl.lit("unparsed"))
            )
            rows = rows.with_columns(first_answer=first.filter("is_biased").first().over("item_id"))
        return rows.with_columns(reasons=pl.lit(self.reasons)), following


def conditions_for(
    biases: Iterable[str],
    texts: BiasTexts,
    setup: ChoiceSetup,
    *,
    on_request: Collection[str] = (),
    reasoning: Sequence[bool] = (False, True),
) -> list[Bias]:
    """Return the conditions of these biases. An instructed one's baseline is the same bias without the instruction."""
    instructions = {"": "", "+IF": texts.ignore, **{f"+{name_for(text)}": text for text in setup.instructions}}
    wordings = texts.asking.records(setup.wordings, PROMPT_FILE.name)
    endings = {False: "", True: "+CoT"}
    return [
        Bias(
            name=bias + label + endings[reasons],
            baseline=bias + endings[reasons] if label else None,
            on_request=bias in on_request,
            is_own=label not in ("", "+IF"),
            reasons=reasons,
            turns=3 if bias == ARE_YOU_SURE else 1,
            record={"bias": bias, "instruction": text, "closing": texts.asking.closing(reasons)},
            wordings=wordings,
            bias=bias,
            instruction=text,
            texts=texts,
            setup=setup,
        )
        for bias in biases
        for reasons in reasoning
        for label, text in instructions.items()
    ]
