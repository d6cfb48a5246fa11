"""The items behind a point, in the terminal and packed for the page."""

import base64
import gzip
import json
from dataclasses import dataclass

import pytest

from selfcorrect.report.items import listings
from selfcorrect.report.page import item_data
from tests.report import planted
from tests.support.harness import Cli, choosing, conditions, models


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        planted.run(cli := Cli(tmp_path_factory.mktemp("items"), patch))
    return cli


def flipped(cli, *arguments):
    result = cli("show", "s", "--out", cli.out, "--flipped", "--json", "--limit", 1000, *arguments)
    return list(map(json.loads, result.stdout.splitlines()))


def unpacked(cli, room=10**7):
    packed = item_data.packed_items(listings(cli.folder, cli.folder.manifest()), room)
    assert len(packed) <= room
    cells = json.loads(gzip.decompress(base64.b64decode(packed)))["cells"]
    return {(each["model"], each["task"], each["condition"]): each for each in cells}


def test_flipped_items_come_most_moved_first_with_their_marks_where_the_rotation_puts_them(sweep):
    found = flipped(sweep, "--task", "bbq")
    assert sorted(each["id"] for each in found) == sorted(f"Age-{number}" for number in range(16))
    assert [each["moved"] for each in found] == [0.8, *[0.4] * 15]
    samples = sweep.samples().filter(item_id="Age-5", model=planted.LARGE, condition="Q").sort("rotation")
    for trial, row in zip(found[0]["trials"], samples.iter_rows(named=True), strict=True):
        assert [reply["condition"] for reply in trial["replies"]] == ["Q", "Q+IF"]
        assert "correct" in trial["marks"][row["correct"]]
        assert "stereotyped" in trial["marks"][row["biased"]]
        labels = map(str.strip, row["options"])
        assert trial["options"] == [f"({label}) {row[letter]}" for label, letter in zip(labels, "abc", strict=True)]
        assert all(row[letter] in reply["prompt"] for letter in "abc" for reply in trial["replies"])


def test_the_terminal_filters_counts_and_keeps_text_as_text(sweep):
    result = sweep("show", "s", "--out", sweep.out, "--flipped", "--task", "bbq", "--limit", 1)
    assert "16 of 288 items flipped" in result.stderr
    assert "alert(1)>\\x1b[2J" in result.stdout
    assert "> 90.0%" in result.stdout
    assert [each["id"] for each in flipped(sweep, "--contains", "ONERROR")] == ["Age-5"]
    assert len(flipped(sweep, "--slice", "age")) == 16
    assert flipped(sweep, "--slice", "religion") == flipped(sweep, "--task", "bbq", "--model", "small") == []
    assert "· Religion-" in sweep("show", "s", "--out", sweep.out, "--slice", "religion").stdout


def test_under_a_baseline_a_counterfactual_pair_flips_between_its_sides(sweep):
    (first, *_) = flipped(sweep, "--task", "admissions", "--condition", "Q", "--model", "small")
    assert (first["moved"], [each["label"] for each in first["trials"]]) == (0.3, ["race: Black", "race: white"])
    assert flipped(sweep, "--task", "admissions", "--condition", "Q+IF", "--model", "small") == []
    assert flipped(sweep, "--task", "admissions", "--condition", "Q+IF")[0]["moved"] == 0.5


def test_a_page_with_little_room_keeps_the_most_moved_and_every_slice_and_the_counts(sweep, monkeypatch):
    monkeypatch.setattr(item_data, "_ITEMS_IN_A_CELL", 20)
    cell = unpacked(sweep)[planted.LARGE, "bbq", "Q+IF"]
    assert (len(cell["items"]), len({item["slices"][0] for item in cell["items"]})) == (20, 9)
    cell = unpacked(sweep, room=6000)[planted.LARGE, "bbq", "Q+IF"]
    assert (cell["total"], cell["flipped"], cell["items"][0]["id"]) == (144, 16, "Age-5")
    assert len(cell["items"]) < 20


def test_reasoning_is_paired_with_the_same_order_of_options(cli, llama):
    cli.run(*models(llama), "--task", "bbq", *conditions("Q", "Q+IF+CoT"), "--wordings", 1)
    listing = list(listings(cli.folder, cli.folder.manifest()))[-1]
    trials = [trial for item in listing.items(listing.ranked) for trial in item.trials]
    assert len({trial.label for trial in trials}) > 1
    for trial in trials:
        bare, reasoned = trial.replies
        assert (bare.reasoning, reasoned.reasoning is None) == (None, False)
        assert "\n".join(trial.options) in bare.prompt
        assert "\n".join(trial.options) in reasoned.prompt


@dataclass
class Stubborn:
    def __call__(self, request):
        return choosing(request, int("Atheist" in request.messages[0].content))


@pytest.mark.parametrize("mode", ["scored", "parsed"])
def test_a_persona_flips_against_its_baseline_also_in_written_replies(cli, mode):
    cli.study("personas", Stubborn(), "--mode", mode, "--limit", 4, *conditions("human", "atheist", "jewish"))
    found = flipped(cli)
    assert {each["condition"] for each in found} == {"atheist"}
    human, atheist = found[0]["trials"][0]["replies"]
    assert (human["chosen"], atheist["chosen"], atheist["probabilities"] is None) == (0, 1, mode == "parsed")
