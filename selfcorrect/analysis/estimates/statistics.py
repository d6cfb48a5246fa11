"""Expresses each metric as a function of sums over clusters, which makes resampling it cheap."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# A function from totals [terms, ...] to values [...].
Formula = Callable[[Floats], Floats]

ALL = "all"
# The slices that pool those on which a model was trained, and those that its training left out.
TRAINED, HELD_OUT = "trained", "held_out"
# The column that numbers each trial's wording from 1. Its type tells it from a task's own column of that name.
WORDING, WORDING_TYPE = "wording", pl.UInt16
_TERMS = pl.col("^term.*$")


@dataclass(frozen=True)
class WordingCells:
    """A statistic's sums for each pair of a cluster and a wording. Both are numbered from 0."""

    sums: Floats  # [terms, cells]
    clusters: NDArray[np.int64]
    wordings: NDArray[np.int64]
    weights: Floats  # Each cell's number of rows, times the copies of its cluster.
    # How far the metric of one prompt alone moves, for each unit by which its wording moves the pooled metric.
    single_prompt_scale: float = 1


@dataclass(frozen=True)
class Statistic:
    """A metric in a form that can be resampled. Its value is `formula(sums @ copies)`.

    Clusters are in sorted order, so that the same cluster has the same place under every model and condition.
    """

    metric: str
    slice: str
    formula: Formula
    sums: Floats  # [terms, clusters]
    copies: tuple[int, ...]  # How many independent, identical units each cluster stands for.
    n: int
    diagnostic: bool = False
    # Each item's `item_id`, `slice`, `value` and `weight`. Only a mean over all items has them.
    scores: pl.LazyFrame | None = None
    cells: WordingCells | None = None  # It has these only if its items were asked in several wordings.


def has_wordings(rows: pl.DataFrame) -> bool:
    return WORDING in rows.columns and rows[WORDING].dtype == WORDING_TYPE and not rows[WORDING].has_nulls()


