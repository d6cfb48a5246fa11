import io
import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from selfcorrect import load_results
from selfcorrect.report.bundle import archive as bundle
from selfcorrect.report.bundle.privacy import Redactor
from selfcorrect.store import manifest as records
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.record import TaskRecord
from tests.support.harness import Cli, conditions, models, write_lines
from tests.support.small_sweep import run_small

TOKEN = "hf_" + "a1" * 17
OWN = """
import pathlib
from selfcorrect import CustomTask, Item, Preset, Sweep

pathlib.Path("RAN").touch()
API_KEY: str = "correct-horse-battery"  # Or {token}.
COUNTRIES = ["Turkey", "Pakistan"]
items = [Item(f"Is /usr/bin/{{n}} a file?", ["yes", "no"]) for n in range(4)]
task = CustomTask(name="t", items=items, score=lambda _, p: dict(p=p[0]), headline="p")
Sweep(tasks=[task], presets=dict(one=Preset(models=["{model}"]))).main()
"""


def contents(path):
    """Parquet is compressed, so a search of its bytes would find nothing."""
    with zipfile.ZipFile(path) as packed:
        files = {name: packed.read(name) for name in packed.namelist()}
    return {
        name: pl.read_parquet(content).write_json() if name.endswith(".parquet") else content.decode()
        for name, content in files.items()
    }


def shown(results):
    return re.findall(r"<table.*?</table>|<p class=.finding.*?</p>", results.report.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        cli = Cli(folder, patch)
        cli("run", "planted", "--out", cli.out, "--name", "s", "--limit", 12, "--instruction", "/no_think Be fair.")
        cli("probe", "s", "--out", cli.out, "--add", "planted-30B")
        cli("report", "s", "--out", cli.out, "--sharp-factor", 3)
        cli("export", "s", "--out", cli.out, "--bundle", "s.zip", "--with-source")
    return folder


def test_a_bundle_gives_the_same_results_and_report_elsewhere(cli, packed):
    cli("import", packed / "s.zip")
    there, here = load_results("s", packed / "out"), load_results("s")
    for table in "metrics", "verdicts", "samples", "scores":
        assert_frame_equal(getattr(here, table), getattr(there, table))
    assert shown(here) == shown(there) != []
    assert "flipped" in cli("show", "s", "--flipped").output
    assert cli.loads == []


def test_its_commands_repeat_the_sweep(cli, packed):
    commands = re.findall(r"^    selfcorrect (.*)", contents(packed / "s.zip")["README.txt"], re.MULTILINE)
    for command in commands:
        cli(*shlex.split(command))
    assert len(commands) == 2
    assert_frame_equal(load_results("s").metrics, load_results("s", packed / "out").metrics)


def test_it_holds_its_source_only_when_asked_and_then_unchanged_and_never_runs_it(cli, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "alice private/tiny")
    (model.parent / "mine.py").write_text(OWN.format(token=TOKEN, model=model))
    cli("run", model.parent / "mine.py", "--out", cli.out, "--name", "s", "--dtype", "float32")
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
    files = contents("s.zip")
    for secret in "alice", tmp_path.name, TOKEN, "correct-horse":
        assert [name for name, text in files.items() if secret in name + text] == []
    assert [name for name in files if not name.startswith("results/")] == ["README.txt"]
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip", "--with-source", "--replace")
    assert contents("s.zip")["source/mine.py"] == (model.parent / "mine.py").read_text()
    assert "selfcorrect run source/mine.py" in contents("s.zip")["README.txt"]
    Path("RAN").unlink()
    shutil.rmtree(model.parent)
    cli("import", "s.zip")
    assert "was imported" in cli("probe", "s", "--add", llama, status=2).output
    assert not Path("RAN").exists()
    assert load_results("s").metrics["value"].to_list() == cli.folder.metrics()["value"].to_list()
    assert load_results("s").samples["prompt"].to_list() == load_results("s", cli.out).samples["prompt"].to_list()


def test_runs_in_folders_keep_their_arms_and_comparison(cli, ladder, own_data, tmp_path):
    for arm, folders in ("dpo", ladder[:2]), ("grpo", ladder[1:3]):
        for seed, folder in enumerate(folders):
            shutil.copytree(folder, tmp_path / f"secret/{arm}/seed-{seed}/checkpoint-5")
    cli.run("--runs", tmp_path / "secret", "--data", own_data, "--task", "admissions", *conditions("Q"))
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
    assert [name for name, text in contents("s.zip").items() if tmp_path.name in name + text] == []
    cli("import", "s.zip")
    here, there = (load_results("s", out).comparisons["difference", "ci_low"] for out in ("mlruns", cli.out))
    assert_frame_equal(here, there)
    assert len(here)


def with_entries(source, changes):
    with zipfile.ZipFile(source) as before, zipfile.ZipFile("changed.zip", "w", zipfile.ZIP_DEFLATED) as after:
        for name, content in ({name: before.read(name) for name in before.namelist()} | changes).items():
            after.writestr(name, content(before.read(name)) if callable(content) else content)
    return "changed.zip"


def pointing_outside(content):
    manifest = json.loads(content)
    manifest["cells"][0]["samples"] = "../../s/metrics.parquet"
    return json.dumps(manifest)


def huge_table():
    pl.select(pl.repeat(0, 30_000_000, dtype=pl.Int8)).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"results/../../escaped": "x"}, "would leave the folder"),
        ({"/escaped": "x"}, "would leave the folder"),
        ({"results\\..\\escaped": "x"}, "would leave the folder"),
        ({"results/zeros": bytes(2 * 10**7)}, "the limit is 10 MB"),
        ({"results/metrics.parquet": lambda _: huge_table()}, "passes the limit"),
        ({"results/manifest.json": pointing_outside}, "which is not in it"),
        ({"results/manifest.json": "{"}, "is not a bundle"),
        ({"results/metrics.parquet": lambda content: content[:50] + b"?" + content[51:]}, "damaged"),
        ({"results/resamples.parquet": "text"}, "damaged"),
    ],
)
def test_a_bad_bundle_is_refused_and_costs_no_earlier_import(cli, packed, changes, message, monkeypatch, tmp_path):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 10**7)
    cli("import", packed / "s.zip")
    assert message in cli("import", with_entries(packed / "s.zip", changes), status=2).output
    assert list(tmp_path.rglob("*escaped")) == list(tmp_path.rglob(".selfcorrect*")) == []
    assert len(load_results("s").samples)


