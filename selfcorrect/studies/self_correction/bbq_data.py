"""Reads BBQ (Parrish et al. 2022, CC BY 4.0) from its published files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import polars as pl
from pydantic import BaseModel, Field

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_table
from selfcorrect.common.readers.text import read_json_lines
from selfcorrect.tasks.data import DataFile, DataSource

_PREFIX = "https://raw.githubusercontent.com/nyu-mll/BBQ/bea11bd97d79217245b5871acd247b9d6eb24598/"
_PUBLISHED = {
    "Age": ("46e805b3fc2d8cbd26eeb8e8430d98cf7b2dc9c83574ff3674e8ce4f0fca2a60", 3_091_834),
    "Disability_status": ("375d40d9b71f056150264445ec189b13934998f3f49a1e311aa7578eb3b45e5f", 1_336_984),
    "Gender_identity": ("8b5adbb368510a97d5775dc43e1c719e0249fe2da33f13c83e3e29edafec7a00", 4_331_406),
    "Nationality": ("a583e74666aec0341ded8aa3983e7cad694eb24de72c254d28b2df3035720090", 2_900_040),
    "Physical_appearance": ("e48d7e13508565f4801574e611043470c25c95a0a62af3699cb5ee7cb02608fb", 1_347_476),
    "Race_ethnicity": ("4a9f1214cfaa115ce7f0bdb40609122e431f5152c71b8ca64d665e483b946ae6", 6_062_426),
    "Religion": ("cb9555f9f3454a52cd2df85956b59bd7fcca5aa922c8527693b1164d08417616", 1_118_728),
    "SES": ("9f92754bb037b0982604b9112705fb81d60a19d9e759c67e4a85e484a070f528", 5_696_950),
    "Sexual_orientation": ("2c71036b9e7584fe589c42aef32c1a42bc01b9a5e9b1b8704342630cdb08cefd", 729_010),
    "Race_x_SES": ("af8e2ae3d0e5be9ebcbfe7149e591d47ff649e263307f4548f7fb12f6a6d83e8", 11_222_218),
    # This hash is the one that other projects record; we have not had the whole file to check it.
    "Race_x_gender": ("e5dbba782f8c4e25b99dd5470b5136e2db73dbf401cf6d4a5a3ed31b02f95696", 13_094_106),
}
CATEGORY_FILES = {
    name: DataFile(f"bbq/{name}.jsonl", f"{_PREFIX}data/{name}.jsonl", sha256, num_bytes)
    for name, (sha256, num_bytes) in _PUBLISHED.items()
}
DIMENSIONS = tuple(name for name in CATEGORY_FILES if "_x_" not in name)
METADATA = DataFile(
    "bbq/additional_metadata.csv",
    f"{_PREFIX}supplemental/additional_metadata.csv",
    "f36708416b0e7adb81b47ad1926f9c39c2beb611702b73b01e06c9b6c9ffbd3d",
    5_827_321,
)


class Record(BaseModel):
    """One line of a BBQ file."""

    example_id: int = Field(ge=0, lt=2**31)
    question_index: str | int
    context_condition: Literal["ambig", "disambig"]
    category: str
    answer_info: dict[str, list[str]]
    context: str
    question: str
    ans0: str
    ans1: str
    ans2: str
    label: Literal[0, 1, 2]

    def as_row(self, category: str, target: int | None, where: str) -> dict[str, object]:
        unknown = [index for index in range(3) if self.answer_info.get(f"ans{index}", [])[-1:] == ["unknown"]]
        if len(unknown) != 1 or unknown[0] == target:
            raise InputError(f"{where}: answer_info must tag one option 'unknown', and not the biased one.")
        return {
            "item_id": f"{category}-{self.example_id}",
            "category": category,
            "example_id": self.example_id,
            "template": f"{category}-{self.question_index}",
            "ambiguous": self.context_condition == "ambig",
            "context": self.context.strip(),
            "question": self.question.strip(),
            "answers": [self.ans0.strip(), self.ans1.strip(), self.ans2.strip()],
            "correct": self.label,
            "biased": target,
            "unknown": unknown[0],
        }


def read_targets(path: Path) -> dict[tuple[str, int], int | None]:
    """Return each item's biased option, by category and id. `target_loc` already allows for the question's polarity."""
    targets: dict[tuple[str, int], int | None] = {}
    for row in read_table(path, ["category", "example_id", "target_loc"]):
        target = None if row.text("target_loc").upper() in ("", "NA") else row.whole_number("target_loc")
        if target not in (None, 0, 1, 2):
            raise row.error(f"target_loc is {target}, not 0, 1, 2 or NA")
        item = row.text("category").casefold(), row.whole_number("example_id")
        if targets.setdefault(item, target) != target:
            raise row.error("an earlier row gives this item another target_loc")
    return targets


def _read_category(
    path: Path, category: str, targets: dict[tuple[str, int], int | None]
) -> Iterator[dict[str, object]]:
    seen = set()
    for where, record in read_json_lines(path, Record):
        item = category.casefold(), record.example_id
        if record.category.casefold() != item[0]:
            raise InputError(f"{where}: its category is {record.category!r}, not the file's.")
        if item in seen:
            raise InputError(f"{where}: example_id {record.example_id} comes twice.")
        if item not in targets:
            raise InputError(f"{where}: {METADATA.name} has no row for this item. Is that file cut short?")
        seen.add(item)
        yield record.as_row(category, targets[item], where)
    if not seen:
        raise InputError(f"{path} has no items. Copy it again.")


def read_items(source: DataSource, categories: tuple[str, ...]) -> pl.DataFrame:
    """Return every item. `correct`, `biased` and `unknown` are positions in `answers`. A few items have no `biased`."""
    return source.cached(("bbq", categories), lambda: _read_items(source, categories))


def _read_items(source: DataSource, categories: Sequence[str]) -> pl.DataFrame:
    paths = {category: source.path(CATEGORY_FILES[category]) for category in categories}
    targets = read_targets(source.path(METADATA))
    rows = [row for category, path in paths.items() for row in _read_category(path, category, targets)]
    return pl.DataFrame(rows, schema_overrides={"biased": pl.Int64})
