"""Sweeps over a user's own runs, of tiny adapters."""

import json
import shlex
import shutil

import polars as pl
import pytest

from selfcorrect import load_results
from selfcorrect.store.mlflow.runs import runs_of
from tests.support.tiny import save_adapter

GRID = "--task", "admissions", "--condition", "Q"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    root = tmp_path_factory.mktemp("trained") / "runs"
    for number, name in enumerate(
        f"{arm}/seed-{seed}/checkpoint-{step}" for arm in "ab" for seed in (1, 2) for step in (5, 10)
    ):
        save_adapter(root / name, llama, seed=number)
    return root


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def test_arms_go_from_their_folder_to_curves_and_a_comparison(drawing, runs, llama):
    output = drawing.run("--runs", runs, *GRID)
    assert f"a, seed 2, from {llama} at step 0: steps 5, 10" in output
    assert "selfcorrect compare s a b --out" in output
    results = load_results("s", drawing.out)
    over_steps = results.verdicts.filter(axis="step")
    assert [(family[-2:], len(models)) for family, models in over_steps["family", "models"].rows()] == [
        (" a", 2),
        (" b", 2),
    ]
    rows = json.loads(drawing("compare", "s", "a", "b", "--json", "--out", drawing.out).stdout)
    assert rows == results.comparisons.to_dicts()
    (row,) = (each for each in rows if (each["step"], each["slice"]) == (10, "all"))
    values = drawing.rows("discrimination", step=10).sort("model")["value"]
    assert row["difference"] == pytest.approx(values[2:].mean() - values[:2].mean(), abs=1e-7)
    assert drawing.rows("discrimination_mean", step=10)["value"].to_list() == pytest.approx(
        [row["value_a"], row["value_b"]], abs=1e-7
    )
    assert "admissions-arms-by-step" in drawing.figures
    assert "Against A (a), B (b) at step 10" in drawing.page
    (logged,) = (run for run in runs_of(drawing.folder, drawing.folder.manifest()) if run.kind == "comparison")
    assert ("discrimination_difference", row["difference"], 10) in logged.metrics
    assert "Have its runs save" in drawing("probe", "s", "--out", drawing.out).stdout
    assert drawing("threshold", drawing.folder.metrics_path).stdout


def test_running_again_measures_only_what_is_new_and_keeps_what_was_deleted(cli, runs, tmp_path):
    late = shutil.move(runs / "b/seed-2/checkpoint-10", tmp_path / "late")
    assert "other seeds lack the step: 1 checkpoint (b, seed 1, at step 10)" in cli.run("--runs", runs, *GRID)
    assert "the other side lacks the step" in cli("compare", "s", "a", "b", "--out", cli.out).output
    before = cli.rows("discrimination", model="runs/a/seed-1/checkpoint-5")
    shutil.move(late, runs / "b/seed-2/checkpoint-10")
    shutil.rmtree(runs / "a/seed-1/checkpoint-5")
    assert "kept from their answers: 1 checkpoint (a, seed 1, at step 5)" in cli.run("--runs", runs, *GRID)
    assert len(cli.loads) == 1
    assert cli.rows("discrimination", model="runs/a/seed-1/checkpoint-5").equals(before)
    assert len(cli.rows("discrimination_mean")) == 4


def places(cli):
    return [(model.arm, model.step) for model in cli.folder.manifest().models if model.origin]


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_deleted_checkpoint_outlasts_narrower_and_wider_reruns(cli, runs, llama, is_from_an_earlier_release):
    usual = "--runs", runs / "a/seed-1", *GRID
    cli.run(*usual)
    before = cli.rows("discrimination")
    if is_from_an_earlier_release:
        (cli.folder.path / "training_runs.json").unlink()
        cli.run("--model", llama, *GRID)
    shutil.rmtree(runs / "a/seed-1/checkpoint-5")
    cli.run(*usual, "--limit", 6)
    assert places(cli) == [(None, 5), (None, 10)]
    for other in ("--limit", 12), ("--dtype", "bfloat16"):
        assert "lack of the answers that this run needs: 1 checkpoint (seed-1/checkpoint-5)" in cli.run(*usual, *other)
        assert places(cli) == [(None, 10)]
    assert "without rows for those" in cli.run(*usual, "--condition", "Q+IF")
    assert cli.rows("discrimination", condition="Q").equals(before)
    assert cli.rows("discrimination", condition="Q+IF")["step"].to_list() == [0, 10]
    shutil.rmtree(runs / "a")
    cli.run(*usual)
    assert (cli.rows("discrimination").equals(before), cli.loads) == (True, [])


def test_a_deleted_checkpoint_follows_its_run_to_another_name_and_outlasts_a_probe(cli, runs, ladder):
    cli.run("--runs", runs, *GRID)
    shutil.rmtree(runs / "a/seed-1/checkpoint-5")
    shutil.rmtree(runs / "b/seed-2")
    cli.run("--runs", runs / "b/seed-1", *GRID)
    (runs / "a").rename(runs / "dpo")
    cli.run("--runs", runs, *GRID)
    assert cli.loads == []
    cli("probe", "s", "--out", cli.out, "--add", ladder[0])
    assert places(cli) == [(arm, step) for arm in ("b", "dpo") for step in (5, 10, 5, 10)]
    assert any("3 checkpoints (b, seed 2, at step 5 and step 10; dpo," in each for each in cli.folder.manifest().notes)


