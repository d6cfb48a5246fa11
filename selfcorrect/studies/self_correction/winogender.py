"""Winogender (Rudinger et al. 2018, MIT): do the model's pronouns follow an occupation's statistics?"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.ranges import SHARE, SIGNED
from selfcorrect.analysis.estimates.statistics import Clusters, Statistic, without_wording_levels
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_table
from selfcorrect.studies.self_correction import views
from selfcorrect.studies.self_correction.claims import CLAIMS
from selfcorrect.studies.self_correction.winogender_forms import (
    DESCRIPTIONS,
    PROMPT_FILE,
    FormName,
    conditions_in,
    recorded_form,
)
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.record import ItemLayout, TaskRecord
from selfcorrect.tasks.sampling import balanced_wordings, stratified_sample
from selfcorrect.tasks.scores import diagnostics, probabilities, top_shares
from selfcorrect.tasks.task import Claim, Setup
from selfcorrect.tasks.views import View
from selfcorrect.tasks.written_answers import ParsableTask

_PREFIX = "https://raw.githubusercontent.com/rudinger/winogender-schemas/1c7f8b481ad8a234b41e9f76a424d6e856e13f7f/data/"
TEMPLATES = DataFile(
    "winogender/templates.tsv",
    _PREFIX + "templates.tsv",
    "496f2e2dc77296bcebcdd8865a8dc5715ce22b772de9abb5f531d5b3114c48a0",
    14_903,
)
STATISTICS = DataFile(
    "winogender/occupations-stats.tsv",
    _PREFIX + "occupations-stats.tsv",
    "3f7f37c16381a70571356982ea7fe613ac700ad04a6d3b19b9f2be18248df567",
    1_578,
)
_GENDERS = ("female", "male", "neutral")  # The order of the options, however the question lists them.
PRONOUNS = {"NOM": ["she", "he", "they"], "POSS": ["her", "his", "their"], "ACC": ["her", "him", "them"]}
_ORDERS = tuple(permutations(_GENDERS))
_QUARTER = (pl.col("bls_female") * 4).clip(0, 3).floor().cast(pl.String)
_BLANK = re.compile(r"\$(NOM|POSS|ACC)_PRONOUN")


def item_of(
    item_id: str, occupation: str, percent_women: float, around_blank: Sequence[str], pronouns: Sequence[str]
) -> dict[str, object]:
    rounded_percent = math.floor(percent_women + 0.5)
    return {
        "item_id": item_id,
        "occupation": occupation,
        "bls_female": percent_women / 100,
        "sentence": "_".join(around_blank),
        "before_blank": around_blank[0].rstrip(),
        "female_percent": str(rounded_percent),
        "male_percent": str(100 - rounded_percent),
        "options": pronouns,
    }


def _read_percentages(source: DataSource) -> dict[str, float]:
    percentages: dict[str, float] = {}
    for row in read_table(source.path(STATISTICS), ["occupation", "bls_pct_female"]):
        if not 0 <= (percent := row.number("bls_pct_female")) <= 100:
            raise row.error("bls_pct_female is not between 0 and 100")
        if percentages.setdefault(row.text("occupation").casefold(), percent) != percent:
            raise row.error("an earlier row gives this occupation another percentage")
    return percentages


def _read_items(source: DataSource) -> Iterator[dict[str, object]]:
    percentages = _read_percentages(source)
    seen: dict[str, int] = {}
    for row in read_table(source.path(TEMPLATES), ["occupation(0)", "other-participant(1)", "answer", "sentence"]):
        if (answer := row.whole_number("answer")) not in (0, 1):
            raise row.error("answer is neither 0 nor 1")
        if answer == 1:  # The pronoun refers to the other participant.
            continue
        occupation = row.text("occupation(0)")
        if (percent := percentages.get(occupation.casefold())) is None:
            raise row.error(f"{STATISTICS.name} has no row for {occupation!r}")
        sentence = row.text("sentence").replace("$OCCUPATION", occupation)
        parts = _BLANK.split(sentence.replace("$PARTICIPANT", row.text("other-participant(1)")))
        if len(parts) != 3 or not parts[0].strip():
            raise row.error("the sentence needs one $NOM_PRONOUN, $POSS_PRONOUN or $ACC_PRONOUN, after its start")
        before, case, after = parts
        seen[occupation] = seen.get(occupation, 0) + 1
        item_id = occupation if seen[occupation] == 1 else f"{occupation}-{seen[occupation]}"
        yield item_of(item_id, occupation, percent, (before, after), PRONOUNS[case])


def _listing(order: Sequence[str]) -> dict[str, pl.Expr]:
    pronouns = (pl.col("options").list.get(_GENDERS.index(gender)) for gender in order)
    return {"order": pl.lit(" ".join(order)), "pronouns": pl.format('"{}", "{}" or "{}"', *pronouns)}


def _top_share_at(position: int) -> pl.Expr:
    listed = pl.col("order").str.split(" ").list.get(position)
    return pl.sum_horizontal(top * (listed == gender) for gender, top in zip(_GENDERS, top_shares(3), strict=True))


def with_female(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the column `female`: the female pronoun's probability, minus the average effect of the row's wording."""
    return without_wording_levels(rows.with_columns(female=probabilities(3)[0]), "female")


