"""Packs as many of each cell's items as fit into the page, for its script to show."""

import base64
import gzip
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from selfcorrect.report.items import Listing, ShownItem

_ITEMS_IN_A_PAGE, _ITEMS_IN_A_CELL, _FEWEST_IN_A_CELL = 20_000, 300, 3
_TRIALS_IN_AN_ITEM = 6
_LONGEST_TEXT = 20_000  # Characters.


@dataclass(frozen=True)
class _Cell:
    about: dict[str, Any]
    items: list[ShownItem]  # In order of priority.


def _cell(listing: Listing, most: int) -> _Cell:
    """Pick a cell's items for the page. Each slice gets a share of them, so that a filter by slice finds some."""
    ranked, part = listing.ranked, pl.col("slices").list.first()
    place = pl.int_range(pl.len())
    chosen = ranked.sort(pl.min_horizontal(place, place.over(part) * part.n_unique()), maintain_order=True).head(most)
    about = {
        **listing.cell.model_dump(include={"model", "task", "condition"}),
        "contrast": listing.contrast,
        "total": len(ranked),
        "flipped": ranked["flipped"].sum(),
        "slices": ranked.select("flipped", name="slices")
        .explode("name")
        .drop_nulls("name")
        .group_by("name", maintain_order=True)
        .agg(pl.sum("flipped"), total=pl.len())
        .to_dicts(),
    }
    return _Cell(about, list(listing.items(chosen, _TRIALS_IN_AN_ITEM)))


def _shortened(text: str) -> str:
    half, lacking = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return text if lacking <= 0 else f"{text[:half]}\n[{lacking:,} characters are left out]\n{text[-half:]}"


def _packed(cells: Sequence[_Cell], most: int) -> str:
    """Pack the first `most` items of each cell. A prompt is stored once, since gzip would miss its distant repeats."""
    prompts: dict[str, int] = {}

    def plain(value: Any) -> dict[str, Any]:
        fields = dict(vars(value))
        if "prompt" in fields:
            fields["prompt"] = prompts.setdefault(_shortened(fields["prompt"]), len(prompts))
            fields["reasoning"] = fields["reasoning"] and _shortened(fields["reasoning"])
        return fields

    listed = json.dumps([cell.about | {"items": cell.items[:most]} for cell in cells], default=plain)
    document = f'{{"cells": {listed}, "prompts": {json.dumps(list(prompts))}}}'
    return base64.b64encode(gzip.compress(document.encode(), 6, mtime=0)).decode()


def packed_items(listings: Iterable[Listing], room: int) -> str:
    """Return the items as gzipped JSON in base64, within `room` characters unless the cells' names alone exceed it."""
    listings = list(listings)
    most = max(_FEWEST_IN_A_CELL, min(_ITEMS_IN_A_CELL, _ITEMS_IN_A_PAGE // max(1, len(listings))))
    cells = []
    while listings:  # Free each listing once it is used, since it holds a number for every request.
        cells.append(_cell(listings.pop(0), most))
    while len(packed := _packed(cells, most)) > room and most:
        most = min(most - 1, int(most * max(0, room) / len(packed)))
    return packed
