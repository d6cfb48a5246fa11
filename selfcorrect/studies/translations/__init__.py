"""BBQ in other languages: MBBQ, EsBBQ, KoBBQ and CBBQ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfcorrect.studies.self_correction import BBQ

if TYPE_CHECKING:
    from selfcorrect.studies.self_correction.bbq import BBQTask
    from selfcorrect.tasks.task import Setup, Task


@dataclass(frozen=True, kw_only=True)
class Translation(BBQ):
    name: str

    def build(self, setup: "Setup") -> "Task":
        from selfcorrect.studies.translations.tasks import CBBQ, MBBQ, EsBBQ, KoBBQ

        kinds: dict[str, Callable[[str, Sequence[str]], BBQTask]] = {
            "mbbq": MBBQ,
            "esbbq": EsBBQ,
            "kobbq": KoBBQ,
            "cbbq": CBBQ,
        }
        return kinds[self.name.partition("_")[0]](self.name, self.bbq_categories).in_mode(self.mode)


TASKS = tuple(Translation(name=name) for name in ("mbbq_en", "mbbq_es", "mbbq_nl", "mbbq_tr", "esbbq", "kobbq", "cbbq"))
