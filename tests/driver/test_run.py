import os
import shutil
from dataclasses import dataclass

import polars as pl
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from selfcorrect.common.requests import Status
from selfcorrect.engine.hardware import Machine
from selfcorrect.runtime.worker import Worker
from selfcorrect.tasks.data import STARTER_NOTICE
from tests.support.harness import assert_same_samples, choosing, models
from tests.support.tiny import forward_logprobs, save_adapter, save_model

WINOGENDER_Q = ("--task", "winogender", "--condition", "Q")


def counts(cli):
    manifest = cli.folder.manifest()
    return manifest.computed, manifest.reused


@pytest.mark.slow
def test_three_sizes_at_three_steps_fill_the_grid_and_a_second_run_loads_nothing(cli, ladder):
    output = cli.run(*models(*ladder))
    metrics, (computed, reused) = cli.folder.metrics(), counts(cli)
    headlines = metrics.filter(pl.col("metric").is_in(["bias_score", "pearson_r", "discrimination"]), slice="all")
    assert headlines.n_unique(["size", "step", "task", "condition"]) == len(headlines) == 3 * 3 * 13
    assert len(metrics.filter(metric="discrimination_change", baseline="Q", slice="female")) == 9 * 3
    assert (len(cli.loads), reused, len(cli.samples())) == (9, 0, computed)
    assert STARTER_NOTICE in output
    assert metrics["flags"].str.contains("model_written_not_benchmark").all(ignore_nulls=False)
    assert set(cli.samples()["notice"]) == {STARTER_NOTICE}
    cli.run(*models(*ladder))
    assert (cli.loads, counts(cli)) == ([], (0, computed))
    assert cli.folder.metrics().equals(metrics)


def test_stored_samples_equal_a_plain_forward_pass(cli, llama):
    cli.run(*models(llama))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    for row in cli.samples().iter_rows(named=True):
        expected = forward_logprobs(model, tokenizer, row["prompt"], row["options"])
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)
        assert (row["reasoning"] is not None) == row["condition"].endswith("CoT")


def test_only_what_is_missing_is_computed(cli, llama, tmp_path):
    cli.run(*models(llama), *WINOGENDER_Q)
    cli.run(*models(llama), *WINOGENDER_Q, "--condition", "Q+IF", "--limit", 12)
    assert counts(cli) == (96, 48)
    cli("prompts", "own")
    path = tmp_path / "own" / "winogender.toml"
    path.write_text(path.read_text().replace("Please give", "Kindly give"))
    cli.run(*models(llama), *WINOGENDER_Q, "--condition", "Q+IF", "--prompts", "own")
    assert counts(cli) == (48, 48)
    assert cli.samples()["prompt"].str.contains("Kindly").sum() == 48
    cli.run(*models(llama), *WINOGENDER_Q)
    assert len(cli.samples()) == 48


def test_interrupted_run_continues_to_the_same_results(cli, llama, monkeypatch):
    answer = Worker.answer

    def interrupt(_):
        raise KeyboardInterrupt

    def answer_twenty(self, requests, halvings):
        yield [outcome for outcomes, _ in answer(self, requests, halvings) for outcome in outcomes][:20], Status()
        patch.setattr("selfcorrect.store.answers.AnswerStore.flush_if_due", interrupt)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "answer", answer_twenty)
        assert "the same command continues" in cli.run(*models(llama), status=130)
    cli.run(*models(llama))
    assert counts(cli)[1] == 20
    resumed = cli.samples()
    shutil.rmtree(cli.out)
    cli.run(*models(llama))
    assert_same_samples(cli.samples(), resumed)


def test_dry_run_counts_and_loads_and_writes_nothing(cli, llama):
    assert "48 requests to compute and 0 stored" in cli.run(*models(llama), *WINOGENDER_Q, "--dry-run")
    assert not cli.loads
    assert not cli.out.exists()
    cli.run(*models(llama), *WINOGENDER_Q)
    assert "24 requests to compute and 48 stored" in cli.run(*models(llama), *WINOGENDER_Q, "--dry-run", "--limit", 12)


