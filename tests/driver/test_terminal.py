from types import SimpleNamespace

from selfcorrect.driver.terminal import Tally


def test_time_left_waits_for_enough_answers_and_holds_still_between_bursts(monkeypatch):
    tally, shown = Tally(requests=1000, work=1000, models=1), []
    for now, answered in (100, 0), (110, 2), (300, 0), (340, 198), (500, 0):
        monkeypatch.setattr("selfcorrect.driver.terminal.time", SimpleNamespace(monotonic=lambda now=now: now))
        tally.advance(answered, answered)
        shown.append(str(tally).partition("models")[2])
    assert shown == ["", "", "", ", about 16 min left", ", about 16 min left"]
