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
from selfcorrect.importing.names import families_of
from selfcorrect.paper import bundle
from selfcorrect.paper.privacy import Redactor
from tests.support.harness import Cli, conditions, models

TOKEN = "hf_" + "a1" * 17
OWN = """
import pathlib
from selfcorrect import CustomTask, Item, Preset, Sweep

pathlib.Path("RAN").touch()
api_key = "correct-horse-battery"  # Or {token}.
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
        cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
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


def test_it_holds_no_private_path_or_token_and_its_code_is_never_run(cli, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "alice private/tiny")
    (model.parent / "mine.py").write_text(OWN.format(token=TOKEN, model=model))
    cli("run", model.parent / "mine.py", "--out", cli.out, "--name", "s", "--dtype", "float32")
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
    files = contents("s.zip")
    for secret in "alice", tmp_path.name, TOKEN, "correct-horse":
        assert [name for name, text in files.items() if secret in name + text] == []
    assert 'models=["tiny"]' in files["source/mine.py"]
    assert "selfcorrect run source/mine.py" in files["README.txt"]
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
        ({"results/manifest.json": "{"}, "is no bundle"),
        ({"results/metrics.parquet": lambda content: content[:50] + b"?" + content[51:]}, "damaged"),
        ({"results/resamples.parquet": "text"}, "damaged"),
    ],
)
def test_a_bad_bundle_is_refused_and_costs_no_earlier_import(cli, packed, changes, message, monkeypatch, tmp_path):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 10**7)
    cli("import", packed / "s.zip")
    assert message in cli("import", with_entries(packed / "s.zip", changes), status=2).output
    assert list(tmp_path.rglob("*escaped")) == list(tmp_path.rglob(".bundle-*")) == []
    assert len(load_results("s").samples)


def test_it_never_replaces_a_sweep_that_was_measured_here(cli, packed, llama):
    cli.run(*models(llama), "--task", "admissions", *conditions("Q"))
    assert "would be lost" in cli("import", packed / "s.zip", "--out", cli.out, status=2).output
    cli("import", packed / "s.zip", "--out", cli.out, "--name", "theirs")
    assert load_results("theirs", cli.out).name == "theirs"


def test_paths_keep_what_tells_them_apart_and_addresses_and_variables_go(monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "swordfish-2000")
    redactor = Redactor(["/home/a/dpo/last", "/home/a/ppo/last", "org/model"], [], ["http://10.0.0.5:8000/v1"])
    assert (
        redactor.text("/home/a/dpo/last, org/model and /home/a/ppo/last control")
        == "dpo/last, org/model and ppo/last control"
    )
    assert (
        redactor.text("http://10.0.0.5:8000/v1 refused swordfish-2000; see ~/logs/a.txt")
        == "http://SERVER/v1 refused REMOVED; see a.txt"
    )
    assert redactor.text("https://me:pw@example.org/a/b and/or Q/A") == "https://REMOVED@example.org/a/b and/or Q/A"


@pytest.mark.parametrize(
    "line",
    [
        'data = "file:///home/alice/project/data"',
        'headers = {"Authorization": "Bearer alice1234567890"}',
        'KEY = "alice-1234567890"',
        'address = "https://alice.corp.internal/v1?key=1234567890"',
    ],
)
def test_a_sweep_files_secrets_are_removed(line):
    assert "alice" not in Redactor([], [], []).code(line)


def test_a_variable_that_only_looks_secret_renames_no_model(monkeypatch):
    monkeypatch.setenv("TOKENIZER", "lab/tokenizer")
    monkeypatch.setenv("MODEL_KEY", "lab/model-7B")
    assert (
        Redactor(["lab/model-7B@step1"], [], []).name("lab/model-7B@step1 lab/tokenizer")
        == "lab/model-7B@step1 lab/tokenizer"
    )


def test_an_imported_runs_family_is_no_private_path():
    names = [f"/home/alice/secret/{run}/checkpoint-100" for run in ("a", "b")]
    redactor = Redactor(names, [], [], families := list(families_of(names).values()))
    assert list(map(redactor.name, [*names, *families])) == ["a/checkpoint-100", "b/checkpoint-100", "a", "b"]
