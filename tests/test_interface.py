"""Programs written against a release keep working, so a line may enter interface.txt and never leave it."""

import inspect
from pathlib import Path

import selfcorrect
from selfcorrect import study
from selfcorrect.cli.main import main
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.config.options import GROUPS
from tests.docs.manual import all_commands
from tests.support.harness import ROOT

RESULTS = "name", "path", "report", "metrics", "notes"


def is_called(value):
    """Errors are caught, and results are returned."""
    return not (isinstance(value, type) and issubclass(value, Exception | selfcorrect.Results))


def interface():
    public = {name: getattr(selfcorrect, name) for name in selfcorrect.__all__}
    public |= {f"study.{name}": getattr(study, name) for name in study.__all__}
    yield from public.keys() - (callables := {name: each for name, each in public.items() if is_called(each)}).keys()
    yield from (f"Results.{name}" for name in [*vars(selfcorrect.Results), *RESULTS] if not name.startswith("_"))
    yield from (f"Sweep.run({name}=)" for group in GROUPS for name in group.options())
    for name, value in (callables | {"Sweep.main": selfcorrect.Sweep.main}).items():
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            position = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({position}{each.name}{'=' * (each.default is not each.empty)})"
    for path, command in all_commands(main):
        yield from (f"{path} {name}" for each in command.params for name in [*each.opts, *each.secondary_opts])
    for file in sorted(ROOT.glob("sweeps/*.py")):
        yield from (f"selfcorrect run {file.stem} --preset {name}" for name in load_sweep(file).presets)


def test_the_interface_is_the_recorded_one():
    assert set(interface()) == set(Path(__file__).with_name("interface.txt").read_text().splitlines())
