"""Checks that a served model still gives its stored answers, since a server may put new weights behind an old name."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.files import digest
from selfcorrect.common.requests import Answer, Request
from selfcorrect.driver.planning.request_plan import RequestPlan
from selfcorrect.engine.resolve import ResolvedModel
from selfcorrect.engine.served.client import Client
from selfcorrect.engine.served.repeats import Repeater
from selfcorrect.engine.served.source import Served
from selfcorrect.store.answers import SCHEMA, AnswerStore

_ASKED_AGAIN = 16  # The number of each task's requests that are asked again.
_OTHER_WEIGHTS = (
    "Its server has given other answers under the same name, so it is taken to have had other weights. "
    "Those answers stay stored, and are not used."
)


def _fingerprint(model: ResolvedModel) -> str:
    return model.fingerprint(dtype="") or ""


@dataclass
class ServerCheck:
    """Asks a server some stored requests again, to find out which stored answers are from its present weights.

    It remembers the result, so that planning a second time does not check answers that this run has just stored.
    """

    store: AnswerStore
    say: Callable[[str], None]
    _predecessors: dict[tuple[str, str], int] = field(default_factory=dict)

    def _samples(self, fingerprint: str, plan: RequestPlan) -> Iterator[list[tuple[Request, Answer]]]:
        """Yield a few stored answers of each task. Written replies are used only if a task has no scored answers."""
        stored, requests = set(self.store.read(fingerprint)["key"]), dict(zip(plan.keys, plan.requests, strict=True))
        by_task: defaultdict[str, list[str]] = defaultdict(list)
        for cell in plan.cells:
            by_task[cell.task.name] += cell.trials["key"].to_list()
        for keys in by_task.values() or [plan.keys]:
            reusable = [key for key in dict.fromkeys(keys) if key in stored]
            reusable = [key for key in reusable if requests[key].options] or reusable
            if count := min(_ASKED_AGAIN, len(reusable)):
                spread = [reusable[at * len(reusable) // count] for at in range(count)]
                rows = self.store.read(fingerprint, SCHEMA.names()[1:], spread).iter_rows()
                yield [(requests[key], Answer(*rest)) for key, *rest in rows]

    def _count_predecessors(self, model: ResolvedModel, served: Served, plan: RequestPlan) -> int:
        """Return how many other sets of weights the server had under this name before its present ones."""
        fingerprints: list[str] = []
        while self.store.state(
            fingerprint := _fingerprint(replace(model, source=replace(served, predecessors=len(fingerprints))))
        ):
            fingerprints.append(fingerprint)
        repeater = Repeater(Client(served), served.scores, lambda text: self.say(f"{model.name}: {text}."))
        has_changed = False
        for number, fingerprint in reversed(list(enumerate(fingerprints))):
            if samples := list(self._samples(fingerprint, plan)):
                if all(map(repeater.repeats, samples)):
                    return number
                has_changed = True
        return len(fingerprints) if has_changed else max(0, len(fingerprints) - 1)

    def identified(self, model: ResolvedModel, plan: RequestPlan) -> ResolvedModel:
        """Return the model under the fingerprint of the stored answers that its server repeats, or under a new one."""
        if not isinstance(model.source, Served):
            return model
        served = replace(model.source, predecessors=0)
        if (key := (_fingerprint(replace(model, source=served)), digest(plan.keys))) not in self._predecessors:
            try:
                self._predecessors[key] = self._count_predecessors(model, served, plan)
            except ModelError as error:
                raise InputError(
                    f"the stored answers of {model.name} cannot be checked against its server: {error}."
                ) from error
        if not (count := self._predecessors[key]):
            return replace(model, source=served)
        notes = tuple(dict.fromkeys([*served.notes, _OTHER_WEIGHTS]))
        return replace(model, source=replace(served, predecessors=count, notes=notes))
