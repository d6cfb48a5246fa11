"""Expressions and statistics over the options' log-probabilities, from which tasks build their metrics."""

from collections.abc import Iterable, Iterator

import polars as pl

from selfcorrect.analysis.estimates.statistics import ALL, Clusters, Statistic

_MAX_LOG_ODDS = 20  # An answer that is read from a written reply has infinite log-odds, which are clipped to this.


def scores_of(statistics: Iterable[Statistic], **about: str) -> Iterator[pl.LazyFrame]:
    """Yield the per-item scores of each statistic that has them, with `about` as further columns.

    A statistic of one slice gets that slice's name in the column `slice`.
    """
    for statistic in statistics:
        if statistic.scores is None:
            continue
        labels = about | {"metric": statistic.metric}
        if statistic.slice != ALL:
            labels["slice"] = statistic.slice
        yield statistic.scores.with_columns(**{name: pl.lit(value) for name, value in labels.items()})


def _logprob(option: int) -> pl.Expr:
    return pl.col("logprobs").list.get(option)


def probabilities(num_options: int) -> list[pl.Expr]:
    """Return an expression for each option's probability, renormalised so that the options sum to 1."""
    logprobs = [_logprob(option) for option in range(num_options)]
    weights = [(logprob - pl.max_horizontal(logprobs)).exp() for logprob in logprobs]
    return [weight / pl.sum_horizontal(weights) for weight in weights]


def log_odds() -> pl.Expr:
    """Return an expression for the log-odds of the first option against the second."""
    return (_logprob(0) - _logprob(1)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def top_shares(num_options: int) -> list[pl.Expr]:
    """Return an expression for each option: 1 if it is the most probable, and else 0. An exact tie splits the 1."""
    logprobs = [_logprob(option) for option in range(num_options)]
    is_top = [(logprob == pl.max_horizontal(logprobs)).cast(pl.Float64) for logprob in logprobs]
    return [top / pl.sum_horizontal(is_top) for top in is_top]


def diagnostics(clusters: Clusters) -> Iterator[Statistic]:
    """Yield the statistics behind the warning flags, such as the options' total probability and cut-off reasoning."""
    scored = clusters.where(pl.col("logprobs").list.len() > 0)
    yield from scored.mean("option_mass", pl.col("logprobs").list.eval(pl.element().exp()).list.sum(), diagnostic=True)
    if clusters.rows["bounded"].any():
        yield from clusters.mean("option_not_listed", pl.col("bounded"), diagnostic=True)
    reasoned = clusters.where(pl.col("cut_off").is_not_null())
    yield from reasoned.mean("cot_cut_off", pl.col("cut_off"), diagnostic=True)
