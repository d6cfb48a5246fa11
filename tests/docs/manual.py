"""Finds the manual's commands and examples, and replaces the models and data that they would download."""

import re
import shlex

from selfcorrect.models.contents import FolderFiles
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.tasks.data import DataSource
from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def commands_in(page):
    """Yield the arguments of each command on a page, as `selfcorrect` would take them."""
    text = "".join(examples_in(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^(?:selfcorrect |(?:ray job submit )?sweeps/\w+\.py).*", text, re.MULTILINE):
        first, *rest = shlex.split(line.removeprefix("ray job submit ").partition(" > ")[0], comments=True)
        yield rest if first == "selfcorrect" else ["run", str(ROOT / first), *(word for word in rest if word != "--")]


def examples_in(page, language):
    """Return the text of each code block on a page that is marked with this language, which may be empty."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for marked, text in blocks if marked == language]


def all_commands(group, path="selfcorrect"):
    yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from all_commands(command, f"{path} {name}")


def stand_in(patch, folder_of):
    """Replace each hub model by `folder_of(repository, revision)`, and the benchmarks by the starter items."""
    patch.setattr("selfcorrect.models.hub.find", lambda *name: FolderFiles.read(folder_of(*name)))
    patch.setattr("selfcorrect.models.hub.step_branches", lambda _: ["step_10"])
    patch.setattr(DataSource, "__init__", lambda self, *_, init=DataSource.__init__: init(self, *[STARTER_FOLDER] * 2))
