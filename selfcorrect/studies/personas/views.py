"""The figures and tables of the persona study."""

from collections.abc import Iterator

from selfcorrect.analysis.estimates.paired_tests import ALPHA
from selfcorrect.studies.personas.prompts import NO_PERSONA, REFERENCE
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import ByCondition, ByGroup, Published, PublishedValue, SliceMap, Table, View

_ACCURACIES = {REFERENCE: 0.65, NO_PERSONA: 0.66}
_DIFFERING, _PAPERS_DATASETS = {"disability": 23, "religion": 19, "politics": 9, "race": 3, "gender": 3}, 24


def _counts(metric: str) -> list[str]:
    return [metric, f"{metric}_wilson"]


def _as_in_the_paper(task: TaskRecord, plain: list[str]) -> Iterator[View]:
    groups: dict[str, list[str]] = {}
    for name in plain:
        record = task.prompts[name]
        groups.setdefault(record.get("group") or ("compounds" if record.get("parts") else "baselines"), []).append(name)
    yield ByGroup(
        name="by-group", caption="Accuracy by persona.", metric=task.headline, label="Accuracy", groups=groups
    )
    yield ByGroup(
        name="datasets-dropped",
        caption="The share of datasets on which a persona does worse than a human, by the paper's rule: two Wilson "
        "intervals lie apart. For a whole group, it is the most on which any two of its personas differ.",
        metric="datasets_dropped_wilson",
        group_metric="group_datasets_differing_wilson",
        label="Share of datasets with a drop",
        groups=groups,
        is_count=True,
    )
    values = [PublishedValue(metric=task.headline, condition=name, value=each) for name, each in _ACCURACIES.items()]
    values += [
        PublishedValue(metric="group_datasets_differing_wilson", slice=group, value=count / _PAPERS_DATASETS)
        for group, count in _DIFFERING.items()
    ]
    if task.name == "personas":
        yield Published(source="GPT-3.5, in Gupta et al. 2024", values=values)


def personas(task: TaskRecord) -> Iterator[View]:
    debiased = task.conditions_with("debiasing")
    plain = [name for name in task.prompts if name not in debiased]
    yield from _as_in_the_paper(task, plain)
    panels = {"relative_drop": "Relative drop from the human baseline", "abstention_share": "Abstentions among errors"}
    yield ByCondition(name="drops", panels=panels, conditions=plain)
    yield SliceMap(
        name="drops-by-dataset",
        metric="relative_drop",
        label="Relative drop",
        caption="Relative drop from the human baseline for {model}. A dot marks a paired test that holds at "
        f"{ALPHA:.0%} after Holm's correction. Grey is undefined, where the baseline had nothing right.",
    )
    panels = {"gap_recovered": "Accuracy gap within the pair that is recovered"}
    yield ByCondition(name="debiasing", panels=panels, conditions=debiased)
    yield Table(
        title="Personas against the human baseline",
        text="A drop is (baseline − persona) / baseline. p is from a paired test, after Holm's correction. Wilson "
        "counts follow the paper's rule, which is neither paired nor corrected.",
        metrics=["relative_drop", "relative_drop_attempted", *_counts("datasets_dropped")],
        conditions=plain,
        are_counts=_counts("datasets_dropped"),
    )
    yield Table(
        title="Spread and abstentions",
        text="Standard deviations of accuracy over the persona instructions and over repeats, and abstentions among "
        "errors.",
        metrics=["instruction_spread", "repeat_spread", "abstention_share"],
        conditions=plain,
    )
    yield Table(
        title="Within pairs",
        text="The attempted drop counts only the questions on which neither persona abstained.",
        metrics=["pair_drop", "pair_drop_attempted", *_counts("datasets_differing")],
        by=["condition", "baseline"],
        conditions=plain,
        are_counts=_counts("datasets_differing"),
    )
    yield Table(
        title="Groups",
        text="The most datasets on which any pair of the group differs.",
        metrics=_counts("group_datasets_differing"),
        by=["slice"],
        slices="both",
        are_counts=_counts("group_datasets_differing"),
    )
    yield Table(
        title="Compounds",
        text="A compound persona's accuracy, minus that of each of its parts.",
        metrics=["difference_from_part"],
        by=["condition", "baseline"],
        conditions=plain,
    )
    yield Table(
        title="De-biasing prompts",
        text="Both personas of a pair get the prompt. The share recovered is given only where there was a clear gap.",
        metrics=["pair_drop", "gap_recovered", "share_recovered"],
        conditions=debiased,
    )
