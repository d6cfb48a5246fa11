"""Lists a cell's items beside their answers under a contrasting condition, with those that moved most first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.formatting import spoken
from selfcorrect.store.manifest import CellRecord, Manifest
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.tasks.choices import LETTERS
from selfcorrect.tasks.record import ItemLayout

_TRIAL = ["item", "variant", "side", "nth"]


@dataclass(frozen=True)
class ShownReply:
    """A model's answer to one prompt."""

    condition: str
    prompt: str
    # The probabilities, renormalised over the options, or None where the choice was read from text.
    probabilities: list[float] | None
    chosen: int | None
    outcome: str | None  # If no option was chosen: how the reply was graded, or why it has no answer.
    reasoning: str | None
    cut_off: bool


@dataclass(frozen=True)
class ShownTrial:
    """One version of an item, such as one side of a counterfactual pair, with its reply under each condition."""

    label: str
    options: list[str]
    marks: list[str]  # Each option's mark, such as "correct".
    replies: list[ShownReply]


@dataclass(frozen=True)
class ShownItem:
    """One item, with its versions and how far its answers moved."""

    id: str
    slices: list[str]
    moved: float  # The largest change in any option's probability. Without options, it is 1 if the item flipped.
    flipped: bool  # Whether a choice changed.
    trials: list[ShownTrial]
    left_out: int  # The number of trials that are not shown.


def says(text: str) -> pl.Expr:
    """Return a filter for the samples whose prompt or written reply contains this text, in any letter case."""
    said = pl.concat_str("prompt", "reasoning", ignore_nulls=True).str.to_lowercase()
    return said.str.contains(text.lower(), literal=True)


def _label(columns: Sequence[str], schema: pl.Schema) -> pl.Expr:
    parts = []
    for name in (each for each in columns if each in schema):
        value = pl.col(name).cast(pl.String)
        value = value.replace({"true": "yes", "false": "no"}) if schema[name] == pl.Boolean else value
        parts.append(f"{spoken(name).removeprefix('is ')}: " + value)
    return pl.concat_str(parts, separator=", ", ignore_nulls=True) if parts else pl.lit("")


def _read(samples: pl.LazyFrame, layout: ItemLayout) -> pl.LazyFrame:
    """Add the columns that pair a request with its counterpart under another condition, and the chosen answer."""
    schema = samples.collect_schema()

    def column(name: str | None, kind: Any) -> pl.Expr:
        return pl.col(name).cast(kind) if name and name in schema else pl.lit(None, kind)

    weights = pl.col("logprobs").list.eval((pl.element() - pl.element().max()).exp())
    scored = pl.when(pl.col("logprobs").list.len() > 0).then(weights / weights.list.sum())
    outcome = column("outcome", pl.String).replace("", None)
    abstained = pl.when(column("abstained", pl.Boolean)).then(pl.lit("abstained"))
    return samples.with_columns(
        item=pl.coalesce(column(layout.item, pl.String), "item_id"),
        variant=_label([each for each in layout.trial if each not in layout.sides], schema),
        side=_label(layout.sides, schema),
        part=column(layout.slice, pl.String).replace(ALL, None),
        weights=pl.coalesce(scored, column("shares", pl.List(pl.Float64))),
        otherwise=pl.coalesce(outcome, abstained, pl.lit("no answer")),
    ).with_columns(
        nth=pl.int_range(pl.len()).over("item", "variant", "side"),
        # A graded outcome comes first, since a harness or a code test may judge more than the likeliest option.
        choice=pl.coalesce(outcome, pl.col("weights").list.arg_max().cast(pl.String), "otherwise"),
    )


