"""Plans the jobs that make sizes, and the anchors and twins that check them."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from selfcorrect.analysis.verdicts.made_sizes import Gap, gaps_of
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, short_bytes, short_count
from selfcorrect.config.options import MakingOptions
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.made_sizes.choosing import check_cut, real_ladders, siblings_around, why_no_anchor
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.store.manifest import Making, MakingSettings, ModelRecord
from selfcorrect.studies.general_text import general_text
from selfcorrect.training.memory import devices_for
from selfcorrect.training.sizes import (
    Anchor,
    CheckDesign,
    Cut,
    HealingText,
    OwnMaker,
    SizeJob,
    default_tokens,
    design_check,
    healing_settings,
    read_text_to_heal,
)

_CHARACTERS_A_TOKEN = 5
_MOST_PASSES = 2  # The user is warned if healing would go through its text more often than this.


@dataclass(frozen=True)
class SizePlan:
    """One model to make: its job, the record that the sweep will keep of it, and the real models on either side."""

    job: SizeJob
    made: Making
    parent: ResolvedModel
    smaller: ResolvedModel
    text: HealingText


class CheckPlan(NamedTuple):
    """An anchor or a twin to make, and the gap whose probes it checks."""

    gap: Gap
    plan: SizePlan

    @property
    def is_from_below(self) -> bool:
        return self.plan.made.role == "anchor" and self.plan.made.parent == self.gap.parent


def distinct_plans(plans: Iterable[SizePlan], checks: Iterable[CheckPlan]) -> list[SizePlan]:
    """Return each plan once, since the checks of two neighbouring gaps can need the same anchor."""
    all_plans = [*plans, *(check.plan for check in checks)]
    by_name = {plan.job.name: plan for plan in all_plans}
    return list(by_name.values())


class SizePlanner:
    """Plans the jobs that make and check sizes, and finds whatever would stop them before any work is done."""

    def __init__(self, context: RunContext, grid: PlannedGrid, options: MakingOptions) -> None:
        self._context = context
        self._grid = grid
        self._options = options
        self._text = cache(self._read_text)
        self._model = cache(self._look_up)
        self._maker = OwnMaker.of(options.maker) if options.maker else None
        self._text_path = str(options.make_text.resolve()) if options.make_text else None

    def _read_text(self, path: str | None) -> HealingText:
        notes: list[str] = []
        if path:
            text = HealingText.of(path, read_text_to_heal(Path(path), notes))
        else:
            text = HealingText.of(*general_text(self._grid.source))
        # Plain text may hold a test item as well as a question may.
        self._grid.check_overlap([example.as_one_question() for example in text.for_training])
        for line in (*notes, f"Healing uses {text.name}, without {counted(text.left_out, 'text')} on fairness."):
            self._context.say_once(line)
        return text

    def _look_up(self, name: str) -> ResolvedModel:
        (record,) = (each for each in self._grid.records if each.name == name)
        model = next((each for each in self._grid.models if each.name == name), None)
        model = model or resolve(record.locations[-1:], self._context.timeouts)[0]
        if not model.checkpoint or model.checkpoint.identity != record.file_hashes:
            raise InputError(f"{name} has changed since {self._grid.name} ran. Run the sweep again first.")
        return replace(model, name=name, family=record.family)

    @property
    def ladders(self) -> dict[str, list[ModelRecord]]:
        """The ladders at the step that the report's curves use, which `report --at-step` may have changed."""
        asked = self._grid.config.asked_verdicts.at_step or self._context.folder.report_record.at_step
        return real_ladders(self._grid.records, StepChoice.parse(asked or self._grid.settings.at_step))

    def _own_maker(self, address: str) -> OwnMaker:
        if self._maker and (self._maker.address == address or ":" not in address):
            return self._maker
        if ":" not in address:
            raise InputError(f"{address} was given from Python. To check its sizes, name it with --maker.")
        return OwnMaker.of(address)

    def _warn_if_text_is_short(self, text: HealingText, tokens: int) -> None:
        passes = tokens * _CHARACTERS_A_TOKEN / text.characters
        if passes > _MOST_PASSES:
            self._context.say_once(
                f"{tokens:,} tokens go through that text about {passes:.0f} times. More text, with --make-text, would "
                "heal better."
            )

    def _plan(
        self,
        role: Literal["probe", "anchor", "twin"],
        settings: MakingSettings,
        size: int,
        smaller_name: str,
        parent_name: str,
    ) -> SizePlan:
        smaller = self._model(smaller_name)
        parent = self._model(parent_name)
        text = self._text(settings.text)
        # A user's own maker chooses its cut, its text and its number of tokens itself.
        way = self._own_maker(settings.maker) if settings.maker else settings.cut
        tokens = 0 if settings.maker else settings.tokens
        job = SizeJob(
            name="",  # The name includes the job's own hash, so `_with_name` sets it.
            kind="size",
            base_name=parent.name,
            base=check_cut(parent, size, None if settings.maker else settings.cut),
            examples=() if settings.maker else text.for_training,
            settings=healing_settings(tokens, settings.dtype, self._grid.settings.seed),
            root=self._context.root.trained.resolve(),
            size=size,
            way=way,
            tokens=tokens,
            text_name=text.name,
            text_hash=text.hash,
            family=parent.family,
        )
        self._warn_if_text_is_short(text, tokens)
        label = way.name if isinstance(way, OwnMaker) else f"{way}-{short_count(tokens)}"
        made = Making(
            role=role,
            method=f"{label}-{job.method[:4]}",
            settings=settings,
            size=size,
            parent=parent.name,
            smaller=smaller.name,
            siblings_hash=self._grid.hash_of(smaller_name, parent_name),
            folder=f"{job.root.name}/{job.folder.name}/{job.checkpoint().name}",
        )
        return _with_name(SizePlan(job, made, parent, smaller, text), made.method)

    def probe(self, size: int, family: str | None) -> SizePlan:
        """Plan a size that is wanted as a point on the curves."""
        smaller, parent = siblings_around(self.ladders, size, family)
        is_exact = self._grid.settings.dtype == "float32"
        settings = MakingSettings(
            cut=self._options.make_cut or "width",
            tokens=self._options.make_tokens or default_tokens(parent.size or 0),
            dtype="float32" if is_exact else self._context.cluster.wide_dtype(),
            text=self._text_path,
            maker=self._maker.address if self._maker else None,
        )
        return self._plan("probe", settings, size, smaller.name, parent.name)

    def _anchor(self, gap: Gap, settings: MakingSettings, anchor: Anchor[str]) -> SizePlan:
        size = self._model(anchor.matches).size or 0
        plan = self._plan("anchor", settings, size, anchor.matches, anchor.cut_from)
        if plan.made.method != gap.method:
            raise InputError(
                f"the text, the maker or selfcorrect has changed since {gap.probes[0]} was made, so that cannot be "
                "checked. Make it again, and remove it from probes.json."
            )
        return plan

    def _anchor_below(self, gap: Gap, settings: MakingSettings, anchor: Anchor[str]) -> SizePlan:
        size = self._model(anchor.matches).size or 0
        if not settings.maker and (why := why_no_anchor(self._model(anchor.cut_from), size, settings.cut)):
            raise InputError(f"{gap.probes[0]} cannot be checked. {why} Without a check, it only appears in figures.")
        return self._anchor(gap, settings, anchor)

    def _anchor_above(self, gap: Gap, settings: MakingSettings, anchor: Anchor[str]) -> SizePlan | None:
        """Plan the anchor above a gap, or return None if it cannot be made here."""
        try:
            plan = self._anchor(gap, settings, anchor)
            devices_for(plan.job, self._context.cluster, 1)
        except InputError as error:
            self._context.say_once(f"The check from above will compare two ways of cutting, since {error}")
            return None
        return plan

    def _twin(self, gap: Gap, settings: MakingSettings, size: int, cut: Cut) -> SizePlan:
        other_way = settings.model_copy(update={"cut": cut, "maker": None})
        plan = self._plan("twin", other_way, size, gap.smaller, gap.parent)
        # A twin is recorded under its probe's method, which is how the check pairs the two.
        return _with_name(plan, gap.method)

    def _design(self, gap: Gap, settings: MakingSettings) -> CheckDesign[str]:
        family = self._model(gap.parent).family or ""
        ladder = [record.name for record in self.ladders.get(family, ())]
        return design_check(ladder, gap.smaller, gap.parent, settings.cut, by_own_maker=bool(settings.maker))

    def _checks_of(self, gap: Gap, made: dict[str, Making]) -> Iterator[SizePlan]:
        """Yield the plans of the anchors and twins that a gap still lacks."""
        if gap.below and gap.above:
            return
        settings = made[gap.probes[0]].settings
        design = self._design(gap, settings)
        if not gap.below:
            yield self._anchor_below(gap, settings, design.below)
        if gap.above:
            return
        if design.above and (plan := self._anchor_above(gap, settings, design.above)):
            yield plan
            return
        for probe in gap.probes:
            if probe not in gap.twins:
                yield self._twin(gap, settings, made[probe].size, design.twin_cut)

    def checks(self, planned: Sequence[SizePlan], *, only_planned: bool = False) -> list[CheckPlan]:
        """Plan the models that are still missing for the checks of the sweep's made sizes, and of `planned`."""
        new = {plan.job.name: plan.made for plan in planned}
        made = {record.name: record.made for record in self._grid.records if record.made} | new
        gaps = [gap for gap in gaps_of(made) if not only_planned or new.keys() & gap.probes]
        return [CheckPlan(gap, plan) for gap in gaps for plan in self._checks_of(gap, made)]

    def refuse_what_cannot_run(self, plans: Sequence[SizePlan], checks: Sequence[CheckPlan]) -> None:
        unfinished_jobs = [plan.job for plan in distinct_plans(plans, checks) if not plan.job.progress().is_over]
        for job in unfinished_jobs:
            devices_for(job, self._context.cluster, 1)
        root = self._context.root.path
        needed = sum(job.disk_bytes for job in unfinished_jobs)
        free = shutil.disk_usage(root).free
        if needed > free:
            raise InputError(
                f"making {counted(len(unfinished_jobs), 'model')} needs {short_bytes(needed)} of disk, and {root} has "
                f"{short_bytes(free)} free."
            )


def _with_name(plan: SizePlan, method: str) -> SizePlan:
    """Return the plan under `method`, with its job named by family, size, method and, in a check, role."""
    made = plan.made.model_copy(update={"method": method})
    parts = [plan.parent.family, short_count(made.size), method]
    if made.role != "probe":
        parts.append(made.role)
    name = "-".join(filter(None, parts))
    return replace(plan, job=replace(plan.job, name=name), made=made)
