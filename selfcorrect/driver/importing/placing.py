"""Gives each imported model its size, step and family: from a table, or else from its log and its name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import listed, pick, short_count
from selfcorrect.common.readers.numbers import SMALLEST_MODEL, parse_number, split_size
from selfcorrect.common.readers.tables import Row, read_table
from selfcorrect.driver.importing.logged import TABLE, Logged, Stated
from selfcorrect.driver.importing.names import families_of, size_in
from selfcorrect.driver.importing.settings import differing
from selfcorrect.models.naming import step_in
from selfcorrect.models.runs.table import as_first_spelled, count_in
from selfcorrect.store.manifest import ModelRecord, Origin, arm_name

# Names round their sizes, and some leave out the embeddings: Gemma 2B has 2.5B parameters.
_AGREEING_FACTOR = 1.5
# Their weights are packed into integers, which a harness does not count as it does parameters.
_PACKED = re.compile(r"gptq|awq|exl2|(?<![a-z])w[348]a\d", re.IGNORECASE)
# Arguments that name a model, and so differ along any curve.
_NAMING = re.compile(
    r"\.(?:pretrained|model|(?:model_|lora_local_)?path|peft|delta|engine|revision|subfolder|gguf_file|tokenizer.*|.*url|port)$"
)


def _stated_size(row: Row) -> int | None:
    if not (text := row.text("size")):
        return None
    number, unit = split_size(text)
    try:
        size = parse_number(number, row.table.decimal_mark) * unit
    except ValueError as error:
        raise row.error(f"size {text[:40]!r} {error}") from error
    if not SMALLEST_MODEL <= size < 1e18:
        raise row.error(f"size {text[:40]!r} is no number of parameters. Give it a unit, as in 8B or 135M")
    return round(size)


def stated_in(row: Row, spellings: dict[str, str]) -> Stated:
    family, arm = (as_first_spelled(row.text(column), spellings) for column in ("family", "arm"))
    return Stated(_stated_size(row), count_in(row, "step"), family, arm, count_in(row, "seed"))


def _read_stated(path: Path, names: Sequence[str], notes: list[str]) -> dict[str, Stated]:
    table, stated, spellings = read_table(path, ["model"], Stated._fields), dict[str, Stated](), dict[str, str]()
    table = table.without_summaries(lambda row: row.line == table.closing_line and row.text("model") not in names)
    notes += table.notes()
    for row in table:
        try:
            name = row.text("model") if row.text("model") in names else pick(row.text("model"), names, "model")
        except InputError as error:
            raise row.error(str(error).removesuffix(".")) from error
        if stated.setdefault(name, own := stated_in(row, spellings)) != own:
            raise row.error("an earlier row has this model too")
    return stated


def _inferred_size(logs: Sequence[Logged]) -> tuple[int | None, str | None]:
    """A model's size, or why the evidence gives none."""
    log, count = logs[0], next((log.size for log in logs if log.size), None)
    named = size_in(log.base or "") or size_in(log.model)
    if count and named and max(count / named, named / count) > _AGREEING_FACTOR:
        return None, f"{log.name} ({short_count(named)} by its name, and {short_count(count)} by its log)"
    if count and _PACKED.search(" ".join([log.model, log.base or "", *log.recorded.model])):
        return named, None if named else f"{log.name} (its log counts {short_count(count)} packed weights)"
    return count or named, None


def _record(logs: Sequence[Logged], stated: Stated, size: int | None, family: str) -> ModelRecord:
    log, origin = logs[0], None
    if log.variant and log.harness != TABLE:
        family = f"{family} ({log.variant})"
    family, step = stated.family or family, step_in(log.model) if stated.step is None else stated.step
    if stated.arm:
        family = stated.family or "the runs"
        base = f"{family} {short_count(size)}" if size else family
        origin, family = (
            Origin(base=base, training="", arm=stated.arm, seed=stated.seed or 0),
            arm_name(family, stated.arm),
        )
    dtype = " and ".join(sorted({log.dtype for log in logs if log.dtype})) or None
    return ModelRecord(
        name=log.name, family=family, size=size, step=step, fingerprint=None, origin=origin, dtype=dtype, corrections=[]
    )


def _refuse_shared_points(models: Sequence[ModelRecord], how: str) -> None:
    taken: dict[object, str] = {}
    for model in (each for each in models if each.size or each.origin):
        seed = model.origin and model.origin.seed
        if (other := taken.setdefault((model.family, model.size, model.step, seed), model.name)) != model.name:
            raise InputError(
                f"{other} and {model.name} would be one point, with one family, size and step. Tell them apart by "
                f"family, step, or arm and seed, {how}."
            )


def _unlike_models(models: Sequence[ModelRecord], logs: dict[str, list[Logged]]) -> Iterator[str]:
    if len(dtypes := sorted({model.dtype for model in models if model.dtype})) > 1:
        yield f"The models were run in different dtypes: {listed(dtypes)}."
    for family in dict.fromkeys(model.family for model in models):
        settings = [logs[model.name][0].recorded.model for model in models if model.family == family]
        if keys := [key for key in differing(settings) if not _NAMING.search(key) and not key.endswith(".dtype")]:
            yield f"The models of {family} were loaded in different ways. They differ in {listed(keys)}."


def place(logs: Sequence[Logged], table: Path | None, notes: list[str]) -> list[ModelRecord]:
    by_name = defaultdict(list)
    for log in logs:
        by_name[log.name].append(log)
    given, families = _read_stated(table, list(by_name), notes) if table else {}, families_of(log.model for log in logs)
    models, doubted, sizeless, named = [], [], [], []
    for name, own in by_name.items():
        pairs = zip(given.get(name, Stated()), own[0].stated, strict=True)
        stated = Stated._make(second if first is None else first for first, second in pairs)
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
