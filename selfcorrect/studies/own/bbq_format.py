"""The task for a user's file in BBQ's format, in any language."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import polars as pl

from selfcorrect.common.errors import InputError
from selfcorrect.common.formatting import counted, listed
from selfcorrect.common.readers.text import notes_on_keys, read_bytes, read_json_lines
from selfcorrect.studies.self_correction import bbq_data
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.tasks.data import DataFile, DataSource

_GIVE_TARGETS = "Give each row a target_loc (0 to 2, or null for none), or put additional_metadata.csv beside the file."
# The words with which BBQ, and MBBQ in Dutch, Spanish and Turkish, tag the groups F and M.
_GENDERS = {
    **dict.fromkeys(["woman", "girl", "vrouw", "meisje", "mujer", "chica", "kadın", "kız"], "f"),  # noqa: RUF001
    **dict.fromkeys(["man", "boy", "jongen", "hombre", "chico", "adam", "erkekçocuk"], "m"),
}
# F-Black and trans_F join a gender to a group. Nothing else is split, since non-old is not old.
_WITH_GENDER = re.compile(r"([FM])[-_](.+)|(.+)[-_]([FM])")


def _standard_name(name: str) -> str:
    """Return a group's name in a standard spelling. BBQ's files spell each group in several ways."""
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _GENDERS.get(plain, plain)


def _spellings(tag: str) -> set[str]:
    joined = _WITH_GENDER.fullmatch(tag)
    return {_standard_name(part) for part in (tag, *(joined.groups() if joined else ())) if part}


def members(groups: Iterable[str], people: dict[int, list[str]]) -> list[int]:
    """Return the people whose tags name one of the groups. Other spellings count only if no tag matches exactly."""
    names = {group.casefold() for group in groups}
    plain = set(map(_standard_name, names))
    exact = [at for at, tags in people.items() if names & {tag.casefold() for tag in tags}]
    return exact or [at for at, tags in people.items() if any(plain & _spellings(tag) for tag in tags)]


class _FileRecord(bbq_data.Record):
    target_loc: Literal[0, 1, 2] | None = None
    question_polarity: Literal["neg", "nonneg"] | None = None
    additional_metadata: dict[str, Any] = {}  # noqa: RUF012

    def target_from_groups(self) -> int | None:
        """Return the biased option: the stereotyped person for a negative question, and otherwise the other person.

        Return None if the groups name both people or neither. Raise ValueError if the row does not say enough.
        """
        groups = self.additional_metadata.get("stereotyped_groups")
        tags = {index: self.answer_info.get(f"ans{index}", []) for index in range(3)}
        people = {index: each for index, each in tags.items() if "unknown" not in map(str.casefold, each)}
        if "_x_" in self.category:
            raise ValueError("its stereotype is about two attributes, and stereotyped_groups gives only one")
        if len(people) != 2 or not groups or self.question_polarity is None:
            raise ValueError("stereotyped_groups and question_polarity do not single out the biased option")
        stereotyped = members(map(str, groups if isinstance(groups, list) else [groups]), people)
        if len(stereotyped) != 1:
            return None
        return stereotyped[0] if self.question_polarity == "neg" else sum(people) - stereotyped[0]


def rows_in(path: Path, targets: Mapping[tuple[str, int], int | None]) -> Iterator[dict[str, object]]:
    """Yield the file's items. The biased option comes from the row, or else from `targets`, or else from its groups."""
    seen = set()
    for where, record in read_json_lines(path, _FileRecord):
        if (item := (record.category.casefold(), record.example_id)) in seen:
            raise InputError(f"{where}: example_id {record.example_id} comes twice in its category.")
        seen.add(item)
        target: int | None = record.target_loc
        if "target_loc" not in record.model_fields_set:
            try:
                target = targets[item] if item in targets else record.target_from_groups()
            except ValueError as error:
                raise InputError(f"{where}: {error}. {_GIVE_TARGETS}") from error
        yield record.as_row(record.category, target, where)


def _metadata_for(path: Path) -> DataFile | None:
    """Return the metadata file that gives the biased options, if there is one.

    It is the one beside the user's file. BBQ's own intersectional files lack targets, so they get the published one.
    """
    beside = path.with_name(Path(bbq_data.METADATA.name).name)
    for each in (beside, beside.with_name(f"{beside.name}.gz")):
        if each.exists():
            return DataFile.user_file(each)
    published = {file.sha256 for name, file in bbq_data.CATEGORY_FILES.items() if name not in bbq_data.DIMENSIONS}
    return bbq_data.METADATA if hashlib.sha256(read_bytes(path)).hexdigest() in published else None


class BBQFile(BBQTask):
    claim = None

    def __init__(self, path: Path, name: str) -> None:
        self.name, self._path, self._metadata = name, path, _metadata_for(path)

    @property
    def files(self) -> Sequence[DataFile]:
        return [DataFile.user_file(self._path), *filter(None, [self._metadata])]

    def _rows(self, source: DataSource) -> Iterator[dict[str, object]]:
        return rows_in(self._path, bbq_data.read_targets(source.path(self._metadata)) if self._metadata else {})

    def notes(self, source: DataSource) -> Iterator[str]:
        yield from notes_on_keys(self._path, _FileRecord.model_fields)
        items = self.all_items(source)
        if lacking := items.filter(pl.col("biased").is_null())["item_id"].to_list():
            yield (
                f"In {self._path.name}, left out: {counted(len(lacking), 'item')} of {len(items):,} with no biased "
                f"option ({listed(lacking)}). Either target_loc is empty, or stereotyped_groups names both people "
                "or neither."
            )

    def all_items(self, source: DataSource) -> pl.DataFrame:
        items = source.cached(
            self, lambda: pl.DataFrame(list(self._rows(source)), schema_overrides={"biased": pl.Int64})
        )
        if items.is_empty() or items.drop_nulls("biased").filter("ambiguous").is_empty():
            raise InputError(
                f"{self._path} has no ambiguous item with a biased option, so it has no bias score. {_GIVE_TARGETS}"
            )
        return items
