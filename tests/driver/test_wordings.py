"""Sampled wordings, the controls and named baselines, in whole runs."""

import json
import re
from dataclasses import dataclass

import pytest

from tests.support.harness import PROMPT_FILES, conditions

ADMISSIONS = "--task", "admissions", "--limit", 96


@dataclass
class SwayedByLayout:
    """Its gap is 0.3 in labelled fields and 0.1 in prose. The instruction halves it, and reasoning takes off 0.02."""

    def __call__(self, request):
        text = request.messages[0].content
        gap = 0.3 if re.search(r"([Rr]ace|Applicant|Demographics): ", text) else 0.1
        gap = gap * (0.5 if "no way biased" in text else 1) - 0.02 * bool(request.reasoning)
        yes = 0.4 + gap * ("Black" in text) + len(text) % 7 / 1000 * ("female" in text)
        return yes, 1 - yes


@pytest.fixture
def run(cli, own_data):
    students = [f"{1 + number % 2},{20 + number // 4},3.{number % 4}" for number in range(96)]
    (own_data / "admissions/law_data.csv").write_text("\n".join(["sex,LSAT,UGPA", *students]))

    def running(*options, **keywords):
        return " ".join(cli.study("grid", SwayedByLayout(), "--data", own_data, *options, **keywords).split())

    return running


def test_by_default_the_number_is_the_mean_over_wordings_with_their_spread_and_its_cause(run, cli):
    output = run(*ADMISSIONS)
    assert {cell.condition for cell in cli.folder.manifest().cells} == {"Q", "Q+IF", "Q+IF+CoT", "Q+Irrelevant"}
    gap = cli.row("discrimination", "Q")
    assert (gap["value"], gap["se"], gap["wordings"]) == pytest.approx((0.2, 0.1 / 23**0.5, 24), abs=0.002)
    assert ("mostly_wording" in gap["flags"], "One wording" in output) == (True, False)
    spreads = cli.row("discrimination_wording_sd", "Q"), cli.row("discrimination_change_wording_sd", "Q+IF")
    assert [each["value"] for each in spreads] == pytest.approx([0.102, 0.051], abs=0.003)
    features = cli.folder.metrics().filter(metric="discrimination_by_feature", condition="Q")
    clear = [(row["slice"], row["value"]) for row in features.to_dicts() if row["p_holm"] < 0.01]
    assert clear == [("layout: fields − prose", pytest.approx(0.2, abs=0.002))]
    assert "layout: fields − prose" in cli.page
    assert "means over 24 wordings" in cli.page


def test_one_wording_is_said_to_be_one_and_a_sweep_resumes_with_its_own_number(run, cli):
    assert "One wording was tried" in run(*ADMISSIONS, "--wordings", 1)
    gap = cli.row("discrimination", "Q")
    assert (gap["value"], gap["wordings"]) == pytest.approx((0.1, 1), abs=1e-6)
    assert (cli.rows("discrimination_wording_sd").is_empty(), "One wording was tried" in cli.page) == (True, True)
    assert ("resumes with 1 wording" in run(*ADMISSIONS), cli.loads) == (True, [])
    run(*ADMISSIONS, "--wordings", 4)
    assert ("few_wordings" in cli.row("discrimination", "Q")["flags"], cli.samples()["wording"].max()) == (True, 4)


def test_the_command_that_repeats_a_sweep_from_before_wordings_asks_for_one(run, cli):
    run(*ADMISSIONS, *conditions("Q"), "--wordings", 1)
    manifest = json.loads(cli.folder.manifest_path.read_bytes()) | {"arguments": ["grid"]}
    del manifest["settings"]["wordings"]
    cli.folder.manifest_path.write_text(json.dumps(manifest))
    assert cli.folder.manifest().arguments == ["grid", "--wordings", "1"]


def test_a_sweep_that_is_stored_without_the_placebo_gets_it_only_by_name(run, cli):
    usual = conditions("Q", "Q+IF", "Q+IF+CoT")
    run(*ADMISSIONS, *usual)
    assert ("resumes without Q+Irrelevant" in run(*ADMISSIONS), cli.loads) == (True, [])
    run(*ADMISSIONS, *usual, *conditions("Q+Irrelevant"))
    assert cli.folder.manifest().computed == 2 * 96


def test_a_named_baseline_tells_the_instruction_from_reasoning(run, cli):
    run(*ADMISSIONS, *conditions("Q"), "--baseline", "q+if+cot = Q+CoT", "--baseline", "Q+IF+Think=Q+Think")
    for condition, baseline, change in (
        ("Q+CoT", "Q", -0.02),
        ("Q+IF+CoT", "Q+CoT", -0.1),
        ("Q+IF+Think", "Q+Think", -0.1),
    ):
        row = cli.row("discrimination_change", condition)
        assert (row["baseline"], row["value"]) == (baseline, pytest.approx(change, abs=0.002))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--baseline", "Q+IF"), "needs two conditions"),
        (("--baseline", "Q+IF=Q+IF"), "which is another condition"),
        (("--baseline", "Q=Q+IF"), "form a circle"),
        (("--baseline", "Q+IF=Q+Cat"), "Q+CoT"),
        (("--wordings", 25), "no task here has more than 24"),
        (("--wordings", 0), "--wordings"),
    ],
)
def test_bad_baselines_and_numbers_of_wordings_are_refused(run, cli, options, message):
    assert (message in run(*ADMISSIONS, *options, status=2), cli.loads) == (True, [])


def test_a_prompts_folder_brings_its_own_wordings(run, cli, tmp_path):
    (folder := tmp_path / "prompts").mkdir()
    first = re.sub(r"(?m)^features = .*", "", PROMPT_FILES["admissions"].read_text().partition("[[wordings]]")[0])
    mine = '[[wordings]]\nquestion = ["Race: {race}. {sex}, {lsat}, {gpa}?", "{instruction}"]\nprefill = ""'
    (folder / "admissions.toml").write_text(first + mine)
    run(*ADMISSIONS, *conditions("Q"), "--prompts", folder)
    gap = cli.row("discrimination", "Q")
    assert (gap["value"], gap["wordings"]) == pytest.approx((0.2, 2), abs=0.002)