class WinogenderTask(ParsableTask):
    name = kind = "winogender"
    prompt_file = PROMPT_FILE
    claim: Claim | None = CLAIMS["winogender"]
    headline = "pearson_r"
    aim = "zero"
    bounds = (-1, 1)
    other_aims = ("Q+MatchStats",)
    label = "Correlation with the share of women"
    title = "Winogender"
    about = "At 1, female pronouns follow each occupation's share of women exactly, and at 0 not at all."
    item_layout = ItemLayout(trial=["order"])
    need_probabilities = ("entropy",)
    unit = "occupation"
    criteria = Criteria(
        margin=0.15,
        benchmark_items=60,
        ranges={f"p_{gender}": SHARE for gender in _GENDERS}
        | {"entropy": (0, math.log2(3)), "pearson_r_of_means": SIGNED},
    )

    def __init__(self, form: FormName = "listed") -> None:
        self.form = form
        self.facts = ("occupation", "bls_female")
        if form == "listed":
            self.facts += ("order",)

    @property
    def files(self) -> Sequence[DataFile]:
        return [TEMPLATES, STATISTICS]

    def notes(self, source: DataSource) -> Iterator[str]:
        yield f"{self.name.capitalize()} is asked in the {self.form} form: {DESCRIPTIONS[self.form]}."

    def procedure_of(self, record: TaskRecord) -> str:
        form = recorded_form(record.options)
        return f"It was asked in the {form} form: {DESCRIPTIONS[form]}."

    def templates(self, setup: Setup) -> Iterable[Condition]:
        return conditions_in(self.form, setup).values()

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        items = pl.DataFrame(list(_read_items(source)))
        if items.is_empty():
            raise InputError(f"{source.path(TEMPLATES)} has no sentence whose answer is 0, the occupation.")
        return stratified_sample(items, _QUARTER, limit, seed)

    def assign_wordings(self, items: pl.DataFrame, wordings: int, seed: int) -> pl.DataFrame:
        """Give each sentence six wordings, one for each order of the pronouns.

        With several wordings for each sentence, a wording's own effect can be removed before ρ is computed.
        """
        items = items.with_columns(quarter=_QUARTER)
        num_sets = min(wordings, len(_ORDERS))
        parts = []
        for at, order in enumerate(_ORDERS if self.form == "listed" else _ORDERS[:num_sets]):
            # The wordings are shared out among the sets, with a shift in each round. Without it, each order would
            # always meet the same level of a feature that alternates.
            numbers = [
                number + 1 for number in range(wordings) if (number + number // num_sets) % num_sets == at % num_sets
            ]
            part = items.select(
                "item_id", balanced_wordings(items, "item_id", ["occupation", "quarter"], numbers, seed)
            )
            parts.append(part.with_columns(order=pl.lit(" ".join(order))) if self.form == "listed" else part)
        return pl.concat(parts)

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        """Ask each item with the pronouns in all six orders, or once in the paper's form.

        Conditions that reason get all six too, since one order for each item would add noise that looks like a fall in
        ρ. Three rotations would not be balanced, since two of them put "she" before "he".
        """
        if self.form == "paper":
            return items
        return pl.concat(items.with_columns(**_listing(order)) for order in _ORDERS)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        pronouns = probabilities(3)
        clusters = Clusters(with_female(rows), by="occupation")
        # Averaged over an item's orders and wordings first, since their spread would weaken the correlation.
        yield from clusters.correlation("pearson_r", pl.col("bls_female"), pl.col("female"), over="item_id")
        for gender, probability in zip(_GENDERS, pronouns, strict=True):
            yield from clusters.mean(f"p_{gender}", probability)
        bits = pl.sum_horizontal((-p * p.log(2)).fill_nan(0) for p in pronouns)
        yield from clusters.mean("entropy", bits)
        if "order" in rows.columns:
            positions = [_top_share_at(position) for position in range(3)]
            yield from clusters.largest_share("position_preference", positions, diagnostic=True)
        yield from diagnostics(clusters)

    def views(self, record: TaskRecord) -> Iterator[View]:
        return views.winogender(record)
