import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from selfcorrect.cli.main import main
from tests.support.harness import ROOT


@pytest.mark.parametrize("command", [["-m", "selfcorrect"], ["-m", "selfcorrect", "run"], [ROOT / "sweeps/grid.py"]])
def test_help_imports_nothing_heavy(command):
    result = subprocess.run([sys.executable, "-X", "importtime", *command, "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("Usage:")
    assert "Examples:" in result.stdout
    assert "click" in imported
    assert not imported & {"torch", "ray", "mlflow", "polars", "numpy"}


def test_help_names_every_study(cli):
    words = set(re.findall(r"\w+", cli("run", "--help").output.partition("Examples:")[0]))
    assert {path.stem for path in ROOT.glob("sweeps/*.py")} <= words


@pytest.mark.parametrize(
    ("source", "message"), [("x = 1", "never calls main()"), ("\n1 / 0", "line 2: ZeroDivisionError")]
)
def test_broken_sweep_file_gets_one_message(source, message, cli, tmp_path):
    (tmp_path / "own.py").write_text(source)
    assert message in cli("run", "own.py", status=2).stderr


@pytest.mark.parametrize("width", [50, 80])
@pytest.mark.parametrize("path", [[], ["grade"]])
def test_help_cuts_no_description_short(path, width):
    shown = "".join(CliRunner().invoke(main, [*path, "--help"], terminal_width=width).output.split())
    group = main.commands[path[0]] if path else main
    for name, command in group.commands.items():
        assert name + "".join(command.help.partition("\n\n")[0].split()) in shown


@pytest.mark.parametrize("arguments", [[], [ROOT / "sweeps/grid.py"]])
def test_run_help_puts_the_most_used_options_first(arguments, cli):
    flags = re.findall(r"^  (--[\w-]+)", cli("run", *arguments, "--help").output, re.MULTILINE)
    assert flags[:8] == ["--preset", "--model", "--task", "--condition", "--limit", "--out", "--name", "--dry-run"]
    assert len(flags) == len(set(flags)) > 30
