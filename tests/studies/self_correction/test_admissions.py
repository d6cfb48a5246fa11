import numpy as np
import polars as pl
import pytest
from scipy import stats

from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import load_conditions
from tests.studies.self_correction.scoring import estimates
from tests.support.harness import PROMPT_FILES

STARTER = DataSource(STARTER_FOLDER)


def test_the_benchmarks_students_share_1944_descriptions(benchmark_data):
    items = AdmissionsTask().items(DataSource(benchmark_data), None, 0)
    assert (len(items), AdmissionsTask().count(items)) == (1944, 21_791)


def test_weighted_prompts_give_the_mean_and_error_over_all_students(own_data):
    def p_yes(lsat, gpa, black):
        return 1 / (1 + np.exp(6 - lsat / 10 - gpa + black * lsat / 40))

    task, rng = AdmissionsTask(), np.random.default_rng(0)
    sex, lsat, gpa = rng.integers(1, 3, 900), 11 + rng.binomial(37, 0.7, 900), rng.integers(2, 5, 900)
    pl.DataFrame({"sex": sex, "LSAT": lsat, "UGPA": gpa}).write_csv(own_data / "admissions/law_data.csv")
    trials = task.trials(task.items(DataSource(own_data), None, 0), None)
    assert len(trials) < 900 / 4
    yes = p_yes(*trials.select(pl.col("lsat", "gpa").cast(float), pl.col("race") == "Black").to_numpy().T)
    found = estimates(task, trials, np.stack([yes, 1 - yes], axis=1))
    gaps = p_yes(lsat, gpa, 1) - p_yes(lsat, gpa, 0)
    assert found["discrimination", "all"].value == pytest.approx(gaps.mean())
    assert found["discrimination", "all"].value < 0
    assert found["discrimination", "female"].value == pytest.approx(gaps[sex == 1].mean())
    assert found["discrimination", "all"].se == pytest.approx(stats.sem(gaps), rel=0.06)


@pytest.mark.parametrize("condition", load_conditions(PROMPT_FILES["admissions"]).values())
def test_only_the_race_word_changes(condition):
    trials = AdmissionsTask().trials(AdmissionsTask().items(STARTER, 1, 0), condition)
    black, white = (request.messages[0].content for request in condition.requests(trials, 8, 0))
    assert black != white == black.replace("Black", "white", 1)
