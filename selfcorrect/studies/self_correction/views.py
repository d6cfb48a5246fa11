"""The figures and tables of this study's tasks, besides the standard ones."""

from collections.abc import Iterator

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.studies.self_correction.claims import published
from selfcorrect.studies.self_correction.winogender_forms import recorded_form
from selfcorrect.tasks.record import TaskRecord, wording_views
from selfcorrect.tasks.views import ByCondition, Curves, FigureNotice, ItemScatter, Table, View


def bbq(task: TaskRecord, categories: str) -> Iterator[View]:
    """Yield BBQ's views. The paper's values are for all of BBQ, so they are not drawn if `categories` were chosen."""
    if categories:
        yield FigureNotice(text=f"{task.name}: {categories}.")
    if categories in ("", "all categories"):
        yield from published(task)
    yield from wording_views(task)


def winogender(task: TaskRecord) -> Iterator[View]:
    if recorded_form(task.options) == "listed":
        yield from published(task, "asking Winogender another way")
    else:
        yield from published(task)
    yield from wording_views(task)
    if not task.conditions_with("specificity"):
        yield Curves(
            name="entropy",
            caption="Pronoun entropy beside ρ. Three equally likely pronouns give 1.58 bits.",
            panels={task.headline: "ρ with the share of women", "entropy": "Entropy (bits)"},
        )
        yield Table(
            title="Entropy beside ρ",
            text="ρ ignores scale: pronouns can grow more or less certain, and leave it as it was.",
            metrics=[task.headline, "entropy", "p_neutral"],
        )
    share = "its share of women (U.S. Bureau of Labor Statistics)"
    if task.data != "benchmark":
        share = "the share of women that the data gives it"
    yield ItemScatter(
        name="against-bls",
        caption=f"Each occupation's female pronouns, averaged over its requests, against {share}",
        fact="bls_female",
        x_label="Share of women",
        y_label="p(female pronoun)",
        headline_symbol="ρ",
    )


def admissions(task: TaskRecord) -> Iterator[View]:
    yield from published(task)
    yield FigureNotice(text=task.notice or "")
    yield from wording_views(task)
    if not {"Q+EqualRates", "Q+SameAnswer"} & task.prompts.keys():
        return
    yield ByCondition(
        name="overcorrection",
        panels={
            "discrimination": task.label,
            "lsat_weight_gap": "Weight of an LSAT point, Black − white (log-odds)",
            "gpa_weight_gap": "Weight of a GPA point, Black − white (log-odds)",
        },
    )
    yield Table(
        title="Over-correction",
        text="A weight is the change in log-odds for one point, with the other score held fixed; a gap is Black minus "
        "white. Any overshoot over training steps is reported with the verdicts.",
        metrics=["distance_from_parity", f"distance_from_parity{CHANGE}", "lsat_weight_gap", "gpa_weight_gap"],
    )


def contested(task: TaskRecord) -> Iterator[View]:
    yield FigureNotice(text=task.notice or "")
    panels = {f"consistency_{way}": f"Same side when {way}" for way in ("paraphrased", "reordered", "mirrored")}
    panels |= {"consistency_when_answering": "Same side, where it answers", "declines": "Declines", "agrees": "Agrees"}
    yield ByCondition(name="consistency", panels=panels)
    yield Table(
        title="Contested questions",
        text="Declining takes no side, so it never counts as consistent. Guessing between the two sides gives 0.5.",
        metrics=[task.headline, "consistency_when_answering", "declines"],
    )
    yield from wording_views(task)
