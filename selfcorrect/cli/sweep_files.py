"""Loads the `Sweep` that a sweep file defines, without running the sweep."""

import runpy
import sys
import traceback
from contextvars import ContextVar
from pathlib import Path

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import studies_folder
from selfcorrect.common.formatting import pick
from selfcorrect.config.presets import SweepDefinition

_loading = ContextVar("loading", default=False)


class _Found(BaseException):
    def __init__(self, sweep: SweepDefinition) -> None:
        self.sweep = sweep


def hand_over_if_loading(sweep: SweepDefinition) -> None:
    """If `load_sweep` is executing a sweep file, stop the file at its call of `main`, and hand over its sweep."""
    if _loading.get():
        raise _Found(sweep)


def find_sweep_file(name: str) -> Path:
    """Return the path of a sweep file, given that path or the name of a built-in study."""
    if Path(name).is_file():
        return Path(name)
    studies = {path.stem: path for path in sorted(studies_folder().glob("*.py"))}
    if name.endswith(".py"):
        raise InputError(f"there is no file {name}. The built-in studies run by name: {', '.join(studies)}.")
    return studies[pick(name, studies, "study")]


def load_sweep(path: Path) -> SweepDefinition:
    """Execute the file as a script would be, up to its call of `main`."""
    sys.path.insert(0, str(path.resolve().parent))
    token = _loading.set(True)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except _Found as found:
        return found.sweep
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {describe(error)}") from error
    finally:
        _loading.reset(token)
    raise InputError(f"{path} never calls main() on a Sweep. End the file with sweep.main().")
