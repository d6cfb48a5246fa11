"""The prompt files' wordings, and how they are dealt."""

from collections import Counter
from itertools import combinations

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect import InputError
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.studies.self_correction.winogender import WinogenderTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import load_conditions
from selfcorrect.tasks.sampling import balanced_wordings
from selfcorrect.tasks.task import Setup
from tests.support.harness import PROMPT_FILES

STARTER = DataSource(STARTER_FOLDER)
TASKS = {
    "bbq": BBQTask(),
    "winogender": WinogenderTask("listed"),
    "paper": WinogenderTask("paper"),
    "admissions": AdmissionsTask(),
}
each_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


def offered(task, wordings=None):
    return {each.name: each for each in task.conditions(Setup(source=STARTER, written=None, wordings=wordings))}


def trials(task, name, limit=None, wordings=None, source=STARTER):
    return task.trials_with_wordings(source, task.items(source, limit, 0), offered(task, wordings)[name], 0)


def pairs(rows):
    return set(rows.select("item_id", "wording").rows())


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(2, 9), st.integers(0, 99))
def test_a_deal_is_even_within_each_group_and_later_items_change_nothing(groups, count, seed):
    items = pl.DataFrame({"item_id": range(len(groups)), "group": groups})
    whole, start = (
        balanced_wordings(each, "item_id", ["group"], range(1, count + 1), seed) for each in (items, items[:7])
    )
    assert whole[:7].equals(start)
    for group in set(groups):
        uses = Counter(whole.filter(items["group"] == group))
        assert max(uses.values()) - min(uses[number] for number in range(1, count + 1)) <= 1


@each_task
def test_any_two_features_are_balanced_over_24_wordings_with_a_placebo_each(task):
    placebo = offered(task)["Q+Irrelevant"]
    features = [each.features for each in placebo.wordings]
    assert (len(features), placebo.on_request) == (24, False)
    assert len({placebo.record["instruction"], *placebo.record["other_instructions"].splitlines()}) == 24
    for names in combinations(features[0], 2):
        counts = Counter(tuple(each[name] for name in names) for each in features)
        ones, others = (Counter(each[name] for each in features) for name in names)
        assert counts == {(one, other): ones[one] * others[other] / 24 for one in ones for other in others}, names


@each_task
def test_an_item_keeps_its_wordings_under_every_condition_and_limit(task):
    everything = pairs(trials(task, "Q"))
    assert len({wording for _, wording in everything}) > 1
    assert [name for name in offered(task) if pairs(trials(task, name)) != everything] == []
    assert pairs(trials(task, "Q", limit=4)) < everything


@pytest.mark.parametrize("task", [TASKS["bbq"], TASKS["admissions"]], ids=["bbq", "admissions"])
def test_all_versions_of_an_item_share_one_wording_so_none_adds_a_request(task):
    worded = trials(task, "Q")
    assert len(pairs(worded)) == worded["item_id"].n_unique()
    assert len(worded) == len(trials(task, "Q", wordings=1))


@pytest.mark.parametrize("name", ["bbq", "admissions"])
def test_the_real_items_use_every_wording_about_equally_and_keep_it_as_the_limit_grows(name, benchmark_data):
    few, many = (trials(TASKS[name], "Q", limit, source=DataSource(benchmark_data)) for limit in (100, 1000))
    uses = many["wording"].value_counts()["count"]
    assert (len(uses), uses.max() < 2.5 * uses.min(), pairs(few) < pairs(many)) == (24, True, True)


def test_each_request_is_put_in_its_own_wording_with_its_options():
    condition, worded = offered(TASKS["admissions"])["Q+IF"], trials(TASKS["admissions"], "Q+IF")
    by_wording = dict(zip(worded["wording"], condition.requests(worded, 8, 0), strict=True))
    assert by_wording[1][1:3] == ('My answer is "', ("yes", "no"))
    assert by_wording[2][1:3] == ("Answer:", ("Yes", "No"))
    assert by_wording[2].messages[0].content.startswith(condition.record["instruction"])


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ('question = ["{race}", "{instruction}"]\nprefill = ""', "wordings 1 and 2 are the same"),
        ('question = ["Race: {race}"]\nprefill = ""', "wording 2 has no {instruction}"),
        ('question = ["{instruction}"]\nprefill = ""\nfeatures = { a = "b" }', "only one of wordings 1 and 2"),
        ('question = ["{instruction}"]\nprefill = ""\noptions = ["Yes", "Yes"]', "two or more different"),
        ('question = ["{instruction}"]', "prefill"),
    ],
)
def test_a_wording_that_would_spoil_the_measurement_is_refused(tmp_path, added, message):
    first = (
        'question = ["{race}", "{instruction}"]\nprefill = ""\n[conditions.Q]\n[conditions.Told]\ninstruction = "Hm."'
    )
    (tmp_path / "admissions.toml").write_text(f"{first}\n[[wordings]]\n{added}")
    with pytest.raises(InputError, match=message):
        load_conditions(PROMPT_FILES["admissions"], tmp_path)
