"""Finds the commands in the manual, and those of the command line."""

import re
import shlex

from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_in(page):
    """The arguments of each, as `selfcorrect` would take them."""
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"^(?:selfcorrect |(?:ray job submit )?sweeps/\w+\.py).*", text, re.MULTILINE):
        first, *rest = shlex.split(line.removeprefix("ray job submit ").partition(" > ")[0], comments=True)
        yield rest if first == "selfcorrect" else ["run", str(ROOT / first), *(word for word in rest if word != "--")]


def all_commands(group, path="selfcorrect"):
    yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from all_commands(command, f"{path} {name}")
