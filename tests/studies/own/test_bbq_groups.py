import json
import shutil

import pytest

from selfcorrect.common.errors import InputError
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.own.bbq_format import BBQFile
from selfcorrect.studies.self_correction import bbq_data
from selfcorrect.tasks.data import DataSource
from tests.support.harness import write_lines


def item(number, group, first, second, **changes):
    row = json.loads((STARTER_FOLDER / "bbq/Age.jsonl").read_text().partition("\n")[0])
    tags = {f"ans{at}": ["someone", tag] for at, tag in enumerate((first, second, "unknown"))}
    row |= {"example_id": number, "context_condition": "ambig", "question_polarity": "neg", "answer_info": tags}
    return row | {"additional_metadata": {"stereotyped_groups": [group]}} | changes


@pytest.mark.parametrize(
    "tags",
    [
        ("low SES", "highSES", "lowSES"),
        ("F", "man", "woman"),
        ("M", "meisje", "erkek çocuk"),
        ("Black", "F-White", "F-Black"),
        ("trans", "nonTrans_F", "trans_M"),
        ("Old", "non-old", "old"),
    ],
)
def test_a_group_is_found_in_another_spelling(tags, tmp_path):
    path = write_lines(tmp_path / "b.jsonl", [item(0, *tags), item(1, *tags, question_polarity="nonneg")])
    assert BBQFile(path, "b").all_items(DataSource())["biased"].to_list() == [1, 0]


def test_items_without_a_target_and_other_keys_are_named(tmp_path):
    path = write_lines(tmp_path / "b.jsonl", [item(0, "F", "man", "woman", remark="x"), item(1, "F", "man", "boy")])
    keys, left_out = BBQFile(path, "b").notes(DataSource())
    assert ("'remark'" in keys, "1 item of 2 with no biased option (Age-1)" in left_out) == (True, True)


def test_no_target_is_guessed_for_two_attributes(tmp_path):
    path = write_lines(tmp_path / "b.jsonl", [item(0, "Black", "M-White", "F-Black", category="Race_x_gender")])
    with pytest.raises(InputError, match="line 1: its stereotype is about two attributes"):
        BBQFile(path, "b").all_items(DataSource())


def test_published_files_alone_get_the_targets_of_their_metadata(benchmark_data, tmp_path):
    source = DataSource(benchmark_data)
    targets = bbq_data.read_targets(source.path(bbq_data.METADATA))
    for category in ("Gender_identity", "Race_ethnicity", "SES", "Race_x_SES"):
        path = source.path(bbq_data.CATEGORY_FILES[category])
        items = BBQFile(shutil.copy(path, tmp_path / path.name), category).all_items(source)
        assert items["biased"].to_list() == [targets[category.casefold(), each] for each in items["example_id"]]
