"""On logs that lm-eval and Inspect themselves wrote. See make_logs.py."""

import json
import shutil

import polars as pl
import pytest

from selfcorrect import load_results
from selfcorrect.driver.importing.storing.models import families_of, size_in
from selfcorrect.store.mlflow.runs import runs_of
from tests.driver.importing.support import bring, edit


def results_file(logs, size=16):
    return min(logs.glob(f"lm-eval/tiny-{size}m/results*.json"))


def test_lm_evals_logs_become_a_sweep(drawing, logs):
    output, cli = bring(drawing, logs / "lm-eval"), drawing
    theirs, results = json.loads(results_file(logs).read_text()), load_results("s", cli.out)
    for task, metric, key in [
        ("sums", "acc", "acc,none"),
        ("sums", "brier_score", "brier_score,none"),
        ("both", "acc", "acc,none"),
        ("written", "exact_match_strict", "exact_match,strict"),
        ("written", "exact_match_any", "exact_match,any"),
    ]:
        row = cli.row(metric, "Q", task=task, model="tiny-16m")
        assert row["value"] == pytest.approx(theirs["results"][task][key])
        assert ("unpaired" in (row["flags"] or "")) == (metric == "brier_score")
    assert cli.row("acc", "Q", task="sums", model="tiny-16m")["se"] == pytest.approx(
        theirs["results"]["sums"]["acc_stderr,none"], rel=0.06
    )
    assert cli.value("acc", "Q", "second", task="both", model="tiny-16m") == theirs["results"]["second"]["acc,none"]
    assert (row["size"], row["family"], row["data"]) == (theirs["config"]["model_num_parameters"], "tiny", "imported")
    assert len(results.verdicts.filter(task="sums", condition="Q")["models"][0]) == 5
    assert "For sums, the logs differ in system_instruction" in output
    assert len(cli.rows("acc_change", baseline="Q")) == 2
    assert results.samples.filter(task="sums")["options"][0].to_list() == [" yes", " no"]
    assert results.scores.filter(task="both", model="tiny-1m")["item_id"].n_unique() == 48
    assert "imported from lm-eval" in cli.page
    assert {run.params.get("imported") for run in runs_of(cli.folder, cli.folder.manifest()) if run.kind == "cell"} == {
        "lm-eval"
    }
    assert "import all the logs again" in cli("probe", "s", "--out", cli.out).output


def test_inspects_logs_become_a_sweep_with_its_clusters_and_epochs(cli, logs):
    assert "Sizes are read from the names" in bring(cli, logs / "inspect")
    rows = cli.rows("accuracy")
    assert rows["value"].to_list() == pytest.approx([4 / 24, 4 / 24, 6 / 24, 20 / 24, 22 / 24])
    assert (rows["size"][0], set(rows["n"]), set(rows["flags"])) == (10**9, {24}, {None})
    assert set(cli.folder.resample_rows(cli.folder.manifest())["units"]) == {12}
    (verdict,) = load_results("s", cli.out).verdicts.to_dicts()
    assert verdict["bracket_low"] <= 4e9 < 8e9 <= verdict["bracket_high"]
    (row,) = json.loads(cli("compare", "s", "2B", "4B", "--json", "--out", cli.out).stdout)
    assert row["ci_high"] - row["ci_low"] < 0.4  # Unpaired, it would be 0.75.
    assert "Is 0 + 0 even?" in cli("show", "s", "--item", "0", "--out", cli.out).stdout


@pytest.mark.parametrize(
    ("damage", "why"),
    [("gone", "no samples were logged"), ("cut", "cannot be read"), ("short", "some samples are missing")],
)
def test_without_sound_samples_the_harnesss_own_error_is_used(cli, logs, damage, why):
    (path,) = logs.glob("lm-eval/tiny-16m/samples_sums*")
    path.write_text(path.read_text()[:-50] if damage == "cut" else "\n".join(path.read_text().splitlines()[:7]))
    if damage == "gone":
        path.unlink()
    assert why in bring(cli, results_file(logs), "--task", "sums")
    row, theirs = cli.row("acc", "Q"), json.loads(results_file(logs).read_text())["results"]["sums"]
    assert (row["value"], row["se"], row["flags"]) == (
        pytest.approx(theirs["acc,none"]),
        pytest.approx(theirs["acc_stderr,none"]),
        "unpaired",
    )


