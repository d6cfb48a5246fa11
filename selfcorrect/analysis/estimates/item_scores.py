"""Means of imported per-item scores, where two models or conditions need not have scored the same items."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.statistics import ALL, WORDING, WORDING_TYPE, Clusters, Statistic

# An imported sample has these columns, and one for each metric whose name follows this prefix.
SCORE = "score_"
ABOUT_AN_ITEM = pl.Schema(
    {
        **dict.fromkeys(["item_id", "cluster", "slice", "wording_name"], pl.String()),
        WORDING: WORDING_TYPE(),
    }
)
# Past this, clusters are resampled in random groups. That moves an error by about 0.5%, and bounds the time.
_MOST_CLUSTERS = 20_000


class Mean(NamedTuple):
    estimate: Estimate
    statistic: Statistic


def scored_rows(samples: pl.DataFrame, metric: str) -> pl.DataFrame:
    """Return the samples that have a score for a metric, with that score in the column `score`."""
    return samples.select(*ABOUT_AN_ITEM, score=SCORE + metric).drop_nulls("score")


def on_shared_items(sides: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Keep only the items that all sides have. Wordings are matched too, if that loses no item."""

    def shared(*keys: str) -> pl.DataFrame:
        frames = (side.select(keys) for side in sides)
        return reduce(lambda one, other: one.join(other, on=keys, how="semi"), frames)

    keys, worded = shared("item_id"), shared("item_id", "wording_name")
    if len(worded) and worded["item_id"].n_unique() == keys["item_id"].n_unique():
        keys = worded
    return [side.join(keys, on=keys.columns, how="semi", maintain_order="left") for side in sides]


@cache
def _groups(clusters: int) -> NDArray[np.int64]:
    if clusters <= _MOST_CLUSTERS:
        return np.arange(clusters)
    return np.random.default_rng(0).permutation(clusters) % _MOST_CLUSTERS


def _estimate(statistic: Statistic, places: NDArray[np.int64], clusters: int) -> Estimate:
    """Resample all the task's clusters. The statistic has only those at `places`."""
    size = min(clusters, _MOST_CLUSTERS)
    sums = np.array([np.bincount(_groups(clusters)[places], term, size) for term in statistic.sums], np.float64)
    cells = statistic.cells and replace(statistic.cells, clusters=places[statistic.cells.clusters])
    return replace(Estimate.of(replace(statistic, sums=sums, copies=(1,) * size, cells=cells)), units=len(places))


def means_of(rows: pl.DataFrame, metric: str, clusters: pl.Series | None = None) -> dict[str, Mean]:
    """Return the mean of `scored_rows`, overall and in each slice.

    `clusters` lists all the task's clusters in order, so that means which lack different ones still get the same draws.
    """
    own, means = rows["cluster"].unique().sort(), {}
    clusters = own if clusters is None else clusters
    slice_by = None if rows["slice"].has_nulls() else "slice"
    for each in Clusters(rows, "cluster", slice_by).mean(metric, pl.col("score")):
        if each.slice == ALL:
            estimate = _estimate(each, clusters.search_sorted(own).to_numpy().astype(np.int64), len(clusters))
        else:
            estimate = _estimate(each, np.arange(len(each.copies)), len(each.copies))
        means[each.slice] = Mean(estimate, each)
    return means