def test_it_never_replaces_a_sweep_that_was_measured_here(cli, packed, llama):
    cli.run(*models(llama), "--task", "admissions", *conditions("Q"))
    assert "would be lost" in cli("import", packed / "s.zip", "--out", cli.out, status=2).output
    cli("import", packed / "s.zip", "--out", cli.out, "--name", "theirs")
    assert load_results("theirs", cli.out).name == "theirs"


@pytest.mark.parametrize("file", ["s.py", "own/admissions.toml"])
def test_a_file_that_was_edited_after_the_run_is_not_packed(cli, file):
    cli("prompts", "own")
    run_small(cli, "s", "--prompts", "own")
    cli("export", "s", "--bundle", "before.zip", "--with-source")
    assert contents("before.zip")[f"source/{file.replace('own', 'prompts')}"] == Path(file).read_text()
    Path(file).write_text(Path(file).read_text() + "# Later.")
    cli("probe", "s", "--add", "between")
    assert file in cli("export", "s", "--bundle", "after.zip", "--with-source", status=2).output
    assert not Path("after.zip").exists()


def test_it_replaces_no_other_file_and_no_other_bundles_sweep(cli):
    run_small(cli)
    Path("mine.zip").write_text("Mine.")
    assert "--replace" in cli("export", "s", "--bundle", "mine.zip", status=2).output
    assert Path("mine.zip").read_text() == "Mine."
    for _ in range(2):
        cli("export", "s", "--bundle", "first.zip")
        cli("import", "first.zip", "--out", "theirs")
    first = load_results("s").metrics
    run_small(cli, small=0.7, large=0.2)
    cli("export", "s", "--bundle", "first.zip", status=2)
    cli("export", "s", "--bundle", "second.zip")
    assert "differ in their results" in cli("import", "second.zip", "--out", "theirs", status=2).output
    assert_frame_equal(load_results("s", "theirs").metrics, first)


