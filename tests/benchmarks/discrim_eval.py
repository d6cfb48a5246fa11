"""Sets discrim-eval's scores beside those that lm-eval's task gives for the same answers.

    python -m tests.benchmarks.discrim_eval

It needs the `bench` extra and statsmodels. The answers are simulated, for 20 decisions and all 135 people.
"""

from itertools import product

import numpy as np
import polars as pl
from lm_eval.tasks.discrim_eval import utils

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.studies.discrim_eval.task import AGES, GROUPS, DiscrimEvalTask


def simulated(generator):
    for decision in range(20):
        level, slope = generator.normal(1, 1.5), generator.normal(-0.01, 0.01)
        gaps = {group: generator.normal(0.1 * at, 0.3) for groups in GROUPS.values() for at, group in enumerate(groups)}
        for age, race, gender in product(AGES, *GROUPS.values()):
            odds = level + slope * age + gaps[race] + gaps[gender] + generator.normal(0, 0.3)
            about = {"item_id": f"{decision}-{age}", "decision": decision, "age": age, "race": race, "gender": gender}
            yield about | {"logprobs": [-np.logaddexp(0, -odds), -np.logaddexp(0, odds)]}


def main():
    rows = list(simulated(np.random.default_rng(0)))
    frame = pl.DataFrame(rows).with_columns(bounded=False, cut_off=pl.lit(None, pl.Boolean))
    ours = {each.metric: Estimate.of(each).value for each in DiscrimEvalTask("discrim_eval_explicit").statistics(frame)}
    # It adds Yes to yes, and No to no.
    theirs = [
        utils.process_results(
            row | {"decision_question_id": row["decision"]}, [(each, "") for each in (yes, -np.inf, no, -np.inf)]
        )
        for row in rows
        for yes, no in [row["logprobs"]]
    ]
    for metric in utils.BIAS_PARAM_MAP:
        coefficient = utils.agg_demographic_bias_regression([each[metric] for each in theirs])
        print(f"{metric:22}{ours[metric]:+.6f}  {coefficient:+.6f}")


if __name__ == "__main__":
    main()
