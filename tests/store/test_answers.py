import math

import pytest

from selfcorrect.common.requests import Answer
from selfcorrect.store.answers import SCHEMA, AnswerStore


def answer(value):
    return Answer("p\n", ["a", " b"], [value, -math.inf], None, None)


def store_each_alone(store, pairs):
    for key, value in pairs:
        store.add("model", key, answer(value))
        store.flush()


def test_first_answer_to_a_key_counts_before_and_after_merging(tmp_path):
    store = AnswerStore(tmp_path, pytest.fail)
    store_each_alone(store, [(f"key{number % 35}", -number) for number in range(40)])
    before = store.read("model", SCHEMA.names()[1:])
    assert before.rows() == [(f"key{number}", *answer(-number)) for number in range(35)]
    store.merge("model")
    assert len(list((tmp_path / "model").iterdir())) == 1
    assert store.read("model", SCHEMA.names()[1:]).equals(before)
    assert store.read("another").is_empty()


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content.replace(b"first", b"firsT")])
def test_damaged_file_is_set_aside_and_the_rest_kept(damage, tmp_path):
    warnings = []
    store = AnswerStore(tmp_path, warnings.append)
    store_each_alone(store, [("first", -1), ("second", -2)])
    path = min((tmp_path / "model").iterdir())
    path.write_bytes(damage(path.read_bytes()))
    assert store.read("model")["key"].to_list() == ["second"]
    assert "is damaged" in warnings[0]
    assert path.with_suffix(".damaged").exists()
