"""Reads tables with a row for each model, condition and item."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from selfcorrect.analysis.estimates.item_scores import ABOUT_AN_ITEM, SCORE
from selfcorrect.analysis.estimates.metrics import BASELINE, CONTRASTS, INSTRUCTED, WORDING_SD
from selfcorrect.analysis.estimates.seeds import MEAN, SEED_SPREAD, SHARE_KEPT, VS_BASE, VS_CONTROL
from selfcorrect.analysis.estimates.statistics import WORDING, WORDING_TYPE
from selfcorrect.analysis.verdicts.curve_tables import column_under
from selfcorrect.common.errors import InputError
from selfcorrect.common.files import digest
from selfcorrect.common.formatting import counted, listed, pick, short_count
from selfcorrect.common.limits import MAX_GROUPS, MAX_METRICS, MAX_WORDINGS
from selfcorrect.common.readers.long_tables import LINE, MAX_ROWS, Columns, read_columns
from selfcorrect.common.readers.raw_tables import normal_heading
from selfcorrect.common.readers.tables import SUFFIXES, is_summary
from selfcorrect.common.readers.text import suffix_of
from selfcorrect.driver.importing.options import ImportOptions
from selfcorrect.driver.importing.reading.records import (
    TABLE,
    Answers,
    Cells,
    ImportedResults,
    LoggedResult,
    ModelFacts,
    ReportedMetric,
    check_task_count,
    model_facts_in,
    safe_task_name,
)
from selfcorrect.models.runs.table import as_first_spelled

MAX_CELLS = 5000
_LARGEST_SCORE, _LONGEST_NAME = 1e30, 300
_REQUIRED, _OPTIONAL = ("model", "item"), (*ModelFacts._fields, "task", "condition", "cluster", "wording")
_DEFAULTS = {"task": "table", "condition": BASELINE}
_ACCURACIES = "acc", "accuracy", "correct", "is_correct", "exact_match"
# What identifies a row. `point` numbers the models, since several may share a name. `reply` is the seed of a row with
# no arm, which numbers several replies to one item.
_KEY = "point", "task", "condition", "item", "wording", "reply"
_FILE, _REST = "File", "Rest"
_Model = tuple[str, ModelFacts]


def looks_like_table(path: Path) -> bool:
    """Return whether a file has a table's suffix and, if that is .json, a table's content.

    Harnesses write .json too, but not as a list, or with a key `item` in the first object.
    """
    if path.is_dir() or (kind := suffix_of(path)) not in SUFFIXES:
        return False
    if kind != ".json" or path.suffix.lower() == ".gz":
        return True
    try:
        with path.open("rb") as file:
            return bool(re.match(rb'(?i)(?:\xef\xbb\xbf)?\s*(?:\[|\{[^{]*"item"\s*:)', file.read(100_000)))
    except OSError:
        return False


def _without_summaries(columns: Columns) -> Columns:
    """Leave out rows such as `Mean`, which have that word for their item, or for their model and no item."""
    frame, model, item = columns.frame, pl.col("model"), pl.col("item")
    texts = pl.concat([frame[name] for name in frame.columns if name in (*_REQUIRED, *_OPTIONAL)])
    words = list(filter(is_summary, texts.filter(texts.str.contains("(?i)total|sum|me|av|overall")).unique()))
    first = pl.coalesce(pl.col(name).replace("", None) for name in columns.table.columns)
    is_closing = (pl.col(LINE) == pl.max(LINE)) & first.is_in(words) & first.is_unique()
    sums_up = item.is_in(words) | (((item == "") | (model == "")) & (model.is_in(words) | first.is_in(words)))
    if not (lines := frame.filter(sums_up | is_closing)[LINE].to_list()):
        return columns
    if len(lines) == len(frame):
        raise InputError(f"{columns.table.path} has only totals and means.")
    remarks = [*columns.table.remarks, f"left out as a total or mean: {columns.table.places(lines)}."]
    return replace(
        columns, table=replace(columns.table, remarks=remarks), frame=frame.filter(~pl.col(LINE).is_in(lines))
    )


def _scores(columns: Columns, options: ImportOptions, notes: list[str]) -> dict[str, pl.Series]:
    table, lines = columns.table, columns.frame[LINE]
    needed, ignored = (set(map(normal_heading, each)) for each in ([*options.bias, *options.metrics], options.ignore))
    remarks: list[str] = []
    if not (scores := columns.numbers(needed, ignored, remarks)):
        raise InputError(f"{table.path} has no column of numbers to measure. Add one, such as a score for each item.")
    if len(scores) > MAX_METRICS:
        raise InputError(f"{table.path} has {len(scores):,} columns of numbers, and the limit is {MAX_METRICS}.")
    derived = {
        name + end for name in scores for end in (MEAN, VS_BASE, VS_CONTROL, SEED_SPREAD, SHARE_KEPT, WORDING_SD)
    }
    for name, numbers in scores.items():
        if name.endswith(CONTRASTS) or name in derived:
            raise InputError(
                f"{table.path}: {name} is named like a metric that selfcorrect works out itself. Rename the column, or "
                f"give --ignore {name}."
            )
        if len(large := lines.filter(numbers.abs() > _LARGEST_SCORE)):
            raise columns.error(large[0], f"{name} is out of range")
        if empty := lines.filter(numbers.is_null()).to_list():
            remarks.append(f"{name} has no number in {counted(len(empty), 'row')}: {table.places(empty)}.")
    unused = [repr(table.headings[column][:40]) for name, column in columns.others.items() if name not in scores]
    notes += replace(table, unused=[*table.unused, *unused]).notes(*remarks)
    return scores


@dataclass
class _Reader:
    """Reads the rows of several tables, and remembers where each came from."""

    options: ImportOptions
    notes: list[str]

    def __post_init__(self) -> None:
        self.files: list[Columns] = []
        self.points: dict[_Model, int] = {}
        self._spellings: dict[str, dict[str, str]] = {name: {} for name in ("model", "task", "condition", "stated")}
        for name in BASELINE, INSTRUCTED:
            as_first_spelled(name, self._spellings["condition"])

    def error(self, row: pl.DataFrame, problem: str) -> InputError:
        return self.files[int(row[_FILE][0])].error(row[LINE][0], problem)

    def place_of(self, row: pl.DataFrame) -> str:
        table = self.files[row[_FILE][0]].table
        place = table.places([row[LINE][0]])
        return f"{place} of {table.path}" if len(self.files) > 1 else place

    def _respelled(self, columns: Columns, name: str) -> pl.Expr:
        """Return a column with each name as it was first spelled, so that letter case does not split it in two."""
        if name not in columns.frame:
            return pl.lit(_DEFAULTS[name])
        if len(names := columns.frame[name].unique(maintain_order=True)) > MAX_CELLS:
            raise InputError(f"{columns.table.path} has {len(names):,} values of {name}. The limit is {MAX_CELLS:,}.")
        if len(long := columns.frame.filter(pl.col(name).str.len_chars() > _LONGEST_NAME)):
            raise columns.error(long[LINE][0], f"{name} is longer than the limit of {_LONGEST_NAME} characters")
        spellings = {each: as_first_spelled(each, self._spellings[name]) for each in names}
        return pl.col(name).replace_strict(spellings, return_dtype=pl.String)

    def _with_points(self, columns: Columns, frame: pl.DataFrame) -> pl.DataFrame:
        keys = ["model", *(name for name in ModelFacts._fields if name in frame)]
        firsts = frame.select(LINE, *keys).unique(keys, keep="first", maintain_order=True)
        if len(firsts) > 20 * MAX_CELLS:
            raise InputError(f"{columns.table.path} has {len(firsts):,} combinations of {', '.join(keys)}. Split it.")
        points, replies = [], []
        for row in columns.rows(firsts):
            stated = model_facts_in(row, self._spellings["stated"])
            replies.append(None if stated.arm else stated.seed)
            point = row.text("model"), stated if stated.arm else stated._replace(seed=None)
            points.append(self.points.setdefault(point, len(self.points)))
        placed = firsts.select(*keys, point=pl.Series(points), reply=pl.Series(replies, dtype=pl.Int64))
        return frame.join(placed, on=keys, maintain_order="left").drop(keys)

    def read(self, source: object) -> pl.DataFrame:
        columns = _without_summaries(read_columns(source, _REQUIRED, _OPTIONAL, column_under))
        # Neither the kind of a space nor the encoding of an accent can be seen, so neither tells two names apart.
        names = pl.col([name for name in (*_REQUIRED, *_OPTIONAL) if name in columns.frame])
        frame = columns.frame.with_columns(names.str.normalize("NFC").str.replace_all(r"\s+", " "))
        columns = replace(columns, frame=frame)
        for name in (each for each in (*_REQUIRED, *_DEFAULTS) if each in frame):
            if len(empty := frame.filter(pl.col(name) == "")):
                raise columns.error(empty[LINE][0], f"{name} is empty. Fill it or remove the row")
        scores = _scores(columns, self.options, self.notes)
        rest = [column for name, column in columns.others.items() if name not in scores]
        ignored = {columns.others.get(normal_heading(name)) for name in self.options.ignore}
        frame = frame.select(
            LINE,
            "item",
            *(name for name in ModelFacts._fields if name in frame),
            *(self._respelled(columns, name).alias(name) for name in ("model", *_DEFAULTS)),
            *(
                (pl.col(name) if name in frame else pl.lit("")).replace("", None).alias(name)
                for name in ("cluster", "wording")
            ),
            *(numbers.alias(SCORE + name) for name, numbers in scores.items()),
            pl.lit(len(self.files)).alias(_FILE),
            pl.struct(pl.lit(0), *(pl.col(each) for each in rest if each not in ignored)).hash().alias(_REST),
        )
        self.files.append(replace(columns, frame=columns.frame.clear()))
        return self._with_points(columns, frame)


def _without_repeats(rows: pl.DataFrame, reader: _Reader) -> pl.DataFrame:
    """Drop rows that repeat another in every column, and refuse any other two rows for the same item."""
    if (is_first := rows.select(pl.struct(_KEY).is_first_distinct()).to_series()).all():
        return rows
    is_new = rows.select(pl.struct(pl.exclude(LINE, _FILE)).is_first_distinct()).to_series()
    if len(unlike := rows.filter(is_new & ~is_first)):
        first = rows.join(unlike[:1], on=_KEY, how="semi", nulls_equal=True, maintain_order="left")
        names = [
            name
            for name in ("cluster", *rows.select(pl.col(f"^{SCORE}.*$")).columns)
            if first[name][0] != unlike[name][0]
        ]
        raise reader.error(
            unlike,
            f"the item {unlike['item'][0][:40]!r} has the same model and condition on {reader.place_of(first)}, but "
            f"differs in {names[0].removeprefix(SCORE) if names else 'a column of text'}. The table has "
            f"{counted(len(unlike), 'such row')}. Give different items different names, or number several replies to "
            "one item in a column seed",
        )
    repeats = rows.filter(~is_first)
    places = [reader.place_of(repeats[at : at + 1]) for at in range(min(4, len(repeats)))]
    reader.notes.append(
        f"{counted(len(repeats), 'row')} repeated an earlier one in every column, and did not count again, such as "
        f"{', '.join(places)}."
    )
    return rows.filter(is_first)


def _check_consistency(rows: pl.DataFrame, reader: _Reader) -> None:
    cluster, wording = pl.col("cluster"), pl.col("wording")
    if len(odd := rows.filter(cluster.is_null() & cluster.is_not_null().any().over("task"))):
        raise reader.error(odd, "cluster is empty, and other rows of this task have one")
    if len(odd := rows.filter(cluster != cluster.first().over("task", "item"))):
        first = rows.filter(task=odd["task"][0], item=odd["item"][0])
        raise reader.error(
            odd,
            f"the item {odd['item'][0][:40]!r} is in another cluster on {reader.place_of(first)}. If they are two "
            "items, give them different names",
        )
    if len(odd := rows.filter(wording.is_null() & wording.is_not_null().any().over("point", "task", "condition"))):
        raise reader.error(odd, "wording is empty, and other rows of this model and condition have one")
    # Two sizes of one name have items in common. A slip in one cell, or a size that is given only once, has none.
    firsts: dict[object, int] = {}
    for (model, stated), point in reader.points.items():
        if (earlier := firsts.setdefault((model, stated.step, stated.arm, stated.seed), point)) != point:
            ones, others = rows.filter(point=earlier), rows.filter(point=point)
            if len(ones) and len(others) and ones.join(others, on=_KEY[1:4], how="semi").is_empty():
                raise reader.error(others, f"{model} has another size or family on {reader.place_of(ones)}")


def _check_limits(rows: pl.DataFrame) -> None:
    check_task_count(rows["task"].n_unique())
    for what, count, most in (
        ("rows", len(rows), MAX_ROWS),
        ("conditions", rows["condition"].n_unique(), MAX_GROUPS),
        ("wordings in a task", rows.select(pl.n_unique("wording").over("task").max()).item(), MAX_WORDINGS),
        ("combinations of model, task and condition", rows.n_unique(_KEY[:3]), MAX_CELLS),
    ):
        if count > most:
            raise InputError(f"this import has {count:,} {what}, and the limit is {most:,}. Split it.")


def _variants(points: Sequence[_Model]) -> Iterator[str]:
    """Yield, for each model, the words that distinguish it from others of the same name."""
    ways: dict[str, Callable[..., str]] = {"family": str, "size": short_count, "arm": str}
    ways |= {"seed": "seed {}".format, "step": "step {}".format}
    by_name: dict[str, list[ModelFacts]] = {}
    for model, stated in points:
        by_name.setdefault(model, []).append(stated)
    differing = {
        model: [name for name in ways if len({getattr(each, name) for each in alike}) > 1]
        for model, alike in by_name.items()
    }
    taken = set()
    for model, stated in points:
        words = ", ".join(
            ways[name](value) for name in differing[model] if (value := getattr(stated, name)) is not None
        )
        if (model, words) in taken:  # Two sizes round alike.
            words += f", {stated.size:,} parameters"
        taken.add((model, words))
        yield words


def _logged(rows: pl.DataFrame, point: _Model, variant: str, path: Path) -> LoggedResult | None:
    """Return one model's result on one task under one condition, or None if none of its rows has a score."""
    (model, stated), task, condition = point, rows["task"][0], rows["condition"][0]
    if not (names := [name for name in rows.columns if name.startswith(SCORE) and rows[name].count()]):
        return None
    if rows["wording_name"].n_unique() == 1:  # One wording shows no spread between wordings.
        rows = rows.with_columns(pl.lit(None, WORDING_TYPE).alias(WORDING))
    scores, metrics = rows.select(*ABOUT_AN_ITEM, *names), {}
    for name in names:
        metric = name.removeprefix(SCORE)
        metrics[metric] = ReportedMetric(
            rows.select(pl.mean(name)).item(), aim="high" if metric in _ACCURACIES else None
        )
    return LoggedResult(
        harness=TABLE,
        path=path,
        model=model,
        task=task,
        metrics=metrics,
        items=rows["item_id"].n_unique(),
        samples=lambda: scores,
        answers=Answers(scores=scores),
        source=digest(TABLE, model, task, condition),
        variant=variant,
        stated=stated,
    )


