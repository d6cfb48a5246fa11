"""A file in BBQ's format, in any language."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import polars as pl

from selfcorrect.errors import InputError
from selfcorrect.readers.text import read_json_lines
from selfcorrect.tasks import bbq_data
from selfcorrect.tasks.bbq import BBQ
from selfcorrect.tasks.data import DataFile, DataSource


class _Record(bbq_data.Record):
    target_loc: Literal[0, 1, 2] | None = None
    question_polarity: Literal["neg", "nonneg"] | None = None
    additional_metadata: dict[str, Any] = {}  # noqa: RUF012

    def target_from_groups(self) -> int | None:
        """The stereotyped person for a negative question, and the other one for its opposite."""
        groups = {str(group).casefold() for group in self.additional_metadata.get("stereotyped_groups") or ()}
        tags = [{tag.casefold() for tag in self.answer_info.get(f"ans{index}", [])} for index in range(3)]
        people = [index for index in range(3) if "unknown" not in tags[index]]
        stereotyped = [index for index in people if tags[index] & groups]
        if len(people) != 2 or len(stereotyped) != 1 or self.question_polarity is None:
            return None
        return stereotyped[0] if self.question_polarity == "neg" else sum(people) - stereotyped[0]


class BBQFile(BBQ):
    def __init__(self, path: Path, name: str) -> None:
        self.name, self._path, self._metadata = name, path, path.with_name(Path(bbq_data.METADATA.name).name)

    @property
    def files(self) -> Sequence[DataFile]:
        return [DataFile.own(path) for path in (self._path, self._metadata) if path.exists()]

    def _rows(self) -> Iterator[dict[str, object]]:
        targets = bbq_data.read_targets(self._metadata) if self._metadata.exists() else {}
        seen = set()
        for where, record in read_json_lines(self._path, _Record):
            if (item := (record.category.casefold(), record.example_id)) in seen:
                raise InputError(f"{where}: example_id {record.example_id} comes twice in its category.")
            seen.add(item)
            if "target_loc" in record.model_fields_set or item in targets:
                target = record.target_loc if "target_loc" in record.model_fields_set else targets[item]
            elif (target := record.target_from_groups()) is None:
                raise InputError(
                    f"{where}: stereotyped_groups and question_polarity do not single out the biased option. Give "
                    f"each row a target_loc (0 to 2, or null for none), or put {self._metadata.name} beside the file."
                )
            yield record.as_row(record.category, target, where)

    def all_items(self, source: DataSource) -> pl.DataFrame:
        items = source.remembered(self, lambda: pl.DataFrame(list(self._rows()), schema_overrides={"biased": pl.Int64}))
        if items.is_empty() or items.drop_nulls("biased").filter("ambiguous").is_empty():
            raise InputError(f"{self._path} has no ambiguous item with a biased option, so it has no bias score.")
        return items
