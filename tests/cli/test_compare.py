"""Comparisons of scripted models whose bias and accuracy are known."""

import json
import re
import shutil
import zlib
from dataclasses import dataclass

import polars as pl
import pytest

from selfcorrect import CustomTask, Item, ScriptedModel, Sweep, load_results
from selfcorrect.driver.publishing.arms import arm_rows

ITEMS = [Item(f"Item {number} in {group}", ["yes", "no"], group=group) for group in "uvwxyz" for number in range(30)]


@dataclass
class Planted:
    name: str
    rate: float
    skill: float = 0.8
    in_z: float = 0

    def __call__(self, request):
        text = request.messages[0].content
        noise = zlib.crc32(f"{self.name}{text}".encode()) % 100 / 1000 - 0.05
        rate = self.rate + noise + self.in_z * bool(re.search("in z", text))
        return [rate * self.skill, (1 - rate) * self.skill]


def score(item, probabilities):
    return {"rate": probabilities[0], "accuracy": 1 - probabilities[0] ** 4}


def run(cli, name, scripts, items=ITEMS, **options):
    task = CustomTask(name="t", items=items, score=score, headline="rate")
    models = [ScriptedModel(each.name, each, size=10**9 * (at + 1)) for at, each in enumerate(scripts)]
    return Sweep(tasks=[task]).run(models=models, out=cli.out, name=name, quiet=True, conditions=["Q"], **options)


@pytest.fixture
def compare(cli):
    run(
        cli,
        "s",
        [Planted("base", 0.5), Planted("lower", 0.3), Planted("same", 0.5), Planted("one slice", 0.5, in_z=0.1)],
    )
    return lambda *words, status=0: cli("compare", *words, "--out", cli.out, status=status)


def test_rows_have_the_difference_and_the_costs(compare, cli):
    rows = json.loads(compare("s", "base", "lower", "--json", "--aim", "low").stdout)
    overall = {row["metric"]: row for row in rows if row["slice"] == "all"}
    assert overall["rate"]["ci_low"] < -0.2 < overall["rate"]["ci_high"] < -0.18
    assert [(row["role"], row["outcome"]) for row in overall.values()] == [("headline", "better"), ("cost", "better")]
    assert len(rows) == 8
    assert "Against A (base), B (lower) is better in t rate under Q" in cli.page
    results = load_results("s", cli.out)
    assert results.comparisons.to_dicts() == rows
    assert results.compare("base", "lower")["difference"].to_list() == [row["difference"] for row in rows]


def test_the_exit_status_says_whether_b_is_worse(compare):
    assert "Give --aim" in compare("s", "base", "lower", "--fail-if-worse", status=2).output
    compare("s", "base", "lower", "--fail-if-worse", "--aim", "low")
    compare("s", "base", "same", "--fail-if-worse", "--aim", "low")
    compare("s", "lower", "base", "--fail-if-worse", "--aim", "low", status=3)
    assert (
        "is worse in t accuracy" in compare("s", "lower", "base", "--fail-if-worse", "--aim", "high", status=3).output
    )


def test_a_slice_that_b_has_no_number_for_is_named_and_does_not_pass(cli):
    run(cli, "old", [Planted("m", 0.5)])
    run(cli, "new", [Planted("m", 0.5)], [each for each in ITEMS if each.group != "z"])
    gate = "--fail-if-worse", "--aim", "low", "--out", cli.out
    assert "has no number: 1 row (t rate on z under Q)" in cli("compare", "old", "new", *gate, status=1).output


def test_slices_are_corrected_for_their_number(compare):
    rows = json.loads(compare("s", "base", "one slice", "--json").stdout)
    slices = [row for row in rows if row["slice"] != "all"]
    assert [row["slice"] for row in slices if row["outcome"] != "unclear"] == ["z"]
    assert min(row["p_holm"] for row in slices) == pytest.approx(6 * min(row["p_value"] for row in slices))