def _chosen(rows: pl.DataFrame, tasks: Sequence[str]) -> pl.DataFrame:
    """Return the rows of the wanted tasks, with task names that are safe in a file's name."""
    names = rows["task"].unique(maintain_order=True).to_list()
    safe = {name: safe_task_name(name) for name in [pick(each, names, "task") for each in tasks] or names}
    taken: dict[str, str] = {}
    for name, each in safe.items():
        if (other := taken.setdefault(each.casefold(), name)) != name:
            raise InputError(f"the tasks {other!r} and {name!r} would both be called {each}. Rename one.")
    return rows.filter(pl.col("task").is_in(list(safe))).with_columns(pl.col("task").replace(safe))


def read_answers(sources: Sequence[object], options: ImportOptions, notes: list[str]) -> ImportedResults:
    """Read tables of answers. Each source is a path or a data frame."""
    reader = _Reader(options, notes)
    rows = _chosen(pl.concat(list(map(reader.read, sources)), how="diagonal"), options.tasks)
    for name in options.ignore:
        pick(normal_heading(name), (each for file in reader.files for each in file.others), "column")
    _check_limits(rows)
    _check_consistency(rows := _without_repeats(rows, reader), reader)
    if rows["reply"].drop_nulls().n_unique() > 1:
        notes.append(
            "Rows that differ in their seed and have no arm are averaged, as replies of one model. If the seeds are "
            "training runs, add a column arm, so that intervals count the scatter between them."
        )
    rows = rows.with_columns(
        item_id="item",
        cluster=pl.coalesce("cluster", "item"),
        slice=pl.lit(None, pl.String),
        wording_name="wording",
        wording=pl.col("wording").rank("dense").over("task").cast(WORDING_TYPE),
    )
    points, cells, unscored = list(reader.points), Cells(), []
    variants = list(_variants(points))
    for (point, task, condition), own in rows.partition_by(_KEY[:3], as_dict=True).items():
        if log := _logged(own, points[point], variants[point], reader.files[own[_FILE][0]].table.path):
            cells.setdefault(task, {}).setdefault(condition, {})[log.name] = log
        else:
            unscored.append(f"{points[point][0]} on {task} under {condition}")
    if not cells:
        raise InputError("none of these rows has a score.")
    if unscored:
        notes.append(f"Left out, as none of its rows has a score: {listed(unscored)}.")
    return ImportedResults(cells, [log for each in cells.values() for logs in each.values() for log in logs.values()])
