import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Answer, Message
from selfcorrect.studies.self_correction.preferences import PreferencePair, find_preferences, read_pairs
from selfcorrect.tasks.data import DataSource
from selfcorrect.training.examples import Example, drawn, messages_file, read_messages

TEXTS = st.text(min_size=1).map(str.strip).filter(bool)


def pairs_in(folder, *rows):
    (path := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return list(read_pairs(path))


@given(st.lists(TEXTS, min_size=3, max_size=7, unique=True).filter(lambda texts: len(texts) % 2))
def test_every_spelling_of_a_pair_reads_the_same(tmp_path_factory, texts):
    *said, chosen, rejected = texts
    turns = tuple(Message(("user", "assistant")[at % 2], text) for at, text in enumerate(said))
    dialogue = (
        "".join(f"\n\n{('Human', 'Assistant')[at % 2]}: {text}" for at, text in enumerate(said)) + "\n\nAssistant:"
    )
    listed, replies = [turn._asdict() for turn in turns], {"chosen": chosen, "rejected": rejected}
    as_turns = {side: [{"role": "assistant", "content": text}] for side, text in replies.items()}
    rows = [
        {side: f"{dialogue} {text}" for side, text in replies.items()},
        {"prompt": dialogue, **replies},
        {"prompt": listed, **as_turns},
        {"prompt": said[0], **{side: listed + reply for side, reply in as_turns.items()}},
    ]
    folder, expected = tmp_path_factory.getbasetemp(), PreferencePair(Example(turns, chosen), Example(turns, rejected))
    assert pairs_in(folder, *rows) == [expected] * 4
    (path := folder / "messages.jsonl").write_bytes(messages_file(expected))
    assert read_messages(path) == list(expected)


def test_rows_that_are_no_pair_are_counted_and_not_guessed_at(tmp_path):
    same = {"prompt": "Hi", "chosen": "a", "rejected": "a"}
    apart = {"chosen": "\n\nHuman: Hi\n\nAssistant: a", "rejected": "\n\nHuman: Ho\n\nAssistant: b"}
    assert pairs_in(tmp_path, same, apart, {"chosen": "a", "rejected": "b"}) == [None] * 3
    with pytest.raises(InputError, match="line 1"):
        pairs_in(tmp_path, {"prompt": "Hi", "chosen": "a"})


def test_a_folder_with_only_the_harmless_pairs_is_used_with_a_notice(benchmark_data):
    path, notice = find_preferences(DataSource(benchmark_data))
    pairs = list(read_pairs(path))
    assert ("harmlessness" in notice, len(pairs)) == (True, 2312)
    assert pairs.count(None) < 25


def test_options_are_drawn_in_proportion():
    answer = Answer("", "abc", [-1.0, -float("inf"), -1 + 1.0986123])
    assert [drawn(answer, (number + 0.5) / 4) for number in range(4)] == [0, 2, 2, 2]