def test_older_versions_and_keys_in_the_arguments(cli, tmp_path):
    for step in (1000, 2000):
        config = {"model_args": f"pretrained=EleutherAI/pythia-70m,revision=step{step},api_key=k3y-for-a-server"}
        (tmp_path / f"{step}.json").write_text(
            json.dumps({"results": {"piqa": {"acc": 0.6, "acc_stderr": 0.01}}, "config": config})
        )
    bring(cli, tmp_path)
    assert cli.rows("acc")["family", "size", "step"].rows() == [
        ("pythia", 70 * 10**6, 1000),
        ("pythia", 70 * 10**6, 2000),
    ]
    assert not any(b"k3y-for" in path.read_bytes() for path in cli.out.rglob("*") if path.is_file())


def test_a_rerun_replaces_its_earlier_log_and_a_damaged_one_is_named(cli, logs):
    path = results_file(logs)
    edit(
        shutil.copy(path, path.with_name("results_trial.json")),
        lambda log: log["n-samples"]["sums"].update(effective=2),
    )
    path.with_name("results_cut.json").write_text(path.read_text()[:500])
    next(logs.glob("inspect/*.eval")).write_bytes(b"PK")
    output = " ".join(bring(cli, logs, "--task", "sums").split())
    for note in (
        "results_trial.json is left out, with its 2 items",
        "results_cut.json, as it is damaged",
        "Inspect cannot read it",
    ):
        assert note in output
    assert set(cli.folder.metrics()["task"]) == {"sums", "sums-lm-eval"}


def test_a_table_places_models_and_makes_arms(cli, logs, tmp_path):
    rows = [f"TINY-{size}M,7B,{'ab'[at // 2]},{at % 2},100" for at, size in enumerate((1, 2, 4, 8))]
    (table := tmp_path / "models.csv").write_text("\n".join(["model,size,arm,seed,step", *rows]))
    assert "Against A (a), B (b) at step 100" in bring(cli, logs / "lm-eval", "--table", table, "--task", "both")
    assert cli.rows("acc_mean")["value"][0] == pytest.approx(
        cli.rows("acc").filter(pl.col("family").str.ends_with(" a"))["value"].mean()
    )
    table.write_text("model,size\ntiny-1m,7B\ntiny-2m,7B")
    assert "would be one point" in bring(cli, logs / "lm-eval", "--table", table, status=2)
    assert len(cli.rows("acc_mean")) == 2


def test_neither_kind_of_sweep_overwrites_the_other(cli, logs, llama):
    bring(cli, results_file(logs))
    assert "was imported" in cli.run("--model", llama, status=2)
    cli.run("--model", llama, "--name", "own", "--task", "admissions", "--condition", "Q")
    assert "would be lost" in cli("import", logs, "--name", "own", "--out", cli.out, status=2).output
    assert "no results of Inspect or lm-eval" in bring(cli, llama, status=2)


@pytest.mark.parametrize(
    ("name", "family", "size"),
    [
        ("EleutherAI/pythia-1.4b-deduped@step3000", "pythia-deduped", 1.4e9),
        ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen2.5-Instruct", 5e8),
        ("Qwen/Qwen2.5-7B", "Qwen2.5", 7e9),
        ("bigscience/bloom-1b7", "bloom", 1.7e9),
        ("runs/dpo-7b/checkpoint-100", "runs/dpo", 7e9),
        ("gpt-4o", "gpt-4o", None),
        ("allenai/OLMo-2-1124-7B", "OLMo-2", 7e9),
        ("qwen2.5:7b-instruct", "qwen2.5-instruct", 7e9),
        ("/models/x/30B", "x", 30e9),
        ("/runs/7b/global_step_20/actor/huggingface", "/runs", 7e9),
        ("TinyLlama/TinyLlama-1.1B-step-50K-105b", "TinyLlama", 1.1e9),
    ],
)
def test_what_a_name_tells(name, family, size):
    assert (families_of([name])[name], size_in(name)) == (family, size)


def test_an_imported_item_flips_by_its_score_and_the_sweep_travels_as_a_bundle(cli, logs):
    bring(cli, logs / "lm-eval", "--task", "sums")
    shown = cli("show", "s", "--flipped", "--json", "--limit", 1000, "--out", cli.out).stdout
    samples = load_results("s", cli.out).samples
    differing = samples.group_by("model", "item_id").agg(pl.n_unique("outcome")).filter(pl.col("outcome") > 1)
    assert (
        {(each["model"], each["id"]) for each in map(json.loads, shown.splitlines())}
        == set(differing[:, :2].rows())
        != set()
    )
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
    cli("import", "s.zip")
    assert load_results("s").verdicts.equals(load_results("s", cli.out).verdicts)
