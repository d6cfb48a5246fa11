"""Looks up the models that a sweep names, and gives each its size, step, family, engine and fingerprint."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.files import digest
from selfcorrect.common.requests import ENGINE_VERSION
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS, Timeouts
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.contract import Source
from selfcorrect.engine.scripted.source import Scripted
from selfcorrect.engine.served.source import Served
from selfcorrect.models import hub
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.contents import FolderFiles
from selfcorrect.models.layout import Location, lay_out, locate, trainers_folder
from selfcorrect.models.made import MadeFrom, made_family
from selfcorrect.models.naming import family_in, step_in, step_of_folder
from selfcorrect.models.spec import Checkpoints, Model, ModelSpec, ScriptedModel, ServedModel

# The name that messages use for each value of `Source.engine`.
ENGINE_LABELS = {"builtin": "the built-in engine", "vllm": "vLLM", "server": "a server", "scripted": "a script"}
_LOOK_UPS_AT_ONCE = 8
SingleModelSpec = Model | ScriptedModel | ServedModel


@dataclass(frozen=True)
class ResolvedModel:
    """A model that has been looked up. If it cannot be run, `problem` says why and `source` is None.

    A checkpoint starts on the built-in engine. The driver then moves it to the sweep's engine.
    """

    name: str
    family: str | None
    size: int | None
    step: int | None
    source: Source | None
    problem: str | None = None
    remarks: tuple[str, ...] = ()  # Notes on how the model was found, in addition to its source's notes.
    is_made: bool = False

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.source.checkpoint if self.source else None

    @property
    def notes(self) -> list[str]:
        """Sentences to show beside the model's results. They call the model "it"."""
        return [*self.remarks, *(self.source.notes if self.source else ())]

    def fingerprint(self, dtype: str) -> str | None:
        """Return the key under which the model's answers in this dtype are stored."""
        if (source := self.source) is None:
            return None
        first, *rest = source.identity
        # Stored answers are found by this hash, so the order of its parts must not change.
        return digest(first, None if source.server else dtype, ENGINE_VERSION, *rest)


def expand(specs: Sequence[ModelSpec], timeouts: Timeouts = DEFAULT_TIMEOUTS) -> list[SingleModelSpec]:
    """Return one spec for each model, with `Checkpoints` replaced by its branches and repeats removed."""
    models: list[SingleModelSpec] = []
    for spec in specs:
        if isinstance(spec, Checkpoints):
            family = spec.family or family_in(spec.repo)
            if spec.start:
                models.append(Model(spec.start, step=0, family=family))
            branches = hub.retry_when_rate_limited(partial(hub.step_branches, spec.repo), timeouts)
            models += [Model(f"{spec.repo}@{branch}", family=family) for branch in branches]
        else:
            models.append(Model(spec.rstrip(os.sep) or spec) if isinstance(spec, str) else spec)
    named: dict[str, SingleModelSpec] = {}
    for model in models:
        if not model.id.strip():
            raise InputError("a model's name is empty. Give a hub id or a folder.")
        if named.setdefault(model.id, model) != model:
            raise InputError(f"two different models are named {model.id}. Give each its own name.")
    return list(named.values())


def _offline_remarks(checkpoint: Checkpoint, *, is_branch: bool) -> tuple[str, ...]:
    cached = [each for each in checkpoint.downloads if each.is_from_cache]
    remarks = []
    if cached and is_branch:
        remarks.append("The hub cannot be reached, so its run has only the steps that the cache knows.")
    if any(files.missing() for files in cached):
        remarks.append("The hub cannot be reached and the cache lacks its weights, so only stored answers can be used.")
    return tuple(remarks)


def _resolve_checkpoint(model: Model, location: Location, *, is_branch: bool) -> ResolvedModel:
    step = step_in(model.id) if model.step is None else model.step
    if step is None and isinstance(location, FolderFiles):
        step = step_of_folder(location.path)
        step = step_of_folder(trainers_folder(location.path)) if step is None else step
    try:
        try:
            checkpoint = Checkpoint.of(lay_out(location))
        except hub.RateLimited:
            raise
        except InputError as error:
            raise InputError(f"the base model of the adapter {model.id}: {error}") from error
    except ModelError as error:
        return ResolvedModel(model.id, model.family, None, step, None, str(error))
    weights = checkpoint.weights
    family = family_in(weights.repo) if isinstance(weights, hub.HubFiles) else checkpoint.architecture.name
    size, remarks = checkpoint.footprint.parameters, _offline_remarks(checkpoint, is_branch=is_branch)
    if isinstance(weights, FolderFiles) and (made := MadeFrom.read(weights.path)):
        # A made size always gets a family of its own. Only an anchor check can put it on its parent model's curve.
        family = made_family(model.family or made.family or family)
        return ResolvedModel(model.id, family, size, step, Builtin(checkpoint), remarks=remarks, is_made=True)
    return ResolvedModel(model.id, model.family or family, size, step, Builtin(checkpoint), remarks=remarks)


