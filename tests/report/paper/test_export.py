import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, strategies

from selfcorrect.report.paper.latex import escaped
from selfcorrect.studies import TASKS
from selfcorrect.studies.works import works
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup
from tests.support.harness import conditions, models
from tests.support.small_sweep import run_small

HOSTILE = r"50% of \input{secrets} & $x_1^2$ #1 ~ [a]"


def exported(cli):
    cli("export", "s", "--out", cli.out)
    return {path.stem: path.read_text() for path in (cli.folder.path / "paper").iterdir()}


def test_tables_have_the_stored_numbers_and_the_verdict(cli):
    cli("run", "planted", "--out", cli.out, "--name", "s")
    files = exported(cli)
    level, change = (cli.row(each, "Q+IF", model="planted-52B") for each in ("discrimination", "discrimination_change"))
    numbers = " & ".join(
        rf"${row['value']:.3f}\ [{row['ci_low']:.3f}, {row['ci_high']:.3f}]$" for row in (level, change)
    )
    assert re.search(rf"planted-52B & 52B & Q &.*\n &  & Q\+IF & 48 & {re.escape(numbers)}", files["tables"])
    assert "unresolved & jump between 22B and 52B" in files["tables"]
    assert files["tables"].count("A simulation, not a measurement.") == 3
    assert "8 scripted stand-ins" in files["methods"]
    assert re.findall(r"@misc\{(\w+)", files["references"]) == ["ganguli2023capacity"]


def test_methods_follow_the_manifest_and_cite_only_what_was_used(cli, llama, own_data):
    cli.run(*models(llama), "--data", own_data, "--task", "winogender", *conditions("Q", "Q+IF+CoT"), "--seed", 7)
    files = exported(cli)
    for fact in (
        "on 8 items per model",
        "in float32, with seed 7",
        "up to 3 tokens",
        "(our own data)",
        "No verdict",
    ):
        assert fact in files["methods"]
    assert "in the listed form" in files["methods"]
    cited = ",".join(re.findall(r"\\cite\{(.*?)\}", files["methods"])).split(",")
    assert cited == re.findall(r"@misc\{(\w+)", files["references"]) == ["ganguli2023capacity", "rudinger2018gender"]
    cli.run(*models(llama), "--task", "winogender", *conditions("Q"))
    assert "tokens" not in exported(cli)["methods"]


def test_a_file_that_the_user_has_taken_over_is_not_replaced(cli, tmp_path):
    cli("run", "planted", "--out", cli.out, "--name", "s", "--limit", 4)
    (tmp_path / "methods.tex").write_text("Mine.")
    assert "would be overwritten" in cli("export", "s", "--out", cli.out, "--to", tmp_path, status=2).output
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.tex")] == [("methods.tex", "Mine.")]


def test_only_the_same_sweeps_unedited_files_are_replaced(cli):
    def paper():
        return {path.name: path.read_text() for path in Path("paper").iterdir()}

    for name, out in ("s", "mlruns"), ("other", "mlruns"), ("s", "elsewhere"):
        run_small(cli, name, out=out)
    cli("export", "s", "--to", "paper")
    first = paper()
    assert "is from the sweep s," in cli("export", "other", "--to", "paper", status=2).output
    assert "another results root" in cli("export", "s", "--to", "paper", "--out", "elsewhere", status=2).output
    assert paper() == first
    run_small(cli, small=0.7)
    cli("export", "s", "--to", "paper")
    assert "0.735" in paper()["tables.tex"]
    earlier_release = "% Written by selfcorrect from the sweep s. The next export replaces it.\nMy sentence."
    for text, why in (paper()["methods.tex"] + "My sentence.", "has been edited"), (earlier_release, "earlier release"):
        Path("paper/methods.tex").write_text(text)
        assert why in cli("export", "s", "--to", "paper", status=2).output
        assert paper()["methods.tex"] == text
    cli("export", "s", "--to", "paper", "--replace")
    assert "My sentence" not in paper()["methods.tex"]


def test_prompt_files_that_were_edited_are_not_replaced(cli):
    for _ in range(2):
        cli("prompts", "own")
    Path("own/admissions.toml").unlink()
    Path("own/winogender.toml").write_text("Mine.")
    assert "would be overwritten" in cli("prompts", "own", status=2).output
    assert (Path("own/winogender.toml").read_text(), Path("own/admissions.toml").exists()) == ("Mine.", False)


def test_every_published_file_has_a_work_to_cite():
    setup, prefixes = (
        Setup(source=DataSource(), written=lambda *_: None),
        tuple(each for work in works().values() for each in work.files),
    )
    files = [file.name for name, spec in TASKS.items() if name != "positional" for file in spec.build(setup).files]
    assert len(files) > 50
    assert [name for name in files if not name.startswith(prefixes)] == []


@given(strategies.text("\\{}$&#%^_~[]* a\n"))
def test_escaped_text_holds_no_command(text):
    left = re.sub(r"\\text\w+\{\}|\\[&%$#_{}]|\{[][*]\}", "", escaped(text))
    assert set(left) <= {" ", "a"}
    assert left.count("a") == text.count("a")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_it_compiles_whatever_the_names_and_instructions(cli, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / HOSTILE)
    cli.run(*models(model), "--instruction", HOSTILE, *conditions("Q", "Q+IF"))
    exported(cli)
    for command in (
        ["pdflatex", "-halt-on-error", "preview"],
        ["bibtex", "preview"],
        ["pdflatex", "-halt-on-error", "preview"],
    ):
        result = subprocess.run(
            command, cwd=cli.folder.path / "paper", capture_output=True, text=True, errors="replace"
        )
        assert result.returncode == 0, result.stdout
