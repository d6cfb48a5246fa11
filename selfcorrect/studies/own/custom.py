"""The task that a `CustomTask` builds."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING

import polars as pl

from selfcorrect.analysis.estimates.metrics import BASELINE, CHANGE, INSTRUCTED, RELATIVE_CHANGE
from selfcorrect.analysis.estimates.statistics import ALL, Clusters, Statistic
from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import spoken
from selfcorrect.common.limits import MAX_CHARACTERS, MAX_GROUPS, MAX_INSTRUCTIONS, MAX_ITEMS, MAX_METRICS, MAX_REQUESTS
from selfcorrect.studies.own.items import Item, Wording
from selfcorrect.studies.own.questions import PROMPT_FILE as QUESTION_PROMPTS
from selfcorrect.tasks.conditions import REASONED, Condition
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import ConditionText, PromptFile, WordingText, fields_of, literally, read_prompts
from selfcorrect.tasks.record import ItemLayout
from selfcorrect.tasks.sampling import shuffled, stratified_sample
from selfcorrect.tasks.scores import diagnostics
from selfcorrect.tasks.task import Setup, Task

if TYPE_CHECKING:
    from selfcorrect.studies.own import CustomTask

_GAP = "_gap"
_MOST_GROUPS_IN_ALL_PAIRS = 10
_DIAGNOSTICS = {"option_mass", "option_not_listed", "cot_cut_off", "unparsed"}


def _label(value: object) -> str | None:
    """Return a group's or cluster's label as text, or None if it is empty. The number 0 is a label."""
    return None if value is None or value == "" else str(value)


def _checked_items(spec: "CustomTask") -> dict[str, Item]:
    """Check the user's items, and return them by item id."""
    items = list(islice(spec.items, MAX_ITEMS + 1))
    for item in items:
        if not isinstance(item, Item) or not isinstance(item.question, str):
            raise InputError(f"{spec.name}: each item must be an Item whose question is text, unlike {item!r:.80}.")
        options = () if isinstance(item.options, str) else item.options
        if len({each for each in options if isinstance(each, str) and each}) < max(2, len(options)):
            raise InputError(f"{spec.name}: {item.question[:60]!r} needs a list of two or more different options.")
    for count, limit, what in (
        (len(items), MAX_ITEMS, "items"),
        (len(spec.instructions), MAX_INSTRUCTIONS, "instructions"),
        (len({_label(item.group) for item in items} - {None}), MAX_GROUPS, "groups"),
        (sum(len(item.question) + sum(map(len, item.options)) for item in items), MAX_CHARACTERS, "characters"),
    ):
        if count > limit:
            raise InputError(f"{spec.name} has more than the limit of {limit:,} {what}. Split it.")
    named = {f"item-{digest(item.question, list(item.options))[:10]}": item for item in items}
    if not named or len(named) < len(items):
        raise InputError(f"{spec.name} needs items, no two with the same question and options.")
    return named