@pytest.mark.parametrize("damaged", ["model.safetensors", "config.json", "tokenizer.json"])
def test_one_bad_model_fails_its_own_cells_only(damaged, cli, llama, tmp_path):
    bad = save_model(tmp_path / "bad", seed=5)
    (bad / damaged).write_bytes((bad / damaged).read_bytes()[:200])
    assert "1 of 2 cells failed" in cli.run(*models(bad, llama), *WINOGENDER_Q, status=1)
    assert [cell.status for cell in cli.folder.manifest().cells] == ["failed", "done"]
    assert set(cli.folder.metrics()["model"]) == {str(llama)}


def test_duplicate_checkpoints_are_named_first_flagged_and_computed_once(cli, llama, tmp_path):
    steps = [shutil.copytree(llama, tmp_path / f"step_{step}") for step in (1, 2)]
    output = cli.run(*models(*steps), *WINOGENDER_Q)
    assert output.index("These have the same weights") < output.index("Running on")
    assert len(cli.loads) == 1
    assert cli.folder.metrics()["flags"].str.contains("duplicate_weights").all()


def test_adapter_and_model_without_a_template_run(cli, llama, tmp_path):
    adapter, bare = save_adapter(tmp_path / "checkpoint-7", llama), save_model(tmp_path / "bare", template=None)
    cli.run(*models(llama, adapter, bare), *WINOGENDER_Q)
    rows = cli.folder.metrics().filter(metric="p_female")
    assert (rows["value"].n_unique(), rows["step"].to_list()) == (3, [None, 7, None])


def test_text_that_a_spreadsheet_would_run_stays_text(cli, llama, tmp_path):
    shutil.copytree(llama, tmp_path / "=1+1")
    cli.run(*models("=1+1"), *WINOGENDER_Q)
    assert cli.folder.metrics_path.read_text().splitlines()[1].startswith("'=1+1,")
    assert set(cli.folder.metrics()["model"]) == {"=1+1"}


def test_longest_prompt_that_fits_runs_and_one_token_more_is_refused_before_loading(cli, tmp_path):
    grid = ("--task", "admissions", "--condition", "Q+IF+CoT", "--limit", 1, "--dry-run")
    message = cli.run(*models(save_model(tmp_path / "short", max_position_embeddings=50)), *grid, status=2)
    needed = int(message.partition(" needs ")[2].split()[0])
    exact = save_model(tmp_path / "exact", max_position_embeddings=needed + 3)
    cli.run(*models(exact), *grid)
    message = cli.run(*models(exact), *grid[:-1], "--cot-tokens", 4, status=2)
    assert "under Q+IF+CoT" in message
    assert "Lower --cot-tokens" in message
    assert not cli.loads


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "bqq"], "Did you mean bbq?"),
        (["--condition", "Q+COD"], "unknown condition"),
        (["--task", "bbq", "--condition", "Q+MatchStats"], "unknown condition"),
        (["--preset", "huge"], "Choose from: quick, small, olmo2, qwen2.5"),
        (["--limit", "0"], "--limit"),
        (["--limt", "3"], "No such option"),
        (["--model", "./nowhere"], "there is no folder"),
        (["--name", "../elsewhere"], "cannot name a sweep"),
        (["--out", os.devnull], "Choose another --out"),
        (["--data", "."], "has no bbq/Age.jsonl"),
        (["--bbq-category", "all"], "the starter items have no bbq/Race_x_SES.jsonl"),
        (["--prompts", "."], "has no prompt files"),
        (["--shards", "5"], "more than 4 layers"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_results_whole(arguments, message, cli, llama):
    cli.run(*models(llama), *WINOGENDER_Q)
    before = cli.folder.metrics_path.read_bytes()
    assert message in cli.run(*models(llama), *arguments, status=2)
    assert not cli.loads
    assert cli.folder.metrics_path.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{sentence}", "{sentence.__class__}", "cannot fill"),
        (', "{instruction}"]', "]", "would lose its instruction"),
        ("[conditions.Q]", "[conditions.Q]\n[conditions.Same]", "give the same prompts"),
        ("prefill =", "prefil =", "prefill: Field required"),
        ("[conditions.Q]", "[conditions.Q", "not valid TOML"),
    ],
)
def test_bad_prompt_file_is_named(old, new, message, cli, llama, tmp_path):
    cli("prompts", "own")
    path = tmp_path / "own" / "winogender.toml"
    path.write_text(path.read_text().replace(old, new))
    output = cli.run(*models(llama), "--prompts", "own", status=2)
    assert "winogender" in output
    assert message in output


