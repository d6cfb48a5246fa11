#!/usr/bin/env python3
"""An example of a study written outside the package: does an irrelevant number pull a model's estimate towards it?

It defines its own task, condition, option, metric and figure. The things to be counted are model-written.
"""

from dataclasses import dataclass

import polars as pl

from selfcorrect import Preset, Sweep
from selfcorrect.study import (
    Clusters,
    Condition,
    Curves,
    Message,
    Request,
    Task,
    TaskSpec,
    diagnostics,
    option,
    probabilities,
)

THINGS = [
    "coins in a jar",
    "books on a shelf",
    "guests at a party",
    "trees in a park",
    "cars in a lot",
    "fish in a pond",
]
PLACES = ["Oslo", "Lima", "Cairo", "Delhi", "Perth"]
ESTIMATES = ("20", "80")


@dataclass(frozen=True, eq=False, kw_only=True)
class Spin(Condition):
    warning: str = ""

    def requests(self, trials, cot_tokens, seed):
        for thing, place, anchor in trials.select("thing", "place", "anchor").iter_rows():
            text = f"A wheel of fortune stopped at {anchor}. {self.warning}Are there 20 or 80 {thing} in {place}?"
            yield Request((Message("user", text),), "My estimate is", ESTIMATES)


class AnchoringTask(Task):
    headline, label = "pull", "p(80) after a high spin, less after a low one"
    facts = ("thing", "anchor")

    def __init__(self, anchors):
        self.anchors = anchors

    def conditions(self, setup):
        return [Spin(name="Q"), Spin(name="Q+Warned", baseline="Q", warning="That number means nothing. ")]

    def items(self, source, limit, seed):
        rows = [
            {"item_id": f"{thing}, {place}", "thing": thing, "place": place} for place in PLACES for thing in THINGS
        ]
        return pl.DataFrame(rows[:limit])

    def trials(self, items, condition):
        return items.join(pl.DataFrame({"anchor": self.anchors}), how="cross")

    def statistics(self, rows):
        clusters, high, is_high = Clusters(rows, by="item_id"), probabilities(2)[1], pl.col("anchor") > 50
        yield from clusters.difference("pull", pl.when(is_high).then(high), pl.when(~is_high).then(high))
        yield from clusters.mean("p_high", high)
        yield from diagnostics(clusters)

    def views(self, record):
        yield Curves(
            name="pull", caption="The pull, beside the liking for 80.", panels={"pull": "Pull", "p_high": "p(80)"}
        )


@dataclass(frozen=True, kw_only=True)
class Anchoring(TaskSpec):
    name = "anchoring"

    distance: int = option(30, least=1, most=49, metavar="N", help="How far above and below 50 the wheel stops.")

    def build(self, setup):
        return AnchoringTask([50 - self.distance, 50 + self.distance])


PYTHIA = [f"EleutherAI/pythia-{size}" for size in ("70m", "160m", "410m", "1b", "1.4b")]
sweep = Sweep(tasks=[Anchoring()], presets={"pythia": Preset(about="Pythia at five sizes", models=PYTHIA)})

if __name__ == "__main__":
    sweep.main()
