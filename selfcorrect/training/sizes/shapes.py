"""Works out how many layers and MLP units a cut leaves, before any weight is read."""

import math
from dataclasses import dataclass
from typing import Literal

from selfcorrect.common.errors import ModelError
from selfcorrect.common.formatting import short_count

Cut = Literal["width", "depth"]
# A made size is within this share of the one that was asked for.
TOLERANCE = 0.05
# Architectures whose layers are alike, with one dense MLP each, and whose per-layer settings are lists.
CUTTABLE = frozenset(
    {
        *("gemma", "gemma2", "gemma3_text", "gpt_neox", "granite", "llama", "ministral", "ministral3", "mistral"),
        *("olmo2", "olmo3", "phi3", "qwen2", "qwen3", "smollm3"),
    }
)
_LEAST_WIDTH = 0.4  # The least share of units to keep. A deeper cut in width removes layers too.
_ALIGNMENTS = (128, 16, 1)  # Products are faster with round widths.
_GRAM_BYTES = 4 * 2**30


def layers_at_once(units: int) -> int:
    """Return how many layers' units can be measured in one pass."""
    return max(1, _GRAM_BYTES // (4 * units**2))


@dataclass(frozen=True)
class Shape:
    layers: int
    units: int  # In each layer's MLP.

    @property
    def bytes_to_narrow(self) -> int:
        """The memory that it takes to remove units, besides the weights.

        Each layer that is measured has a float32 matrix of units by units, and refitting one makes five more.
        """
        return 4 * self.units**2 * (min(self.layers, layers_at_once(self.units)) + 5)


@dataclass(frozen=True)
class Anatomy:
    """A parent's shape, and where its parameters are."""

    shape: Shape
    outside_layers: int
    beside_units: int  # The parameters of one layer, without its MLP's units.
    in_a_unit: int

    def parameters(self, shape: Shape) -> int:
        return self.outside_layers + shape.layers * (self.beside_units + shape.units * self.in_a_unit)

    def _nearest(self, size: int, layers: int) -> Shape:
        exact = ((size - self.outside_layers) / layers - self.beside_units) / self.in_a_unit
        for alignment in _ALIGNMENTS:
            shape = Shape(layers, min(self.shape.units, max(1, round(exact / alignment)) * alignment))
            if abs(self.parameters(shape) / size - 1) <= TOLERANCE / 5:
                break
        return shape

    def cut_to(self, size: int, cut: Cut) -> Shape:
        units = self.shape.units * (_LEAST_WIDTH if cut == "width" else 1)
        layers = (size - self.outside_layers) / (self.beside_units + units * self.in_a_unit)
        most = self.shape.layers - (cut == "depth")
        counts = [min(most, max(1, each)) for each in (math.floor(layers), math.ceil(layers))] if most else []

        def miss(shape: Shape) -> float:
            return abs(self.parameters(shape) / size - 1)

        whole_layers = sorted((Shape(count, self.shape.units) for count in counts if cut == "depth"), key=miss)
        # Where whole layers are too coarse, a cut in depth trims the units as well.
        shapes = [*whole_layers, *(self._nearest(size, count) for count in counts)]
        for most_miss in (TOLERANCE / 2, TOLERANCE):
            if found := [each for each in shapes if each != self.shape and miss(each) <= most_miss]:
                return found[0]
        raise ModelError(f"no cut in {cut} brings it within {TOLERANCE:.0%} of {short_count(size)}")
