"""What it takes to make a size for a sweep, and to check it. All that would stop it is found here."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from selfcorrect.analysis.estimates.metrics import MADE
from selfcorrect.analysis.made_sizes import Gap, gaps_of
from selfcorrect.analysis.verdicts.curves import at_step
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import counted, listed, pick, short_bytes, short_count
from selfcorrect.config.options import MakingOptions
from selfcorrect.driver.planning.grid import Grid
from selfcorrect.driver.session import Session
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.store.manifest import Making, MakingSettings, ModelRecord
from selfcorrect.training.memory import devices_for
from selfcorrect.training.sizes.job import SizeJob, default_tokens, healing_settings
from selfcorrect.training.sizes.own_maker import OwnMaker
from selfcorrect.training.sizes.shapes import TOLERANCE, Cut
from selfcorrect.training.sizes.text import HealingText, read_text_to_heal

_CHARACTERS_A_TOKEN, _MOST_PASSES = 5, 2


@dataclass(frozen=True)
class SizePlan:
    job: SizeJob
    made: Making
    parent: ResolvedModel
    smaller: ResolvedModel
    text: HealingText


def real_ladders(records: Sequence[ModelRecord], step: str) -> dict[str, list[ModelRecord]]:
    """Each family's models that have weights here, smallest first."""
    real = at_step([each for each in records if MADE not in each.flags], StepChoice.parse(step))
    ladders: dict[str, list[ModelRecord]] = {}
    for record in real:
        if record.family and record.locations:
            ladders.setdefault(record.family, []).append(record)
    return ladders


def siblings_around(ladders: dict[str, list[ModelRecord]], size: int, family: str | None) -> list[ModelRecord]:
    """The next smaller and the next larger."""
    if not (ladders := {name: each for name, each in ladders.items() if len(each) > 1}):
        raise InputError("a size is made between two models of one family that have weights, and this sweep has none.")
    if family is not None:
        family = pick(family, ladders, "family")
        ladders = {family: ladders[family]}
    if not (holding := [name for name, each in ladders.items() if (each[0].size or 0) < size < (each[-1].size or 0)]):
        spans = [
            f"{name} spans {short_count(each[0].size or 0)} to {short_count(each[-1].size or 0)}"
            for name, each in ladders.items()
        ]
        raise InputError(f"{short_count(size)} is outside the family's range: {listed(spans)}. Add a model with --add.")
    if len(holding) > 1:
        raise InputError(f"{short_count(size)} could be made from {listed(holding)}. Choose one with --family.")
    ladder = ladders[holding[0]]
    if near := next((each for each in ladder if abs(size / (each.size or 1) - 1) <= TOLERANCE), None):
        raise InputError(f"{near.name} is within {TOLERANCE:.0%} of {short_count(size)} already.")
    above = next(number for number, each in enumerate(ladder) if (each.size or 0) > size)
    return ladder[above - 1 : above + 1]


def check_cut(parent: ResolvedModel, size: int, cut: Cut | None) -> Checkpoint:
    """It needs no weights. Without a cut, only that the parent could be handed to a maker is checked."""
    from selfcorrect.models.inspection import blank_model
    from selfcorrect.training.sizes.pruning import anatomy_of

    try:
        if parent.checkpoint and parent.checkpoint.architecture.quantisation:
            raise ModelError("it is quantised. Give the model that it was made from")
        if not parent.checkpoint or parent.checkpoint.adapter:
            raise ModelError(parent.problem or "that takes whole weights. Merge its adapter first")
        if cut:
            anatomy_of(blank_model(parent.checkpoint.weights)).cut_to(size, cut)
    except ModelError as error:
        raise InputError(f"{parent.name} cannot be cut to {short_count(size)}: {error}.") from error
    return parent.checkpoint


def why_no_anchor(parent: ResolvedModel, smaller_size: int, cut: Cut) -> str | None:
    """A small parent's embeddings alone, which no cut touches, may outweigh its smaller sibling."""
    try:
        check_cut(parent, smaller_size, cut)
    except InputError as error:
        return f"Its anchor check needs the parent at the smaller sibling's size, and {error}"
    return None