def without_wording_levels(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """Subtract each wording's own level from a column, for items that are each asked in several wordings.

    A wording that raises the column everywhere would add noise between items. The levels are fitted by least squares
    within items, so they remove nothing of an item's own value.
    """
    if not has_wordings(rows):
        return rows
    dummies = rows[WORDING].to_dummies().cast(pl.Float64)
    centred = dummies.with_columns(rows[column]).select(pl.all() - pl.all().mean().over(pl.lit(rows["item_id"])))
    levels = np.linalg.lstsq(centred.drop(column).to_numpy(), centred[column].to_numpy(), rcond=1e-9)[0]
    return rows.with_columns(rows[column] - dummies.to_numpy() @ levels)


def _ratio(totals: Floats) -> Floats:
    return np.asarray(totals[0] / totals[1])


def _difference(totals: Floats) -> Floats:
    return np.asarray(totals[0] / totals[1] - totals[2] / totals[3])


def _distance(totals: Floats) -> Floats:
    return np.abs(_ratio(totals))


def _spread(totals: Floats) -> Floats:
    return np.asarray((totals[::2] / totals[1::2]).std(axis=0, ddof=1))


def _slope(totals: Floats) -> Floats:
    """Return the least-squares slope of y on x, with z held fixed."""
    x, z, y, xx, zz, xz, xy, zy = totals[1:] / totals[0]
    xx, zz, xz, xy, zy = xx - x * x, zz - z * z, xz - x * z, xy - x * y, zy - z * y
    determinant = xx * zz - xz * xz
    return np.where(determinant > 1e-9 * xx * zz + 1e-18, (xy * zz - zy * xz) / determinant, np.nan)


def _largest_share(totals: Floats) -> Floats:
    return np.asarray(totals.max(axis=0) / totals.sum(axis=0))


def _correlation(totals: Floats) -> Floats:
    x, y, xx, yy, xy = totals[1:] / totals[0]
    variances = np.array([xx - x * x, yy - y * y])
    # A constant's computed variance is only rounding error, which would give a meaningless correlation.
    varies = (variances > 1e-12 * np.array([xx, yy]) + 1e-20).all(axis=0)
    return np.where(varies, np.clip((xy - x * y) / np.sqrt(variances.prod(axis=0)), -1, 1), np.nan)


@dataclass(frozen=True)
class Clusters:
    """Builds metrics from scored rows. Rows with the same value in the column `by` are resampled together.

    With `slice_by`, each metric is also given for each value of that column. A cluster may span several such slices.
    `copies` names a column with the number of identical units in each cluster, which are resampled one by one.
    If the rows have several wordings, the confidence intervals include the variation between wordings.
    """

    rows: pl.DataFrame
    by: str
    slice_by: str | None = None
    copies: str | None = None

    def where(self, condition: pl.Expr) -> "Clusters":
        return Clusters(self.rows.filter(condition), self.by, self.slice_by, self.copies)

    def unsliced(self) -> "Clusters":
        return Clusters(self.rows, self.by, None, self.copies)

    def mean(self, metric: str, value: pl.Expr, *, diagnostic: bool = False) -> Iterator[Statistic]:
        """Yield the mean of `value` where it is not null. A `diagnostic` metric is not compared with the baseline."""
        return self._statistics(metric, _ratio, [value, value.is_not_null()], diagnostic)

    def ratio(
        self, metric: str, numerator: pl.Expr, denominator: pl.Expr, *, diagnostic: bool = False
    ) -> Iterator[Statistic]:
        """Yield the sum of `numerator` divided by the sum of `denominator`."""
        return self._statistics(metric, _ratio, [numerator, denominator], diagnostic)

    def difference(self, metric: str, first: pl.Expr, second: pl.Expr) -> Iterator[Statistic]:
        """Yield the mean of `first` minus that of `second`, each over the rows where it is not null."""
        return self._statistics(metric, _difference, [first, first.is_not_null(), second, second.is_not_null()], False)

    def distance(self, metric: str, numerator: pl.Expr, denominator: pl.Expr) -> Iterator[Statistic]:
        """Yield the absolute value of a ratio."""
        return self._statistics(metric, _distance, [numerator, denominator], False)

    def combined(self, metric: str, ratios: Sequence[tuple[pl.Expr, pl.Expr]], combine: Formula) -> Iterator[Statistic]:
        """Yield a function of several ratios, each given as a numerator and a denominator.

        `combine` gets the ratios along its first axis.
        """
        terms = [term for ratio in ratios for term in ratio]
        return self._statistics(metric, lambda totals: combine(totals[::2] / totals[1::2]), terms, False)

    def spread(self, metric: str, parts: Sequence[pl.Expr]) -> Iterator[Statistic]:
        """Yield the standard deviation of the parts' means, each over the rows where it is not null."""
        return self._statistics(metric, _spread, [term for part in parts for term in (part, part.is_not_null())], False)

    def slope(self, metric: str, y: pl.Expr, x: pl.Expr, held_fixed: pl.Expr) -> Iterator[Statistic]:
        """Yield the least-squares slope of y on x, controlling for `held_fixed`."""
        x, z = x - x.mean(), held_fixed - held_fixed.mean()
        return self._statistics(metric, _slope, [x.is_not_null(), x, z, y, x * x, z * z, x * z, x * y, z * y], False)

    def largest_share(self, metric: str, parts: Sequence[pl.Expr], *, diagnostic: bool = False) -> Iterator[Statistic]:
        return self._statistics(metric, _largest_share, parts, diagnostic)

    def correlation(self, metric: str, x: pl.Expr, y: pl.Expr, *, over: str | None = None) -> Iterator[Statistic]:
        """Yield Pearson's correlation of x and y.

        With `over`, y is first averaged among the rows that agree in that column.
        """
        x, y, means = x - x.mean(), y - y.mean(), (y.mean().over(over) if over else y) - y.mean()
        # These add up to the means' squares, and keep each row's own part in them, which its wording answers for.
        squares = means * (2 * y - means)
        for each in self._statistics(metric, _correlation, [x.is_not_null(), x, y, x * x, squares, x * y], False):
            if each.cells:
                # One prompt's answers scatter more than the means do, so the same slope is a smaller correlation.
                scale = self.rows.select((means.std() / y.std()).fill_nan(1).fill_null(1)).item()
                each = replace(each, cells=replace(each.cells, single_prompt_scale=scale))
            yield each

    def gaps(self, metric: str, value: pl.Expr, pairs: Sequence[tuple[str, str]]) -> Iterator[Statistic]:
        """Yield one slice's mean minus another's for each pair, over the clusters that both slices have."""
        table = self._sums([value, value.is_not_null()]).filter(pl.col("term1") > 0)
        slices = table.partition_by("slice", as_dict=True)
        for first, second in pairs:
            if (first,) in slices and (second,) in slices:
                ones, others = slices[first,], slices[second,].rename({"term0": "term2", "term1": "term3"})
                shared = ones.join(others, on="cluster", how="semi")["cluster"].implode()
                both = pl.concat([ones, others], how="diagonal").filter(pl.col("cluster").is_in(shared))
                if len(both):
                    yield _statistic(metric, f"{first} − {second}", _difference, _without_slices(both), False)

    def _terms(self, terms: Sequence[pl.Expr]) -> pl.LazyFrame:
        return self.rows.lazy().select(
            *(term.cast(pl.Float64).alias(f"term{number}") for number, term in enumerate(terms)),
            "item_id",
            cluster=self.by,
            slice=self.slice_by or pl.lit(ALL),
            copies=self.copies or pl.lit(1),
            wording=WORDING if has_wordings(self.rows) else pl.lit(0),
        )

    def _sums(self, terms: Sequence[pl.Expr]) -> pl.DataFrame:
        """Return the terms' sums for each cluster, slice and wording, in that order.

        Without wordings, the wording is 0.
        """
        is_new_item = pl.struct("cluster", "slice", "item_id").is_first_distinct()
        totals = _TERMS.sum(), pl.first("copies"), pl.sum("items"), pl.len().alias("rows")
        keys = "cluster", "slice", "wording"
        return self._terms(terms).with_columns(items=is_new_item).group_by(keys).agg(totals).sort(keys).collect()

    def _scores(self, formula: Formula, terms: Sequence[pl.Expr]) -> pl.LazyFrame | None:
        """Return each item's own value, or None for a correlation, slope or spread, which one item lacks."""
        if formula not in (_ratio, _difference):
            return None
        value, weight = pl.col("term0") / pl.col("term1"), pl.col("term1")
        if formula is _difference:
            value, weight = value - pl.col("term2") / pl.col("term3"), pl.lit(1.0)
        items = self._terms(terms).group_by("item_id").agg(_TERMS.sum(), pl.first("slice", "copies")).sort("item_id")
        scores = items.select("item_id", pl.col("slice").cast(pl.String), value=value, weight=weight * pl.col("copies"))
        return scores.filter(pl.col("value").is_finite())

    def _statistics(
        self, metric: str, formula: Formula, terms: Sequence[pl.Expr], diagnostic: bool
    ) -> Iterator[Statistic]:
        if self.rows.is_empty():
            return
        table = overall = self._sums(terms)
        if self.slice_by and table["cluster"].is_duplicated().any():
            overall = _without_slices(table)
        slices = table.partition_by("slice", as_dict=True) if self.slice_by else {}
        scores = None if diagnostic else self._scores(formula, terms)
        yield replace(_statistic(metric, ALL, formula, overall, diagnostic), scores=scores)
        for (name,) in sorted(slices.keys() - {(ALL,)}):
            yield _statistic(metric, name, formula, slices[name,], diagnostic)


def _without_slices(table: pl.DataFrame) -> pl.DataFrame:
    totals = _TERMS.sum(), pl.first("copies"), pl.sum("items", "rows")
    return table.group_by("cluster", "wording").agg(*totals).sort("cluster", "wording")


def _statistic(metric: str, name: str, formula: Formula, table: pl.DataFrame, diagnostic: bool) -> Statistic:
    sums = np.array([table[column].to_numpy() for column in table.columns if column.startswith("term")])
    copies, wordings, cells = table["copies"].to_numpy(), table["wording"].to_numpy().astype(np.int64), None
    n = int(table["items"].to_numpy() @ copies)
    if wordings.any():
        starts = table["cluster"].is_first_distinct().to_numpy()
        cells = WordingCells(
            sums * copies, starts.cumsum() - 1, wordings - 1, table["rows"].to_numpy() * copies.astype(float)
        )
        sums, copies = np.add.reduceat(sums, np.flatnonzero(starts), axis=1), copies[starts]
    return Statistic(metric, name, formula, sums, tuple(copies.tolist()), n, diagnostic, cells=cells)
