"""Adds sizes to a sweep by pruning its larger models, and runs their anchor checks. See docs/training.md."""

import shutil
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from selfcorrect.analysis.estimates.metrics import MADE
from selfcorrect.analysis.verdicts.curves import Line, at_step
from selfcorrect.analysis.verdicts.made_sizes import MARGIN, Gap, gaps_of
from selfcorrect.analysis.verdicts.next_probe import rank
from selfcorrect.analysis.verdicts.steps import StepChoice
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import SIZE
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import counted, listed, pick, short_bytes, short_count
from selfcorrect.common.requests import Message, Request
from selfcorrect.config.options import MakingOptions
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_now
from selfcorrect.driver.computing.training import JobTrainer
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.measuring import GridMeasurer
from selfcorrect.driver.planning.grid import PlannedGrid
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.probes import has_failed, most_useful, unsettled
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Making, MakingSettings, ModelRecord, Probe
from selfcorrect.studies.general_text import general_text
from selfcorrect.training.memory import devices_for
from selfcorrect.training.sizes import (
    TOLERANCE,
    Cut,
    HealingText,
    OwnMaker,
    SizeJob,
    default_tokens,
    healing_settings,
    read_anatomy,
    read_text_to_heal,
)

_CHARACTERS_A_TOKEN, _MOST_PASSES = 5, 2
_PROMPT_FOR_PLAIN_TEXT = (Message("user", "Write a passage."),)
_SIZES_TRIED = 80
_LAST_RESORT = 1e-3


@dataclass(frozen=True)
class SizePlan:
    job: SizeJob
    made: Making
    parent: ResolvedModel
    smaller: ResolvedModel
    text: HealingText


def real_ladders(records: Sequence[ModelRecord], choice: StepChoice) -> dict[str, list[ModelRecord]]:
    """Return each family's real models whose weights can be read, smallest first."""
    real = at_step([each for each in records if MADE not in each.flags], choice)
    ladders: dict[str, list[ModelRecord]] = {}
    for record in real:
        if record.family and record.locations:
            ladders.setdefault(record.family, []).append(record)
    return ladders


def siblings_around(ladders: dict[str, list[ModelRecord]], size: int, family: str | None) -> list[ModelRecord]:
    """Return the next smaller and the next larger model around a size, or say why it cannot be made."""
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
    if too_near := next((each for each in ladder if abs(size / (each.size or 1) - 1) <= TOLERANCE), None):
        raise InputError(f"{too_near.name} is within {TOLERANCE:.0%} of {short_count(size)} already.")
    above = next(number for number, each in enumerate(ladder) if (each.size or 0) > size)
    return ladder[above - 1 : above + 1]


def check_cut(parent: ResolvedModel, size: int, cut: Cut | None) -> Checkpoint:
    """Check, without weights, that a parent can be cut to a size or, with no `cut`, given to a user's maker."""
    try:
        if parent.checkpoint and parent.checkpoint.architecture.quantisation:
            raise ModelError("it is quantised. Give the model that it was made from")
        if not parent.checkpoint or parent.checkpoint.adapter:
            raise ModelError(
                parent.problem or "cutting needs a model's full weights. If it is an adapter, merge it first"
            )
        if cut:
            read_anatomy(parent.checkpoint).cut_to(size, cut)
    except ModelError as error:
        raise InputError(f"{parent.name} cannot be cut to {short_count(size)}: {error}.") from error
    return parent.checkpoint


def why_no_anchor(parent: ResolvedModel, smaller_size: int, cut: Cut) -> str | None:
    """Say why there can be no anchor, as when the parent's embeddings alone outweigh its smaller sibling."""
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


def _distinct(plans: Iterable[SizePlan], checks: Iterable[CheckPlan]) -> list[SizePlan]:
    """Return each plan once, since the checks of two neighbouring gaps can need the same anchor."""
    return list({plan.job.name: plan for plan in (*plans, *(each.plan for each in checks))}.values())