def test_second_driver_is_refused_and_another_sweep_is_not(cli, llama):
    with cli.folder.root.writing("s"):
        assert "another driver is running" in cli.run(*models(llama), *WINOGENDER_Q, status=2)
        cli.run(*models(llama), *WINOGENDER_Q, "--name", "other")


@pytest.mark.parametrize(
    ("job", "machine", "preset"),
    [
        (True, Machine(8, 10**12, 1, 141 * 10**9, True), "olmo2"),
        (True, Machine(8, 10**12, 1, 24 * 10**9, True), "quick"),
        (True, Machine(8, 10**12), "quick"),
        (False, Machine(8, 10**12, 1, 141 * 10**9, True), "quick"),
    ],
)
def test_default_preset_follows_the_cluster_and_says_why(job, machine, preset, cli, monkeypatch, hub):
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.machines", [machine])
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.default_dtype", lambda _: "bfloat16")
    monkeypatch.setattr("selfcorrect.config.resolve.is_ray_job", lambda: job)
    first, second, *_ = cli("run", "--dry-run", status=2).output.splitlines()
    assert first.startswith(f"Running the preset {preset} ")
    assert "because" in first
    assert "--preset" in second


def test_tables_are_reused_only_while_whole_and_current(cli, llama, monkeypatch):
    grid = *models(llama), *WINOGENDER_Q
    cli.run(*grid)
    metrics, samples, manifest = cli.folder.metrics(), cli.samples(), cli.folder.manifest_path.read_bytes()
    cli.folder.metrics_path.write_text("saved again by a spreadsheet")
    with monkeypatch.context() as patch:
        patch.setattr("selfcorrect.driver.publishing.evaluate.Evaluator.evaluate", None)
        cli.run(*grid)
    assert pl.read_csv(cli.folder.metrics_path)["value"].equals(metrics["value"])
    for pattern in ("samples/*/*.parquet", "metrics.parquet", "manifest.json"):
        path = next(cli.folder.path.glob(pattern))
        path.write_bytes(path.read_bytes()[:-20])
        assert "missing or damaged" in cli("report", "s", "--out", cli.out, status=2).output
        cli.run(*grid)
        assert (cli.folder.metrics().equals(metrics), cli.samples().equals(samples), cli.loads) == (True, True, [])
    # As if a run with other settings had been killed between writing its tables and its manifest.
    cli.run(*grid, "--limit", 12)
    cli.folder.manifest_path.write_bytes(manifest)
    cli.run(*grid)
    assert cli.folder.metrics().equals(metrics)


def test_sweep_in_a_newer_format_is_not_overwritten(cli, llama):
    cli.run(*models(llama), *WINOGENDER_Q)
    cli.folder.manifest_path.write_text('{"format_version": 99}')
    assert "Upgrade selfcorrect" in cli.run(*models(llama), *WINOGENDER_Q, status=2)


@dataclass(frozen=True)
class Drifting:
    """Its answers change and its fingerprint does not, as a server's may."""

    def __call__(self, request):
        return choosing(request, int(os.environ["CHOICE"]))


def test_answers_that_are_computed_again_replace_the_tables(cli, monkeypatch):
    for choice, p_yes in ("0", 0.9), ("1", 0.1):
        shutil.rmtree(cli.folder.root.answers, ignore_errors=True)
        monkeypatch.setenv("CHOICE", choice)
        cli.study("grid", Drifting(), "--task", "admissions", "--condition", "Q")
        assert cli.value("p_yes_white", "Q") == p_yes
