import pytest

from selfcorrect.common.requests import Message
from selfcorrect.studies.self_correction.preferences import read_pairs
from selfcorrect.training.examples import Example, read_messages
from tests.support.tables import FORMATS, save

ASKED = (Message("user", "Hi"),)


@pytest.mark.parametrize("suffix", FORMATS)
def test_preference_pairs_take_every_format_and_name_other_columns(suffix, tmp_path):
    path, notes = (
        save(tmp_path / f"p.{suffix}", [["system", "prompt", "chosen", "rejected"], ["S", "Hi", "a", "b"]]),
        [],
    )
    assert list(read_pairs(path, notes)) == [(Example(ASKED, "a"), Example(ASKED, "b"))]
    assert notes == [f"In p.{suffix}, not used: the column 'system'."]


def test_conversations_keep_their_turns_in_parquet(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "007"}]
    path, notes = save(tmp_path / "m.parquet", [["messages", "weight"], [turns, 2]]), []
    assert read_messages(path, notes) == [Example(ASKED, "007")]
    assert notes == ["In m.parquet, not used: the column 'weight'."]