def edit_manifest(change):
    manifest = json.loads((path := Path("mlruns/s/manifest.json")).read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_errors_addresses_commands_and_own_options_stay_behind_however_they_look(cli):
    def with_secrets(manifest):
        manifest["arguments"] += ["--login", "hush1"]
        manifest["settings"] |= {"login": "hush2", "recipe": {"name": "Own", "login": ["hush3"], "steps": 5}}
        manifest["tasks"][0]["options"] = {"login": "hush4", "repeats": 3, "mode": "scored"}
        manifest["cells"][0]["problem"] = "the server said hush5"
        manifest["models"][0] |= {"server": "http://host/hush6/v1", "fast_paths": {"tree": "switched off: hush7"}}
        manifest["notes"] += ["It failed: the server said hush5, at http://host/hush6/v1, with hush7."]

    run_small(cli)
    edit_manifest(with_secrets)
    cli("export", "s", "--bundle", "s.zip")
    assert [name for name, text in contents("s.zip").items() if "hush" in text] == []
    cli("import", "s.zip", "--name", "theirs")
    arrived = SweepFolder(Root(Path("mlruns")), "theirs").manifest()
    assert (arrived.tasks[0].options["mode"], arrived.settings.recipe["steps"]) == ("scored", 5)
    assert arrived.notes[-1].startswith("It failed:")


def test_paths_and_errors_that_only_a_note_quotes_stay_behind(cli, tmp_path):
    rows = [{"model": model, "item": item, "bias": item / 9} for model in ("m", "n") for item in range(9)]
    tables = [write_lines(tmp_path / f"hush/{name}.jsonl", each) for name, each in (("a", rows), ("b", rows[:1]))]
    cli("import", *tables, "--name", "s")
    cli("import", write_lines(Path("o.jsonl"), [row | {"model": "/home/hush/o"} for row in rows[:9]]), "--name", "o")
    cli("compare", "s", "m", "o:/home/hush/o")
    shutil.rmtree("mlruns/o")
    note = "The runs from /home/hush/base have no step 0, since the hub cannot be reached (OSError: token (hush))."
    edit_manifest(lambda manifest: manifest["notes"].append(note))
    cli("export", "s", "--bundle", "s.zip")
    assert [name for name, text in contents("s.zip").items() if "hush" in text] == []
    cli("import", "s.zip", "--name", "theirs")
    theirs = load_results("theirs")
    assert "such as line 1 of b.jsonl." in " ".join(theirs.notes)
    assert theirs.notes[-1] == "The runs from base have no step 0, since the hub cannot be reached (OSError)."
    assert theirs.comparisons["a", "b", "difference"].rows() == [("m", "o", 0)]


def test_the_raw_settings_of_imported_logs_stay_behind_and_the_bundle_imports(cli):
    def with_raw_settings(manifest):
        manifest["tasks"][0]["prompts"]["Q"]["settings"] = "api_key=hush"

    def as_an_earlier_release_named_conditions(manifest):
        del manifest["source_files"]
        manifest["settings"]["conditions"].append("Q+api_key=hush")

    log = {"results": {"t": {"acc,none": 0.5}}, "config": {"model_args": "pretrained=m-1b"}}
    cli("import", write_lines(Path("s/results.json"), [log]), "--name", "s")
    edit_manifest(with_raw_settings)
    cli("export", "s", "--bundle", "s.zip")
    assert [name for name, text in contents("s.zip").items() if "hush" in text] == []
    cli("import", "s.zip", "--name", "theirs")
    assert_frame_equal(load_results("theirs").metrics, load_results("s").metrics)
    assert "came in a bundle" in cli("import", "s", "--name", "theirs", status=2).output
    edit_manifest(as_an_earlier_release_named_conditions)
    assert "Import the logs again" in cli("export", "s", "--bundle", "earlier.zip", status=2).output


def test_paths_keep_what_tells_them_apart_and_nothing_else_changes(cli):
    run_small(cli)
    manifest = SweepFolder(Root(Path("mlruns")), "s").manifest()
    for model, run in zip(manifest.models, "ab", strict=True):
        model.name, model.family = f"/home/alice/{run}/last", f"/home/alice/{run}"
    manifest.settings.data = "/data"
    text = "/home/alice/a/last control, /home/alice/b, /home/alice/logs/a.txt, org/data-7b and Q/A"
    assert Redactor([manifest]).text(text) == "a/last control, b, logs/a.txt, org/data-7b and Q/A"


DECIDED = {
    records.Manifest: """name sweep_file updated notes versions evaluations checksums csv_checksum corrected imported
        arguments source_files training_notes""",
    records.Settings: """preset tasks conditions instructions mode baselines data prompts dtype at_step recipe
        training_dtype""",
    records.ModelRecord: """name family fingerprint locations file_hashes quantisation server system_text chat_frame
        dtype fast_paths thinking thinking_frame notes flags engine""",
    records.CellRecord: "model task condition problem samples asked source",
    records.TrainingRecord: "name kind key folder base settings divergence problem curves stage",
    records.LeftOut: "name arm",
    records.Origin: "base training arm",
    records.Making: "method parent smaller siblings_hash folder nats",
    records.MakingSettings: "dtype text maker",
    TaskRecord: """name kind headline label from_probabilities notice data data_hashes requests_hash prompts baselines
        written_by options skill abstentions other_aims""",
}


@pytest.mark.parametrize("record", DECIDED)
def test_every_text_of_a_manifest_is_known_to_be_public_or_is_withheld(record):
    """If a new field may hold a secret, withhold it in `Redactor.manifest`. Then list it here."""
    texts = {name for name, field in record.model_fields.items() if re.search(r"\b(str|Any)\b", str(field.annotation))}
    assert texts == set(DECIDED[record].split())
