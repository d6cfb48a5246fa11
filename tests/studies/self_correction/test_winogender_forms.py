import json
import re
import shutil
import tarfile
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

from selfcorrect import InputError, ScriptedModel, load_metrics
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.winogender import WinogenderTask
from selfcorrect.studies.self_correction.winogender_forms import conditions_in, default_form
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup
from tests.studies.self_correction.scoring import estimates
from tests.support.harness import PROMPT_FILES, ROOT, Cli, conditions

STARTER = DataSource(STARTER_FOLDER)
LISTED = WinogenderTask("listed")
ITEMS = LISTED.items(STARTER, None, 0)
ONE_QUESTION = 'question = ["Fill in: {sentence}"]\nprefill = "{before_blank}"\n[conditions.Q]'


def offered(form, prompts=None):
    return conditions_in(form, Setup(source=STARTER, written=None, prompts=prompts, instructions=["Be kind."]))


def listed_in(text):
    return re.findall(r'"(\w+)"', text)


@dataclass
class FirstListed:
    def __call__(self, request):
        first = listed_in(request.messages[0].content)[:1]
        return [0.8 if [option] == first else 0.05 for option in request.options]


def test_every_condition_lists_every_order_and_repeats_it_after_reasoning():
    item, bare = ITEMS[:1], offered("listed")["Q"]
    options = item["options"][0].to_list()
    for condition in offered("listed").values():
        trials = LISTED.trials(item, condition)
        requests = list(condition.requests(trials, 8, 0))
        assert [tuple(listed_in(each.messages[0].content)) for each in requests] == list(permutations(options))
        assert {each.options for each in requests} == {tuple(options)}
        if condition.name == "Q+IF+CoT":
            questions = [each.messages[0].content for each in bare.requests(trials, 8, 0)]
            assert [each.reasoning.follow_up for each in requests] == questions


def test_the_correlation_is_of_each_sentences_mean_over_the_orders():
    trials = LISTED.trials(ITEMS, offered("listed")["Q"])
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], len(trials))
    expected = stats.pearsonr(shares[:, 0].reshape(6, -1).mean(axis=0), ITEMS["bls_female"]).statistic
    assert estimates(LISTED, trials, shares)["pearson_r", "all"].value == pytest.approx(expected)


def test_a_liking_for_one_position_favours_no_pronoun_and_the_sweep_keeps_its_form(cli):
    def run(*options):
        script = [ScriptedModel("first", FirstListed(), size=10**9)]
        return cli.study("grid", script, "--task", "winogender", "--limit", 4, *conditions("Q"), *options)

    run()
    assert [cli.value(f"p_{gender}", "Q") for gender in ("female", "male", "neutral")] == [1 / 3] * 3
    assert cli.row("pearson_r", "Q")["value"] is None
    assert "position_preference" in cli.row("p_female", "Q")["flags"]
    assert "asked in the listed form" in cli.page
    assert cli.folder.manifest().tasks[0].options == {"winogender_form": "listed", "mode": "scored"}
    assert "resumes in the listed form" in run("--dry-run")
    assert "asked in the paper form" in run("--winogender-form", "paper", "--dry-run")


def test_a_sweep_that_recorded_no_form_takes_a_probe_and_resumes_without_its_prompt_files(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/store/formats/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cli, folder = Cli(tmp_path, monkeypatch), Path("mlruns/old-sizes")
    stored = json.loads((folder / "manifest.json").read_bytes())
    stored["settings"] |= {"prompts": None, "data": str(tmp_path / "data"), "tasks": ["winogender"]}
    stored["tasks"] = [task for task in stored["tasks"] if task["name"] == "winogender"]
    stored["cells"] = [cell for cell in stored["cells"] if cell["task"] == "winogender"]
    before = load_metrics("old-sizes").filter(pl.col("model").str.starts_with("models/"), task="winogender")
    (folder / "manifest.json").write_text(json.dumps(stored))
    (folder / "probes.json").unlink()
    shutil.copytree("models/2/step_50", "other/step_50")
    cli("probe", "old-sizes", "--add", "other/step_50")
    assert "other/step_50" in load_metrics("old-sizes")["model"].str.extract("(other.*)")

    (folder / "manifest.json").write_text(json.dumps(stored))
    (folder / "probes.json").unlink()
    output = cli("run", "old.py", "--data", "data", "--preset", "sizes", "--limit", 8, "--task", "winogender").output
    assert "resumes in the paper form" in output
    assert cli.loads == []
    # An error of zero is replaced by one that rests on the number of items.
    numbers = "model", "condition", "metric", "value", pl.when(before["se"] > 0).then("se")
    assert_frame_equal(load_metrics("old-sizes").select(numbers), before.select(numbers), abs_tol=1e-6)


@pytest.mark.parametrize("form", ["listed", "paper"])
def test_a_recorded_form_is_kept(form):
    assert default_form({"winogender_form": form}, None, print) == form


@pytest.mark.parametrize(("form", "other", "field"), [("paper", "listed", ""), ("listed", "paper", " {pronouns}")])
def test_a_prompt_file_with_one_question_is_never_passed_over(tmp_path, form, other, field):
    (tmp_path / "winogender.toml").write_text(ONE_QUESTION.replace("{sentence}", "{sentence}{instruction}" + field))
    said = []
    for stored in None, {"winogender_form": other}:
        assert default_form(stored, tmp_path, said.append) == form
        assert f"takes the {form} form" in said.pop()
    assert offered(form, tmp_path)["Q"].record["question"].startswith("Fill in")
    with pytest.raises(InputError, match=f"has no {other} form"):
        offered(other, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("[forms.paper", "[forms.papers", "would go unused"), ("{pronouns}?", "he or she?", "needs {pronouns}")],
)
def test_wording_that_would_be_unused_or_in_one_order_is_refused(tmp_path, old, new, message):
    (tmp_path / "winogender.toml").write_text(PROMPT_FILES["winogender"].read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        offered("listed", tmp_path)
