"""What a preset says of a model, for when only its name is given or the hub does not serve it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from selfcorrect.common.errors import InputError
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.engine.resolve import ResolvedModel, expand, resolve
from selfcorrect.models import hub
from selfcorrect.models.layout import locate
from selfcorrect.models.naming import family_in, step_in
from selfcorrect.models.spec import Checkpoints, Model, ModelSpec

_LOOK_UPS_AT_ONCE = 8


def _of_run(run: Checkpoints, name: str) -> Model:
    return Model(name, step=0 if name == run.start else None, family=run.family or family_in(run.repo), size=run.size)


def as_listed(model: ModelSpec, listed: Sequence[ModelSpec]) -> ModelSpec:
    """A bare name stands for the listed model of that name, with its family, step and size."""
    if not isinstance(model, str):
        return model
    for each in listed:
        if isinstance(each, Checkpoints):
            if model == each.start or model.startswith(f"{each.repo}@step_"):
                return _of_run(each, model)
        elif not isinstance(each, str) and each.id == model:
            return each
    return model


def _branches(spec: ModelSpec, timeouts: Timeouts) -> Sequence[ModelSpec]:
    if not isinstance(spec, Checkpoints):
        return [spec]
    try:
        names = [model.id for model in expand([spec], timeouts)]
    except InputError:
        if not (spec.size and spec.known_steps):
            raise
        names = [*filter(None, [spec.start]), *(f"{spec.repo}@step_{step}" for step in spec.known_steps)]
    return [_of_run(spec, name) for name in names]


def _why_not_found(model: ModelSpec, timeouts: Timeouts) -> str | None:
    try:
        if isinstance(model, Model):
            hub.retry_when_rate_limited(partial(locate, model.id), timeouts)
    except InputError as error:
        return str(error)
    return None


def _stated(model: ModelSpec, why: str, listed: Sequence[ModelSpec]) -> ResolvedModel:
    assert isinstance(model, Model)
    stated = model if model.size else as_listed(model.id, listed)
    if not (isinstance(stated, Model) and stated.size):
        raise InputError(f"{why} A plan can do without the model if a sweep file gives Model(..., size=).")
    step = step_in(model.id) if model.step is None else model.step
    return ResolvedModel(model.id, model.family or family_in(model.id), round(stated.size), step, None, remarks=(why,))


def resolve_or_state(
    specs: Sequence[ModelSpec], timeouts: Timeouts, listed: Sequence[ModelSpec] = ()
) -> list[ResolvedModel]:
    """One that is taken at its stated size has neither a source nor a problem, and its remark says why."""
    models = expand([model for spec in specs for model in _branches(spec, timeouts)], timeouts)
    with ThreadPoolExecutor(_LOOK_UPS_AT_ONCE) as threads:
        reasons = list(zip(models, threads.map(partial(_why_not_found, timeouts=timeouts), models), strict=True))
    found = iter(resolve([model for model, why in reasons if not why], timeouts))
    return [_stated(model, why, listed) if why else next(found) for model, why in reasons]
