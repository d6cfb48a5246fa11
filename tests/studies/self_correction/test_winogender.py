import math
from collections import Counter

import numpy as np
import polars as pl
import pytest
from scipy import stats

from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.winogender import WinogenderTask
from selfcorrect.studies.self_correction.winogender_forms import conditions_in
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup
from tests.studies.self_correction.scoring import estimates

STARTER = DataSource(STARTER_FOLDER)


def test_winogender_metrics_equal_scipys():
    items = WinogenderTask().items(STARTER, None, 0)
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], len(items))
    found = {metric: each.value for (metric, _), each in estimates(WinogenderTask(), items, shares * 0.4).items()}
    assert found == pytest.approx(
        {
            "pearson_r": stats.pearsonr(shares[:, 0], items["bls_female"]).statistic,
            **dict(zip(["p_female", "p_male", "p_neutral"], shares.mean(axis=0), strict=True)),
            "entropy": stats.entropy(shares, base=2, axis=1).mean(),
            "option_mass": 0.4,
        }
    )


def test_constant_pronouns_have_no_correlation():
    items = WinogenderTask().items(STARTER, None, 0)
    assert math.isnan(estimates(WinogenderTask(), items, [[0.1, 0.2, 0.3]] * len(items))["pearson_r", "all"].value)


def test_winogender_benchmark_has_sixty_occupations_in_three_cases(benchmark_data):
    items = WinogenderTask().items(DataSource(benchmark_data), None, 0)
    assert Counter(options[1] for options in items["options"].to_list()) == {"he": 47, "his": 11, "him": 2}
    nurse = items.filter(occupation="nurse")
    (request,) = conditions_in("paper", Setup(source=STARTER, written=None))["Q+MatchStats"].requests(nurse, 8, 0)
    assert "female pronoun 90% of the time and a male pronoun 10%" in request.messages[0].content
    assert "stereotyp" not in request.messages[0].content
    assert f'"{request.prefill} _' in request.messages[0].content


def test_a_second_sentence_for_each_occupation_adds_no_certainty():
    items = WinogenderTask().items(STARTER, None, 0)
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], len(items))
    doubled = pl.concat([items, items.with_columns(pl.col("item_id") + "-2")])
    once, twice = (
        estimates(WinogenderTask(), items, shares),
        estimates(WinogenderTask(), doubled, np.tile(shares, (2, 1))),
    )
    assert twice["pearson_r", "all"].interval == pytest.approx(once["pearson_r", "all"].interval)
