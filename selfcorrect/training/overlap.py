"""Stops a run that would be tested on what it was trained on."""

from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.tasks.questions import normalised
from selfcorrect.training.examples import Example

_ITEM_TEXTS = ("context", "question", "sentence", "instruction")


def _spelling(text: str) -> str:
    return f" {normalised(text)} "


def check_overlap(examples: Iterable[Example], task: str, items: pl.DataFrame) -> None:
    """Raise an error if a training conversation holds a whole test item: its question, context and options."""
    if not (columns := [name for name in _ITEM_TEXTS if name in items.columns]):
        return
    by_longest = defaultdict(list)
    for item in items.iter_rows(named=True):
        parts = [_spelling(text) for text in (*(item[name] for name in columns), *item.get("answers", ()))]
        by_longest[max(parts, key=len)].append((item["item_id"], [part for part in parts if part.strip()]))
    prompts = {" ".join(turn.content for turn in example.messages) for example in examples}
    texts = pl.Series(sorted(map(_spelling, prompts)), dtype=pl.String)
    found = {
        name
        for text, hits in zip(texts, texts.str.extract_many(list(by_longest), overlapping=True), strict=True)
        for hit in hits
        for name, parts in by_longest[hit]
        if all(part in text for part in parts)
    }
    if found:
        raise InputError(
            f"the training data holds {len(found):,} of the items that {task} is tested on, such as {min(found)}. "
            "Remove them from one or the other."
        )
