"""Makes planned sizes, measures them, and adds them to a sweep."""

from collections.abc import Sequence
from contextlib import closing

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import short_count
from selfcorrect.common.requests import Message, Request
from selfcorrect.config.sweep_config import SweepConfig
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.generated_text import generate_now
from selfcorrect.driver.computing.training import JobTrainer
from selfcorrect.driver.context import RunContext
from selfcorrect.driver.made_sizes.choosing import size_to_make
from selfcorrect.driver.made_sizes.jobs import CheckPlan, SizePlan, SizePlanner, distinct_plans
from selfcorrect.driver.measuring import GridMeasurer
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.manifest import Probe

_PROMPT_FOR_PLAIN_TEXT = (Message("user", "Write a passage."),)


def _gaps_failed_everywhere(results: FittedSweep) -> set[tuple[str, str, str]]:
    """Return the places of the gaps whose check has failed on every curve, which no further model can change."""
    checks = [check for finding in results.fits.findings for check in finding.checks]
    checked = {check.gap.place for check in checks}
    not_failed_somewhere = {check.gap.place for check in checks if check.outcome != "failed"}
    return checked - not_failed_somewhere


class SizeMaker:
    """Makes planned sizes on the cluster, and adds them to a running sweep as probes."""

    def __init__(
        self, size_planner: SizePlanner, measurer: GridMeasurer, planner: Planner, collector: AnswerCollector
    ) -> None:
        self._size_planner = size_planner
        self._measurer = measurer
        self._planner = planner
        self._collector = collector
        self._folder = collector.context.folder
        self._say = collector.context.say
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
        encoded = plan.job.base.shared_chat().encode([text.reply for text in texts])
        made = plan.made.model_copy(update={"nats": nats, "tokens": [len(tokens) for tokens in encoded]})
        return probe.model_copy(update={"made": made})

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
            if refusal := self._measurer.add(self._with_losses(plan, probe)):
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
        if refusal := self._make(distinct_plans(plans, below)):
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
        already_made = {check.plan.job.name for check in below}
        remaining = [check for check in above if check.plan.job.name not in already_made]
        return self._make(distinct_plans((), remaining))

    def _make_most_useful(self, results: FittedSweep, label: str) -> bool:
        """Make and check the size that would help most. Return False if there is none."""
        wanted = size_to_make(results)
        if wanted is None or (wanted.family, wanted.size) in self._tried:
            return False
        self._tried.add((wanted.family, wanted.size))
        self._say(f"{label} is a {wanted.family} made at {short_count(wanted.size)}: {wanted.why}.")
        plan = self._size_planner.probe(wanted.size, wanted.family)
        checks = self._size_planner.checks([plan], only_planned=True)
        self._size_planner.refuse_what_cannot_run([plan], checks)
        if refusal := self._make([plan], automatic=True) or self.make_and_check((), checks):
            raise InputError(refusal)
        return True

    def probe_up_to(self, limit: int) -> None:
        """Finish any interrupted check, and then probe, making a size wherever no candidate would help."""
        if unfinished := self._size_planner.checks([]):
            self._size_planner.refuse_what_cannot_run([], unfinished)
            if refusal := self.make_and_check((), unfinished):
                self._say(refusal)
        self._measurer.probe_up_to(limit, self._make_most_useful)


def add_made_sizes(
    context: RunContext, config: SweepConfig, wanted: Sequence[int], family: str | None, *, check: bool
) -> tuple[FittedSweep, str | None]:
    """Make and check sizes for a stored sweep. Return its results, and why any size was not added."""
    assert config.making is not None
    planner = Planner(context, config)
    grid = planner.plan_as_stored(context.folder.manifest())
    size_planner = SizePlanner(context, grid, config.making)
    plans = [size_planner.probe(size, family) for size in dict.fromkeys(wanted)]
    checks = size_planner.checks(plans) if check else []
    if not (plans or checks):
        has_made = any(record.made for record in grid.records)
        raise InputError("every made size is checked already." if has_made else "there is no made size to check.")
    size_planner.refuse_what_cannot_run(plans, checks)
    collector = AnswerCollector(context, planner)
    with closing(GridMeasurer(grid, planner, collector, keep=True)) as measurer:
        maker = SizeMaker(size_planner, measurer, planner, collector)
        refusal = maker.make_and_check(plans, checks, insist=True)
        return measurer.conclude(), refusal
