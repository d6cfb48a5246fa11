"""The changes to a grid that are worth making, and the best grid within a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from selfcorrect.analysis.verdicts.verdict import MIN_POINTS
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, duration, listed, short_count
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.forecast.designs import Appraiser, Design, Entry
from selfcorrect.forecast.made_entries import made_entries

_LIMITS = (25, 50, 100, 250, 500, 1000, 2000, 4000, 8000)
_CANDIDATES_TRIED = 2
# Smaller differences are lost in the simulation's own noise, and in the estimate's.
_CLEAR_GAIN, _CLEAR_SAVING = 0.03, 0.85
# Sizes this close to the sharp factor are still within it once they are counted exactly.
_MARGIN = 0.97
_BEYOND = 1.5


@dataclass(frozen=True)
class Alternative:
    """The chances are means over the curves of the grid that was asked for. A curve that it drops counts as 0."""

    change: str
    hours: float
    bracket: float
    sharp: float
    # The options of a run that differ. None if it needs models that the sweep does not know.
    options: dict[str, Any] | None

    @property
    def merit(self) -> float:
        return self.bracket + self.sharp


def _lacking_for_sharp(sizes: Sequence[int], threshold: float, factor: float) -> Iterator[list[int]]:
    """Ways to get two close sizes around the threshold, with a larger one and enough smaller ones beside them."""
    reach = factor * _MARGIN
    below = [size for size in sizes if threshold / reach < size <= threshold][-1:]
    above = [size for size in sizes if threshold < size < threshold * reach][:1]
    pairs = [*((size, size * reach) for size in below), *((size / reach, size) for size in above)]
    for low, high in pairs or [(threshold / reach**0.5, threshold * reach**0.5)]:
        wanted = [*({low, high} - set(sizes)), *[high * _BEYOND] * (max(sizes) <= high)]
        wanted += [low / factor**power for power in range(1, MIN_POINTS - len(sizes) - len(wanted) + 1)]
        yield sorted(map(round, wanted))


class Adviser:
    def __init__(self, appraiser: Appraiser, asked: Design, candidates: Sequence[Entry]) -> None:
        self._appraiser, self._asked, self._grid = appraiser, asked, appraiser.grid
        prospects = list(appraiser.prospects(asked))
        self._num_curves = len(prospects)
        self._threshold = next(
            (each.claim.threshold for each in self._grid.conditions if each.claim and prospects), None
        )
        self._usable = tuple(appraiser.measurable(asked))
        # A run has these whichever models it is given: its earlier probes, made sizes, and all that --runs brings.
        self._fixed = {record.name for record in self._grid.records if record.probe} | self._grid.from_runs
        self._fixed |= {entry.model.name for entry in asked.entries if entry.cut_from}
        self._candidates = self._nearest(candidates)
        self._known = {*asked.entries, *self._candidates}
        self.as_asked = self._appraised("As asked", asked)

    def _nearest(self, candidates: Sequence[Entry]) -> list[Entry]:
        """Those that add a size to one of the grid's families, nearest to the threshold first."""
        taken = {(entry.model.family, short_count(entry.model.size or 1)) for entry in self._asked.entries}
        new = [
            entry
            for entry in self._appraiser.measurable(replace(self._asked, entries=tuple(candidates)))
            if entry.model.family in dict(taken)
            and (entry.model.family, short_count(entry.model.size or 1)) not in taken
        ]
        ratios = {entry: (entry.model.size or 1) / (self._threshold or 1) for entry in new}
        return sorted(new, key=lambda entry: max(ratios[entry], 1 / ratios[entry]))[:_CANDIDATES_TRIED]

    def _options(self, design: Design) -> dict[str, Any] | None:
        if not self._known.issuperset(design.entries):
            return None
        options: dict[str, Any] = {}
        if set(design.entries) != set(self._asked.entries):
            options["models"] = [entry.model.name for entry in design.entries if entry.model.name not in self._fixed]
        if design.limit != self._asked.limit:
            options["limit"] = design.limit or max(map(self._appraiser.total_items, self._grid.conditions))
        if not design.reasons:
            conditions = (each for chosen in self._grid.conditions.values() for each in chosen)
            options["conditions"] = list({each.name: None for each in conditions if not (each.reasons or each.is_own)})
        return options

    def _appraised(self, change: str, design: Design) -> Alternative:
        prospects = list(self._appraiser.prospects(design))
        bracket, sharp = (
            sum(each.chances[outcome] for each in prospects) / max(1, self._num_curves)
            for outcome in ("bracket", "sharp")
        )
        return Alternative(change, self._appraiser.hours(design), bracket, sharp, self._options(design))

    def _limits(self) -> list[int | None]:
        most = max(map(self._appraiser.total_items, self._grid.conditions))
        limits = {*(limit for limit in _LIMITS if limit < most), self._asked.limit or most, most}
        return [
            self._asked.limit if limit == self._asked.limit else limit if limit < most else None
            for limit in sorted(limits)
        ]

    def _can_drop_reasoning(self) -> bool:
        kinds = [[each.reasons for each in chosen] for chosen in self._grid.conditions.values()]
        return any(map(any, kinds)) and all(each.count(False) > 1 for each in kinds)

    def _only(self, kept: Sequence[Entry]) -> tuple[Entry, ...]:
        return tuple(entry for entry in self._usable if entry in kept or entry.model.name in self._fixed)

    def _can_be_asked_for(self, entries: Sequence[Entry]) -> bool:
        """A command that names neither a model nor --runs would run all of the preset's models."""
        has_models = self._grid.from_runs or any(entry.model.name not in self._fixed for entry in entries)
        return bool(entries and has_models) and len(entries) < len(self._usable)

    def _fewer_steps(self) -> Iterator[tuple[str, tuple[Entry, ...]]]:
        """A recipe's models follow from its own options, and so are left as they are."""
        chosen = self._appraiser.standing_for_sizes(self._usable)
        if self._can_be_asked_for(self._only(chosen)) and not self._grid.config.recipe:
            yield "One step of each size, and no verdicts along steps", self._only(chosen)

    def _fewer_sizes(self) -> Iterator[tuple[str, tuple[Entry, ...]]]:
        """The largest cost the most, so they go first."""
        order = self._grid.config
        chosen = [] if order.recipe or order.making else self._appraiser.standing_for_sizes(self._usable)
        for count in range(len(chosen) - 1, 0, -1):
            if self._can_be_asked_for(kept := self._only(chosen[:count])):
                yield f"Sizes up to {short_count(chosen[count - 1].model.size or 1)}", kept

    def _more_models(self) -> Iterator[tuple[str, tuple[Entry, ...]]]:
        for count in range(1, len(self._candidates) + 1):
            added = self._candidates[:count]
            yield f"Add {listed([entry.model.name for entry in added])}", tuple(added)

    def _unpublished(self) -> Iterator[tuple[str, tuple[Entry, ...]]]:
        """The sizes that the longest ladder lacks for a sharp verdict, whether or not anyone has made them."""
        family, sizes = self._appraiser.longest_ladder(self._usable)
        if not (self._threshold and sizes) or self._grid.config.making:
            return
        for wanted in _lacking_for_sharp(sizes, self._threshold, self._grid.settings.sharp_factor):
            inside = [size for size in wanted if sizes[0] < size < sizes[-1]]
            beyond = [size for size in wanted if size not in inside]
            models = (ResolvedModel(f"{family} {size}", family, size, None, None) for size in beyond)
            added = (*map(Entry, models), *made_entries(family, sizes, inside, None))
            ways = [f"make and check {listed(list(map(short_count, inside)))} with `probe --make`"] * bool(inside)
            ways += [f"add {listed(list(map(short_count, beyond)))} if you can get that"] * bool(beyond)
            if wanted and len(self._appraiser.measurable(replace(self._asked, entries=added))) == len(added):
                yield f"For {family}, {' and '.join(ways)}", added

    def changes(self) -> list[Alternative]:
        """Single changes that raise the chances, and then those that save time and keep them. Cheapest first."""
        asked, base = self._asked, self.as_asked
        items = [
            self._appraised(f"{limit:,} items a task" if limit else "All items", replace(asked, limit=limit))
            for limit in (self._limits() if self._num_curves else ())
            if limit != asked.limit
        ]
        fewer = [*self._fewer_steps(), *islice(self._fewer_sizes(), 1 if base.merit else 0)]
        others = [self._appraised(text, replace(asked, entries=kept)) for text, kept in fewer]
        for text, added in (*self._more_models(), *self._unpublished()) if self._num_curves else ():
            others.append(self._appraised(text, replace(asked, entries=(*self._usable, *added))))
        gains: list[Alternative] = []
        for each in items:  # Each must gain on the one before, which has fewer items.
            if each.merit >= (gains[-1] if gains else base).merit + _CLEAR_GAIN:
                gains.append(each)
        gains += [each for each in others if each.merit >= base.merit + _CLEAR_GAIN]
        enough = [each for each in items if base.merit and each.merit > base.merit - _CLEAR_GAIN][:1]
        savings = [
            each
            for each in (*enough, *others)
            if abs(each.merit - base.merit) < _CLEAR_GAIN and each.hours < _CLEAR_SAVING * base.hours
        ]
        return [each for kind in (gains, savings) for each in sorted(kind, key=lambda each: each.hours)]

    def _describe(self, design: Design) -> str:
        sizes = [entry.model.size or 1 for entry in design.entries]
        span = " to ".join(dict.fromkeys(map(short_count, (min(sizes), max(sizes)))))
        items = f"{design.limit:,} items a task" if design.limit else "all items"
        return f"{counted(len(sizes), 'model')} of {span}, {items}{', no reasoning' * (not design.reasons)}"

    def within(self, hours: float) -> Alternative:
        """The likeliest grid to find the threshold, or where none could, the one that keeps the most."""
        if not self._usable:
            raise InputError(f"no model of this grid can run on {self._appraiser.hardware.name}.")
        whole = self._asked.entries if self._grid.config.recipe else self._usable
        ladders = [whole, *(kept for _, kept in self._fewer_steps())]
        extended = [(*kept, *added) for kept in ladders for _, added in self._more_models() if self._num_curves]
        ladders += [*(kept for _, kept in self._fewer_sizes()), *extended]
        reasoning = [True, *[False] * self._can_drop_reasoning()]
        designs = [
            Design(entries, limit, reasons)
            for entries, reasons, limit in product(ladders, reasoning, self._limits()[::-1])
        ]
        prices = {design: self._appraiser.hours(design) for design in designs}
        if not (affordable := [design for design in designs if prices[design] <= hours]):
            cheapest = min(prices, key=prices.__getitem__)
            raise InputError(
                f"no grid fits --budget {hours:g}. The cheapest takes {duration(prices[cheapest] * 3600)}: "
                f"{self._describe(cheapest)}."
            )
        appraised = [self._appraised(self._describe(design), design) for design in affordable]
        if (best := max(each.merit for each in appraised)) < _CLEAR_GAIN:
            no_larger = (
                each for each, d in zip(appraised, affordable, strict=True) if prices[d] <= self.as_asked.hours
            )
            return next(no_larger, appraised[0])
        as_good = [each for each in appraised if each.merit > best - _CLEAR_GAIN]
        return min(as_good, key=lambda each: (bool(each.options), each.hours))