class SizePlanner:
    """Plans the jobs that make and check sizes, and finds whatever would stop them before any work is done."""

    def __init__(self, context: RunContext, grid: PlannedGrid, options: MakingOptions) -> None:
        self._context, self._grid, self._options = context, grid, options
        self._text, self._model = cache(self._read_text), cache(self._look_up)
        self._maker = OwnMaker.of(options.maker) if options.maker else None
        self._text_path = str(options.make_text.resolve()) if options.make_text else None

    def _read_text(self, path: str | None) -> HealingText:
        grid, notes = self._grid, list[str]()
        named = (path, read_text_to_heal(Path(path), notes)) if path else general_text(grid.source)
        text = HealingText.of(*named)
        # Plain text may hold an item as well as a question may.
        grid.check_overlap([each.as_one_question() for each in text.for_training])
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
        if (passes := tokens * _CHARACTERS_A_TOKEN / text.characters) > _MOST_PASSES:
            self._context.say_once(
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
        return _with_name(SizePlan(job, made, parent, smaller, text), made.method)

    def probe(self, size: int, family: str | None) -> SizePlan:
        smaller, parent = siblings_around(self.ladders, size, family)
        is_exact = self._grid.settings.dtype == "float32"
        settings = MakingSettings(
            cut=self._options.make_cut or "width",
            tokens=self._options.make_tokens or default_tokens(parent.size or 0),
            dtype="float32" if is_exact else self._context.cluster.wide_dtype(),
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
            devices_for(plan.job, self._context.cluster, 1)
        except InputError as error:
            self._context.say_once(f"The check from above will compare two ways of cutting, since {error}")
            return None
        return plan

    def _checks_of(self, gap: Gap, made: dict[str, Making]) -> Iterator[SizePlan]:
        settings = made[gap.probes[0]].settings
        if not gap.below:
            smaller_size = self._model(gap.smaller).size or 0
            if not settings.maker and (why := why_no_anchor(self._model(gap.parent), smaller_size, settings.cut)):
                raise InputError(
                    f"{gap.probes[0]} cannot be checked. {why} Without a check, it only appears in figures."
                )
            yield self._anchor(gap, settings, gap.smaller, gap.parent)
        if gap.above:
            return
        if above := self._anchor_above(gap, settings):
            yield above
            return
        cut = "depth" if settings.cut == "width" and not settings.maker else "width"
        other = settings.model_copy(update={"cut": cut, "maker": None})
        for probe in (each for each in gap.probes if each not in gap.twins):
            yield _with_name(self._plan("twin", other, made[probe].size, [gap.smaller, gap.parent]), gap.method)

    def checks(self, planned: Sequence[SizePlan], *, only_planned: bool = False) -> list[CheckPlan]:
        """Plan the models that are still missing for the checks of the sweep's made sizes, and of `planned`."""
        made = {each.name: each.made for each in self._grid.records if each.made}
        made |= (new := {plan.job.name: plan.made for plan in planned})
        gaps = [gap for gap in gaps_of(made) if not only_planned or new.keys() & gap.probes]
        return [CheckPlan(gap, plan) for gap in gaps for plan in self._checks_of(gap, made)]

    def refuse_what_cannot_run(self, plans: Sequence[SizePlan], checks: Sequence[CheckPlan]) -> None:
        unfinished_jobs = [plan.job for plan in _distinct(plans, checks) if not plan.job.progress().is_over]
        for job in unfinished_jobs:
            devices_for(job, self._context.cluster, 1)
        root = self._context.root.path
        if (needed := sum(job.disk_bytes for job in unfinished_jobs)) > (free := shutil.disk_usage(root).free):
            raise InputError(
                f"making {counted(len(unfinished_jobs), 'model')} needs {short_bytes(needed)} of disk, and {root} has "
                f"{short_bytes(free)} free."
            )


def _with_name(plan: SizePlan, method: str) -> SizePlan:
    made = plan.made.model_copy(update={"method": method})
    parts = plan.parent.family, short_count(made.size), method, None if made.role == "probe" else made.role
    return replace(plan, job=replace(plan.job, name="-".join(filter(None, parts))), made=made)


class SizeToMake(NamedTuple):
    family: str
    size: int
    why: str


def _gaps_failed_everywhere(results: FittedSweep) -> set[tuple[str, str, str]]:
    """Return the places of the gaps whose check has failed on every curve, which no further model can change."""
    checks = [check for finding in results.fits.findings for check in finding.checks]
    return {each.gap.place for each in checks} - {each.gap.place for each in checks if each.outcome != "failed"}


def _check_prospect(finding: Finding, ladder: Sequence[ModelRecord], size: int) -> float:
    """Return a weight for a size's chance of passing its check, which is low if its neighbours hardly differ."""
    above = bisect([each.size or 0 for each in ladder], size)
    outcomes = {check.outcome for check in finding.checks if check.gap.parent == ladder[above].name}
    values = {point.model: point.value or 0 for point in finding.curve.points}
    heights = [values.get(each.name, 0) for each in ladder]
    holds_change = abs(heights[above] - heights[above - 1]) >= MARGIN * (max(heights) - min(heights))
    return 0 if outcomes == {"failed"} else 1 if holds_change else _LAST_RESORT


def size_to_make(results: FittedSweep) -> SizeToMake | None:
    """Return the round size, inside a family's range, that would help most over all curves."""
    merits: defaultdict[tuple[str, int], list[tuple[float, str]]] = defaultdict(list)
    for family, ladder in real_ladders(results.manifest.models, results.choice).items():
        between = np.geomspace(ladder[0].size or 1, ladder[-1].size or 1, _SIZES_TRIED)
        sizes = sorted({round(float(f"{size:.2g}")) for size in between[1:-1]})
        sizes = [size for size in sizes if all(abs(size / (each.size or 1) - 1) > TOLERANCE for each in ladder)]
        for finding in unsettled(results):
            if finding.curve.line == Line(SIZE, family) and not has_failed(finding):
                ranking = rank(finding.to_probe, sizes, SIZE, finding.tried)
                for size, merit in zip(sizes, ranking.merits, strict=True):
                    if (weighed := merit * _check_prospect(finding, ladder, size)) > 0:
                        merits[family, size].append((weighed, f"for {finding.curve}, {ranking.why}"))
    if not merits:
        return None
    best, why = most_useful(merits)
    return SizeToMake(*best, why)


class SizeMaker:
    """Makes planned sizes on the cluster, and adds them to a running sweep as probes."""

    def __init__(
        self, sizes: SizePlanner, grid_run: GridMeasurer, planner: Planner, collector: AnswerCollector
    ) -> None:
        self._sizes, self._grid_run, self._planner, self._collector = sizes, grid_run, planner, collector
        self._folder, self._say = collector.context.folder, collector.context.say
        self._tried: set[tuple[str, int]] = set()

    def _with_losses(self, plan: SizePlan, probe: Probe) -> Probe:
        """Return the probe with the held-out losses of its model, its parent and its smaller sibling."""
        models = [self._planner.resolve_probe(probe), plan.parent, plan.smaller]
        texts = plan.text.held_out
        requests = [Request(text.messages or _PROMPT_FOR_PLAIN_TEXT, "", (text.reply,)) for text in texts]
        answers = generate_now(self._planner.generated, self._collector, models, requests, "held-out loss")
        nats = {
            model.name: [-answer.logprobs[0] for answer in model_answers]
            for model, model_answers in zip(models, answers, strict=True)
        }
        tokens = list(map(len, plan.job.base.shared_chat().encode([text.reply for text in texts])))
        return probe.model_copy(update={"made": plan.made.model_copy(update={"nats": nats, "tokens": tokens})})

    def _make(self, plans: Sequence[SizePlan], *, automatic: bool = False) -> str | None:
        """Make the sizes in parallel, and measure them. Return why any was not added to the sweep."""
        trainer = JobTrainer(self._collector.context, None, self._collector.engine.require)
        trainer.train([plan.job for plan in plans])
        refusals = []
        for plan, record in zip(plans, trainer.records(), strict=True):
            if not record.is_over:
                refusals.append(f"{record.name} could not be made: {record.problem}.")
                continue
            family = plan.parent.family
            probe = Probe(name=record.name, family=family, made=plan.made, training=record, automatic=automatic)
            if refusal := self._grid_run.add(self._with_losses(plan, probe)):
                refusals.append(refusal)
        return " ".join(refusals) or None

    def make_and_check(
        self, plans: Sequence[SizePlan], checks: Sequence[CheckPlan], *, insist: bool = False
    ) -> str | None:
        """Make the sizes and the models that check them. Return why any was not added to the sweep.

        The check against the smaller model comes first. If it has failed on every curve, the second check is skipped.
        With `insist`, the second check runs anyway if nothing else is left to do.
        """
        below = [check for check in checks if check.is_from_below]
        above = [check for check in checks if not check.is_from_below]
        if refusal := self._make(_distinct(plans, below)):
            return refusal
        must_finish = insist and not below and not plans
        if above and not must_finish:
            failed = _gaps_failed_everywhere(FittedSweep.read(self._folder))
            if below and any(check.gap.place in failed for check in above):
                self._say(
                    "Cut to the smaller model's size, the parent did not match that model, so the second check was "
                    f"skipped. To run it anyway: {self._folder.command('probe', '--check')}"
                )
            above = [check for check in above if check.gap.place not in failed]
        made = {check.plan.job.name for check in below}
        return self._make(_distinct((), (check for check in above if check.plan.job.name not in made)))

    def _make_most_useful(self, results: FittedSweep, label: str) -> bool:
        """Make and check the size that would help most. Return False if there is none."""
        wanted = size_to_make(results)
        if wanted is None or (wanted.family, wanted.size) in self._tried:
            return False
        self._tried.add((wanted.family, wanted.size))
        self._say(f"{label} is a {wanted.family} made at {short_count(wanted.size)}: {wanted.why}.")
        plan = self._sizes.probe(wanted.size, wanted.family)
        checks = self._sizes.checks([plan], only_planned=True)
        self._sizes.refuse_what_cannot_run([plan], checks)
        if refusal := self._make([plan], automatic=True) or self.make_and_check((), checks):
            raise InputError(refusal)
        return True

    def probe_up_to(self, limit: int) -> None:
        """Finish any interrupted check, and then probe, making a size wherever no candidate would help."""
        if unfinished := self._sizes.checks([]):
            self._sizes.refuse_what_cannot_run([], unfinished)
            if refusal := self.make_and_check((), unfinished):
                self._say(refusal)
        self._grid_run.probe_up_to(limit, self._make_most_useful)


def make_sizes(
    context: RunContext, config: SweepConfig, wanted: Sequence[int], family: str | None, *, check: bool
) -> tuple[FittedSweep, str | None]:
    """Make and check sizes for a stored sweep. Return its results, and why any size was not added."""
    assert config.making is not None
    planner = Planner(context, config)
    grid = planner.plan_as_stored(context.folder.manifest())
    sizes = SizePlanner(context, grid, config.making)
    plans = [sizes.probe(size, family) for size in dict.fromkeys(wanted)]
    checks = sizes.checks(plans) if check else []
    if not (plans or checks):
        has_made = any(record.made for record in grid.records)
        raise InputError("every made size is checked already." if has_made else "there is no made size to check.")
    sizes.refuse_what_cannot_run(plans, checks)
    collector = AnswerCollector(context, planner)
    with closing(GridMeasurer(grid, planner, collector, keep=True)) as grid_run:
        refusal = SizeMaker(sizes, grid_run, planner, collector).make_and_check(plans, checks, insist=True)
        return grid_run.conclude(), refusal