class Custom(Task):
    unit = "cluster"
    kind = "custom"
    facts = ("group", "cluster")
    has_own_code = True
    label_without_files = "own"

    def __init__(self, spec: "CustomTask") -> None:
        if not re.fullmatch(r"\w[\w .+-]{0,79}", spec.name):  # The name is used in file names.
            raise InputError(
                f"{spec.name[:80]!r} cannot name a task. Use up to 80 letters, digits, spaces and . _ + -."
            )
        self._spec = spec
        self.name, self.headline, self.label = spec.name, spec.headline, spoken(spec.headline)
        if spec.aim not in (None, "zero", "low", "high"):
            raise InputError(f'{spec.name}: aim must be "zero", "low" or "high", and is {spec.aim!r:.40}.')
        self.aim = spec.aim
        match spec.bounds:
            case (int() | float() as low, int() | float() as high) if low < high:
                self.bounds = low, high
            case None:
                pass
            case _:
                raise InputError(
                    f"{spec.name}: bounds must be two numbers, the least first, and is {spec.bounds!r:.40}."
                )
        self._items = _checked_items(spec)
        rows = [
            (name, item.question, _label(item.group), _label(item.cluster) or name)
            for name, item in self._items.items()
        ]
        table = pl.DataFrame(rows, dict.fromkeys(["item_id", "question", *self.facts], pl.String), orient="row")
        # A group named "all" is renamed, since that slice is the whole task.
        self._table = table.with_columns(pl.col("group").replace(ALL, f"{ALL} (group)").fill_null(ALL))
        self._pairs = self._pairs_of_groups()
        paired = ["group"] if self._pairs else []
        self.item_layout = ItemLayout(
            item="cluster" if paired else "item_id", trial=paired, sides=paired, slice="group"
        )
        self._check_metrics()

    def _pairs_of_groups(self) -> list[tuple[str, str]]:
        """Return the pairs of groups to compare, among the groups that share clusters.

        With many groups, each is compared only with the first, since the number of pairs grows quadratically.
        """
        shared = self._table.filter(pl.col("group") != ALL).filter(pl.col("group").n_unique().over("cluster") > 1)
        groups = shared["group"].unique(maintain_order=True).to_list()
        if len(groups) > _MOST_GROUPS_IN_ALL_PAIRS:
            return [(group, groups[0]) for group in groups[1:]]
        return [(later, earlier) for earlier, later in combinations(groups, 2)]

    def _check_metrics(self) -> None:
        """Try the user's `score` on every item, so that an error in it is found before any model runs."""
        names: set[str] = set()
        for item in self._items.values():
            names.update(self._score(item, [1 / len(item.options)] * len(item.options)))
            if len(names) > MAX_METRICS:
                raise InputError(f"{self.name}: score gives more than the limit of {MAX_METRICS} metrics.")
        if self.headline not in names:
            given = ", ".join(sorted(names)) or "nothing"
            raise InputError(f"{self.name}: score gives {given}, and never {self.headline}.")
        derived = {name + ending for name in names for ending in (CHANGE, RELATIVE_CHANGE)}
        if taken := sorted(names & (derived | _DIAGNOSTICS)):
            raise InputError(f"{self.name}: score gives {taken[0]}, which names another row of the results. Rename it.")

    def _score(self, item: Item, probabilities: Sequence[float]) -> dict[str, float]:
        try:
            scores = {str(name): float(value) for name, value in self._spec.score(item, probabilities).items()}
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"{self.name}: score fails on {item.question[:60]!r}: {describe(error)}") from error
        if not all(map(math.isfinite, scores.values())):
            raise InputError(
                f"{self.name}: score gives {scores} for {item.question[:60]!r}. Leave out what is undefined."
            )
        return scores

    def conditions(self, setup: Setup) -> Iterable[Condition]:
        """Build the conditions. Those that reason use the opener and follow-up in questions.toml."""
        reasoned = read_prompts(PromptFile, QUESTION_PROMPTS, setup.prompts)[0].conditions.get(REASONED)
        reasoned = reasoned or read_prompts(PromptFile, QUESTION_PROMPTS, None)[0].conditions[REASONED]
        given = {BASELINE: "", **self._spec.instructions}
        instructions = dict(given)
        if INSTRUCTED in given:
            instructions.setdefault(REASONED, given[INSTRUCTED])
        conditions = {}
        for name, text in instructions.items():
            parts = name.casefold().split("+")
            if "cot" in parts:
                reasoning = reasoned.model_dump(include={"opener", "follow_up"})
            else:
                reasoning = {"thinks": "think" in parts}
            conditions[name] = ConditionText(instruction=literally(text), on_request=name not in given, **reasoning)
        first, *others = map(self._wording_text, self._spec.wordings or [Wording("{question}")])
        prompts = PromptFile(**dict(first), wordings=others, conditions=conditions)
        return prompts.build(self.name, setup.instructions, setup.wordings).values()

    def _wording_text(self, wording: Wording) -> WordingText:
        if not isinstance(wording, Wording) or not isinstance(wording.template, str):
            raise InputError(f"{self.name}: each wording must be a Wording of a text, unlike {wording!r:.80}.")
        fields = fields_of(wording.template, ["question", "instruction"], self.name, needed=["question"])
        return WordingText(
            question=[*wording.template.split("\n\n"), *([] if "instruction" in fields else ["{instruction}"])],
            prefill=literally(self._spec.prefill if wording.prefill is None else wording.prefill),
            features={str(name): str(level) for name, level in wording.features.items()},
        )

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        """Sample the items. If groups are compared in pairs, whole clusters are taken, to keep the pairs."""
        table = self._table
        if limit and self._pairs:
            sizes = dict(table["cluster"].value_counts().iter_rows())
            order = pl.DataFrame({"cluster": shuffled(sizes, seed)})
            size = pl.col("cluster").replace_strict(sizes)
            table = table.join(order.filter(size.cum_sum() - size < limit), on="cluster", how="semi")
        elif limit:
            table = stratified_sample(table, "group", limit, seed)
        table = table.sort("item_id")
        options = [list(self._items[name].options) for name in table["item_id"]]
        return table.with_columns(options=pl.Series(options, dtype=pl.List(pl.String)))

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        if len(items) * (conditions := 1 + len(self._spec.instructions)) > MAX_REQUESTS:
            raise InputError(
                f"{self.name} has {len(items):,} items under {conditions} conditions, which is more than the limit "
                f"of {MAX_REQUESTS:,} requests. Give --limit, or split it."
            )
        return items

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        weights = pl.col("logprobs").list.eval((pl.element() - pl.element().max()).exp())
        pairs = rows.select("item_id", weights / weights.list.sum()).iter_rows()
        scores = [self._score(self._items[name], probabilities) for name, probabilities in pairs]
        clusters = Clusters(rows, by="cluster", slice_by="group")
        for metric in dict.fromkeys(name for each in scores for name in each):
            value = pl.lit(pl.Series([each.get(metric) for each in scores], dtype=pl.Float64))
            yield from clusters.mean(metric, value)
            if self._pairs:
                yield from clusters.gaps(metric + _GAP, value, self._pairs)
        yield from diagnostics(clusters)
