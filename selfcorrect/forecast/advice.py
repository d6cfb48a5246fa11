"""Finds the changes to a grid that are worth making, and the best grid within a budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from selfcorrect.analysis.verdicts.verdict import MIN_POINTS
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, duration, listed, short_count
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.forecast.designs import Design, Estimator, PlannedModel

_LIMITS = (25, 50, 100, 250, 500, 1000, 2000, 4000, 8000)
_CANDIDATES_TRIED = 2
# A smaller gain in the chances, or a smaller saving of time, is lost in the forecast's own noise.
_CLEAR_GAIN = 0.03
_CLEAR_SAVING = 0.85  # The share of the time that is left.
# Suggested sizes stay a little inside the sharp factor, since a real model's size is never exactly the suggested one.
_MARGIN = 0.97
_BEYOND = 1.5  # How much larger than the pair around the threshold a further size should be.


@dataclass(frozen=True)
class Alternative:
    """A variant of the grid, with its hours, and its mean chances over the curves on which the paper makes a claim."""

    change: str
    hours: float
    bracket: float  # The chance of finding two measured sizes with the threshold between them.
    sharp: float  # The chance of the verdict sharp.
    # The options of `selfcorrect run` that differ, or None if it needs a model that the sweep does not know.
    options: dict[str, Any] | None

    @property
    def merit(self) -> float:
        return self.bracket + self.sharp


def _sizes_missing_for_sharp(sizes: Sequence[int], threshold: float, factor: float) -> list[int]:
    """Return the sizes that would give a close pair around the threshold, a larger size, and enough smaller ones."""
    reach = factor * _MARGIN
    just_below = [size for size in sizes if threshold / reach < size <= threshold]
    just_above = [size for size in sizes if threshold < size < threshold * reach]
    # A pair that uses an existing size is preferred, and of two such the one better centred on the threshold.
    pairs = []
    if just_below:
        pairs.append((just_below[-1], just_below[-1] * reach))
    if just_above:
        pairs.append((round(just_above[0] / reach), just_above[0]))
    centred = round(threshold / reach**0.5), threshold * reach**0.5
    low, high = min(pairs, key=lambda pair: abs(math.log(pair[0] * pair[1] / threshold**2)), default=centred)
    missing = list({low, high} - set(sizes))
    if max(sizes) <= high:
        missing.append(high * _BEYOND)
    num_lacking = MIN_POINTS - len(sizes) - len(missing)
    missing += [low / factor**power for power in range(1, num_lacking + 1)]
    return sorted(map(round, missing))


def _describe(design: Design) -> str:
    sizes = [planned.model.size or 1 for planned in design.models]
    span = " to ".join(dict.fromkeys(map(short_count, (min(sizes), max(sizes)))))
    items = f"{design.limit:,} items a task" if design.limit else "all items"
    return f"{counted(len(sizes), 'model')} of {span}, {items}"


class Adviser:
    """Compares the grid that was asked for with variants of it. No variant adds a size that would have to be made."""

    def __init__(self, estimator: Estimator, asked: Design, candidates: Sequence[PlannedModel]) -> None:
        self._estimator = estimator
        self._asked = asked
        self._grid = estimator.grid
        self._has_curves = any(estimator.curves(asked))
        self._threshold = estimator.threshold if self._has_curves else None
        self._usable = estimator.measurable(asked.models, asked.limit)
        # A run has these whatever --model says: its earlier probes, all that --runs brings, and those it will make.
        self._fixed = {record.name for record in self._grid.records if record.probe} | self._grid.from_runs
        self._fixed |= {planned.model.name for planned in asked.models if planned.to_make}
        self._candidates = self._nearest(candidates)
        self._most_items = max(map(estimator.total_items, self._grid.conditions))
        self.as_asked = self.alternative("As asked", asked)

    def _nearest(self, candidates: Sequence[PlannedModel]) -> list[PlannedModel]:
        """Return the few candidates, nearest to the threshold, that add a size to one of the grid's families."""
        threshold = self._threshold
        if not threshold:
            return []
        families = {planned.model.family for planned in self._asked.models}
        taken = {(planned.model.family, short_count(planned.model.size or 1)) for planned in self._asked.models}
        new = [
            planned
            for planned in self._estimator.measurable(candidates, self._asked.limit)
            if planned.model.family in families
            and (planned.model.family, short_count(planned.model.size or 1)) not in taken
        ]
        new.sort(key=lambda planned: abs(math.log((planned.model.size or 1) / threshold)))
        return new[:_CANDIDATES_TRIED]

    def _options(self, design: Design) -> dict[str, Any] | None:
        if not {*self._asked.models, *self._candidates}.issuperset(design.models):
            return None
        options: dict[str, Any] = {}
        if set(design.models) != set(self._asked.models):
            options["models"] = [each.model.name for each in design.models if each.model.name not in self._fixed]
        if design.limit != self._asked.limit:
            options["limit"] = design.limit or self._most_items
        return options

    def alternative(self, change: str, design: Design) -> Alternative:
        chances = [curve.chances for curve in self._estimator.curves(design)]
        num_curves = max(1, len(chances))
        bracket = sum(chance["bracket"] for chance in chances) / num_curves
        sharp = sum(chance["sharp"] for chance in chances) / num_curves
        return Alternative(change, self._estimator.hours(design), bracket, sharp, self._options(design))

    def _limits(self) -> list[int | None]:
        """Return the values of --limit to try, from the fewest items to all of them."""
        limits = {limit for limit in _LIMITS if limit < self._most_items}
        if self._asked.limit and self._asked.limit >= self._most_items:
            return [*sorted(limits), self._asked.limit]
        return [*sorted(filter(None, {*limits, self._asked.limit})), None]

    def _subsets(self) -> Iterator[tuple[PlannedModel, ...]]:
        """Yield the grid with one step of each size, and then without more and more of its largest sizes."""
        config = self._grid.config
        if config.recipe:  # Its models follow from its own options.
            return
        chosen = self._estimator.one_per_size(self._usable)
        # Made sizes need their parents, so a sweep that makes them keeps every size.
        counts = [len(chosen)] if config.making else range(len(chosen), 0, -1)
        for count in counts:
            kept = tuple(each for each in self._usable if each in chosen[:count] or each.model.name in self._fixed)
            # A command that names neither a model nor --runs would run all of the preset's models.
            can_be_named = self._grid.from_runs or any(each.model.name not in self._fixed for each in kept)
            if kept and can_be_named:
                yield kept

    def _additions(self) -> list[tuple[PlannedModel, ...]]:
        return [tuple(self._candidates[:count]) for count in range(1, len(self._candidates) + 1)]

    def _best_limit(self) -> Iterator[Alternative]:
        """Yield the fewest items whose chances are as good as those of any number, if there is any chance."""
        alternatives = [
            self.alternative(f"{limit:,} items a task" if limit else "All items", replace(self._asked, limit=limit))
            for limit in self._limits()
        ]
        if best := max(each.merit for each in alternatives):
            yield next(each for each in alternatives if each.merit > best - _CLEAR_GAIN)

    def _published_sizes(self) -> Iterator[Alternative]:
        """Yield the grid with the sizes that its longest family lacks for a sharp verdict, were they published."""
        family, sizes = self._estimator.longest_family(self._usable)
        if not (self._threshold and sizes) or self._grid.config.making:
            return
        missing = _sizes_missing_for_sharp(sizes, self._threshold, self._grid.settings.sharp_factor)
        added = tuple(PlannedModel(ResolvedModel(f"{family} {size}", family, size, None, None)) for size in missing)
        if added and self._estimator.measurable(added, self._asked.limit) == added:
            what = "a published model" if len(added) == 1 else "published models"
            change = f"Add {what} of about {listed(list(map(short_count, missing)))}, if {family} has any"
            yield self.alternative(change, replace(self._asked, models=(*self._usable, *added)))

    def _single_changes(self) -> Iterator[Alternative]:
        fewer_steps = next(self._subsets(), self._usable)
        if len(fewer_steps) < len(self._usable):
            change = "One step of each size, and no verdicts along steps"
            yield self.alternative(change, replace(self._asked, models=fewer_steps))
        if self._has_curves:
            yield from self._best_limit()
            for added in self._additions():
                change = f"Add {listed([planned.model.name for planned in added])}"
                yield self.alternative(change, replace(self._asked, models=(*self._usable, *added)))
            yield from self._published_sizes()

    def changes(self) -> list[Alternative]:
        """Return the changes that raise the chances, and then those that save time and keep them, cheapest first."""
        base = self.as_asked
        changes = sorted(self._single_changes(), key=lambda change: change.hours)
        gains = [change for change in changes if change.merit >= base.merit + _CLEAR_GAIN]
        gains.sort(key=lambda change: change.options is None)  # Models that are known to exist come first.
        as_good = [change for change in changes if abs(change.merit - base.merit) < _CLEAR_GAIN]
        return gains + [change for change in as_good if change.hours < _CLEAR_SAVING * base.hours]

    def within(self, budget_hours: float) -> Alternative:
        """Return the affordable grid that is likeliest to find the threshold or, if none could, that keeps the most."""
        if not self._usable:
            raise InputError(f"no model of this grid can run on {self._estimator.hardware.name}.")
        full = self._asked.models if self._grid.config.recipe else self._usable
        grids = [full, *self._subsets()]
        fewer_steps = next(self._subsets(), full)
        grids += [(*kept, *added) for kept in (full, fewer_steps) for added in self._additions()]
        designs = [Design(models, limit) for models in grids for limit in reversed(self._limits())]
        hours = {design: self._estimator.hours(design) for design in designs}
        affordable = [self.alternative(_describe(design), design) for design in hours if hours[design] <= budget_hours]
        if not affordable:
            cheapest = min(hours, key=hours.__getitem__)
            raise InputError(
                f"no grid fits --budget {budget_hours:g}. The cheapest takes {duration(hours[cheapest] * 3600)}: "
                f"{_describe(cheapest)}. Raise the budget, or choose fewer tasks or conditions."
            )
        best = max(each.merit for each in affordable)
        if best < _CLEAR_GAIN:
            return next((each for each in affordable if each.hours <= self.as_asked.hours), affordable[0])
        as_good = [each for each in affordable if each.merit > best - _CLEAR_GAIN]
        return min(as_good, key=lambda each: (bool(each.options), each.hours))
