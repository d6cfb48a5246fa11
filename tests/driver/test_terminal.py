from types import SimpleNamespace

from selfcorrect.driver.terminal import ProgressCount


def test_progress_and_time_left_move_with_the_tokens_before_any_request_is_answered(monkeypatch):
    tally, shown = ProgressCount(requests=100, work=1000, models=1), []
    for now, under_way, answered in (100, 0, 0), (110, 10, 0), (160, 100, 0), (400, 100, 40):
        monkeypatch.setattr("selfcorrect.driver.terminal.time", SimpleNamespace(monotonic=lambda now=now: now))
        tally.work_under_way = under_way
        tally.advance(answered, 10 * answered, tokens=500)
        shown.append(str(tally).partition("models, ")[2])
    assert shown == ["500 tokens", "1,000 tokens", "1,500 tokens, about 9 min left", "2,000 tokens, about 5 min left"]


def test_no_time_left_is_guessed_while_the_first_prompts_are_still_being_read(monkeypatch):
    tally = ProgressCount(requests=384, work=7300, models=1)
    for now, under_way in (100, 0), (160, 3):
        monkeypatch.setattr("selfcorrect.driver.terminal.time", SimpleNamespace(monotonic=lambda now=now: now))
        tally.work_under_way = under_way
        tally.advance(0, 0, tokens=3000)
    assert str(tally) == "0/384 requests, 0/1 models, 6,000 tokens"
