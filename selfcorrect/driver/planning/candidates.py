"""Finds the models that could be added to a sweep as probes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS, Timeouts
from selfcorrect.engine.resolve import expand, resolve
from selfcorrect.models import hub
from selfcorrect.models.naming import around_step, checkpoint_of, family_in, step_in
from selfcorrect.models.spec import Model, ModelSpec, ScriptedModel, ServedModel, absolute_if_folder
from selfcorrect.store.manifest import Candidate, ModelRecord


def _listed(model: Model | ScriptedModel | ServedModel, timeouts: Timeouts) -> Iterator[Candidate]:
    """Yield the candidate for a listed model. Its files are looked up only if its size is not stated."""
    if not isinstance(model, Model):
        family = model.family or family_in(model.id)
        yield Candidate(name=model.id, family=family, size=int(model.size), step=model.step, in_sweep_file=True)
    elif model.size:
        family, step = model.family or family_in(model.id), step_in(model.id) if model.step is None else model.step
        yield Candidate(name=absolute_if_folder(model.id), family=family, size=int(model.size), step=step)
    elif (found := resolve([model], timeouts)[0]).size:
        yield Candidate(name=absolute_if_folder(model.id), family=found.family, size=found.size, step=found.step)
    else:
        raise InputError(f"{model.id}: {found.problem}.")


def _run_of(name: str) -> tuple[str, str, str]:
    """Return a key that all checkpoints of one training run share.

    For a hub model it holds the repository. For a folder it holds the parent folder, the name without its step, and the
    path inside the checkpoint.
    """
    if Path(name).expanduser().is_dir():
        path = Path(absolute_if_folder(name))
        named = checkpoint_of(path)
        return str(named.parent), around_step(named.name), str(path.relative_to(named))
    return name.partition("@")[0], "@", ""


def _siblings(models: Sequence[ModelRecord], timeouts: Timeouts) -> Iterator[Candidate]:
    """Yield every checkpoint of the training runs that the grid has some checkpoints of."""
    stepped = [model for model in models if model.locations and not model.origin and step_in(model.name) is not None]
    for (parent, stem, inside), model in {_run_of(model.name): model for model in stepped}.items():
        names = []
        with suppress(InputError, OSError):  # A repository may have no such branches.
            if stem == "@":
                names = [
                    f"{parent}@{branch}"
                    for branch in hub.retry_when_rate_limited(partial(hub.step_branches, parent), timeouts)
                ]
            else:
                paths = (str(path / inside) for path in sorted(Path(parent).iterdir()))
                names = [path for path in paths if _run_of(path) == (parent, stem, inside)]
        for name in names:
            if model.size and (step := step_in(name)) is not None:
                yield Candidate(name=name, family=model.family, size=model.size, step=step)


def gather(
    specs: Sequence[ModelSpec],
    models: Sequence[ModelRecord],
    warn: Callable[[str], None],
    timeouts: Timeouts = DEFAULT_TIMEOUTS,
) -> list[Candidate]:
    """Return the listed candidates and the other checkpoints of the grid's runs. One not found gives a warning."""
    candidates = []
    for spec in specs:
        try:
            candidates += [candidate for model in expand([spec], timeouts) for candidate in _listed(model, timeouts)]
        except InputError as error:
            warn(f"A candidate for probing is left out: {error}")
    return list({found.name: found for found in [*_siblings(models, timeouts), *candidates]}.values())


def known_siblings(specs: Sequence[ModelSpec], models: Sequence[ModelRecord]) -> list[Candidate]:
    """Return the models among `specs` that are in the grid's families and have a stated size."""
    stated = (
        candidate
        for spec in specs
        if isinstance(spec, Model) and spec.size
        for candidate in _listed(spec, DEFAULT_TIMEOUTS)
    )
    families = {model.family for model in models}
    return list({candidate.name: candidate for candidate in stated if candidate.family in families}.values())
