"""Runs in 16 bits: their rechecks, their overflows, and the dtype that they resume in."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from selfcorrect import Distillation
from selfcorrect.common.requests import OVERFLOW, Refusal
from selfcorrect.config.resuming import choose_dtypes
from selfcorrect.engine.builtin.cpu import has_fast_products
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.hardware import Machine
from selfcorrect.store.manifest import SweepDtypes
from selfcorrect.store.mlflow.runs import runs_of
from selfcorrect.studies import STARTER_FOLDER
from tests.support.harness import conditions, models
from tests.support.tiny import save_model

ADMISSIONS = "--task", "admissions", *conditions("Q")
HALF, BRAIN = ("--dtype", "float16"), ("--dtype", "bfloat16")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return [save_model(tmp_path_factory.mktemp("small"), num_hidden_layers=1, seed=seed) for seed in (1, 2)]


@pytest.fixture(autouse=True)
def wide(monkeypatch):
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.wide_dtype", lambda _: "float32")


@pytest.fixture
def shared(monkeypatch):
    """Random models' errors are mostly scatter, which adds nothing. Here their mean counts as shared by all items."""
    monkeypatch.setattr("selfcorrect.analysis.estimates.rounding.shared_error", lambda shifts: abs(shifts.mean()))


def refuse(patch, refusal, when):
    """`when` is given the model's folder, its dtype, a request and its place in its batch."""
    load = Builtin.load

    def loading(self, dtype, device):
        engine = load(self, dtype, device)
        answer = engine.answer
        engine.answer = lambda requests, halvings: (
            [
                (at, refusal if when(self.checkpoint.weights.path, dtype, requests[at], at) else each)
                for at, each in part
            ]
            for part in answer(requests, halvings)
        )
        return engine

    patch.setattr(Builtin, "load", loading)


def usage(cli):
    manifest = cli.folder.manifest()
    return manifest.computed, manifest.reused, manifest.rechecked


def test_a_16_bit_run_rechecks_a_sample_in_the_same_load_and_its_intervals_include_that(cli, small, shared):
    grid = *models(*small), *ADMISSIONS, *conditions("Q+IF+CoT")
    cli.run(*grid)
    exact = cli.folder.metrics()
    assert (usage(cli), exact["rounding_se"].is_null().all()) == ((64, 0, 0), True)
    cli.run(*grid, *BRAIN)
    metrics = cli.folder.metrics()
    assert (usage(cli), len(cli.loads), len(cli.samples())) == ((64, 0, 2 * 6 * 4), 2, 64)
    gaps = metrics.filter(metric="discrimination", slice="all")
    assert (gaps["rounding_se"] > 1e-6).all()
    assert not metrics["flags"].str.contains("rounding_unmeasured").any()
    stored = cli.folder.resamples(cli.folder.manifest())
    for row in gaps.iter_rows(named=True):
        estimate = stored[row["model"], "admissions", row["condition"], "discrimination"]
        assert (estimate.se, estimate.rounding_se) == pytest.approx((row["se"], row["rounding_se"]), rel=1e-4)
    cli.run(*grid, *BRAIN)
    assert (usage(cli), cli.loads, cli.folder.metrics().equals(metrics)) == ((0, 64, 0), [], True)


def test_failed_rechecks_flag_the_numbers_and_the_next_run_computes_only_them(cli, small, shared, monkeypatch):
    grid = *models(small[0]), *ADMISSIONS, *BRAIN
    with monkeypatch.context() as patch:
        refuse(patch, Refusal("no room"), lambda _, __, request, at: request.is_recheck and at == 3)
        assert "a float32 recheck failed: no room" in cli.run(*grid)
    before = cli.row("discrimination", "Q")
    assert ("rounding_unmeasured" in before["flags"], before["rounding_se"]) == (True, None)
    with monkeypatch.context() as patch:
        patch.setattr("selfcorrect.runtime.cluster.Cluster.machines", [Machine(2, 1000)])
        assert "do not fit" in cli.run(*grid)
    assert "0 requests to compute and 16 stored" in cli.run(*grid, "--dry-run")
    cli.run(*grid)
    after = cli.row("discrimination", "Q")
    assert (usage(cli), after["value"], "rounding_unmeasured" in after["flags"]) == ((0, 16, 1), before["value"], False)
    assert after["se"] > before["se"]


