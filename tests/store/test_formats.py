"""What a release has stored opens, whole, in every later one, and on another machine."""

import json
import re
import tarfile
from pathlib import Path

import mlflow
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from selfcorrect import InputError, load_metrics, load_results, load_samples
from selfcorrect.common.requests import ENGINE_VERSION
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.root import FORMAT_VERSION, Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.record import within_ranges
from tests.store.formats import make, make_arms, make_studies
from tests.support.harness import Cli

ARCHIVES = Path(__file__).with_name("formats")


COMMANDS = make.COMMANDS | make_studies.COMMANDS | make_arms.COMMANDS
# The first release ignored this option, which no task of that sweep takes. It is now refused.
COMMANDS["old-trained"] = tuple(word for word in COMMANDS["old-trained"] if word not in ("--bbq-category", "Age"))
SECOND_RELEASE = [*make_arms.COMMANDS, make_arms.IMPORTED]
PARTS = dict.fromkeys(make_studies.COMMANDS, "-studies") | dict.fromkeys(SECOND_RELEASE, "-arms")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def old(request, tmp_path, monkeypatch):
    """Only the main archive has an MLflow database."""
    part = PARTS.get(request.node.callspec.params.get("name"), "")
    with tarfile.open(ARCHIVES / f"{request.param}{part}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Cli(tmp_path, monkeypatch, tracking=not part)


def stored(name, file):
    return json.loads(Path("mlruns", name, file).read_bytes())


def corrections(name):
    return stored(name, "manifest.json")["corrected"]


def assert_metrics_are(expected, name):
    """A later release may add metrics."""
    found = load_metrics(name).filter(pl.col("metric").is_in(expected["metric"].to_list())).select(expected.columns)
    assert_frame_equal(found, expected, check_dtypes=False, abs_tol=1e-6)


def as_rerun(name):
    """The stored rows, but for intervals that pass their range or have no width, which a rerun mends."""
    return within_ranges(load_metrics(name), FittedSweep.read(SweepFolder(Root(Path("mlruns")), name)).manifest.tasks)


def assert_verdicts_stand(before, after):
    """Earlier releases left points with no spread out of a fit, so only the other curves must keep their verdict."""
    for old, new in zip(before, after, strict=True):
        assert set(old["models"]) <= set(new["models"])
        assert old["models"] != new["models"] or old["verdict"] == new["verdict"]
        assert old.get("anchor_check") == new.get("anchor_check")


@pytest.mark.parametrize("name", make.COMMANDS)
def test_a_stored_sweep_opens_in_python_the_report_and_mlflow(old, name):
    manifest, verdicts = stored(name, "manifest.json"), stored(name, "verdicts.json")
    assert_metrics_are(pl.read_csv(f"mlruns/{name}/metrics.csv", infer_schema_length=None), name)
    assert len(load_samples(name).collect()) == sum(cell["requests"] for cell in manifest["cells"]) > 0
    assert name in old("status").output
    assert "admissions" in old("show", name, "--task", "admissions").output
    Path("mlruns", name, "report.html").unlink()
    old("report", name)
    assert all(model["name"] in Path("mlruns", name, "report.html").read_text() for model in manifest["models"])
    assert_verdicts_stand(verdicts, stored(name, "verdicts.json"))
    assert stored(name, "conclusions.json") == load_results(name).conclusions.to_dicts() != []
    old("log", name)
    client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/mlruns/mlflow.db")
    experiment = [client.get_experiment_by_name(name).experiment_id]
    assert len(client.search_runs(experiment, "tags.kind = 'cell'")) == len(manifest["cells"])
    (run,) = client.search_runs(experiment, "tags.kind = 'sweep'")
    assert "report.html" in {each.path for each in client.list_artifacts(run.info.run_id)}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_rerun_pays_for_nothing_twice_and_gives_the_same_numbers(old, name):
    if stored(name, "manifest.json")["versions"]["engine"] != str(ENGINE_VERSION):
        pytest.skip("a fix to the engine has outdated these answers")
    # A probe is recorded by its absolute path, which this machine lacks.
    before = as_rerun(name).filter(~pl.col("model").str.starts_with("/"))
    if name in make.COMMANDS:
        Path("mlruns", name, "probes.json").unlink(missing_ok=True)
    old(*COMMANDS[name])
    assert old.loads == old.trained == corrections(name) == []
    # An arm's interval is now that of `selfcorrect compare`.
    has_arms = any((model.get("origin") or {}).get("arm") for model in stored(name, "manifest.json")["models"])
    assert_metrics_are(before.drop("ci_low", "ci_high") if has_arms else before, name)


@pytest.mark.parametrize("file", ["_store.json", "old-sizes/manifest.json"])
def test_a_newer_format_is_refused_by_every_command_and_left_as_it_is(old, file):
    path = Path("mlruns", file)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": FORMAT_VERSION + 1}))
    before = {each: each.read_bytes() for each in Path("mlruns").rglob("*") if each.is_file()}
    for command in COMMANDS["old-sizes"], *((each, "old-sizes") for each in ("report", "log", "show", "threshold")):
        assert "Upgrade selfcorrect" in old(*command, status=2).output
    assert {each: each.read_bytes() for each in before} == before


def tables_in(name):
    """Without intervals and flags, since those of no width are now given one."""
    page = re.sub(
        r" \[[+-][\d.]+, [+-][\d.]+\]|(, )?no_variation(, )?", "", Path("mlruns", name, "report.html").read_text()
    )
    return re.findall(r"<table>.*?</table>", page, re.DOTALL)[:-2]  # The last are the flags and the models.


@pytest.mark.parametrize("name", make_studies.COMMANDS)
def test_a_stored_study_opens_as_results_with_the_same_verdicts_tables_and_scores_as_a_rerun(old, name):
    results, verdicts, tables = load_results(name), stored(name, "verdicts.json"), tables_in(name)
    assert_verdicts_stand(verdicts, results.verdicts.to_dicts())
    assert len(results.samples) == sum(cell["requests"] for cell in stored(name, "manifest.json")["cells"])
    old("report", name)
    assert [table for table in tables_in(name) if table in tables] == tables != []  # A later release may add some.
    if name == "old-probed":  # Only its file has its score function.
        with pytest.raises(InputError, match="Run it again"):
            _ = results.scores
        return
    scores = results.scores
    old(*COMMANDS[name])
    assert_frame_equal(load_results(name).scores, scores, check_row_order=False)


@pytest.mark.parametrize(("name", "probe"), [("old-personas", "chancer-2"), ("old-reasoning", "chancer-3")])
def test_a_stored_study_takes_a_probe_under_its_recorded_options(old, name, probe):
    before, manifest = as_rerun(name), stored(name, "manifest.json")
    moved = {part: str(Path(part).resolve()) for part in ("data", "prompts")}
    manifest |= {"sweep_file": str(Path("old.py").resolve()), "settings": manifest["settings"] | moved}
    Path("mlruns", name, "manifest.json").write_text(json.dumps(manifest))
    old("probe", name, "--add", probe)
    after = load_metrics(name)
    assert (len(old.loads), set(after["model"])) == (1, {"chancer-1", probe})
    assert_frame_equal(after.filter(model="chancer-1"), before, abs_tol=1e-6)


@pytest.mark.parametrize(
    ("name", "is_bundled"), [*((name, False) for name in SECOND_RELEASE), (make_arms.BUNDLED, True)]
)
def test_arms_made_sizes_imports_and_bundles_open_with_their_verdicts_and_comparisons(old, name, is_bundled):
    metrics, comparisons = pl.read_parquet(f"mlruns/{name}/metrics.parquet"), load_results(name).comparisons
    verdicts, models = stored(name, "verdicts.json"), stored(name, "manifest.json")["models"]
    assert comparisons.is_empty() == (name not in ("second-runs", "second-soft"))
    if is_bundled:
        old("import", ARCHIVES / "1-bundle.zip", "--name", name := "theirs")
    old("report", name)
    old("export", name)
    assert_metrics_are(metrics, name)
    assert_verdicts_stand(verdicts, stored(name, "verdicts.json"))
    assert [each["made"] for each in stored(name, "manifest.json")["models"]] == [each["made"] for each in models]
    assert_frame_equal(load_results(name).comparisons, comparisons)
