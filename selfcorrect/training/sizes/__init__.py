"""Makes a model of a size that nobody published, by pruning a larger one and then healing it by distillation.

This is an experiment: no size made from a real model has yet passed its anchor check. The rest of the package imports
only this module, and importing it needs no torch.
"""

from selfcorrect.training.sizes.checks import Anchor, CheckDesign, design_check
from selfcorrect.training.sizes.job import (
    SizeJob,
    default_tokens,
    healing_settings,
    making_flops,
    read_anatomy,
    typical_narrowing_bytes,
)
from selfcorrect.training.sizes.own_maker import OwnMaker
from selfcorrect.training.sizes.shapes import TOLERANCE, Cut
from selfcorrect.training.sizes.text import HealingText, read_text_to_heal

__all__ = [
    "TOLERANCE",
    "Anchor",
    "CheckDesign",
    "Cut",
    "HealingText",
    "OwnMaker",
    "SizeJob",
    "default_tokens",
    "design_check",
    "healing_settings",
    "make_size",
    "making_flops",
    "read_anatomy",
    "read_text_to_heal",
    "typical_narrowing_bytes",
]


def make_size(job: SizeJob) -> None:
    """Run the job in this process, resuming from what its folder holds."""
    from selfcorrect.training.sizes.making import make

    make(job)