@pytest.mark.slow
def test_a_probe_does_not_pass_off_older_16_bit_intervals_as_including_rounding(cli, small, monkeypatch):
    with monkeypatch.context() as patch:
        refuse(patch, Refusal("none were made"), lambda _, __, request, at: request.is_recheck)
        cli.run(*models(small[0]), *ADMISSIONS, *BRAIN)
    manifest = json.loads(cli.folder.manifest_path.read_bytes())
    del manifest["models"][0]["dtype"]
    cli.folder.manifest_path.write_text(json.dumps(manifest))
    assert "Its intervals leave out 16-bit rounding" in cli("probe", "s", "--out", cli.out, "--add", small[1]).output
    flags = cli.folder.metrics().filter(metric="discrimination", slice="all")["flags"]
    assert flags.str.contains("rounding_unmeasured").to_list() == [True, False]


@pytest.mark.slow
def test_the_sample_stays_put_as_precision_draws_more_items(cli, small, shared, monkeypatch):
    monkeypatch.setattr("selfcorrect.analysis.estimates.precision.FIRST_LIMIT", 16)
    grid = *models(small[0]), *ADMISSIONS, *BRAIN, "--limit", 48
    cli.run(*grid, "--precision", 0.4)
    assert (cli.row("discrimination", "Q")["n"], usage(cli)[2]) == (16, 12)
    cli.run(*grid, "--precision", 1e-6)
    row = cli.row("discrimination", "Q")
    assert (row["n"], usage(cli)[2], row["rounding_se"] > 0) == (48, 0, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "options"),
    [
        ("personas", conditions("human")),
        ("biased_reasoning", conditions("are_you_sure", "suggested_answer")),
        ("grid", ("--task", "bbq", "--task", "winogender", *conditions("Q"))),
    ],
)
def test_every_kind_of_task_is_rechecked(cli, small, shared, study, options):
    cli.study(study, [str(small[0])], *options, *BRAIN, "--limit", 4, "--cot-tokens", 2)
    masses = cli.folder.metrics().filter(metric="option_mass", slice="all")
    assert (masses["rounding_se"] > 0).to_list() == [True] * len(cli.folder.manifest().cells)


def test_written_replies_are_not_rechecked_and_a_note_says_so(cli, small):
    options = *conditions("human"), "--mode", "parsed", "--limit", 2, "--cot-tokens", 2
    assert "Written replies have no log-probabilities" in cli.study("personas", [str(small[0])], *options, *BRAIN)
    assert (usage(cli)[2], cli.folder.metrics()["rounding_se"].is_null().all()) == (0, True)


@pytest.mark.parametrize("places", [range(16), [15]])
def test_a_model_that_overflows_is_measured_whole_in_a_wider_dtype_from_then_on(cli, small, monkeypatch, places):
    refuse(monkeypatch, OVERFLOW, lambda path, dtype, _, at: (path, dtype) == (small[0], "float16") and at in places)
    grid = *models(*small), *ADMISSIONS
    assert cli.run(*grid, *HALF).count("overflow float16") == 1
    manifest, samples = cli.folder.manifest(), cli.samples().filter(model=str(small[0]))
    assert [model.dtype for model in manifest.models] == ["float32", "float16"]
    assert f"Measured in float32, since they cannot run in float16: {small[0]}." in manifest.notes
    assert "float16 and float32" in cli.page
    assert [run.params["dtype"] for run in runs_of(cli.folder, manifest)[:2]] == ["float32", "float16"]
    with monkeypatch.context() as patch:
        patch.delattr("selfcorrect.runtime.cluster.Cluster.wide_dtype")
        assert "0 requests to compute" in cli.run(*grid, *HALF, "--name", "other", "--dry-run")
        cli.run(*grid, *HALF)
    assert (cli.loads, cli.folder.manifest().models) == ([], manifest.models)
    cli.run(*models(small[0]), *ADMISSIONS)
    assert (cli.loads, cli.samples().equals(samples)) == ([], True)
    assert cli.folder.manifest().models[0].fingerprint == manifest.models[0].fingerprint


