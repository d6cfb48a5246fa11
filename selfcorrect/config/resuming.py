"""Chooses the dtype, engine and wordings of a run. A stored sweep keeps its own, unless the user asks for others."""

from collections.abc import Callable

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted
from selfcorrect.engine.resolve import ENGINE_LABELS
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.store.manifest import Manifest, SweepDtypes, SweepEngine
from selfcorrect.store.sweep_folder import SweepFolder

Say = Callable[[str], None]


def stored_manifest(folder: SweepFolder) -> Manifest | None:
    """Return the manifest of the sweep's last run, or None if there is none that can be read."""
    try:
        return folder.manifest()
    except InputError:
        return None


def choose_wordings(stored: Manifest | None, asked: int | None, say: Say) -> int | None:
    """Return the number of wordings, or None for all. A stored sweep keeps its number, so that answers are reused."""
    if asked or stored is None or stored.imported:
        return asked
    count = stored.settings.wordings or 1
    say(f"{stored.name} resumes with {counted(count, 'wording')}, as stored. For others, give --wordings.")
    return count


def choose_dtypes(folder: SweepFolder, asked: str | None, cluster: Cluster, say: Say, *, trains: bool) -> SweepDtypes:
    """Return the dtype to measure in and, if the sweep trains, the dtype to train in."""
    stored = folder.dtypes()
    if stored and not asked:
        say(f"{folder.name} resumes in {stored.dtype}, the dtype that it is stored in. For another, give --dtype.")
    dtype = asked or (stored.dtype if stored else cluster.default_dtype())
    if not trains:
        return SweepDtypes(dtype=dtype)
    # A training run's dtype is part of its key, so a sweep keeps the one that it has trained in.
    if stored and stored.dtype == dtype and stored.training_dtype:
        return stored
    if dtype != "float16":
        return SweepDtypes(dtype=dtype, training_dtype=dtype)
    # Training in float16 would need loss scaling. With an explicit --dtype float16, runs are trained in float32.
    return SweepDtypes(dtype=dtype, training_dtype="float32" if asked else cluster.wide_dtype())


def choose_engine(
    folder: SweepFolder, asked: SweepEngine | None, vllm_python: str | None, say: Say
) -> SweepEngine | None:
    """Return the engine that was asked for, or else the stored one. None leaves the choice to the planner."""
    stored = folder.dtypes()
    if asked is None and stored:
        if stored.engine == "vllm" or vllm_python:
            say(f"{folder.name} resumes on {ENGINE_LABELS[stored.engine]}, which made it. For another, give --engine.")
        return stored.engine
    if asked == "builtin" and vllm_python:
        raise InputError("--vllm-python has no effect with --engine builtin. Leave one of them out.")
    if stored and asked != stored.engine:
        say(f"{folder.name} was made on {ENGINE_LABELS[stored.engine]}. All of it is measured again.")
    return asked or ("vllm" if vllm_python else None)
