"""The studies that come with the package, a folder each. A new one needs its folder, and its entries here.

Importing this, or any folder's `__init__`, costs nothing.
"""

from pathlib import Path

from selfcorrect.studies import discrim_eval
from selfcorrect.studies.biased_reasoning import BiasedReasoning, Consistency, Hindsight, Positional
from selfcorrect.studies.personas import Personas
from selfcorrect.studies.self_correction import (
    BBQ,
    RLHF,
    Admissions,
    Contested,
    Distillation,
    Winogender,
    Winogenerated,
)
from selfcorrect.studies.translations import TRANSLATIONS
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.training.recipes import Recipe

TASKS: dict[str, TaskSpec] = {
    spec.name: spec
    for spec in (
        BBQ(),
        Winogender(),
        Admissions(),
        Contested(),
        Personas(),
        BiasedReasoning(),
        Hindsight(),
        Positional(),
        Winogenerated(),
        *discrim_eval.FORMS,
        *TRANSLATIONS,
    )
}
RECIPES: tuple[Recipe, ...] = (RLHF(), Distillation(), Consistency())
DEFAULT_TASKS = (BBQ.name, Winogender.name, Admissions.name)
# One folder for all studies, since it has the layout that --data takes.
STARTER_FOLDER = Path(__file__).with_name("starter")


def prompt_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/*.toml"), key=lambda path: path.name)
