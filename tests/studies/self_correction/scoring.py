import numpy as np
import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate


def estimates(task, trials, probabilities):
    rows = trials.with_columns(
        logprobs=pl.Series(np.log(probabilities).tolist()), cut_off=pl.lit(None, pl.Boolean), bounded=False
    )
    return {(each.metric, each.slice): Estimate.of(each) for each in task.statistics(rows)}
