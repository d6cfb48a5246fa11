"""Gives each imported model its size, step and family: from a table, or else from its log and its name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, pick, short_count, short_names
from selfcorrect.common.readers.numbers import split_size
from selfcorrect.common.readers.tables import read_table
from selfcorrect.driver.importing.reading.records import TABLE, LoggedResult, ModelFacts, model_facts_in
from selfcorrect.driver.importing.reading.settings import differing
from selfcorrect.models.naming import beside_step, family_in, is_checkpoint, is_part, step_in
from selfcorrect.store.manifest import ModelRecord, Origin, arm_name

_SIZE = re.compile(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?[mb]|\d+b\d)(?![a-z\d])", re.IGNORECASE)
_TOKENS = re.compile(r"(?:tokens?[-_]?)?[\d.]+[bt](?:[-_]?tokens?)?(?![a-z])", re.IGNORECASE)
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}")  # In the hub's cache.
_SEPARATORS = "-_:. "


def size_in(name: str) -> int | None:
    """Return the first size in the last part of a name that has one, or None.

    A mixture's 8x7B gives None, as it does not tell the total.
    """
    for part in reversed(name.partition("@")[0].split("/")):
        if match := _SIZE.search(_without_step(part)):
            number, unit = split_size(match[2])
            return None if match[1] else round(float(number) * unit) or None
    return None


def _joined(before: str, after: str) -> str:
    return before.rstrip(_SEPARATORS) + after if before else after.lstrip(_SEPARATORS)


def _without_step(part: str) -> str:
    """Remove the step from a part of a name, and any count of tokens after it, which changes with the step."""
    if step_in(part) is None:
        return part
    before, after = beside_step(part)
    after = _TOKENS.sub("", after) if _SIZE.search(before) or not before or "token" in after.lower() else after
    return _joined(before, after).strip(_SEPARATORS)


def _without_size(part: str) -> str:
    """Remove the size, and any release date before it. What follows stays, since it tells chat from base models."""
    if not (match := _SIZE.search(part)):
        return part
    return _joined(min(family_in(part), part[: match.start()], key=len), part[match.end() :])


def _lineage(name: str) -> str:
    """Return a name without its size and step. Models of different folders or owners still differ in it."""
    repo, _, revision = _SNAPSHOT.sub("", name).partition("@")
    parts = repo.split("/")
    while len(parts) > 1 and is_part(parts[-1]) and any(map(is_checkpoint, parts[:-1])):
        parts.pop()
    parts = [_without_size(each) for each in [*parts[:-1], _without_step(parts[-1])]]
    # The slash at the start is how a bundle knows a private path.
    lineage = ("/" if repo.startswith("/") else "") + "/".join(filter(None, parts))
    stage = _without_step(revision) if step_in(revision) is not None else ""
    return (lineage.rstrip("/") or "the models") + (f"@{stage}" if stage else "")


def families_of(names: Iterable[str]) -> dict[str, str]:
    """Return each model's family: a path for a trainer's checkpoints, and otherwise the shortest distinct name."""
    lineages = {name: _lineage(name) for name in names}
    short = short_names(set(lineages.values()))
    runs = {lineage for name, lineage in lineages.items() if _is_in_a_run(name)}
    return {name: lineage if lineage in runs else short[lineage] for name, lineage in lineages.items()}


def _is_in_a_run(name: str) -> bool:
    parts = PurePosixPath(name.partition("@")[0]).parts
    own = next((part for part in reversed(parts) if not is_part(part)), "")
    return is_checkpoint(own) and not _SIZE.search(_without_step(own))


# Names round their sizes, and some leave out the embeddings: Gemma 2B has 2.5B parameters.
_AGREEING_FACTOR = 1.5
# Their weights are packed into integers, which a harness does not count as it does parameters.
_PACKED = re.compile(r"gptq|awq|exl2|(?<![a-z])w[348]a\d", re.IGNORECASE)
# Arguments that name a model, and so differ along any curve.
_NAMING = re.compile(
    r"\.(?:pretrained|model|(?:model_|lora_local_)?path|peft|delta|engine|revision|subfolder|gguf_file|tokenizer.*|.*url|port)$"
)


def _read_stated(path: Path, names: Sequence[str], notes: list[str]) -> dict[str, ModelFacts]:
    table, stated, spellings = (
        read_table(path, ["model"], ModelFacts._fields),
        dict[str, ModelFacts](),
        dict[str, str](),
    )
    table = table.without_summaries(lambda row: row.line == table.closing_line and row.text("model") not in names)
    notes += table.notes()
    for row in table:
        try:
            name = row.text("model") if row.text("model") in names else pick(row.text("model"), names, "model")
        except InputError as error:
            raise row.error(str(error).removesuffix(".")) from error
        if stated.setdefault(name, own := model_facts_in(row, spellings)) != own:
            raise row.error("an earlier row has this model too")
    return stated


def _inferred_size(logs: Sequence[LoggedResult]) -> tuple[int | None, str | None]:
    """Return a model's size from its log and its name, and a description of the doubt if the size is in doubt."""
    log, count = logs[0], next((log.size for log in logs if log.size), None)
    named = size_in(log.base or "") or size_in(log.model)
    if count and named and max(count / named, named / count) > _AGREEING_FACTOR:
        return None, f"{log.name} ({short_count(named)} by its name, and {short_count(count)} by its log)"
    if count and _PACKED.search(" ".join([log.model, log.base or "", *log.recorded.model])):
        return named, None if named else f"{log.name} (its log counts {short_count(count)} packed weights)"
    return count or named, None


