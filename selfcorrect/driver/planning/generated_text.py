"""Looks up text that models must generate before a study can be built: arguments, replies to judge, training data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import counted
from selfcorrect.common.requests import Answer, Request
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.driver.planning.dtypes import ModelDtypes
from selfcorrect.driver.planning.engines import EngineChoice
from selfcorrect.driver.planning.preflight import Preflight
from selfcorrect.driver.planning.request_plan import RequestPlan
from selfcorrect.driver.planning.rounds import Rounds
from selfcorrect.driver.planning.servers import ServerCheck
from selfcorrect.driver.planning.work import find_work
from selfcorrect.engine.resolve import ResolvedModel, resolve
from selfcorrect.models.spec import OneModel, name_of
from selfcorrect.store.answers import SCHEMA


@dataclass(frozen=True)
class MissingText:
    """Requests that some models must answer before planning can finish."""

    models: Sequence[ResolvedModel]
    rounds: Rounds
    announcement: str


@dataclass
class GeneratedText:
    """Reads generated text from the store, and lists in `missing` what has yet to be generated."""

    dtypes: ModelDtypes
    engine: EngineChoice
    servers: ServerCheck
    timeouts: Timeouts
    missing: list[MissingText] = field(default_factory=list)
    _models: dict[str, ResolvedModel] = field(default_factory=dict)

    def _model(self, spec: OneModel) -> ResolvedModel:
        if (name := name_of(spec)) not in self._models:
            self._models[name] = self.engine.put_on(resolve([spec], self.timeouts)[0])
        if problem := self._models[name].problem:
            raise InputError(f"{name}: {problem}.")
        return self._models[name]

    def _fingerprint(self, model: ResolvedModel) -> str:
        return model.fingerprint(self.dtypes.of(model)) or ""

    def fingerprint(self, spec: OneModel) -> str:
        return self._fingerprint(self._model(spec))

    def __call__(
        self, specs: Sequence[OneModel], requests: Sequence[Request], purpose: str
    ) -> list[list[Answer]] | None:
        plan = RequestPlan.of([], requests)
        for spec in specs:  # A server may have new weights, and `fingerprint` must identify those.
            self._models[name_of(spec)] = self.servers.identified(self._model(spec), plan)
        return self.look_up(list(map(self._model, specs)), requests, purpose)

    def look_up(
        self, models: Sequence[ResolvedModel], requests: Sequence[Request], purpose: str
    ) -> list[list[Answer]] | None:
        """Return each model's answers in the order of the requests. If any is missing, note that and return None."""
        models = list(map(self.engine.put_on, models))
        if failed := next((model for model in models if model.problem), None):
            raise InputError(f"{failed.name}: {failed.problem}.")
        rounds = Rounds(RequestPlan.of([], requests), self.dtypes.store)
        models = [self.servers.identified(model, rounds.plan) for model in models]
        if missing := sum(len(work.missing) for work in find_work(rounds, self.dtypes, models)):
            for model in models:
                try:
                    if model.checkpoint:
                        Preflight(rounds.plan).check(model.name, model.checkpoint)
                except ModelError as error:
                    raise InputError(f"{model.name}: {error}.") from error
            names = " and ".join(model.name for model in models)
            self.missing.append(
                MissingText(models, rounds, f"First, {counted(missing, 'request')} to {names} for {purpose}.")
            )
            return None
        return [self._stored(model, requests, rounds.plan) for model in models]

    def _stored(self, model: ResolvedModel, requests: Sequence[Request], plan: RequestPlan) -> list[Answer]:
        self.dtypes.note_generated_text(model)
        rows = self.dtypes.store.read(self._fingerprint(model), SCHEMA.names()[1:])
        answers = {key: Answer(*rest) for key, *rest in rows.join(plan.numbered, on="key", how="semi").iter_rows()}
        return [answers[request.key] for request in requests]