class CheckPlan(NamedTuple):
    gap: Gap
    plan: SizePlan

    @property
    def is_from_below(self) -> bool:
        return (self.plan.made.role, self.plan.made.parent) == ("anchor", self.gap.parent)


def distinct(plans: Iterable[SizePlan], checks: Iterable[CheckPlan]) -> list[SizePlan]:
    """One gap's anchor from above is the next one's from below."""
    return list({plan.job.name: plan for plan in (*plans, *(each.plan for each in checks))}.values())


class SizePlanner:
    def __init__(self, session: Session, grid: Grid, options: MakingOptions) -> None:
        self._session, self._grid, self._options = session, grid, options
        self._text, self._model = cache(self._read_text), cache(self._look_up)
        self._maker = OwnMaker.of(options.maker) if options.maker else None
        self._text_path = str(options.make_text.resolve()) if options.make_text else None

    def _read_text(self, path: str | None) -> HealingText:
        grid, notes = self._grid, list[str]()
        named = (path, read_text_to_heal(Path(path), notes)) if path else grid.order.general_text(grid.source)
        text = HealingText.of(*named)
        # Plain text may hold an item as well as a question may.
        grid.check_overlap([each.as_one_question() for each in text.learnt])
        for line in (*notes, f"Healing uses {text.name}, less {counted(text.left_out, 'text')} on fairness."):
            self._session.say_once(line)
        return text

    def _look_up(self, name: str) -> ResolvedModel:
        (record,) = (each for each in self._grid.records if each.name == name)
        model = next((each for each in self._grid.models if each.name == name), None)
        model = model or resolve(record.locations[-1:], self._session.timeouts)[0]
        if not model.checkpoint or model.checkpoint.identity != record.file_hashes:
            raise InputError(f"{name} has changed since {self._grid.name} ran. Run the sweep again first.")
        return replace(model, name=name, family=record.family)

    @property
    def ladders(self) -> dict[str, list[ModelRecord]]:
        return real_ladders(self._grid.records, self._grid.settings.at_step)

    def _own_maker(self, address: str) -> OwnMaker:
        if self._maker and (self._maker.address == address or ":" not in address):
            return self._maker
        if ":" not in address:
            raise InputError(f"{address} was given from Python. To check its sizes, name it with --maker.")
        return OwnMaker.of(address)

    def _plan(
        self, role: Literal["probe", "anchor", "twin"], settings: MakingSettings, size: int, names: Sequence[str]
    ) -> SizePlan:
        (smaller, parent), text = map(self._model, names), self._text(settings.text)
        way = self._own_maker(settings.maker) if settings.maker else settings.cut
        tokens = 0 if settings.maker else settings.tokens
        job = SizeJob(
            name="",
            kind="size",
            base_name=parent.name,
            base=check_cut(parent, size, None if settings.maker else settings.cut),
            examples=() if settings.maker else text.learnt,
            settings=healing_settings(tokens, settings.dtype, self._grid.settings.seed),
            root=self._session.root.trained.resolve(),
            size=size,
            way=way,
            tokens=tokens,
            text_name=text.name,
            text_hash=text.hash,
            family=parent.family,
        )
        if (passes := tokens * _CHARACTERS_A_TOKEN / text.characters) > _MOST_PASSES:
            self._session.say_once(
                f"{tokens:,} tokens go through that text about {passes:.0f} times. More text, with --make-text, would "
                "heal better."
            )
        label = way.name if isinstance(way, OwnMaker) else f"{way}-{short_count(tokens)}"
        made = Making(
            role=role,
            method=f"{label}-{job.method[:4]}",
            settings=settings,
            size=size,
            parent=parent.name,
            smaller=smaller.name,
            siblings_hash=self._grid.hash_of(*names),
            folder=f"{job.root.name}/{job.folder.name}/{job.checkpoint().name}",
        )
        return _named(SizePlan(job, made, parent, smaller, text), made.method)

    def probe(self, size: int, family: str | None) -> SizePlan:
        smaller, parent = siblings_around(self.ladders, size, family)
        is_exact = self._grid.settings.dtype == "float32"
        settings = MakingSettings(
            cut=self._options.make_cut or "width",
            tokens=self._options.make_tokens or default_tokens(parent.size or 0),
            dtype="float32" if is_exact else self._session.cluster.wide_dtype(),
            text=self._text_path,
            maker=self._maker.address if self._maker else None,
        )
        return self._plan("probe", settings, size, [smaller.name, parent.name])

    def _anchor(self, gap: Gap, settings: MakingSettings, smaller: str, parent: str) -> SizePlan:
        plan = self._plan("anchor", settings, self._model(smaller).size or 0, [smaller, parent])
        if plan.made.method != gap.method:
            raise InputError(
                f"the text, the maker or selfcorrect has changed since {gap.probes[0]} was made, so that cannot be "
                "checked. Make it again, and remove it from probes.json."
            )
        return plan

    def _anchor_above(self, gap: Gap, settings: MakingSettings) -> SizePlan | None:
        ladder = [each.name for each in self.ladders.get(self._model(gap.parent).family or "", ())]
        if gap.parent not in ladder[:-1]:
            return None
        try:
            plan = self._anchor(gap, settings, gap.parent, ladder[ladder.index(gap.parent) + 1])
            devices_for(plan.job, self._session.cluster, 1)
        except InputError as error:
            self._session.say_once(f"The check from above takes a second way of cutting, since {error}")
            return None
        return plan

    def _checks_of(self, gap: Gap, made: dict[str, Making]) -> Iterator[SizePlan]:
        settings = made[gap.probes[0]].settings
        if not gap.below:
            smaller_size = self._model(gap.smaller).size or 0
            if not settings.maker and (why := why_no_anchor(self._model(gap.parent), smaller_size, settings.cut)):
                raise InputError(f"{gap.probes[0]} cannot be checked. {why} Without a check, it can only be drawn.")
            yield self._anchor(gap, settings, gap.smaller, gap.parent)
        if gap.above:
            return
        if above := self._anchor_above(gap, settings):
            yield above
            return
        cut = "depth" if settings.cut == "width" and not settings.maker else "width"
        other = settings.model_copy(update={"cut": cut, "maker": None})
        for probe in (each for each in gap.probes if each not in gap.twins):
            yield _named(self._plan("twin", other, made[probe].size, [gap.smaller, gap.parent]), gap.method)

    def checks(self, planned: Sequence[SizePlan], *, only_theirs: bool = False) -> list[CheckPlan]:
        """The models that the made sizes, with these, still lack for their checks."""
        made = {each.name: each.made for each in self._grid.records if each.made}
        made |= (theirs := {plan.job.name: plan.made for plan in planned})
        gaps = [gap for gap in gaps_of(made) if not only_theirs or theirs.keys() & gap.probes]
        return [CheckPlan(gap, plan) for gap in gaps for plan in self._checks_of(gap, made)]

    def refuse_what_cannot_run(self, plans: Sequence[SizePlan], checks: Sequence[CheckPlan]) -> None:
        due = [plan.job for plan in distinct(plans, checks) if not plan.job.progress().is_over]
        for job in due:
            devices_for(job, self._session.cluster, 1)
        root = self._session.root.path
        if (needed := sum(job.disk_bytes for job in due)) > (free := shutil.disk_usage(root).free):
            raise InputError(
                f"making {counted(len(due), 'model')} needs {short_bytes(needed)} of disk, and {root} has "
                f"{short_bytes(free)} free."
            )


def _named(plan: SizePlan, method: str) -> SizePlan:
    made = plan.made.model_copy(update={"method": method})
    parts = plan.parent.family, short_count(made.size), method, None if made.role == "probe" else made.role
    return replace(plan, job=replace(plan.job, name="-".join(filter(None, parts))), made=made)