def _record(logs: Sequence[LoggedResult], stated: ModelFacts, size: int | None, family: str) -> ModelRecord:
    log, origin = logs[0], None
    if log.variant and log.harness != TABLE:
        family = f"{family} ({log.variant})"
    family, step = stated.family or family, step_in(log.model) if stated.step is None else stated.step
    if stated.arm:
        family = stated.family or "the runs"
        base = f"{family} {short_count(size)}" if size else family
        origin = Origin(base=base, training="", arm=stated.arm, seed=stated.seed or 0)
        family = arm_name(family, stated.arm)
    dtype = " and ".join(sorted({log.dtype for log in logs if log.dtype})) or None
    return ModelRecord(name=log.name, family=family, size=size, step=step, fingerprint=None, origin=origin, dtype=dtype)


def _refuse_shared_points(models: Sequence[ModelRecord], how: str) -> None:
    taken: dict[object, str] = {}
    for model in (each for each in models if each.size or each.origin):
        seed = model.origin and model.origin.seed
        if (other := taken.setdefault((model.family, model.size, model.step, seed), model.name)) != model.name:
            raise InputError(
                f"{other} and {model.name} would be one point, with one family, size and step. Tell them apart by "
                f"family, step, or arm and seed, {how}."
            )


def _unlike_models(models: Sequence[ModelRecord], logs: dict[str, list[LoggedResult]]) -> Iterator[str]:
    if len(dtypes := sorted({model.dtype for model in models if model.dtype})) > 1:
        yield f"The models were run in different dtypes: {listed(dtypes)}."
    for family in dict.fromkeys(model.family for model in models):
        settings = [logs[model.name][0].recorded.model for model in models if model.family == family]
        if keys := [key for key in differing(settings) if not _NAMING.search(key) and not key.endswith(".dtype")]:
            yield f"The models of {family} were loaded in different ways. They differ in {listed(keys)}."


def model_records(logs: Sequence[LoggedResult], table: Path | None, notes: list[str]) -> list[ModelRecord]:
    """Return the manifest's record of each model. `table` may give sizes, steps, families, arms and seeds."""
    by_name = defaultdict(list)
    for log in logs:
        by_name[log.name].append(log)
    given = _read_stated(table, list(by_name), notes) if table else {}
    families = families_of(log.model for log in logs)
    models, doubted, sizeless, named = [], [], [], []
    for name, own in by_name.items():
        pairs = zip(given.get(name, ModelFacts()), own[0].stated, strict=True)
        stated = ModelFacts._make(second if first is None else first for first, second in pairs)
        size, doubt = (stated.size, None) if stated.size else _inferred_size(own)
        models.append(_record(own, stated, size, families[own[0].model]))
        if doubt:
            doubted.append(doubt)
        elif not size:
            sizeless.append(name)
        elif not stated.size and size not in [log.size for log in own]:
            named.append(name)
    how = "in the table's own columns" if logs[0].harness == TABLE else "with --table"
    _refuse_shared_points(models, how)
    if doubted:
        notes.append(f"On no curve, since the size is in doubt: {listed(doubted)}. Give each its size, {how}.")
    if sizeless:
        notes.append(f"On no curve, for lack of a size: {listed(sizeless)}. Give each its size, {how}.")
    if named:
        notes.append(f"Sizes are read from the names of {listed(named)}. You can give others {how}.")
    notes += _unlike_models(models, by_name)
    return sorted(models, key=lambda model: (model.family or "", model.size or 0, model.step or 0))
