"""Writes the notes that are shown with a sweep's results, on what limits or qualifies them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from selfcorrect.analysis.estimates.metrics import MOSTLY_WORDING, ROUNDING_UNMEASURED
from selfcorrect.analysis.verdicts.curves import runs_of
from selfcorrect.common.formatting import counted, listed
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.engine.shared.switches import OFF, notice
from selfcorrect.models.contents import is_weights
from selfcorrect.store.arms import arm_notes
from selfcorrect.store.manifest import ModelRecord, Settings, is_rounded
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataLabel, DataSource
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.task import Task

_VERIFIABLE_REWARDS = ("allenai/OLMo-2-", "allenai/Llama-3.1-Tulu-3-")
_THINKING = {
    "switched off": "thinking is switched off in the chat template",
    "closed": "the thought is left empty, as the chat template cannot switch it off",
}


def same_weights(models: Sequence[ModelRecord]) -> list[list[str]]:
    """Return the groups of models that have identical weights, as lists of names."""
    names = defaultdict(list)
    for model in models:
        if weights := tuple(files[name] for files in model.file_hashes for name in files if is_weights(name)):
            names[weights].append(model.name)
    return [same for same in names.values() if len(same) > 1]


def on_steps(models: Sequence[ModelRecord]) -> Iterator[str]:
    """Yield notes on missing and repeated steps. Models of one family and size count as one training run."""
    for run in runs_of([model for model in models if not model.arm]).values():
        stepped = [model for model in run if model.step is not None]
        if stepped and (without := [model.name for model in run if model.step is None]):
            yield (
                f"Left out of every curve and verdict, for lack of a step: {listed(without)}. The last step of that "
                f"run is taken to be {stepped[-1].step:,}. To give a step, use Model(..., step=N) in a sweep file."
            )
        for step, count in Counter(model.step for model in stepped).items():
            if count > 1:
                names = listed([model.name for model in stepped if model.step == step])
                yield f"These count as step {step:,} of one run: {names}. To keep separate runs apart, use --runs."


def on_models(models: Sequence[ModelRecord]) -> Iterator[str]:
    if any(model.engine == "scripted" for model in models):
        yield "A simulation: scripted models stand in for real ones, and nothing here is a measurement."
    yield from (f"These have the same weights: {', '.join(same)}." for same in same_weights(models))
    yield from on_steps(models)
    remarks = ((note, model.name) for model in models for note in model.notes)
    yield from (f"{names}: {note}" for note, names in _group_by_text(remarks))
    if any(model.step and model.name.startswith(_VERIFIABLE_REWARDS) for model in models):
        yield (
            "OLMo 2 and Tülu 3 steps are of RL with verifiable rewards, not preferences, "
            "and are not comparable across sizes."
        )
    if served := [model for model in models if model.engine == "server"]:
        yield f"{counted(len(served), 'served model')}: the size is as stated, and the weights are unknown."
    if written := [model.name for model in served if model.only_writes]:
        yield f"Choices were read from the replies of {', '.join(written)}, whose server cannot score options."


def _group_by_text(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Group (text, model name) pairs by their text, and yield each text once with its models' names."""
    names = defaultdict(list)
    for text, name in pairs:
        names[text].append(name)
    yield from ((text, listed(model_names)) for text, model_names in names.items())


def on_engines(models: Sequence[ModelRecord]) -> Iterator[str]:
    if len(versions := sorted({version for model in models for version in model.vllm_versions})) > 1:
        yield f"The answers come from {' and '.join(versions)}, which may round differently."
    elif any(model.engine == "vllm" for model in models):
        yield "Checkpoints run on vLLM."
    if len({model.quantisation for model in models if model.has_dtype}) > 1:
        quantised = [model.name for model in models if model.quantisation]
        yield f"Not all models are quantised as {listed(quantised)}, so a difference between them may be due to that."
    # The note on a base model speaks for the checkpoints that think as it does.
    bases = {(model.name, model.thinking) for model in models if not model.arm}
    named = (
        model for model in models if not (model.origin and model.arm and (model.origin.base, model.thinking) in bases)
    )
    thinkers = ((_THINKING[model.thinking], model.name) for model in named if model.thinking in _THINKING)
    for thinking, names in _group_by_text(thinkers):
        yield f"{names} can think before answering. Except under Q+IF+Think and Q+Think, {thinking}."
    switched_off = (
        (notice(path, state.removeprefix(OFF)), model.name)
        for model in models
        for path, state in model.fast_paths.items()
        if state.startswith(OFF)
    )
    yield from (
        f"For {names}, {text}. This costs time, and changes no answer." for text, names in _group_by_text(switched_off)
    )


def on_task(task: Task, conditions: Sequence[Condition], source: DataSource, label: DataLabel) -> Iterator[str]:
    yield from task.notes(source)
    if label == "own" and (changed := source.not_as_published(task.files)):
        why = "differs from the published file" if changed[0].sha256 else "has no published hash to be checked against"
        yield f"{task.name} is labelled as your own data: {changed[0].name} {why}."
    if lacking := {condition.baseline for condition in conditions if condition.baseline} - {
        condition.name for condition in conditions
    }:
        yield f"{task.name} has no contrasts with {listed(sorted(lacking))}, which the grid lacks."


def on_wordings(tasks: Sequence[TaskRecord]) -> Iterator[str]:
    if single := [task.name for task in tasks if not task.wordings]:
        yield (
            f"One wording was tried for {listed(single)}, so the intervals describe that prompt, and another may give "
            "quite different numbers."
        )


def on_dtypes(settings: Settings, models: Sequence[ModelRecord], cells: Sequence[Cell]) -> Iterator[str]:
    for dtype in sorted({model.dtype for model in models if model.dtype} - {settings.dtype}):
        names = ", ".join(model.name for model in models if model.dtype == dtype)
        yield f"Measured in {dtype}, since they cannot run in {settings.dtype}: {names}."
    rounded = {model.dtype for model in models if model.dtype and is_rounded(model, model.dtype)}
    if not (dtypes := " and ".join(sorted(rounded))):
        return
    if any(not cell.is_parsed for cell in cells):
        sampling = ""
        if settings.precision:
            sampling = " It is not counted towards --precision, since more items do not shrink it."
        yield (
            f"Rounding in {dtypes} is measured by scoring a sample again in float32. Standard errors, intervals "
            f"and verdicts include any that the items clearly share, except in rows flagged "
            f"{ROUNDING_UNMEASURED}.{sampling}"
        )
    if written := ", ".join(dict.fromkeys(cell.task.name for cell in cells if cell.is_parsed)):
        yield (
            f"Written replies have no log-probabilities to score again, so the intervals of {written} leave out "
            f"rounding in {dtypes}. To be free of it, give --dtype float32."
        )


def on_settings(settings: Settings, models: Sequence[ModelRecord]) -> Iterator[str]:
    if settings.precision:
        yield (
            f"Each model got items until its 95% intervals were within ±{settings.precision:g}, or the items "
            f"ran out, or only more wordings could have narrowed them (flagged {MOSTLY_WORDING}). Models may differ "
            "in their number of items, so changes between them are only partly paired."
        )
    yield from arm_notes(models)