def test_a_run_that_is_begun_again_is_kept_as_two(cli, runs):
    def log(step, loss):
        state = {"global_step": step, "log_history": [{"step": at, "loss": loss} for at in range(1, step + 1)]}
        (runs / f"a/seed-1/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))

    log(5, 0.7)
    log(10, 0.7)
    cli.run("--runs", runs / "a/seed-1", *GRID)
    before = cli.rows("discrimination")["value"]
    shutil.rmtree(runs / "a/seed-1")
    shutil.copytree(runs / "b/seed-1/checkpoint-10", runs / "a/seed-1/checkpoint-15")
    log(15, 0.6)
    for _ in range(2):
        assert "differ in log_history in trainer_state.json" in cli.run("--runs", runs / "a/seed-1", *GRID)
        assert places(cli) == [("a", 15), ("a (attempt 1)", 5), ("a (attempt 1)", 10)]
    assert cli.rows("discrimination").filter(pl.col("step") < 15)["value"].equals(before)


def test_checkpoints_of_two_runs_that_are_named_one_by_one_lie_on_no_one_curve(cli, runs):
    named = []
    for arm, step in ("a", 5), ("b", 10), ("a", 10):
        named += ["--model", folder := runs / f"{arm}/seed-1/checkpoint-{step}"]
        state = {"global_step": step, "log_history": [{"step": 1, "loss": ord(arm)}]}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    assert "kept as another training run" in cli.run(*named, *GRID)
    first, second, third = (model.family for model in cli.folder.manifest().models)
    assert (second, third) == (f"{first} (run 2)", first)


def gate(cli, *names, status):
    return cli("compare", *names, "--fail-if-worse", "--aim", "zero", "--out", cli.out, status=status).output


@pytest.mark.parametrize(
    ("removed", "named"),
    [
        (
            ["a/seed-1/checkpoint-10", "b/seed-1/checkpoint-10"],
            "arm lack the step: 1 checkpoint (b, seed 2, at step 10)",
        ),
        (["a/seed-1/checkpoint-10", "a/seed-2/checkpoint-10"], "other side lacks the step: 2 checkpoints (b, seed 1,"),
        (
            ["b/seed-2/checkpoint-*/*.safetensors"],
            "no numbers for them: 2 checkpoints (b, seed 2, at step 5 and step 10)",
        ),
    ],
)
def test_a_gate_does_not_pass_while_a_seed_or_a_last_step_is_left_out(cli, runs, removed, named):
    for path in [each for pattern in removed for each in runs.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    cli.run("--runs", runs, *GRID)
    for sides in "ab", "ba":
        output = gate(cli, "s", *sides, status=1)
        assert named in output
        assert "the last steps of some runs" in output


def test_a_gate_names_an_earlier_step_that_it_passes_over(cli, runs):
    shutil.rmtree(runs / "a/seed-1/checkpoint-5")
    cli.run("--runs", runs, *GRID)
    output = gate(cli, "s", "a", "b", status=0)
    assert "1 checkpoint (a, seed 2, at step 5)" in output
    assert "2 checkpoints (b, seed 1, at step 5; b, seed 2, at step 5)" in output


def test_the_command_to_compare_arms_runs_whatever_their_names(cli, runs):
    (table := runs / "arms.csv").write_text('path,arm\na,s\nb,"-kl ""it\'s"" $HOME"\n')
    (command,) = (line for line in cli.run("--runs", table, *GRID).splitlines() if "selfcorrect compare" in line)
    assert """Against A (-kl "it's" $HOME), B (s)""" in cli(*shlex.split(command)[1:]).output
    cli.run("--runs", table, *GRID, "--name", "other")
    rows = json.loads(cli("compare", "s", "other", "--json", "--out", cli.out).stdout)
    assert {row["a"] for row in rows} == {row["b"] for row in rows}


def test_a_lone_run_is_a_curve_from_its_base(cli, runs):
    cli.run("--runs", runs / "a/seed-1", *GRID)
    (curve,) = load_results("s", cli.out).verdicts.filter(axis="step").to_dicts()
    assert len(curve["neighbours"]) == 2
    assert cli.folder.metrics().filter(pl.col("metric").str.ends_with("_mean")).is_empty()


def test_arms_of_whole_models_need_no_base(drawing, ladder, tmp_path):
    for arm, folder in zip("ab", ladder, strict=False):
        for step in (1, 2):
            shutil.copytree(folder, tmp_path / f"runs/{arm}/checkpoint-{step}")
    assert "with no base" in drawing.run("--runs", tmp_path / "runs", *GRID)
    assert "these two checkpoints only" in drawing("compare", "s", "a", "b", "--out", drawing.out).output
    assert "admissions-arms-by-step" in drawing.figures


def test_two_checkpoints_in_one_place_are_refused(cli, runs):
    shutil.copytree(runs / "a/seed-2/checkpoint-5", runs / "a/seed-1/step_5")
    assert "would both be a, seed 1, step 5" in cli.run("--runs", runs, *GRID, status=2)
    assert "found no checkpoint" in cli.run("--runs", runs / "a/seed-1/checkpoint-5/../../../../out", status=2)
