"""Has planned sizes made on the cluster, and their held-out loss measured like any other request."""

from collections.abc import Iterator, Sequence

from selfcorrect.common.requests import Message, Request
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.computing.material import write_now
from selfcorrect.driver.computing.training import JobTrainer
from selfcorrect.driver.planning.planner import Planner
from selfcorrect.driver.planning.sizes import SizePlan
from selfcorrect.store.manifest import Probe

_FOR_PROSE = (Message("user", "Write a passage."),)


def _with_losses(plan: SizePlan, probe: Probe, planner: Planner, collector: AnswerCollector) -> Probe:
    models = [planner.resolve_probe(probe), plan.parent, plan.smaller]
    requests = [Request(each.messages or _FOR_PROSE, "", (each.reply,)) for each in plan.text.held_out]
    answers = write_now(planner.material, collector, models, requests, "held-out loss")
    nats = {model.name: [-each.logprobs[0] for each in own] for model, own in zip(models, answers, strict=True)}
    tokens = list(map(len, plan.job.base.shared_chat().encode([each.reply for each in plan.text.held_out])))
    return probe.model_copy(update={"made": plan.made.model_copy(update={"nats": nats, "tokens": tokens})})


def made_probes(plans: Sequence[SizePlan], planner: Planner, collector: AnswerCollector) -> Iterator[Probe | str]:
    """For each plan its probe, or why there is none. They are made side by side."""
    trainer = JobTrainer(collector.session, None, collector.engine.require)
    trainer.train([plan.job for plan in plans])
    for plan, record in zip(plans, trainer.records(), strict=True):
        if record.is_over:
            probe = Probe(name=record.name, family=plan.parent.family, made=plan.made, training=record)
            yield _with_losses(plan, probe, planner, collector)
        else:
            yield f"{record.name} could not be made: {record.problem}."