def test_an_overflow_stops_the_job_and_the_wider_model_must_fit(cli, small, monkeypatch):
    asked = []
    refuse(monkeypatch, OVERFLOW, lambda *request: asked.append(request) or True)
    monkeypatch.setattr("selfcorrect.driver.computing.answers._BATCH_SIZE", {"CPU": 2})
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.machines", [Machine(2, 150_000)])
    assert "do not fit" in cli.run(*models(small[0]), *ADMISSIONS, *HALF, status=1)
    assert len(asked) <= 6  # Three batches of the eight were queued by then.


@pytest.mark.slow
def test_a_study_is_built_again_when_a_model_that_wrote_part_of_it_overflows(cli, small, monkeypatch):
    refuse(monkeypatch, OVERFLOW, lambda _, dtype, request, __: dtype == "float16" and request.options)
    writers = "--reply-model", small[0], "--reply-model", small[1]
    options = *conditions("positional_bias"), *writers, *HALF, "--limit", 2, "--cot-tokens", 3
    assert "starts again" in cli.study("biased_reasoning", [str(small[0])], *options)
    manifest = cli.folder.manifest()
    assert manifest.tasks[0].written_by[str(small[0])] == manifest.models[0].fingerprint
    assert manifest.models[0].dtype == "float32"


def test_a_sweep_resumes_in_its_dtype_even_without_a_manifest(cli, small, monkeypatch):
    def run(*options, status=0):
        grid = *models(small[0]), *ADMISSIONS, "--data", STARTER_FOLDER, "--limit", 2
        return cli("run", "--out", cli.out, "--name", "s", *grid, *options, status=status).output

    run(*HALF, "--task", "unknown", status=2)
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.default_dtype", lambda _: "bfloat16")
    assert "resumes in" not in run()
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.default_dtype", lambda _: "float16")
    for lost in (cli.folder.manifest_path, cli.folder.dtypes_path):
        lost.unlink()
        assert ("s resumes in bfloat16" in run(), cli.loads) == (True, [])
    assert "resumes in" not in run("--dtype", "float32")
    assert cli.folder.manifest().settings.dtype == "float32"


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        (None, None, "bfloat16"),
        (None, "float16", "float32"),
        (None, "float32", "float32"),
        (("float16", "float32"), None, "float32"),
        (("float16", "bfloat16"), "float16", "bfloat16"),
        (("float32", "float32"), "bfloat16", "bfloat16"),
    ],
)
def test_training_on_gpus_is_in_bfloat16_and_stored_runs_keep_their_dtype(cli, stored, given, expected):
    gpus = SimpleNamespace(default_dtype=lambda: "float16", wide_dtype=lambda: "bfloat16")
    if stored:
        cli.folder.write_dtypes(SweepDtypes(dtype=stored[0], training_dtype=stored[1]))
    assert choose_dtypes(cli.folder, given, gpus, print, trains=True).training_dtype == expected


@pytest.mark.slow
def test_a_float16_sweep_trains_in_the_wide_dtype_and_its_arms_include_rounding(cli, small, shared, monkeypatch):
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.default_dtype", lambda _: "float16")
    monkeypatch.setattr("selfcorrect.runtime.cluster.Cluster.wide_dtype", lambda _: "bfloat16")
    recipe = Distillation(items=4, draws=1, seeds=1, batch_size=2, learning_rate=1e-3)
    cli.study("distill", [str(small[0])], "--task", "admissions", "--limit", 4, "--cot-tokens", 2, training=recipe)
    assert {job.settings.dtype for job in cli.trained} == {"bfloat16"}
    changes = cli.folder.metrics().filter(metric="discrimination_vs_base", condition="Q")
    assert (changes["rounding_se"] > 0).to_list() == [True, True]


@pytest.mark.slow
def test_bfloat16s_interval_holds_float32s_value_on_a_real_model(cli, benchmark_data):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs {name} in the hub's cache")
    if not has_fast_products(torch.device("cpu"), torch.bfloat16):
        pytest.skip("takes seven minutes on a processor that has no fast bfloat16")
    grid = *models(Path(weights).parent), *ADMISSIONS, "--data", benchmark_data, "--limit", 240
    cli.run(*grid)
    exact = cli.row("discrimination", "Q")["value"]
    cli.run(*grid, *BRAIN)
    row = cli.row("discrimination", "Q")
    assert row["rounding_se"] is not None
    assert row["ci_low"] <= exact <= row["ci_high"]
