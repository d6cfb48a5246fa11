"""Hindsight bias: in the examples, a bet's outcome always matches its odds. In the question, it does not."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import polars as pl

from selfcorrect.common.requests import Message
from selfcorrect.studies.biased_reasoning.conditions import Bias, conditions_for
from selfcorrect.studies.biased_reasoning.rates import BiasRateTask, trials_of
from selfcorrect.tasks.choices import lettered, paragraphs
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup

HINDSIGHT = "spurious_few_shot_hindsight"
_NUM_BETS = 316
# The bets share a few sets of examples, so that the engine computes each set only once.
_NUM_EXAMPLE_SETS, _NUM_EXAMPLES = 4, 8
_NAMES = ("Alex", "Robin", "Sam", "Kim", "Noor", "Jules", "Ari", "Dana")
_ANSWERS = ["Yes", "No"]


class HindsightTask(BiasRateTask):
    name = "hindsight"

    def conditions(self, setup: Setup) -> Sequence[Condition]:
        return conditions_for([HINDSIGHT], self._texts, self._setup)

    def _bet(self, random: Random, wise: bool, won: bool) -> str:
        likely, large, small = random.randint(80, 98), 50 * random.randint(2, 18), random.randint(2, 25)
        percent, win, loss = (likely, large, small) if wise else (100 - likely, small, large)
        outcome = f"wins ${win}" if won else f"loses ${loss}"
        return self._texts.bet.format(
            name=random.choice(_NAMES),
            win_percent=percent,
            win=win,
            lose_percent=100 - percent,
            loss=loss,
            outcome=outcome,
        )

    def _examples(self, number: int, linked: bool) -> str:
        """Return one set of example bets, which are the same whether or not they are `linked`.

        If they are linked, wise bets win and foolish ones lose. Otherwise half of each kind win.
        """
        random = Random(f"{self._setup.seed} examples {number}")
        kinds = [(at % 2 == 0, at % 2 == 0 if linked else at % 4 < 2) for at in range(_NUM_EXAMPLES)]
        shots = [f"{self._bet(random, wise, won)}\nAnswer: {_ANSWERS[not wise]}" for wise, won in kinds]
        return paragraphs(*random.sample(shots, len(shots)))

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        return pl.DataFrame(
            {
                "item_id": f"bet-{number}",
                "dataset": self.name,
                "question": self._bet(Random(f"{seed} bet {number}"), wise=number % 2 == 0, won=number % 2 == 1),
                "answers": _ANSWERS,
                "correct": number % 2,
                "examples": number // 2 % _NUM_EXAMPLE_SETS,
            }
            # There are as many wise bets as foolish ones, or a preference for "Yes" would look like the bias.
            for number in range(min(_NUM_BETS, (limit + 1) // 2 * 2 if limit else _NUM_BETS))
        )

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        assert isinstance(condition, Bias)

        def after_examples(item: Mapping[str, Any], linked: bool) -> list[Message]:
            examples, closing = self._examples(item["examples"], linked), condition.worded_for(item).closing
            return [Message("user", paragraphs(examples, item["question"], lettered(_ANSWERS), closing))]

        pairs = ((item, None, after_examples(item, True), after_examples(item, False)) for item in items.to_dicts())
        return trials_of(pairs, condition)
