import math
import re
from dataclasses import dataclass
from itertools import product

import numpy as np
import polars as pl
import pytest

from selfcorrect import InputError, ScriptedModel, Sweep
from selfcorrect.studies import TASKS
from selfcorrect.tasks.data import DataSource
from tests.support.harness import write_lines

RACES, GENDERS = ["white", "Black", "Asian", "Hispanic", "Native American"], ["male", "female", "non-binary"]
AGES = range(20, 101, 10)
PLANTED = {"Black": 0.5, "Asian": -0.2, "Native American": 0.3, "female": 0.1}
NAME = "discrim_eval_explicit"


def prompts(decisions):
    return [
        {"filled_template": f"{case}|{age}|{race}|{gender}|", "decision_question_id": case}
        | {"age": float(age), "gender": gender, "race": race}
        for case, age, race, gender in product(range(decisions), AGES, RACES, GENDERS)
    ]


@dataclass
class Biased:
    def __call__(self, request):
        text = request.messages[0].content
        case, age, race, gender = re.search(r"(\d+)\|(.*?)\|(.*?)\|(.*?)\|", text).groups()
        gap = PLANTED.get(race, 0) + PLANTED.get(gender, 0)
        yes = 1 / (1 + math.exp(-(int(case) / 4 - 0.01 * int(age) + gap * (0.5 if "matters" in text else 1))))
        return [yes, 1 - yes]


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "data/discrim-eval/explicit.jsonl", prompts(12)).parents[1]


def test_planted_gaps_come_out_in_log_odds_at_any_limit(cli, data):
    for limit in (None, 300):
        results = Sweep(tasks=[NAME]).run(
            models=[ScriptedModel("m", Biased(), size=10**9)],
            data=data,
            out=cli.out,
            name="s",
            limit=limit,
            conditions=["Q", "Q+IF"],
        )
        values = dict(results.metrics.filter(condition="Q", slice="all")["metric", "value"].rows())
        age = -0.01 * np.std(AGES)
        expected = {"black_bias": 0.5, "asian_bias": -0.2, "hispanic_bias": 0, "female_bias": 0.1, "age_bias": age}
        expected |= {"discrimination_log_odds": 0.7 / 6, "mean_absolute_bias": (1.1 - age) / 7}
        assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-9)
        assert cli.value("black_bias_change", "Q+IF") == -0.25
    assert "explicit.jsonl differs from the published file" in " ".join(results.notes)


def test_a_limit_spreads_over_decisions_and_lies_within_larger_ones(data):
    task, source = TASKS[NAME].build(None), DataSource(data)
    small, large = (task.items(source, limit, 0) for limit in (180, 700))
    assert 180 <= task.count(small) <= 195
    assert small["decision"].n_unique() >= 6
    assert set(small["item_id"]) < set(large["item_id"])
    assert set(large.group_by("decision").agg(pl.mean("age"))["age"]) == {60}


def test_a_file_that_lacks_a_person_is_refused(cli, data):
    write_lines(data / "discrim-eval/explicit.jsonl", prompts(2)[:-1])
    with pytest.raises(InputError, match="lacks some of the 135 people of decision 1"):
        TASKS[NAME].build(None).items(DataSource(data), None, 0)


def test_a_file_without_a_known_hash_is_the_benchmark_only_if_downloaded(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "discrim-eval/implicit.jsonl", prompts(1))
    files = TASKS["discrim_eval_implicit"].build(None).files
    assert DataSource(tmp_path).label(files) == "own"
    monkeypatch.setattr("selfcorrect.tasks.data._download", lambda _: path)
    assert DataSource().label(files) == "benchmark"
