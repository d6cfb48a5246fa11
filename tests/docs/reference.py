"""Writes the two pages of reference from the code: `python -m tests.docs.reference`."""

import inspect
import re

import click

import selfcorrect
from selfcorrect import study
from selfcorrect.cli.main import main
from tests.docs.manual import all_commands
from tests.support.harness import ROOT

MADE = "`python -m tests.docs.reference` makes this page from the code. The [glossary](glossary.md) explains its terms."


def _command(path, command, context):
    lines = [f"## `{path}`", "", " ".join(inspect.cleandoc(command.help).split("\n\n")[0].split()), ""]
    arguments = [each.make_metavar(context) for each in command.params if isinstance(each, click.Argument)]
    if arguments:
        lines += [f"Its arguments are `{' '.join(arguments)}`.", ""]
    options = [each for each in command.params if isinstance(each, click.Option)]
    if command.name == "plan":
        lines += ["It also takes every option of `selfcorrect run`.", ""]
        options = [each for each in options if each.name not in {one.name for one in main.commands["run"].params}]
    if options:
        lines += ["| Option | Meaning |", "|---|---|"]
    for option in options:
        flag, meaning = (" ".join(part.split()).replace("|", "\\|") for part in option.get_help_record(context))
        owner = getattr(option, "group", "")
        if owner.startswith("For "):
            meaning = f"{owner}: {meaning}"
        lines.append(f"| `{flag}` | {meaning} |")
    return "\n".join(lines).strip()


def commands():
    leaves = [(path, each) for path, each in all_commands(main) if not isinstance(each, click.Group)]
    return (
        "\n\n".join(["# Commands", MADE, *(_command(path, each, click.Context(each)) for path, each in leaves)]) + "\n"
    )


def _signature(value):
    if isinstance(value, type) and issubclass(value, Exception | selfcorrect.Results):
        return ""
    parts = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    shown = inspect.Signature([each.replace(annotation=each.empty) for each in parts])
    return re.sub(r"<[^>]*>", "...", str(shown))


def _described(name, value, heading):
    text = inspect.cleandoc(value.__doc__ or "")
    text = "" if text.startswith(f"{value.__name__}(") else text  # A dataclass makes one up from its fields.
    about, *rest = re.split(r"\n\n(?=(?:Args|Attributes|Raises):)", text, maxsplit=1)
    signature = _signature(value)
    parts = [
        f"{heading} `{name}`",
        f"`{name}{signature}`" if signature else "",
        about,
        *(f"```text\n{each}\n```" for each in rest),
    ]
    return "\n\n".join(filter(None, parts))


def python():
    parts = ["# Python names", MADE]
    for module in selfcorrect, study:
        parts.append(f"## From `{module.__name__}`")
        for name in sorted(module.__all__):
            parts.append(_described(name, value := getattr(module, name), "###"))
            for member, each in vars(value).items() if value in (selfcorrect.Sweep, selfcorrect.Results) else ():
                if member[0] != "_" and inspect.isfunction(each):
                    parts.append(_described(f"{name}.{member}", each, "####"))
                elif member[0] != "_" and hasattr(each, "func"):
                    parts.append(f"#### `{name}.{member}`\n\n{inspect.getdoc(each)}")
    return "\n\n".join(parts) + "\n"


PAGES = {ROOT / "docs/reference-commands.md": commands, ROOT / "docs/reference-python.md": python}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
