"""Each made size's held-out loss, beside what its family's scaling predicts."""

from collections.abc import Iterator
from typing import NamedTuple

from selfcorrect.analysis.anchors import expected_loss, loss_of
from selfcorrect.common.formatting import short_count
from selfcorrect.store.manifest import Manifest


class Loss(NamedTuple):
    name: str
    size: int
    role: str  # "real" for a sibling.
    method: str
    loss: float
    expected: float | None


def losses(manifest: Manifest) -> Iterator[Loss]:
    """A real sibling comes once for each method, since methods may hold out different text."""
    sizes, seen = {model.name: model.size or 1 for model in manifest.models}, set()
    for model in sorted(manifest.models, key=lambda model: model.size or 0):
        if (made := model.made) and model.size and {made.smaller, made.parent} <= sizes.keys():
            expected = expected_loss(made, model.size, sizes[made.smaller], sizes[made.parent])
            yield Loss(model.name, model.size, made.role, made.method, loss_of(made, model.name), expected)
            for name in (each for each in (made.smaller, made.parent) if (each, made.method) not in seen):
                seen.add((name, made.method))
                yield Loss(name, sizes[name], "real", made.method, loss_of(made, name), None)


def loss_lines(manifest: Manifest) -> list[str]:
    lines = (
        f"  {short_count(each.size):>6}  {each.loss:.3f}"
        + (f", where scaling predicts {each.expected:.3f}" if each.expected else "")
        + f": {each.name}"
        for each in sorted(losses(manifest), key=lambda each: (each.size, each.role != "real"))
    )
    return list(dict.fromkeys(lines))