def _against(these: pl.DataFrame, other: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Add how far each answer moved from its counterpart in `other`. One without a counterpart has not moved."""
    both = these.join(
        other.select(*on, theirs="weights", their_choice="choice"), on=on, how="left", maintain_order="left"
    )
    alike = pl.col("weights").list.len() == pl.col("theirs").list.len()
    gaps = pl.when(alike).then("weights") - pl.when(alike).then("theirs")
    flipped = (pl.col("choice") != pl.col("their_choice")).fill_null(False)
    moved = pl.coalesce(gaps.list.eval(pl.element().abs()).list.max().fill_nan(None), flipped.cast(pl.Float64))
    return both.with_columns(flipped=flipped, moved=moved)


def _reply(row: Mapping[str, Any]) -> ShownReply:
    # A choice that was read from a server's reply is stored as a certainty, which it is not.
    is_scored = row["logprobs"] and set(row["logprobs"]) != {0, -math.inf}
    chosen = int(row["choice"]) if row["weights"] and not row.get("outcome") else None
    return ShownReply(
        row["condition"],
        row["prompt"] or "",
        [round(each, 4) for each in row["weights"]] if is_scored else None,
        chosen,
        row["otherwise"] if chosen is None else None,
        row["reasoning"],
        bool(row["cut_off"]),
    )


@dataclass(frozen=True)
class Listing:
    """The items of one cell, contrasted with its baseline or, if it has none, between the sides of each pair."""

    folder: SweepFolder
    manifest: Manifest
    layout: ItemLayout
    cell: CellRecord
    other: CellRecord | None  # Its baseline, or the first condition that has it as its baseline.
    is_baseline: bool

    @property
    def cells(self) -> list[CellRecord]:
        baseline_first = (self.cell, self.other) if self.is_baseline else (self.other, self.cell)
        return [cell for cell in baseline_first if cell]

    @property
    def is_between_sides(self) -> bool:
        return self.is_baseline and bool(self.layout.sides)

    @property
    def contrast(self) -> str | None:
        if self.is_between_sides:
            return f"between the sides of a pair under {self.cell.condition}"
        return "between {} and {}".format(*(each.condition for each in self.cells)) if self.other else None

    def _rows(self, cell: CellRecord) -> pl.LazyFrame:
        samples = self.folder.samples(cell, self.manifest)
        assert samples is not None
        return _read(samples, self.layout)

    @cached_property
    def _movement(self) -> pl.DataFrame:
        these, other = (
            self._rows(cell).select(*_TRIAL, "part", "weights", "choice")
            for cell in (self.cell, self.other or self.cell)
        )
        rows = these.collect()
        if self.is_between_sides:
            return _against(rows, rows.unique(on := ["item", "variant"], keep="first", maintain_order=True), on)
        return _against(rows, other.collect(), _TRIAL)

    @cached_property
    def ranked(self) -> pl.DataFrame:
        """A row for each item, with `slices`, `moved` and `flipped`. The flipped items come first."""
        items = self._movement.group_by("item", maintain_order=True).agg(
            pl.max("moved"), pl.col("flipped").any(), slices=pl.col("part").drop_nulls().unique(maintain_order=True)
        )
        return items.sort("flipped", "moved", descending=True, maintain_order=True)

    def having(self, text: str) -> pl.Series:
        """Return the ids of the items whose prompts or replies contain this text."""
        found = (self._rows(cell).filter(says(text)) for cell in self.cells)
        return pl.concat(each.select("item") for each in found).collect()["item"]

    def _trial(self, rows: Sequence[Mapping[str, Any]]) -> ShownTrial:
        first = rows[0]
        held = (first.get(name) for name in self.layout.texts)
        texts = [text for each in held for text in (each if isinstance(each, list) else [each]) if text is not None]
        names = [each.strip() for each in first["options"] or first.get("offered") or ()] or LETTERS[: len(texts)]
        options = [f"({name}) {text}" for name, text in zip(names, texts, strict=False)] or list(names)
        marks = [
            ", ".join(word for name, word in self.layout.marks.items() if first.get(name) == position)
            for position in range(len(options))
        ]
        label = ", ".join(filter(None, [first["side"], first["variant"]]))
        return ShownTrial(label, options, marks, list(map(_reply, rows)))

    def items(self, chosen: pl.DataFrame, most_trials: int | None = None) -> Iterator[ShownItem]:
        """Yield the items for some rows of `ranked`. Past `most_trials`, keep the first and those that moved most."""
        is_chosen = pl.col("item").is_in(chosen["item"].implode())
        by_cell = [
            self._rows(cell).filter(is_chosen).collect().rows_by_key(_TRIAL, named=True, include_key=True, unique=True)
            for cell in self.cells
        ]
        trials = self._movement.filter(is_chosen).select(*_TRIAL, "moved").rows_by_key("item", include_key=True)
        for item in chosen.iter_rows(named=True):
            of_item = trials[item["item"]]
            first, *others = of_item
            kept = {first, *sorted(others, key=lambda each: -each[-1])[: most_trials and most_trials - 1]}
            shown = [
                self._trial([rows[each[:-1]] for rows in by_cell if each[:-1] in rows])
                for each in of_item
                if each in kept
            ]
            yield ShownItem(
                item["item"], item["slices"], round(item["moved"], 4), item["flipped"], shown, len(of_item) - len(shown)
            )


def listings(folder: SweepFolder, manifest: Manifest) -> Iterator[Listing]:
    """Yield a listing for each cell that has samples."""
    tasks = {task.name: task for task in manifest.tasks}
    cells = {(cell.model, cell.task, cell.condition): cell for cell in manifest.cells if cell.samples}
    for (model, task, condition), cell in cells.items():
        baselines = tasks[task].baselines
        baseline = cells.get((model, task, baselines.get(condition) or ""))
        contrasted = (cells.get((model, task, name)) for name, each in baselines.items() if each == condition)
        other = baseline or next(filter(None, contrasted), None)
        yield Listing(folder, manifest, tasks[task].guide.items, cell, other, baseline is None)