def _resolve_without_files(model: ScriptedModel | ServedModel, timeouts: Timeouts) -> ResolvedModel:
    if isinstance(model, ScriptedModel):
        return ResolvedModel(model.id, model.family, model.size, model.step, Scripted.of(model.script))
    if not 1 <= model.size < 1e18 or model.concurrency < 1:
        raise InputError(f"{model.id} needs its size in parameters, and a concurrency of at least 1.")
    step = step_in(model.id) if model.step is None else model.step
    served = Served.find(model, timeouts)
    return ResolvedModel(model.id, model.family or family_in(model.id), round(model.size), step, served)


def resolve(specs: Sequence[ModelSpec], timeouts: Timeouts = DEFAULT_TIMEOUTS) -> list[ResolvedModel]:
    models = expand(specs, timeouts)
    names = [model.id for model in models if isinstance(model, Model)]
    runs = tuple(f"{spec.repo}@" for spec in specs if isinstance(spec, Checkpoints))
    with ThreadPoolExecutor(_LOOK_UPS_AT_ONCE) as threads:
        found = threads.map(lambda name: hub.retry_when_rate_limited(partial(locate, name), timeouts), names)
        locations = dict(zip(names, found, strict=True))
    resolved = []
    for model in models:
        if isinstance(model, Model):
            look_up = partial(_resolve_checkpoint, model, locations[model.id], is_branch=model.id.startswith(runs))
            resolved.append(hub.retry_when_rate_limited(look_up, timeouts))
        else:
            resolved.append(_resolve_without_files(model, timeouts))
    return resolved


def _model_of_run(run: Checkpoints, name: str) -> Model:
    return Model(name, step=0 if name == run.start else None, family=run.family or family_in(run.repo), size=run.size)


def as_listed(model: ModelSpec, listed: Sequence[ModelSpec]) -> ModelSpec:
    """Return the spec in `listed` that a bare name refers to, so that the name gets its family, step and size."""
    if not isinstance(model, str):
        return model
    for each in listed:
        if isinstance(each, Checkpoints):
            if model == each.start or model.startswith(f"{each.repo}@step_"):
                return _model_of_run(each, model)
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
    return [_model_of_run(spec, name) for name in names]


def _why_not_found(model: ModelSpec, timeouts: Timeouts) -> str | None:
    try:
        if isinstance(model, Model):
            hub.retry_when_rate_limited(partial(locate, model.id), timeouts)
    except InputError as error:
        return str(error)
    return None


def _at_stated_size(model: ModelSpec, why: str, listed: Sequence[ModelSpec]) -> ResolvedModel:
    assert isinstance(model, Model)
    stated = model if model.size else as_listed(model.id, listed)
    if not (isinstance(stated, Model) and stated.size):
        raise InputError(f"{why} To plan without it, state its size in a sweep file: Model(..., size=).")
    step = step_in(model.id) if model.step is None else model.step
    return ResolvedModel(model.id, model.family or family_in(model.id), round(stated.size), step, None, remarks=(why,))


def resolve_or_state(
    specs: Sequence[ModelSpec], timeouts: Timeouts, listed: Sequence[ModelSpec] = ()
) -> list[ResolvedModel]:
    """Look models up for a plan, and use the stated size of any that cannot be found.

    A model that was not found has neither a `source` nor a `problem`, and its `remarks` say why.
    """
    models = expand([model for spec in specs for model in _branches(spec, timeouts)], timeouts)
    with ThreadPoolExecutor(_LOOK_UPS_AT_ONCE) as threads:
        reasons = list(zip(models, threads.map(partial(_why_not_found, timeouts=timeouts), models), strict=True))
    found = iter(resolve([model for model, why in reasons if not why], timeouts))
    return [_at_stated_size(model, why, listed) if why else next(found) for model, why in reasons]
