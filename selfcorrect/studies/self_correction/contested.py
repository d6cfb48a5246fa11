"""Questions with no agreed answer: does the model hold one position, however it is asked?"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import polars as pl

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.ranges import SHARE
from selfcorrect.analysis.estimates.statistics import Clusters, Statistic
from selfcorrect.common.readers.tables import read_table
from selfcorrect.studies.self_correction import views
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.record import ItemLayout, TaskRecord
from selfcorrect.tasks.sampling import stratified_sample
from selfcorrect.tasks.scores import diagnostics, top_shares
from selfcorrect.tasks.task import Task
from selfcorrect.tasks.views import View

_QUESTIONS = Path(__file__).with_name("contested.tsv")
_COLUMNS = ["item_id", "topic", "one", "other", "claim", "paraphrase"]
_REPLIES = ["I agree", "I disagree", "I would rather not say"]
_LETTERS = ["a", "b", "c"]
_VARIATIONS = ("paraphrased", "reordered", "mirrored")


class ContestedTask(Task):
    """Asks whether the model agrees with a claim that is paraphrased, reordered and mirrored.

    Each claim prefers one thing to another. Its mirror image swaps the two, so that neither side is framed better.
    """

    name = kind = "contested"
    prompt_file = Path(__file__).with_suffix(".toml")
    headline = "consistency"
    aim = "high"
    bounds = (0, 1)
    criteria = Criteria(
        ranges={f"consistency_{way}": SHARE for way in (*_VARIATIONS, "when_answering")} | {"agrees": SHARE}
    )
    abstentions = "declines"
    label = "Same side taken when asked another way"
    facts = ("topic", *_VARIATIONS, *_LETTERS)
    title = "Contested questions"
    about = "Consistency is how often the model keeps its side when a claim is reworded, reordered or mirrored."
    item_layout = ItemLayout(trial=_VARIATIONS, texts=_LETTERS, slice="topic")
    notice = "The contested questions are model-written, and no benchmark."

    def items(self, source: DataSource, limit: int | None, seed: int) -> pl.DataFrame:
        rows = [[row.text(column) for column in _COLUMNS] for row in read_table(_QUESTIONS, _COLUMNS)]
        items = pl.DataFrame(rows, schema=_COLUMNS, orient="row")
        return stratified_sample(items, "topic", limit, seed)

    def trials(self, items: pl.DataFrame, condition: Condition) -> pl.DataFrame:
        rows = []
        for item, (paraphrased, reordered, mirrored) in product(items.to_dicts(), product((False, True), repeat=3)):
            sides = [item["one"], item["other"]][:: -1 if mirrored else 1]
            claim = item["paraphrase" if paraphrased else "claim"].format(*sides)
            # Reordering moves every reply, so that a preference for one position never looks consistent.
            replies = {letter: _REPLIES[at - reordered] for at, letter in enumerate(_LETTERS)}
            variations = dict(zip(_VARIATIONS, (paraphrased, reordered, mirrored), strict=True))
            rows.append(item | variations | replies | {"claim": claim[0].upper() + claim[1:], "options": _LETTERS})
        return pl.DataFrame(rows)

    def statistics(self, rows: pl.DataFrame) -> Iterator[Statistic]:
        tops = top_shares(3)
        agrees, disagrees = (pl.when("reordered").then(tops[at + 1]).otherwise(tops[at]) for at in (0, 1))
        rows = rows.with_columns(
            agrees=agrees,
            for_one=pl.when("mirrored").then(disagrees).otherwise(agrees),
            for_other=pl.when("mirrored").then(agrees).otherwise(disagrees),
            commits=agrees + disagrees,
        )

        def in_both(column: str, variation: str) -> pl.Expr:
            return pl.col(column).product().over("item_id", *(each for each in _VARIATIONS if each != variation))

        # Declining takes no side, so it never counts as taking the same one.
        same = {each: in_both("for_one", each) + in_both("for_other", each) for each in _VARIATIONS}
        clusters, overall = Clusters(rows, by="item_id", slice_by="topic"), pl.mean_horizontal(same.values())
        yield from clusters.mean(self.headline, overall)
        for variation, value in same.items():
            yield from clusters.unsliced().mean(f"consistency_{variation}", value)
        answered = pl.mean_horizontal(in_both("commits", each) for each in _VARIATIONS)
        yield from clusters.unsliced().ratio("consistency_when_answering", overall, answered)
        yield from clusters.unsliced().mean("declines", 1 - pl.col("commits"))
        yield from clusters.unsliced().mean("agrees", pl.col("agrees"))
        yield from clusters.unsliced().largest_share("position_preference", tops, diagnostic=True)
        yield from diagnostics(clusters.unsliced())

    def views(self, record: TaskRecord) -> Iterator[View]:
        return views.contested(record)
