"""The rule for which further models must be made to check the sizes between two real models.

A run follows it to make those models, and a forecast to estimate their cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from selfcorrect.training.sizes.shapes import Cut

# Whatever the caller knows a real model by, such as its name or its size.
RealModel = TypeVar("RealModel")


@dataclass(frozen=True)
class Anchor(Generic[RealModel]):
    """A model that is cut from one real model to the size of a smaller one, which it should then match."""

    cut_from: RealModel
    matches: RealModel


@dataclass(frozen=True)
class CheckDesign(Generic[RealModel]):
    """The models that check made sizes: one anchor below them, and one above.

    If there can be no anchor above, each made size gets a twin instead. That is a second model of the same size and
    parent, made with `twin_cut`.
    """

    below: Anchor[RealModel]
    above: Anchor[RealModel] | None
    twin_cut: Cut


def design_check(
    ladder: Sequence[RealModel], smaller: RealModel, parent: RealModel, cut: Cut, *, by_own_maker: bool = False
) -> CheckDesign[RealModel]:
    """Return the check of the sizes between `smaller` and `parent`. `ladder` is their family, smallest first."""
    above = None
    if parent in ladder[:-1]:
        next_larger = ladder[ladder.index(parent) + 1]
        above = Anchor(cut_from=next_larger, matches=parent)
    twin_cut: Cut = "depth" if cut == "width" and not by_own_maker else "width"
    return CheckDesign(Anchor(cut_from=parent, matches=smaller), above, twin_cut)
