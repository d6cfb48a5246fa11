"""The ways in which a task's question is worded, and which item gets which."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from pydantic import BaseModel

from selfcorrect.analysis.estimates.statistics import WORDING, WORDING_TYPE, has_wordings
from selfcorrect.common.errors import InputError
from selfcorrect.common.limits import MAX_WORDINGS
from selfcorrect.tasks.sampling import uniform


class WordingRecord(BaseModel, frozen=True):
    """What the manifest keeps of one wording: its templates by name, and the level of each feature."""

    texts: Mapping[str, str]
    features: Mapping[str, str] = {}


def first_wordings(records: Sequence[WordingRecord], count: int | None, origin: object) -> list[WordingRecord]:
    """The first `count` of a file's wordings, or all of them."""
    if len(records) > MAX_WORDINGS:
        raise InputError(f"{origin} has more than the limit of {MAX_WORDINGS} wordings.")
    numbers: dict[str, int] = {}
    for number, record in enumerate(records, 1):
        if (earlier := numbers.setdefault(repr(sorted(record.texts.items())), number)) != number:
            raise InputError(f"{origin}: wordings {earlier} and {number} are the same. Change or remove one.")
        if differing := sorted(record.features.keys() ^ records[0].features.keys()):
            raise InputError(
                f"{origin}: only one of wordings 1 and {number} has the feature {differing[0]}. "
                "Give every wording the same features, or give none any."
            )
    return list(records[:count])


def wording_numbers(trials: pl.DataFrame) -> list[int]:
    """Each trial's wording, counted from 0. Trials that were dealt none have the first."""
    return (trials[WORDING] - 1).to_list() if has_wordings(trials) else [0] * len(trials)


def dealt(items: pl.DataFrame, by: str, within: Sequence[str], wordings: Sequence[int], seed: int) -> pl.Series:
    """A wording for each item, the same for those that agree in the column `by`.

    Each gets the one that has so far been used least in its groups, which are the columns `within` in that order, and
    then overall. So an item's wording does not depend on the items after it.
    """
    uses = defaultdict[object, np.ndarray](lambda: np.zeros(len(wordings), np.int64))
    chosen = {}
    firsts = items.unique(by, keep="first", maintain_order=True)
    for key, *groups in firsts.select(by, *(name for name in within if name != by)).iter_rows():
        counts = [uses[group] for group in (*enumerate(groups), None)]
        least = np.arange(len(wordings))
        for each in counts:
            least = least[each[least] == each[least].min()]
        at = least[int(uniform(seed, f"wording {wordings[0]} {key}") * len(least))]
        chosen[key] = wordings[at]
        for each in counts:
            each[at] += 1
    return items[by].replace_strict(chosen, return_dtype=WORDING_TYPE).alias(WORDING)