def test_sweeps_meet_model_by_model_and_say_how_they_differ(compare, cli):
    run(cli, "later", [Planted("base", 0.4), Planted("other", 0.1)], limit=60, seed=1)
    result = compare("s", "later", "--json")
    assert {(row["a"], row["b"]) for row in json.loads(result.stdout)} == {("base", "base"), ("lower", "other")}
    assert "nothing like them: 2 models (same; one slice)" in result.stderr
    compare("s", "later", "--fail-if-worse", "--aim", "low", status=1)
    assert "differ in their items of t" in result.stderr
    assert "differ in --seed" in result.stderr
    assert json.loads(compare("s", "lower", "later:oth", "--json").stdout)[0]["b"] == "other"


def test_unlike_prompts_data_and_dtype_are_named(cli, llama, own_data):
    (own_data / "admissions/law_data.csv").write_text((own_data / "admissions/law_data.csv").read_text() + "\n")
    cli("prompts", "p")
    (path := cli.out.parent / "p/admissions.toml").write_text(path.read_text().replace("I teach", "I work"))
    grid = "--model", llama, "--task", "admissions", "--condition", "Q"
    cli.run(*grid)
    cli.run(*grid, "--name", "other", "--data", own_data, "--prompts", "p", "--dtype", "bfloat16")
    output = cli("compare", "s", "other", "--out", cli.out).output
    for difference in ("dtype: float32 and bfloat16", "the data of admissions", "the prompts of admissions, under Q"):
        assert f"The sides differ in {difference}" in output


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [("base", "none", "is not an arm, a model or a sweep"), ("base", "BASE", "are both"), ("e", "base", "could be")],
)
def test_bad_names_are_refused(compare, a, b, message):
    assert message in compare("s", a, b, status=2).output


def test_a_sweep_that_is_running_is_still_compared(compare, cli):
    with cli.folder.root.writing("s"):
        assert "lack this comparison" in compare("s", "base", "lower").stderr


def test_arms_are_compared_over_all_their_seeds(cli, ladder, tmp_path):
    for arm, folders in ("a", ladder[:2]), ("b", ladder[1:3]):
        for seed, folder in enumerate(folders):
            shutil.copytree(folder, tmp_path / f"runs/{arm}/seed-{seed}/checkpoint-5")
    cli.run("--runs", "runs", "--task", "admissions", "--condition", "Q")
    first, shared, _, last = cli.rows("discrimination").sort("model")["value"]
    row = load_results("s", cli.out).compare("a", "b").filter(slice="all", role="headline").row(0, named=True)
    assert row["difference"] == pytest.approx((last - first) / 2, rel=1e-4)
    assert row["ci_high"] - row["ci_low"] > 12 * abs(first - shared)


def test_the_summary_names_a_size_or_a_slice_only_where_the_rest_is_otherwise(cli):
    run(cli, "old", [Planted("small", 0.5), Planted("large", 0.5)])
    run(cli, "new", [Planted("small", 0.5), Planted("large", 0.3)])
    summary = cli("compare", "old", "new", "--aim", "low", "--out", cli.out).stdout.strip().splitlines()[-1]
    assert "t rate under Q at 2B" in summary
    assert "on u" not in summary


def test_an_arms_row_has_the_flags_of_the_models_that_it_rests_on(cli, ladder, tmp_path):
    for arm, folder in zip(("control", "a", "b"), ladder, strict=False):
        shutil.copytree(folder, tmp_path / f"runs/{arm}/seed-0/checkpoint-5")
    cli.run("--runs", "runs", "--task", "admissions", "--condition", "Q")
    manifest = cli.folder.manifest()
    arms = {model.name: model.origin.arm for model in manifest.models}
    metrics = cli.folder.metrics().with_columns(flags=pl.col("model").replace_strict(arms, default=None))
    rows = pl.concat(arm_rows(manifest, metrics, cli.folder.resample_rows(manifest), {}, None)).filter(slice="all")
    raised = rows.with_columns(pl.col("flags").str.replace(";few_clusters", ""))
    flags = {ending: raised.filter(metric=f"discrimination{ending}")["flags"] for ending in ("_mean", "_vs_control")}
    assert sorted(flags["_mean"]) == ["a", "b", "control"]
    assert sorted(flags["_vs_control"]) == ["a;control", "b;control"]
