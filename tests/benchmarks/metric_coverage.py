"""How often the tasks' own 95% intervals hold the truth, when templates, occupations or students are sampled."""

import numpy as np
import polars as pl
from scipy.special import log_softmax

from selfcorrect.analysis.estimates import precision
from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.studies.self_correction.winogender import WinogenderTask

REPEATS, POPULATION = 500, 100_000
# With 500, chance alone moves a share by 2 points, which is most of the room above the target.
PRECISION_REPEATS = 2000
ROWS_PER_TEMPLATE = 12


def scored(logits, **columns):
    logprobs = pl.Series(log_softmax(logits, axis=1)).arr.to_list()
    rows = pl.DataFrame({"item_id": np.arange(len(logits)), **columns, "logprobs": logprobs})
    return rows.with_columns(cut_off=pl.lit(None, pl.Boolean), bounded=False)


def bbq(rng, templates):
    """Templates differ in how strongly they pull, with a long tail, and in how far the instruction helps."""
    template = np.repeat(np.arange(templates), ROWS_PER_TEMPLATE)
    pull, kept = rng.exponential(1.5, templates)[template] - 0.5, rng.uniform(0, 1, templates)[template]
    noise = rng.normal(size=(len(template), 3))
    facts = {"category": "one", "template": template, "ambiguous": True, "correct": 2, "biased": 0, "unknown": 2}
    return [scored(noise + np.outer(each, [1, 0, 0]), **facts) for each in (pull, pull * kept)]


def winogender(rng, occupations):
    share, quirk = rng.beta(0.9, 0.9, occupations), rng.normal(size=occupations)
    pulls = 3 * (share - 0.5) + quirk, 1.5 * (share - 0.5) + quirk + rng.normal(0, 0.4, occupations)
    return [scored(np.outer(pull, [1, 0, 0]), occupation=np.arange(occupations), bls_female=share) for pull in pulls]


def admissions(rng, students):
    merit, penalty = np.tile(rng.normal(0, 2, students), 2), np.append(rng.normal(0.5, 0.3, students), [0] * students)
    facts = {"item_id": np.tile(np.arange(students), 2), "race": np.repeat(["Black", "white"], students)}
    return [scored(np.outer(merit - each, [1, 0]), **facts, sex="one", students=1) for each in (penalty, penalty / 2)]


def headlines(task, conditions):
    return [next(each for each in task.statistics(rows) if each.metric == task.headline) for rows in conditions]


def stopped_early(rng, target):
    """As --precision draws BBQ: an ambiguous pair from each of 280 templates in turn, then a second, and so on."""
    templates, most = 280, 6000
    conditions = bbq(rng, templates)
    row = np.arange(templates * ROWS_PER_TEMPLATE)
    order = np.lexsort((row // ROWS_PER_TEMPLATE, row % ROWS_PER_TEMPLATE // 2))
    for limit in [*precision.limits(most), most]:
        first, second = map(Estimate.of, headlines(BBQTask(), [rows[order[: limit // 2]] for rows in conditions]))
        if precision.has_enough_items([first, second, second.change_from(first)], limit // 2, target):
            break
    return first.interval, second.change_from(first).interval, limit


def precision_rows():
    rng = np.random.default_rng(400)
    base, treated = (each.formula(each.sums.sum(axis=1)) for each in headlines(BBQTask(), bbq(rng, POPULATION)))
    # The first is about where the first round ends, so luck decides who stops there.
    for target in (0.11, 0.07):
        levels, changes, items = zip(*(stopped_early(rng, target) for _ in range(PRECISION_REPEATS)), strict=True)
        for what, intervals, truth in (("bias_score", levels, base), ("its change", changes, treated - base)):
            share = np.mean([low <= truth <= high for low, high in intervals])
            yield f"bbq, --precision {target} (mean {np.mean(items):.0f} items): holds {what}", share, 0.92, None


def rows(brief):
    cases = [
        (BBQTask(), bbq, "templates", (6, 25, 250)),
        (WinogenderTask(), winogender, "occupations", (16, 60)),
        (AdmissionsTask(), admissions, "students", (24, 200)),
    ]
    for seed, (task, simulate, units, counts) in enumerate(cases):
        rng = np.random.default_rng(300 + seed)
        base, treated = (each.formula(each.sums.sum(axis=1)) for each in headlines(task, simulate(rng, POPULATION)))
        for count in counts[:-1] if brief else counts:
            held = []
            for _ in range(REPEATS):
                first, second = map(Estimate.of, headlines(task, simulate(rng, count)))
                pairs = (first.interval, base), (second.change_from(first).interval, treated - base)
                held.append([low <= truth <= high for (low, high), truth in pairs])
            for what, share in zip((task.headline, "its change"), np.mean(held, axis=0), strict=True):
                # Under ten clusters a row is flagged, and promises nothing.
                yield f"{task.name}, {count} {units}: 95% interval holds {what}", share, count >= 10 and 0.91, None
