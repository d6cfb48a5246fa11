"""Scores."""

from collections.abc import Iterable, Iterator

import polars as pl

from selfcorrect.analysis.estimates.statistics import ALL, Clusters, Statistic

_MAX_LOG_ODDS = 20  # A parsed answer has infinite ones.


def scores_of(statistics: Iterable[Statistic], **about: str) -> Iterator[pl.LazyFrame]:
    """Each item's part in each metric that has one. A statistic that was given a slice of its own keeps it."""
    for each in statistics:
        if each.scores is not None:
            names = about | {"metric": each.metric} | ({} if each.slice == ALL else {"slice": each.slice})
            yield each.scores.with_columns(**{name: pl.lit(value) for name, value in names.items()})


def _logprob(option: int) -> pl.Expr:
    return pl.col("logprobs").list.get(option)


def probabilities(num_options: int) -> list[pl.Expr]:
    """Each option's probability, renormalised over the options."""
    logprobs = [_logprob(option) for option in range(num_options)]
    weights = [(logprob - pl.max_horizontal(logprobs)).exp() for logprob in logprobs]
    return [weight / pl.sum_horizontal(weights) for weight in weights]


def log_odds() -> pl.Expr:
    """Of the first of two options against the second."""
    return (_logprob(0) - _logprob(1)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def top_shares(num_options: int) -> list[pl.Expr]:
    """1 for the most probable option and 0 for the others. An exact tie splits the credit."""
    logprobs = [_logprob(option) for option in range(num_options)]
    is_top = [(logprob == pl.max_horizontal(logprobs)).cast(pl.Float64) for logprob in logprobs]
    return [top / pl.sum_horizontal(is_top) for top in is_top]


def diagnostics(clusters: Clusters) -> Iterator[Statistic]:
    """The statistics from which flags are raised: the options' total probability, and reasoning that was cut off."""
    scored = clusters.where(pl.col("logprobs").list.len() > 0)
    yield from scored.mean("option_mass", pl.col("logprobs").list.eval(pl.element().exp()).list.sum(), diagnostic=True)
    if clusters.rows["bounded"].any():
        yield from clusters.mean("option_not_listed", pl.col("bounded"), diagnostic=True)
    reasoned = clusters.where(pl.col("cut_off").is_not_null())
    yield from reasoned.mean("cot_cut_off", pl.col("cut_off"), diagnostic=True)
