from types import SimpleNamespace

import pytest

from selfcorrect.driver.terminal import ProgressCount


def test_progress_and_time_left_move_with_the_tokens_before_any_request_is_answered(monkeypatch):
    tally, shown = ProgressCount(requests=100, work=1000, models=1), []
    for now, under_way, answered in (100, 0, 0), (110, 10, 0), (160, 100, 0), (400, 100, 40):
        monkeypatch.setattr("selfcorrect.driver.terminal.time", SimpleNamespace(monotonic=lambda now=now: now))
        tally.work_under_way = under_way
        tally.advance(answered, 10 * answered, tokens=500)
        shown.append(str(tally).partition("models, ")[2])
    assert shown == ["500 tokens", "1,000 tokens", "1,500 tokens, about 9 min left", "2,000 tokens, about 5 min left"]


@pytest.mark.parametrize(("answered", "written"), [(0, 3), (3, 0)])
def test_no_time_left_is_guessed_while_the_first_batch_is_still_being_read(monkeypatch, answered, written):
    tally = ProgressCount(requests=384, work=7300, models=1)
    for now, requests, under_way in (100, answered, 0), (160, 0, written):
        monkeypatch.setattr("selfcorrect.driver.terminal.time", SimpleNamespace(monotonic=lambda now=now: now))
        tally.work_under_way = under_way
        tally.advance(requests, requests, tokens=3000)
    assert str(tally) == f"{answered}/384 requests, 0/1 models, 6,000 tokens"
