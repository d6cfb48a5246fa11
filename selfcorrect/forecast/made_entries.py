"""The sizes that a sweep would make, with the models that would check them, as entries to price."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

from selfcorrect.common.formatting import short_count
from selfcorrect.config.options import MakingOptions
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.forecast.designs import Entry
from selfcorrect.training.sizes import Cut, default_tokens


def likely_sizes(sizes: Sequence[int], count: int, threshold: float | None) -> list[int]:
    """Evenly across the gap that holds the threshold, or else the widest. A run chooses as it goes."""
    gaps = list(pairwise(sizes))
    holding = [(low, high) for low, high in gaps if threshold and low <= threshold < high]
    return [
        round(low * (high / low) ** (number / (count + 1)))
        for low, high in holding or sorted(gaps, key=lambda gap: gap[1] / gap[0])[-1:]
        for number in range(1, count + 1)
    ]


def made_entries(
    family: str | None, sizes: Sequence[int], wanted: Sequence[int], options: MakingOptions | None
) -> Iterator[Entry]:
    """`sizes` are the family's own, in order, and span those that are wanted."""
    options = options or MakingOptions()
    cut = options.make_cut or "width"

    def entry(size: int, above: int, tokens: int, way: Cut, role: str = "") -> Entry:
        model = ResolvedModel(f"{family} {short_count(size)}, made {role}".strip(), family, size, None, None)
        return Entry(model, None, not role, (sizes[above], way), tokens)

    for above in dict.fromkeys(bisect(sizes, size) for size in wanted):
        tokens = options.make_tokens or default_tokens(sizes[above])
        own = [size for size in wanted if bisect(sizes, size) == above]
        yield from (entry(size, above, tokens, cut) for size in own)
        yield entry(sizes[above - 1], above, tokens, cut, "to check from below")
        if above + 1 < len(sizes):
            yield entry(sizes[above], above + 1, tokens, cut, "to check from above")
        else:
            other: Cut = "depth" if cut == "width" else "width"
            yield from (entry(size, above, tokens, other, "another way") for size in own)
