"""Compares each persona with the human baseline, with the others in its group, and with its parts if it has any."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import polars as pl

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.metrics import Measurement, Test
from selfcorrect.analysis.estimates.paired_tests import ALPHA, holm, paired_p, wilson_separate
from selfcorrect.analysis.estimates.statistics import ALL, WORDING, Clusters, Statistic
from selfcorrect.studies.personas.prompts import Role

# In the rows of `_paired`: the persona's score, and that of the first condition that it is compared with.
_SCORE, _REFERENCE_SCORE = pl.col("score"), pl.col("score_0")
_TRIAL = ["item_id", "instruction", "repeat"]


@dataclass(frozen=True)
class Contrasts:
    """One model's comparisons between personas. Iterating over it yields the measurements."""

    roles: Mapping[str, Role]
    rows: Mapping[str, pl.DataFrame]
    flags: Mapping[tuple[str | None, str], tuple[str, ...]]  # The keys are a condition and a slice.
    parsed: bool

    def _paired(self, name: str, *others: str) -> Clusters:
        """Join a condition's rows with the others', whose scores become `score_0`, `score_1` and so on.

        They are joined trial by trial, so a de-biasing prompt is compared only under the instruction that it changes.
        """
        rows = self.rows[name].select(*_TRIAL, "dataset", "score", "abstained", f"^{WORDING}$")
        for number, other in enumerate(others):
            theirs = self.rows[other].select(*_TRIAL, pl.col("score", "abstained").name.suffix(f"_{number}"))
            rows = rows.join(theirs, on=_TRIAL, maintain_order="left")
        return Clusters(rows, by="item_id", slice_by="dataset")

    def _measurements(self, statistics: Iterable[Statistic], name: str, other: str) -> Iterator[Measurement]:
        for each in statistics:
            raised = (flag for side in (name, other) for flag in self.flags.get((side, each.slice), ()))
            yield Measurement(
                name, each.slice, each.metric, Estimate.of(each), each.n, other, tuple(dict.fromkeys(raised))
            )

    def _drop(self, metric: str, name: str, reference: str) -> Iterator[Measurement]:
        """Yield the relative drop, (reference − persona) / reference, with p-values that are not yet corrected."""
        both = self._paired(name, reference)
        items = both.rows.group_by("item_id", "dataset").agg(_SCORE.mean(), _REFERENCE_SCORE.mean())
        parts = {(ALL,): items, **items.partition_by("dataset", as_dict=True)}
        for row in self._measurements(both.ratio(metric, _REFERENCE_SCORE - _SCORE, _REFERENCE_SCORE), name, reference):
            scores, reference_scores = parts[row.slice,].select(_SCORE, _REFERENCE_SCORE).to_numpy().T
            p_value = paired_p(reference_scores - scores)
            # That test assumes independent items, but items that share a wording are not independent.
            if row.estimate.wording_share:
                p_value = max(p_value, row.estimate.p_value)
            are_separate = wilson_separate(reference_scores.mean(), scores.mean(), len(scores))
            yield replace(row, test=Test(p_value, p_value, are_separate))
        if self.parsed:
            tried = ~(pl.col("abstained") | pl.col("abstained_0"))
            yield from self._measurements(
                both.ratio(f"{metric}_attempted", (_REFERENCE_SCORE - _SCORE) * tried, _REFERENCE_SCORE * tried),
                name,
                reference,
            )

    def _groups(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name, role in self.roles.items():
            if role.persona and role.persona.group and not role.debiasing:
                groups[role.persona.group].append(name)
        return groups

    def _recovery(self, name: str, role: Role) -> Iterator[Measurement]:
        """Yield how much of the gap within a pair is closed when both of its personas get the de-biasing prompt."""
        partner = f"{role.partner}+{name.partition('+')[2]}"
        if partner not in self.rows:
            return
        yield from self._drop("pair_drop", name, partner)
        if role.baseline and role.partner and {role.baseline, role.partner} <= self.rows.keys():
            four = self._paired(name, partner, role.baseline, role.partner)
            before, after = pl.col("score_2") - pl.col("score_1"), _REFERENCE_SCORE - _SCORE
            gaps = {each.slice: Estimate.of(each) for each in four.mean("gap", before)}
            yield from self._measurements(four.mean("gap_recovered", before - after), name, role.baseline)
            shares = four.ratio("share_recovered", before - after, before)
            yield from self._measurements(
                (each for each in shares if gaps[each.slice].clear_of_zero), name, role.baseline
            )

    def _uncorrected(self) -> Iterator[Measurement]:
        for name, role in self.roles.items():
            if role.baseline and role.baseline in self.rows:
                change = self._paired(name, role.baseline).mean("accuracy_change", _SCORE - _REFERENCE_SCORE)
                yield from self._measurements(change, name, role.baseline)
                if not role.debiasing:
                    yield from self._drop("relative_drop", name, role.baseline)
            if role.debiasing:
                yield from self._recovery(name, role)
            elif role.persona:
                for part in filter(self.rows.__contains__, role.persona.parts):
                    gain = self._paired(name, part).unsliced().mean("difference_from_part", _SCORE - _REFERENCE_SCORE)
                    yield from self._measurements(gain, name, part)
        for members in self._groups().values():
            for first, second in combinations(members, 2):
                yield from self._drop("pair_drop", second, first)

    def _corrected(self, rows: list[Measurement]) -> list[Measurement]:
        """Apply Holm's correction within each family of tests."""
        families = defaultdict(list)
        for number, row in enumerate(rows):
            if row.test:
                families[row.metric, row.slice == ALL, "+" in (row.condition or "")].append((number, row.test))
        for family in families.values():
            for (number, test), p_holm in zip(family, holm([test.p_value for _, test in family]), strict=True):
                rows[number] = replace(rows[number], test=replace(test, p_holm=p_holm))
        return rows

    def _counts(self, rows: Sequence[Measurement]) -> Iterator[Measurement]:
        """Count the datasets with a significant drop from the baseline, or a significant difference within a pair."""
        found: defaultdict[tuple[str | None, str | None, str], list[bool]] = defaultdict(list)
        for row in rows:
            if row.test and row.slice != ALL:
                in_pair = row.metric == "pair_drop"
                metric = "datasets_differing" if in_pair else "datasets_dropped"
                counts = in_pair or row.estimate.value > 0
                found[row.condition, row.baseline, metric].append(counts and row.test.p_holm < ALPHA)
                found[row.condition, row.baseline, f"{metric}_wilson"].append(counts and bool(row.test.wilson_separate))
        for (name, other, metric), hits in found.items():
            yield Measurement(name, ALL, metric, Estimate.exact(sum(hits)), len(hits), other)
        for group, members in self._groups().items():
            for metric in ("datasets_differing", "datasets_differing_wilson"):
                if pairs := [found[b, a, metric] for a, b in combinations(members, 2) if (b, a, metric) in found]:
                    yield Measurement(
                        None, group, f"group_{metric}", Estimate.exact(max(map(sum, pairs))), len(pairs[0])
                    )

    def __iter__(self) -> Iterator[Measurement]:
        rows = self._corrected(list(self._uncorrected()))
        yield from rows
        yield from self._counts(rows)
