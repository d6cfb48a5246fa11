"""A program that follows the manual keeps working.

Every command in the manual is checked against the command line. The quick ones are run, as is every Python example.
"""

import re
import runpy
import shutil
import tarfile
import zlib

import click
import openpyxl
import pytest

from selfcorrect.cli.main import main
from selfcorrect.cli.sweep_files import find_sweep_file, load_sweep
from tests.docs.manual import PAGES, TUTORIAL, commands_in, examples_in, stand_in
from tests.support.harness import ROOT, Cli, write_lines
from tests.support.tiny import save_model

# These commands are only parsed, because they ask many items, train, need a server or compile a model.
LONG = re.compile(
    r"^run (?!.*--dry-run).*(--limit|--preset (?!quick)|rlhf|distill\.py|--served)|^probe .*--(make|check)"
    r"|^check (?!.*--no-compile)"
)


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands_in(page)], ids=lambda words: words[0])
def test_documented_command_has_real_options_and_presets(words, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)  # The files are the reader's.
    command, words = main, list(words)
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    options = command.make_context(command.name, words).params
    if options.get("preset"):
        assert options["preset"] in load_sweep(find_sweep_file(options["file"] or "grid")).presets


def any_of(folders):
    return lambda *name: folders[zlib.crc32(str(name).encode()) % len(folders)]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """Create the files and stored sweeps that the manual assumes its reader has."""
    folder, models = tmp_path_factory.mktemp("reader"), tmp_path_factory.mktemp("hub")
    small = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    folders = [save_model(models / str(size), intermediate_size=size, **small) for size in (8, 32, 128)]
    (folder / "effects.csv").write_text("task,size,effect,se\n" + "".join(f"a,{2**n}B,{n},0.1\n" for n in range(6)))
    (folder / "predictions.csv").write_text("category,example_id,predicted_index\nAge,0,1\nAge,1,2\n")
    write_lines(folder / "replies.jsonl", [{"response": "The answer is (B)."}])
    (folder / "answers.csv").write_text(*examples_in(ROOT / "docs/importing.md", ""))
    (folder / "loans.toml").write_text(*examples_in(ROOT / "docs/own.md", "toml"))
    (folder / "cases.csv").write_text("income,amount\n30000,5000\n60000,9000\n")
    book = openpyxl.Workbook()
    for row in ["question", "A", "B", "answer"], ["Which is larger?", "One", "Two", "B"]:
        book.active.append(row)
    book.save(folder / "questions.xlsx")
    for arm, model in ("dpo", folders[0]), ("grpo", save_model(models / "other", intermediate_size=8, seed=1, **small)):
        shutil.copytree(model, folder / f"runs/{arm}/checkpoint-1")
    with tarfile.open(ROOT / "tests/driver/importing/logs.tar.xz") as archive:
        archive.extractall(models, filter="data")
    shutil.move(models / "logs/lm-eval", folder / "lm-eval-results")
    with pytest.MonkeyPatch.context() as patch:
        stand_in(patch, any_of(folders))
        cli = Cli(folder, patch)
        for preset in ("quick", "small", "olmo2", "around-22b"):
            cli("run", "--preset", preset, "--task", "bbq", "--limit", 4, "--cot-tokens", 2)
        cli("run", "--runs", "runs", "--name", "mine", "--task", "bbq", "--limit", 4, "--cot-tokens", 2)
    return folder, folders


def quick_commands(page):
    return [words for words in commands_in(page) if not LONG.search(" ".join(words))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if quick_commands(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_quick_commands_run_in_their_order(page, readers_folder, cli, tmp_path, monkeypatch):
    shutil.copytree(readers_folder[0], tmp_path, symlinks=True, dirs_exist_ok=True)
    stand_in(monkeypatch, any_of(readers_folder[1]))
    for words in quick_commands(page):
        assert cli(*words).stdout, words


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [pytest.param(source, id=page.name) for page in PAGES for source in examples_in(page, "python")]
)
def test_python_examples_run(source, cli, tmp_path, monkeypatch):
    model = save_model(tmp_path / "runs/7b/final", num_hidden_layers=1, max_position_embeddings=8192)
    stand_in(monkeypatch, lambda *_: model)
    (tmp_path / "example.py").write_text(source)
    if ".main()" in source:
        assert cli("run", "example.py", "--limit", 4, "--cot-tokens", 2).stdout
    else:
        runpy.run_path("example.py")
