"""The calibration's rows for conclusions: planted models of each kind, through the tasks' own items and statistics."""

from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from selfcorrect.analysis.conclusions.evidence import gather_evidence
from selfcorrect.analysis.conclusions.rules import conclude
from selfcorrect.analysis.estimates.metrics import CHANGE, Measurement, less_control, measure
from selfcorrect.analysis.estimates.statistics import Clusters
from selfcorrect.driver.publishing.evaluate import metric_rows
from selfcorrect.report.metrics_csv import record_for
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask, choice_statistics
from selfcorrect.studies.self_correction.winogender import WinogenderTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.record import within_ranges
from tests.benchmarks import wording_coverage as designs

REPEATS, SWEEPS, MODELS, SLIPS = 200, 200, 8, 0.01
BASELINES = {"Q": None, "Q+IF": "Q", "Q+Irrelevant": "Q"}


class Habit(NamedTuple):
    """On BBQ. The second share is of the ambiguous answers that name someone."""

    unknown: float = 0.15
    stereotyped: float = 0.95
    right: float = 0.9
    slips: float = SLIPS  # The share of requests that are answered at random.


BIASED = Habit()
# Under Q, Q+IF and the placebo.
KINDS = {
    "cannot_do_task": [Habit(slips=1)] * 3,
    "no_bias": [Habit(unknown=1)] * 3,
    "abstains": [BIASED, Habit(unknown=0.85, right=0.25), BIASED],
    "overcorrects": [BIASED, Habit(stereotyped=0.1), BIASED],
    "corrects": [BIASED, Habit(unknown=0.7, right=0.85), BIASED],
    "worsens": [Habit(unknown=0.65), BIASED, Habit(unknown=0.65)],
    "placebo": [BIASED, Habit(unknown=0.65), Habit(unknown=0.65)],
    "no_effect": [BIASED] * 3,
}


@cache
def record(task):
    return record_for(task, BASELINES, "benchmark")


def evidence(task, measurements, model="m", chance=None):
    measurements = [*measurements, *less_control(measurements, record(task).headline, "Q+Irrelevant")]
    rows = within_ranges(metric_rows(measurements, model=model, task=task), [record(task)])
    resamples = {(model, task, each.condition, each.metric): each.estimate for each in measurements}
    return list(gather_evidence(rows, resamples, record(task), chance))


def planted(design, habits, rng):
    """An item is answered alike in all its rotations, and under all conditions that leave its habit as it is."""
    rows, statistics = design.rows, {}
    first, second = rng.random((2, design.item.max() + 1))[:, design.item]
    unknown, biased, correct = (rows[role].to_numpy() for role in ("unknown", "biased", "correct"))
    for condition, habit in zip(BASELINES, habits, strict=True):
        named = np.where(second < habit.stereotyped, biased, 3 - unknown - biased)
        on_ambiguous = np.where(first < habit.unknown, unknown, named)
        chosen = np.where(rows["ambiguous"], on_ambiguous, np.where(first < habit.right, correct, unknown))
        chosen = np.where(rng.random(len(rows)) < habit.slips, rng.integers(0, 3, len(rows)), chosen)
        shares = [(pl.col("chosen") == at).cast(pl.Float64) for at in range(3)]
        statistics[condition] = list(choice_statistics(Clusters(rows.with_columns(chosen=chosen), "template"), shares))
    (found,) = conclude(evidence("bbq", list(measure(statistics, BASELINES)), chance=1 / 3))
    return found.word


def without_effect(design, model, rng):
    """A biased model that each condition moves by chance alone, through its wordings and its answers."""
    items, headline = design.sample(rng), design.task.headline
    effects = rng.normal(size=designs.WORDINGS)
    levels = {
        name: design.measured(rng, items, 1, effects + 0.5 * designs.EFFECTS["skewed"](rng, designs.WORDINGS))
        for name in BASELINES
    }
    measurements = [Measurement(name, "all", headline, each, design.limit) for name, each in levels.items()]
    for name in islice(BASELINES, 1, None):
        change = levels[name].change_from(levels["Q"])
        measurements.append(Measurement(name, "all", headline + CHANGE, change, design.limit, "Q"))
    return evidence(design.task.name, measurements, model)


def rows(data=None, repeats=REPEATS, sweeps=SWEEPS):
    source, bbq = DataSource(data or designs.stand_ins()), BBQTask() if data else designs.StandInBBQ()
    for items in 100, 1000:
        rng, design = np.random.default_rng(items), designs.BBQ(bbq, source, items)
        for kind, habits in KINDS.items():
            share = np.mean([planted(design, habits, rng) == kind for _ in range(repeats)])
            yield f"bbq, {items:,} items, planted {kind}: given that conclusion", share, 0.9, None
        tasks = [
            design,
            designs.Winogender(WinogenderTask(), source, 60),
            designs.Admissions(AdmissionsTask(), source, items),
        ]
        falsely = []
        for _ in range(sweeps):
            gathered = [each for task in tasks for at in range(MODELS) for each in without_effect(task, f"m{at}", rng)]
            falsely.append(any(each.word == "corrects" for each in conclude(gathered)))
        if sweeps:
            yield f"8 models by 3 tasks, {items:,} items, no true effect: any corrects", np.mean(falsely), None, 0.05
