"""Sweeps of earlier releases load as today's records, with the metrics that their tables hold."""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from selfcorrect import load_metrics, load_results
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import stored_sweeps
from selfcorrect.store.upgrade import upgraded_manifest

ARCHIVES = Path(__file__).with_name("formats")


def unpack(archive, to):
    with tarfile.open(archive) as file:
        file.extractall(to, filter="data")
    return to


def assert_every_sweep_loads_unchanged(root):
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    folders = stored_sweeps(Root(root))
    assert folders
    for folder in folders:
        stored = pl.read_parquet(folder.path / "metrics.parquet")
        for loaded in load_metrics(folder.name, root), load_results(folder.name, root).metrics:
            assert_frame_equal(loaded.select(stored.columns), stored, check_exact=True)
        manifest = folder.manifest()
        assert folder.metrics_for_analysis(manifest)["value"].equals(stored["value"])
        assert all(task.guide.title for task in manifest.tasks)
        assert all(model.dtype for model in manifest.models if model.has_dtype)
        # A manifest that is stored again, as in a bundle, needs no second upgrade.
        assert upgraded_manifest(json.loads(text := manifest.model_dump_json())).model_dump_json() == text
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("archive", sorted(path.name for path in ARCHIVES.glob("*.tar.xz")))
def test_the_sweeps_of_every_release_give_the_metrics_that_they_stored(archive, tmp_path):
    assert_every_sweep_loads_unchanged(unpack(ARCHIVES / archive, tmp_path) / "mlruns")


def test_real_models_stored_by_df30a4c_give_the_metrics_that_they_stored(benchmark_data, tmp_path):
    if not (archive := benchmark_data / "stored/bbq-smollm3-olmo2.tar.xz").exists():
        pytest.skip("needs the stored answers of SmolLM3 and OLMo 2")
    assert_every_sweep_loads_unchanged(unpack(archive, tmp_path))


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    root = unpack(ARCHIVES / "1-studies.tar.xz", tmp_path_factory.mktemp("first")) / "mlruns"
    return lambda name: json.loads((root / name / "manifest.json").read_bytes())


def test_each_task_gets_its_own_options_from_the_settings_of_the_first_release(first_release):
    options = upgraded_manifest(first_release("old-personas")).options_of("personas")
    assert options.items() >= {"datasets": ["anatomy"], "mode": "parsed", "temperature": 1.0, "repeats": 2}.items()
    assert "bbq_categories" not in options
    assert [task.has_own_code for task in upgraded_manifest(first_release("old-probed")).tasks] == [False, True]


def test_a_16_bit_sweep_of_the_first_release_keeps_its_dtypes_and_says_that_it_has_no_rechecks(first_release):
    stored = first_release("old-rlhf")
    assert not any(model.notes for model in upgraded_manifest(stored).models)
    stored["settings"]["dtype"] = "bfloat16"
    manifest = upgraded_manifest(stored)
    assert manifest.settings.dtypes.training_dtype == "bfloat16"
    assert all(model.dtype == "bfloat16" and "16-bit rounding" in model.notes[-1] for model in manifest.models)


def test_a_command_from_before_wordings_repeats_the_sweep_with_one(first_release):
    manifest = upgraded_manifest(first_release("old-rlhf") | {"arguments": ["grid"]})
    assert manifest.arguments == ["grid", "--wordings", "1"]
