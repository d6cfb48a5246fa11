import json
import shutil
import zipfile
from pathlib import Path

import pytest

from selfcorrect import load_results
from selfcorrect.store.root import Root
from tests.support.small_sweep import run_small


def shown(name="new", out="mlruns"):
    """The outcomes in the stored file, which the page and MLflow show, and in Python."""
    stored = json.loads(Path(out, name, "comparisons.json").read_text())
    outcomes = [row["outcome"] for each in stored for row in each["rows"]]
    assert load_results(name, out).comparisons["outcome"].to_list() == outcomes
    page = Path(out, name, "report.html").read_text()
    assert [word for word in ("better", "worse") if f"is {word} in" in page] == sorted(set(outcomes))
    return outcomes


@pytest.fixture
def compared(cli):
    run_small(cli, "old", m=0.6)
    run_small(cli, "new", m=0.4)
    cli("compare", "new", "old", "new")
    assert shown() == ["better"]
    return cli


def test_it_follows_a_rerun_of_the_other_sweep(compared):
    assert "were made again" in run_small(compared, "old", m=0.2)
    assert shown() == ["worse"]
    assert "were made again" not in run_small(compared, "old", m=0.2)


def test_one_that_cannot_be_updated_is_named_and_says_which_results_it_has(compared):
    with Root(Path("mlruns")).writing("new"):
        assert "`selfcorrect log new` updates it" in run_small(compared, "old", m=0.2)
    assert "The sweep old is compared as it was stored on 20" in Path("mlruns/new/report.html").read_text()


def test_it_outlasts_the_other_sweep_but_not_a_change_in_its_own(compared):
    shutil.rmtree("mlruns/old")
    compared("report", "new")
    assert shown() == ["better"]
    assert "is shown as it was made" in Path("mlruns/new/report.html").read_text()
    run_small(compared, "new", m=0.9)
    assert shown() == []


def test_a_name_is_not_taken_for_a_part_of_another(cli):
    run_small(cli, "new", base=0.6, tuned=0.4)
    cli("compare", "new", "base", "tuned")
    assert "cannot be compared now" in run_small(cli, "new", base=0.6, tuned_again=0.8)
    assert shown() == []


def test_a_bundle_carries_it_whole_into_a_root_with_sweeps_of_the_same_names(compared):
    compared("export", "new", "--bundle", "new.zip")
    for name, rate in ("old", 0.1), ("new", 0.3):
        run_small(compared, name, out="theirs", m=rate)
    output = compared("import", "new.zip", "--name", "sent", "--out", "theirs").output
    assert ("as its sender made it" in output, "selfcorrect compare" in output) == (True, False)
    assert load_results("sent", "theirs").comparisons.equals(load_results("new").comparisons)
    compared("compare", "sent", "old", "new", "--out", "theirs")
    compared("import", "new.zip", "--name", "sent", "--out", "theirs")
    assert shown("sent", "theirs") == ["better", "worse"]


def test_an_earlier_releases_bundle_has_only_names_and_gets_none_of_the_receivers_numbers(compared):
    compared("export", "new", "--bundle", "new.zip")
    names = json.dumps([{"a": "old", "b": "new", "is_asked": True}])
    with zipfile.ZipFile("new.zip") as now, zipfile.ZipFile("earlier.zip", "w") as earlier:
        for name in now.namelist():
            earlier.writestr(name, names if name.endswith("comparisons.json") else now.read(name))
    assert "cannot be compared" in compared("import", "earlier.zip", "--name", "sent").output
    assert shown("sent") == []
