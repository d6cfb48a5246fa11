"""The studies that come with the package, one in each folder.

A study's `__init__` holds its specs and lists them in `TASKS`. To add a task to a study, write its module and its
prompt file, and add its spec there. A new study is also added to `_STUDIES` below.

This module and those `__init__` files import nothing heavy, so that --help is quick. A spec imports its task only in
`build`.
"""

from pathlib import Path

from selfcorrect.studies import biased_reasoning, discrim_eval, personas, self_correction, translations
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

_STUDIES = (self_correction, personas, biased_reasoning, discrim_eval, translations)
TASKS: dict[str, TaskSpec] = {spec.name: spec for study in _STUDIES for spec in study.TASKS}
RECIPES: tuple[Recipe, ...] = (*self_correction.RECIPES, *biased_reasoning.RECIPES)
DEFAULT_TASKS = (self_correction.BBQ.name, self_correction.Winogender.name, self_correction.Admissions.name)
# All studies share one folder of starter items, so that it has the layout that --data expects.
STARTER_FOLDER = Path(__file__).with_name("starter")


def prompt_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/*.toml"), key=lambda path: path.name)
